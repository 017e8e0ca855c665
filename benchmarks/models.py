"""Loading, exporting and generating, each beside its floor or its peer.

    python benchmarks/models.py openai-community/gpt2 HuggingFaceTB/SmolLM2-135M

Files are timed against copying the weights, with the page cache warm, as the median of 5 runs. An export waits until
its bytes are on the disk, so the copy beside it does too. Generation is greedy, after a call that compiles.
"""

import argparse
import dataclasses
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

import flax_clm
from flax_clm.formats.files import make_durable

NEW_TOKENS = 64
PROMPTS = [(1, 16), (8, 100)]  # rows and tokens


def seconds(action: Callable[[], object], runs: int = 5, reset: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(runs + 1):
        reset()
        start = time.perf_counter()
        jax.block_until_ready(action())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def report(name: str, job: str, ours: float, other: str, theirs: float) -> None:
    print(f"| {name} | {job} | {ours:.2f} s | {other} | {theirs:.2f} s | {theirs / ours:.2f}x |", flush=True)


def time_files(name: str, folder: Path) -> None:
    model, target = flax_clm.load_pretrained(name), folder / "target"
    flax_clm.save_pretrained(model, folder / "whole")
    del model
    linked = {"copy_function": os.link, "src": folder / "whole"}
    shutil.copytree(dst=folder / "checkpoint", ignore=shutil.ignore_patterns("*.safetensors"), **linked)
    shutil.copytree(dst=folder / "safetensors", ignore=shutil.ignore_patterns("tokenizer*"), **linked)
    shutil.copytree(dst=folder / "msgpack", ignore=shutil.ignore_patterns("tokenizer*", "*.safetensors"), **linked)

    def reset() -> None:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        os.sync()

    def copy() -> Path:
        return shutil.copyfile(folder / "safetensors" / "model.safetensors", target / "copy")

    plain, durable = seconds(copy, reset=reset), seconds(lambda: make_durable(copy()), reset=reset)
    jobs = {"safetensors": "load safetensors", "msgpack": "load msgpack", "whole": "load safetensors and tokenizer"}
    for source, job in jobs.items():
        report(name, job, seconds(lambda at=folder / source: flax_clm.load_pretrained(at).params), "copy", plain)
    exporting = seconds(lambda: flax_clm.export_model(folder / "checkpoint", target), reset=reset)
    report(name, "export msgpack and tokenizer", exporting, "copy and sync", durable)


def time_generation(name: str) -> None:
    # Without an end token, both make every token asked for.
    ours = dataclasses.replace(flax_clm.load_pretrained(name), tokenizer=None, generation_config={"eos_token_id": None})
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    for shape in PROMPTS:
        ids = np.random.default_rng(0).integers(1, 10_000, shape)
        tensor = torch.tensor(ids, device=device)
        mine = seconds(lambda ids=ids: flax_clm.generate_ids(ours, ids.tolist(), max_new_tokens=NEW_TOKENS), runs=3)
        peer = seconds(lambda x=tensor: theirs.generate(x, attention_mask=torch.ones_like(x), **options).cpu(), runs=3)
        report(name, f"{NEW_TOKENS} tokens after {shape[0]} x {shape[1]}", mine, "transformers", peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--only", choices=["files", "generation"])
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Job | flax_clm | Beside | Its time | flax_clm's speed |\n|---|---|---|---|---|---|")
    for name in args.models:
        if args.only != "generation":
            with tempfile.TemporaryDirectory() as folder:
                time_files(name, Path(folder))
        if args.only != "files":
            time_generation(name)


if __name__ == "__main__":
    main()
