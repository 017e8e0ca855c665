"""Saving and restoring GPT-2 124M with its optimizer, beside `flax.serialization`; and resuming early and late.

    python benchmarks/checkpoints.py

Each save waits until its bytes are on the disk. Each job runs in a process of its own, whose memory is sampled.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import serialization

import flax_clm
from flax_clm.distributed import sharding
from flax_clm.formats.files import make_durable
from flax_clm.loop import TrainResult
from flax_clm.models.decoder import Decoder
from flax_clm.models.families import decoder_config
from flax_clm.models.fresh import param_shapes
from flax_clm.pretrained.config import build_config

RUNS = 5


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measure(action: Callable[[], object], reset: Callable[[], object]) -> tuple[float, int]:
    """The median seconds, and the most extra memory."""
    base, peak, done, times = resident_bytes(), 0, threading.Event(), []

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, resident_bytes() - base)

    threading.Thread(target=sample).start()
    for _ in range(RUNS + 1):
        reset()
        start = time.perf_counter()
        jax.block_until_ready(action())
        times.append(time.perf_counter() - start)
    done.set()
    return statistics.median(times[1:]), peak


def time_job(job: str, folder: Path) -> None:
    config = build_config({"model_type": "gpt2"})
    decoder, rng = Decoder(decoder_config(config)), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), param_shapes(decoder.config))
    state = flax_clm.TrainState.create(
        decoder=decoder, params=params, tx=optax.adamw(0.1), dropout_rng=np.uint32([0, 1])
    )
    state, model = sharding.Parallelism().place(state), flax_clm.PretrainedModel(config, decoder, {})
    ours, theirs = folder / "ours", folder / "theirs.msgpack"

    def save_with_flax() -> None:
        theirs.write_bytes(serialization.to_bytes(state))
        make_durable(theirs)

    def nothing() -> None:
        pass

    seconds, extra = measure(
        *{
            "copy off the device": (lambda: sharding.collective_to_leader(state).value, nothing),
            "save": (
                lambda: flax_clm.save_checkpoint(ours, sharding.collective_to_leader(state).value, model),
                lambda: shutil.rmtree(ours, ignore_errors=True),
            ),
            "save with flax": (save_with_flax, lambda: theirs.unlink(missing_ok=True)),
            "restore": (lambda: flax_clm.restore_checkpoint(ours, state)[0], nothing),
            "restore with flax": (
                lambda: jax.device_put(serialization.from_bytes(state, theirs.read_bytes())),
                nothing,
            ),
        }[job]
    )
    print(f"| {job} | {seconds:.2f} | {extra / sum(leaf.nbytes for leaf in jax.tree.leaves(state)):.2f} |", flush=True)


def time_resuming(folder: Path) -> None:
    """A whole call of `train` for one more step, from a checkpoint that is given the step, position and records."""
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 512, 10**7, np.uint16))
    model_args = flax_clm.ModelArguments(
        model_type="gpt2", config_overrides="n_layer=1,n_embd=32,n_head=2,vocab_size=512,bos_token_id=0,eos_token_id=0"
    )
    data_args = flax_clm.DataTrainingArguments(train_file=folder / "ids.npy", block_size=64)

    def train(name: str, stop: int) -> TrainResult:
        args = flax_clm.TrainingArguments(output_dir=folder / name, max_steps=2 * 10**6, stop_steps=stop)
        return flax_clm.train(model_args, data_args, args)

    first = train("first", 1)
    _, checkpoint = flax_clm.restore_checkpoint(folder / "first" / "checkpoint-1", first.state)
    for step in (10, 1_000_000):

        def reset(step: int = step) -> None:
            shutil.rmtree(folder / "run", ignore_errors=True)
            state, path = first.state.replace(step=np.int32(step)), folder / "run" / f"checkpoint-{step}"
            flax_clm.save_checkpoint(path, state, first.model, rows_consumed=8 * step, run=checkpoint.run)
            records = (json.dumps({"step": each, "train_loss": 1.0}) + "\n" for each in range(500, step, 500))
            (folder / "run" / "metrics.jsonl").write_text("".join(records))

        seconds, _ = measure(lambda step=step: train("run", step + 1).state, reset)
        print(f"| resume at step {step:,} | {seconds:.2f} | |", flush=True)


def main() -> None:
    if len(sys.argv) > 1:
        time_job(sys.argv[1], Path(sys.argv[2]))
        return
    print("| Job | Seconds | Extra memory, in copies of the state |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for job in ("copy off the device", "save", "save with flax", "restore", "restore with flax"):
            subprocess.run([sys.executable, __file__, job, folder], check=True)
        time_resuming(Path(folder))


if __name__ == "__main__":
    main()
