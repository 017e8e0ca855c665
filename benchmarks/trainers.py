"""flax_clm and its peers, each as a function that trains on a folder's blocks.

Each calls `end_window(peak_bytes)` once its device has finished a window of steps. All keep float32 weights and use
AdamW. Products are bfloat16 on a GPU and float32 on a CPU.
"""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from workloads import END_TOKEN, Workload

EndWindow = Callable[[int], None]


def _peak_bytes(device_peak: int | None) -> int:
    return device_peak or int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _jax_peak() -> int:
    import jax

    return _peak_bytes((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


def _in_windows(workload: Workload, array):
    return array.reshape(-1, workload.window_steps, workload.rows, workload.block_size)


def flax_clm_trainer(workload: Workload, folder: Path, end_window: EndWindow, **flags) -> None:
    import flax_clm

    # The loop waits for the device before it calls a callback that takes the state, so only windows' ends have one.
    def after_record(record: dict, _state: object = None) -> None:
        if record["step"] % workload.window_steps == 0:
            end_window(_jax_peak())

    start = {"model_name_or_path": folder / "base"} if workload.lora_rank else {"config_name": folder / "config.json"}
    options = {"logging_steps": workload.window_steps, "save_strategy": "no", "max_steps": workload.steps} | flags
    flax_clm.train(
        flax_clm.ModelArguments(**start, lora_rank=workload.lora_rank, cache_dir=folder),
        flax_clm.DataTrainingArguments(train_file=folder / "blocks.npy", isolate_documents=workload.is_packed),
        flax_clm.TrainingArguments(
            output_dir=folder / f"out-{os.getpid()}", per_device_train_batch_size=workload.rows, **options
        ),
        callbacks=[after_record if "logging_steps" in flags else lambda record, state: after_record(record)],
    )


def pytorch_step(loss_of: Callable, parameters: Iterable, **adamw) -> tuple[Callable, object]:
    """One update with fused AdamW and clipping, and the optimizer."""
    import torch

    trained = [weight for weight in parameters if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.ndim > 1]},
        {"params": [w for w in trained if w.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True, **adamw)

    def step(batch):
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, optimizer


def pytorch_trainer(
    workload: Workload, folder: Path, end_window: EndWindow, is_compiled: bool, is_lean: bool = False
) -> None:
    import torch
    import transformers
    from lean_gpt2 import LeanGpt2

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
    with torch.device(device):
        model = LeanGpt2(config) if is_lean else transformers.AutoModelForCausalLM.from_config(config)
    if workload.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear"))
    forward = torch.compile(model.train(), disable=not is_compiled)

    def loss_of(ids):
        if not workload.is_packed:
            return forward(ids, labels=ids).loss
        # From positions that start again, transformers makes the mask that keeps examples apart.
        places = torch.arange(ids.shape[1], device=device)
        starts = torch.where(ids.roll(1, dims=1) == END_TOKEN, places, 0).cummax(dim=1).values
        return forward(ids, labels=ids, position_ids=places - starts).loss

    step, _ = pytorch_step(forward if is_lean else loss_of, model.parameters(), lr=5e-5)
    for window in _in_windows(workload, torch.from_numpy(np.load(folder / "blocks.npy")).long().to(device)):
        losses = [step(batch).detach() for batch in window]
        losses[-1].item()
        end_window(_peak_bytes(device == "cuda" and torch.cuda.max_memory_allocated()))


def predecessor_trainer(workload: Workload, folder: Path, end_window: EndWindow) -> None:
    """Its recipe, on transformers 4.57: a one-hot loss under pmap, with no clipping."""
    import jax
    import optax
    import transformers

    dtype = jax.numpy.float32 if jax.default_backend() == "cpu" else jax.numpy.bfloat16
    config = transformers.AutoConfig.for_model(**workload.config)
    model = transformers.FlaxAutoModelForCausalLM.from_config(config, dtype=dtype)
    tx = optax.adamw(5e-5)

    @functools.partial(jax.pmap, axis_name="batch", in_axes=(None, 0), out_axes=None, donate_argnums=0)
    def update(state, ids):
        params, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss_of(params):
            logits = model(ids, params=params, dropout_rng=dropout_key, train=True).logits[:, :-1]
            return optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids[:, 1:], logits.shape[-1])).mean()

        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_of)(params), "batch")
        updates, moments = tx.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments, key), loss

    state = (model.params, tx.init(model.params), jax.random.PRNGKey(0))
    for window in _in_windows(workload, np.load(folder / "blocks.npy").astype(np.int32)):
        for batch in window:
            state, loss = update(state, batch[None])
        loss.item()
        end_window(_jax_peak())


def keras_trainer(workload: Workload, folder: Path, end_window: EndWindow) -> None:
    """keras-hub's GPT-2 on JAX, through `fit`."""
    import jax
    import keras
    import keras_hub

    keras.config.set_dtype_policy("float32" if jax.default_backend() == "cpu" else "mixed_bfloat16")
    config = {"vocab_size": 50257, "n_layer": 12, "n_head": 12, "n_embd": 768, "attn_pdrop": 0.1} | workload.config
    sizes = [config[name] for name in ("vocab_size", "n_layer", "n_head", "n_embd")]
    backbone = keras_hub.models.GPT2Backbone(*sizes, 4 * config["n_embd"], config["attn_pdrop"])
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(keras.optimizers.AdamW(5e-5, global_clipnorm=1.0), weighted_metrics=None, jit_compile=True)

    class AfterBatch(keras.callbacks.Callback):
        async_safe = False

        def on_train_batch_end(self, batch: int, logs: dict) -> None:
            float(logs["loss"])
            end_window(_jax_peak())

    # A whole window is then one batch to the callback, so nothing waits for the device within it.
    model.steps_per_execution = workload.window_steps
    ids = np.load(folder / "blocks.npy").astype(np.int32)
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    # Keras's own `fit`, since keras-hub's puts tf.data in front of it.
    keras.Model.fit(model, inputs, np.roll(ids, -1, axis=1), workload.rows, verbose=0, callbacks=[AfterBatch()])


def product_trainer(workload: Workload, folder: Path, end_window: EndWindow) -> None:
    """No training, but as many FLOPs in one large product. flax_clm's lead over it is its share of that rate."""
    import jax

    flops = json.loads((folder / "sizes.json").read_text())["flops"] * workload.rows * workload.block_size
    dtype, size = ("float32", 2048) if jax.default_backend() == "cpu" else ("bfloat16", 8192)
    count = math.ceil(flops / (2 * size**3))
    left, right = (
        jax.random.normal(jax.random.key(0), (rows, size), dtype) for rows in (round(flops / count / 2 / size**2), size)
    )
    product = jax.jit(jax.numpy.matmul)
    while True:
        for _ in range(count * workload.window_steps):
            product(left, right).block_until_ready()
        end_window(_jax_peak())


TRAINERS = {
    "flax_clm": flax_clm_trainer,
    "restarted": flax_clm_trainer,  # started after flax_clm, it finds its compiled programs
    "logging": functools.partial(flax_clm_trainer, logging_steps=1),
    "muon": functools.partial(flax_clm_trainer, optim="muon"),
    "deterministic": functools.partial(flax_clm_trainer, deterministic=True),
    "plain": functools.partial(flax_clm_trainer, kernels="plain"),
    "eager": functools.partial(pytorch_trainer, is_compiled=False),
    "compiled": functools.partial(pytorch_trainer, is_compiled=True),
    "lean": functools.partial(pytorch_trainer, is_compiled=True, is_lean=True),
    "predecessor": predecessor_trainer,
    "keras": keras_trainer,
    "product": product_trainer,
}
