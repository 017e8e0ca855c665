"""Tokens a second of flax_clm's real training loop, beside transformers on PyTorch.

    python benchmarks/throughput.py cpu
    python benchmarks/throughput.py gpt2 gpt_neo --trainers flax_clm eager compiled

Each trainer runs in a process of its own on the same tokens (Python's standard library), with float32 weights, AdamW
and clipping. Products are bfloat16 on a GPU and float32 on a CPU. The figure is the median window after the first.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WINDOWS = 5


@dataclass(frozen=True)
class Workload:
    config: dict
    rows: int
    block_size: int
    window_steps: int = 8

    @property
    def steps(self) -> int:
        return (WINDOWS + 1) * self.window_steps


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_NEO = {"model_type": "gpt_neo", "hidden_size": 768, "num_heads": 12, "num_layers": 12}
_LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
WORKLOADS = {
    "cpu": Workload(_GPT2 | {"n_embd": 256, "n_layer": 4, "n_head": 4}, 8, 256, window_steps=2),
    "gpt2": Workload(_GPT2, 16, 1024),
    "gpt2-large-batch": Workload(_GPT2, 64, 1024),
    "gpt2-dropout": Workload({"model_type": "gpt2"}, 16, 1024),
    "gpt_neo": Workload(_NEO | {"attention_types": [[["global", "local"], 6]]}, 16, 1024),
    "llama": Workload(_LLAMA | {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}, 4, 2048),
}


def standard_library_tokens() -> np.ndarray:
    from flax_clm import DataTrainingArguments, ModelArguments
    from flax_clm.data.bpe import train_tokenizer
    from flax_clm.data.sources import open_sources

    texts = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    tokenizer = train_tokenizer(
        [open_sources(DataTrainingArguments(train_dataset=texts), ModelArguments())[0].train], 32768
    )
    return np.concatenate(tokenizer(texts)["input_ids"])


def host_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def time_flax_clm(workload: Workload, folder: Path) -> tuple[list[float], int]:
    import jax

    import flax_clm

    result = flax_clm.train(
        flax_clm.ModelArguments(config_name=str(folder / "config.json"), cache_dir=str(folder)),
        flax_clm.DataTrainingArguments(train_file=str(folder / "blocks.npy")),
        flax_clm.TrainingArguments(
            output_dir=str(folder / "out"),
            per_device_train_batch_size=workload.rows,
            max_steps=workload.steps,
            logging_steps=workload.window_steps,
            save_optimizer=False,
        ),
    )
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or host_peak_bytes()
    return [record["train_tokens_per_second"] / jax.device_count() for record in result.history], peak


def time_pytorch(workload: Workload, folder: Path, compiled: bool) -> tuple[list[float], int]:
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    forward = torch.compile(model) if compiled else model
    blocks = torch.from_numpy(np.load(folder / "blocks.npy")).to(device)
    rates = []
    for window in blocks.view(-1, workload.window_steps, workload.rows, workload.block_size):
        start = time.perf_counter()
        for batch in window:
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = forward(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        rates.append(window.numel() / (time.perf_counter() - start))
    return rates, torch.cuda.max_memory_allocated() if on_gpu else host_peak_bytes()


TRAINERS = {
    "flax_clm": time_flax_clm,
    "eager": lambda workload, folder: time_pytorch(workload, folder, compiled=False),
    "compiled": lambda workload, folder: time_pytorch(workload, folder, compiled=True),
}


def compare(name: str, trainers: list[str], tokens: np.ndarray) -> None:
    workload, ours = WORKLOADS[name], None
    environment = os.environ | {"TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": "1"}
    environment.setdefault("CUDA_VISIBLE_DEVICES", "0")  # the peers use one GPU
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(workload.config))
        np.save(Path(folder, "blocks.npy"), np.resize(tokens, (workload.steps * workload.rows, workload.block_size)))
        for trainer in trainers:
            command = [sys.executable, __file__, name, "--trainers", trainer, "--child", folder]
            rates, peak = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
            rate = statistics.median(rates[1:])
            ours = rate if trainer == "flax_clm" else ours
            lead = f"{ours / rate:.2f}x" if ours else ""
            print(f"| {name} | {trainer} | {rate:,.0f} | {lead} | {peak / 2**30:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=["flax_clm", "eager"])
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(TRAINERS[args.trainers[0]](WORKLOADS[args.workloads[0]], args.child)))
        return
    tokens = standard_library_tokens()
    print("| Workload | Trainer | Tokens a second | flax_clm's lead | Peak GiB |\n|---|---|---|---|---|")
    for name in args.workloads:
        compare(name, args.trainers, tokens)


if __name__ == "__main__":
    main()
