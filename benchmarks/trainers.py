"""flax_clm and its peers, each as a function that trains on a folder's blocks and says how quickly.

All keep float32 weights and use AdamW. Products are bfloat16 on a GPU and float32 on a CPU.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from workloads import Workload


class Timing(NamedTuple):
    rates: list[float]  # tokens a second, in each window of steps
    first_step_at: float  # by the wall clock
    peak_bytes: int


def _peak_bytes(device_peak: int | None) -> int:
    return device_peak or int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _jax_peak() -> int:
    import jax

    return _peak_bytes((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


def flax_clm_trainer(workload: Workload, folder: Path, **flags) -> Timing:
    import flax_clm

    train, output = flax_clm.train, folder / "out"
    start = {"model_name_or_path": folder / "base"} if workload.lora_rank else {"config_name": folder / "config.json"}
    model = flax_clm.ModelArguments(**start, lora_rank=workload.lora_rank, cache_dir=folder)
    options = {"logging_steps": workload.window_steps, "save_strategy": "no", "overwrite_output_dir": True} | flags
    args = flax_clm.TrainingArguments(
        output_dir=output, per_device_train_batch_size=workload.rows, max_steps=workload.steps, **options
    )
    called_at = time.time()
    history = train(model, flax_clm.DataTrainingArguments(train_file=folder / "blocks.npy"), args).history
    ends = [0] + [record["train_time"] for record in history if record["step"] % workload.window_steps == 0]
    results = json.loads((output / "train_results.json").read_text())
    # Its first step is taken to have all of the first window's excess.
    first_step = 2 * ends[1] - ends[2] + (ends[2] - ends[1]) / workload.window_steps
    rates = workload.window_steps * workload.rows * workload.block_size / np.diff(ends)
    return Timing(
        rates.tolist(), called_at + results["startup_time"] + results["compilation_time"] + first_step, _jax_peak()
    )


def _time_windows(workload: Workload, blocks, step: Callable) -> tuple[list[float], float]:
    """`step` returns the loss, as something that waits for the device when it is read."""
    rates, first_step_at = [], None
    for window in blocks.reshape(-1, workload.window_steps, workload.rows, workload.block_size):
        start = time.perf_counter()
        for batch in window:
            loss = step(batch)
            first_step_at = first_step_at or (loss.item() and time.time())
        loss.item()
        rates.append(workload.window_steps * workload.rows * workload.block_size / (time.perf_counter() - start))
    return rates, first_step_at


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


def pytorch_trainer(workload: Workload, folder: Path, is_compiled: bool, is_lean: bool = False) -> Timing:
    import torch
    import transformers
    from lean_gpt2 import LeanGpt2

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
    model = LeanGpt2(config) if is_lean else transformers.AutoModelForCausalLM.from_config(config)
    if workload.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear"))
    forward = torch.compile(model.to(device).train(), disable=not is_compiled)
    step, _ = pytorch_step(
        forward if is_lean else lambda ids: forward(ids, labels=ids).loss, model.parameters(), lr=5e-5
    )
    blocks = torch.from_numpy(np.load(folder / "blocks.npy")).long().to(device)
    rates, first_step_at = _time_windows(workload, blocks, step)
    return Timing(rates, first_step_at, _peak_bytes(device == "cuda" and torch.cuda.max_memory_allocated()))


def predecessor_trainer(workload: Workload, folder: Path) -> Timing:
    """Its recipe, on transformers 4.57: a one-hot loss under pmap, with no clipping."""
    import jax
    import optax
    import transformers

    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    config = transformers.AutoConfig.for_model(**workload.config)
    model, tx = (
        transformers.FlaxAutoModelForCausalLM.from_config(config, dtype=getattr(jax.numpy, dtype)),
        optax.adamw(5e-5),
    )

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

    def step(batch):
        nonlocal state
        state, loss = update(state, batch[None])
        return loss

    return Timing(*_time_windows(workload, np.load(folder / "blocks.npy").astype(np.int32), step), _jax_peak())


TRAINERS = {
    "flax_clm": flax_clm_trainer,
    "restarted": flax_clm_trainer,  # listed after flax_clm, it finds its compiled programs
    "logging": functools.partial(flax_clm_trainer, logging_steps=1),
    "muon": functools.partial(flax_clm_trainer, optim="muon"),
    "deterministic": functools.partial(flax_clm_trainer, deterministic=True),
    "eager": functools.partial(pytorch_trainer, is_compiled=False),
    "compiled": functools.partial(pytorch_trainer, is_compiled=True),
    "lean": functools.partial(pytorch_trainer, is_compiled=True, is_lean=True),
    "predecessor": predecessor_trainer,
}
