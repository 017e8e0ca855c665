"""How much sooner flax_clm's best recipe reaches the loss of a lean compiled PyTorch GPT-2 with AdamW.

    python benchmarks/time_to_loss.py gpt2     # GPT-2 124M on 10 million tokens, for a GPU
    python benchmarks/time_to_loss.py tiny     # the same experiment, small enough for a CPU

Both train from scratch on the same shuffled blocks of installed Python sources, none twice, with the same schedule
(warm-up, stable, decay). The peer tries four rates on the whole budget, and its best validation loss is the target.
flax_clm tries four pairs of rates, AdamW's and Muon's, on half the budget, and with the best of them looks for the
shortest run that reaches the target. Times leave out compiling.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from turns import shared_environment
from workloads import WORKLOADS, source_tokens


class Experiment(NamedTuple):
    config: dict
    rows: int
    block_size: int
    steps: int
    peer_rates: tuple[float, ...]
    own_rates: tuple[tuple[float, float], ...]  # AdamW's and Muon's


class Run(NamedTuple):
    side: str
    steps: int
    rate: float
    muon_rate: float | None = None  # None for AdamW alone


class Result(NamedTuple):
    loss: float
    seconds: float
    run: Run


_GPT2 = WORKLOADS["gpt2"].config
_TINY = _GPT2 | {"n_embd": 128, "n_layer": 4, "n_head": 4, "vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0}
EXPERIMENTS = {
    "gpt2": Experiment(
        _GPT2, 16, 1024, 600, (3e-4, 6e-4, 1.2e-3, 2.4e-3), ((1e-3, 1e-3), (3e-3, 1e-3), (3e-3, 3e-3), (1e-2, 2e-3))
    ),
    "tiny": Experiment(
        _TINY, 16, 128, 400, (1e-3, 2e-3, 4e-3, 8e-3), ((1e-2, 1e-2), (1e-2, 4e-3), (3e-2, 1e-2), (3e-2, 4e-3))
    ),
}
SHORTER, LONGER = (0.42, 0.35, 0.3, 0.25, 0.2), (0.6, 0.7, 0.85, 1.0)  # shares of the budget
VALIDATION_BATCHES, WARMUP, DECAY, WEIGHT_DECAY, BETA2 = 16, 0.05, 0.4, 0.1, 0.95


def run_flax_clm(experiment: Experiment, folder: Path, run: Run) -> tuple[float, float]:
    import flax_clm

    steps = run.steps
    recipe = {"learning_rate": run.rate, "weight_decay": WEIGHT_DECAY, "adam_beta2": BETA2}
    recipe |= {"optim": "muon", "muon_learning_rate": run.muon_rate} if run.muon_rate else {}
    recipe |= {"lr_scheduler_type": "warmup_stable_decay", "warmup_ratio": WARMUP, "lr_decay_steps": int(DECAY * steps)}
    recipe |= {"per_device_train_batch_size": experiment.rows, "max_steps": steps, "save_strategy": "no"}
    *_, last, evaluation = flax_clm.train(
        flax_clm.ModelArguments(config_name=folder / "config.json", cache_dir=folder),
        flax_clm.DataTrainingArguments(
            train_file=folder / "train.npy", validation_file=folder / "held.npy", shuffle=False
        ),
        flax_clm.TrainingArguments(output_dir=tempfile.mkdtemp(dir=folder), do_eval=True, **recipe),
    ).history
    return evaluation["eval_loss"], last["train_time"]


def run_pytorch(experiment: Experiment, folder: Path, run: Run) -> tuple[float, float]:
    import torch
    import transformers
    from lean_gpt2 import LeanGpt2
    from trainers import pytorch_step

    torch.manual_seed(0)
    steps, rate = run.steps, run.rate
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


def write_data(experiment: Experiment, folder: Path) -> None:
    held_out = VALIDATION_BATCHES * experiment.rows
    count = (held_out + experiment.steps * experiment.rows) * experiment.block_size
    tokens = source_tokens(count, min(experiment.config.get("vocab_size", 32768), 32768))
    if len(tokens) < count:
        sys.exit(f"Only {len(tokens):,} of the {count:,} tokens needed are installed. Install more Python packages.")
    blocks = np.random.default_rng(0).permutation(tokens[:count].reshape(-1, experiment.block_size))
    np.save(folder / "held.npy", blocks[:held_out])
    np.save(folder / "train.npy", blocks[held_out:])
    (folder / "config.json").write_text(json.dumps(experiment.config))


def compare(name: str, folder: Path, at_once: int) -> None:
    experiment = EXPERIMENTS[name]
    write_data(experiment, folder)

    def result_of(run: Run) -> Result:
        command = [sys.executable, __file__, name, "--child", folder, json.dumps(run)]
        loss, seconds = json.loads(subprocess.check_output(command, env=shared_environment()).splitlines()[-1])
        rates = f"{run.rate:g} | {run.muon_rate or ''}"
        print(f"| {run.side} | {rates} | {run.steps} | {loss:.3f} | {seconds:.1f} |", flush=True)
        return Result(loss, seconds, run)

    print("| Side | Rate | Muon's rate | Steps | Validation loss | Seconds |\n|---|---|---|---|---|---|")
    with ThreadPoolExecutor(at_once) as threads:
        of_peer = threads.map(result_of, [Run("pytorch", experiment.steps, rate) for rate in experiment.peer_rates])
        own = threads.map(result_of, [Run("flax_clm", experiment.steps // 2, *pair) for pair in experiment.own_rates])
        peer, halved = min(of_peer), min(own)
        shares = SHORTER if halved.loss <= peer.loss else LONGER
        others = threads.map(result_of, [halved.run._replace(steps=round(each * experiment.steps)) for each in shares])
        reaching = [each for each in (halved, *others) if each.loss <= peer.loss]
    if not reaching:
        sys.exit("flax_clm doesn't reach the peer's loss on the same budget.")
    ours = min(reaching, key=lambda each: each.run.steps)

    # These have the machine to themselves. The last tells the kernels' share from the optimizer's.
    target = peer.loss
    peer, ours, with_adamw = map(result_of, [peer.run, ours.run, peer.run._replace(side="flax_clm")])
    kernels, optimizer = peer.seconds / with_adamw.seconds, with_adamw.seconds / ours.seconds
    fewer = peer.run.steps / ours.run.steps
    print(f"\n{kernels * optimizer:.2f}x sooner to {target:.3f}: {kernels:.2f}x from the kernels, and {optimizer:.2f}x")
    print(f"from the optimizer, which takes {fewer:.2f}x fewer steps, each {optimizer / fewer:.2f}x as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--at_once", type=int, default=1, help="how many runs of the search share the machine")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run = Run(*json.loads(args.child[1]))
        print(json.dumps(SIDES[run.side](EXPERIMENTS[args.experiment], Path(args.child[0]), run)))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(args.experiment, Path(folder), args.at_once)


if __name__ == "__main__":
    main()
