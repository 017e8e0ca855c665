"""How much sooner flax_clm's best recipe reaches the loss of a lean compiled PyTorch GPT-2 with AdamW.

    python benchmarks/time_to_loss.py gpt2     # GPT-2 124M on 50 million tokens, for a GPU
    python benchmarks/time_to_loss.py tiny     # the same experiment, small enough for a CPU

Both train from scratch on the same shuffled blocks of installed Python sources, none twice, with the same schedule
(warm-up, stable, decay). Each side tries the same rates on the whole budget and keeps its best. The peer's validation
loss is the target. flax_clm, with Muon, then runs on less and less of the budget while it still reaches that. Times
leave out compiling.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from workloads import WORKLOADS, source_tokens


class Experiment(NamedTuple):
    config: dict
    rows: int
    block_size: int
    steps: int
    rates: tuple[float, ...]


_GPT2 = WORKLOADS["gpt2"].config
_TINY = _GPT2 | {"n_embd": 128, "n_layer": 4, "n_head": 4, "vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0}
EXPERIMENTS = {
    "gpt2": Experiment(_GPT2, 64, 1024, 800, (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)),
    "tiny": Experiment(_TINY, 16, 128, 400, (1e-3, 3e-3, 1e-2, 3e-2)),
}
SHARES = (0.7, 0.5, 0.35, 0.25)
VALIDATION_BATCHES, WARMUP, DECAY, WEIGHT_DECAY, BETA2 = 16, 0.05, 0.4, 0.1, 0.95


def run_flax_clm(experiment: Experiment, folder: Path, rate: float, steps: int) -> tuple[float, float]:
    import flax_clm

    recipe = {"optim": "muon", "learning_rate": rate, "weight_decay": WEIGHT_DECAY, "adam_beta2": BETA2}
    recipe |= {"lr_scheduler_type": "warmup_stable_decay", "warmup_ratio": WARMUP, "lr_decay_steps": int(DECAY * steps)}
    recipe |= {"per_device_train_batch_size": experiment.rows, "max_steps": steps, "save_strategy": "no"}
    *_, last, evaluation = flax_clm.train(
        flax_clm.ModelArguments(config_name=folder / "config.json", cache_dir=folder),
        flax_clm.DataTrainingArguments(
            train_file=folder / "train.npy", validation_file=folder / "held.npy", shuffle=False
        ),
        flax_clm.TrainingArguments(output_dir=folder / "out", overwrite_output_dir=True, do_eval=True, **recipe),
    ).history
    return evaluation["eval_loss"], last["train_time"]


def run_pytorch(experiment: Experiment, folder: Path, rate: float, steps: int) -> tuple[float, float]:
    import torch
    import transformers
    from lean_gpt2 import LeanGpt2
    from trainers import pytorch_step

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LeanGpt2(transformers.AutoConfig.for_model(**experiment.config)).to(device)
    step, optimizer = pytorch_step(
        torch.compile(model), model.parameters(), lr=rate, betas=(0.9, BETA2), weight_decay=WEIGHT_DECAY
    )
    schedule = transformers.get_wsd_schedule(optimizer, int(np.ceil(WARMUP * steps)), int(DECAY * steps), steps)
    train, held = (torch.from_numpy(np.load(folder / name)).long().to(device) for name in ("train.npy", "held.npy"))
    for number, batch in enumerate(train.split(experiment.rows)[:steps]):
        loss = step(batch)
        schedule.step()
        if number == 0:
            loss.item()
            start = time.perf_counter()
    loss.item()
    seconds = (time.perf_counter() - start) * steps / (steps - 1)
    with torch.no_grad():
        return torch.stack([model.eval()(batch) for batch in held.split(experiment.rows)]).mean().item(), seconds


SIDES = {"flax_clm": run_flax_clm, "pytorch": run_pytorch}


def compare(name: str, folder: Path) -> None:
    experiment = EXPERIMENTS[name]
    held_out = VALIDATION_BATCHES * experiment.rows
    count = (held_out + experiment.steps * experiment.rows) * experiment.block_size
    tokens = source_tokens(count, min(experiment.config.get("vocab_size", 32768), 32768))
    if len(tokens) < count:
        sys.exit(f"Only {len(tokens):,} of the {count:,} tokens needed are installed. Install more Python packages.")
    blocks = np.random.default_rng(0).permutation(tokens[:count].reshape(-1, experiment.block_size))
    np.save(folder / "held.npy", blocks[:held_out])
    np.save(folder / "train.npy", blocks[held_out:])
    (folder / "config.json").write_text(json.dumps(experiment.config))

    def run(side: str, rate: float, steps: int = experiment.steps) -> tuple[float, float, float, int]:
        command = [sys.executable, __file__, name, "--child", side, folder, str(rate), str(steps)]
        loss, seconds = json.loads(subprocess.check_output(command).splitlines()[-1])
        print(f"| {side} | {rate:g} | {steps} | {loss:.3f} | {seconds:.1f} |", flush=True)
        return loss, seconds, rate, steps

    print("| Side | Rate | Steps | Validation loss | Seconds |\n|---|---|---|---|---|")
    peer, ours = (min(run(side, rate) for rate in experiment.rates) for side in ("pytorch", "flax_clm"))
    if ours[0] > peer[0]:
        sys.exit("flax_clm doesn't reach the peer's loss on the same budget.")
    for share in SHARES:
        if (shorter := run("flax_clm", ours[2], round(share * experiment.steps)))[0] > peer[0]:
            break
        ours = shorter
    sooner, fewer = peer[1] / ours[1], peer[3] / ours[3]
    print(f"\n{sooner:.2f}x sooner to {peer[0]:.3f}: {fewer:.2f}x fewer steps, each {sooner / fewer:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        side, folder, rate, steps = args.child
        print(json.dumps(SIDES[side](EXPERIMENTS[args.experiment], Path(folder), float(rate), int(steps))))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(args.experiment, Path(folder))


if __name__ == "__main__":
    main()
