"""Tokens a second of flax_clm's real training loop, beside PyTorch, keras-hub and the predecessor.

    python benchmarks/throughput.py gpt2 gpt2-dropout gpt_neo llama --chart docs/speed.svg
    python benchmarks/throughput.py cpu 'small-*' --trainers flax_clm eager

Each trainer runs in a process of its own, on one device, with empty compilation caches and the same tokens: installed
Python sources. After warming up they take turns, a window of steps each. A step's time and a lead are medians
over those rounds. A CPU has no known peak, so in place of MFU there is the lead over `--trainers product`.
"""

import argparse
import contextlib
import fnmatch
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from trainers import TRAINERS
from turns import Contestant, shared_environment
from workloads import END_TOKEN, WARM_UP_WINDOWS, WINDOWS, WORKLOADS, Workload, source_tokens

PEERS = {
    "eager": "transformers, eager",
    "compiled": "transformers, compiled",
    "lean": "lean PyTorch, compiled",
    "predecessor": "run_clm_flax.py's recipe",
    "keras": "keras-hub on JAX",
}
_COLUMNS = ["Workload", "Trainer", "Tokens a second", "Step, ms", "Lead (range)", "MFU", "Peak GiB", "First step, s"]
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def prepare(workload: Workload, folder: Path) -> None:
    """Write the config, the blocks, and the FLOPs of a token with the device's peak."""
    import jax

    import flax_clm
    from flax_clm.distributed.sharding import local_hardware
    from flax_clm.models.decoder import Decoder
    from flax_clm.models.families import decoder_config
    from flax_clm.models.fresh import init_params
    from flax_clm.pretrained.config import build_config
    from flax_clm.reporting.flops import flops_per_token

    config, count = build_config(workload.config), workload.steps * workload.rows * workload.block_size
    (folder / "config.json").write_text(json.dumps(workload.config))
    tokens = source_tokens(count, min(config.vocab_size, 32768))
    blocks = np.resize(tokens, (workload.steps * workload.rows, workload.block_size))
    if workload.is_packed:
        ends = np.random.default_rng(0).integers(50, 700, count // 50).cumsum()  # the lengths of chats
        blocks.flat[ends[ends < count]] = END_TOKEN
    np.save(folder / "blocks.npy", blocks)
    decoder = Decoder(decoder_config(config))
    if workload.lora_rank:
        params = init_params(decoder.config, jax.random.PRNGKey(0))
        flax_clm.save_pretrained(flax_clm.PretrainedModel(config, decoder, params), folder / "base")

    flops = flops_per_token(decoder.config, workload.block_size, adapted=bool(workload.lora_rank))
    (folder / "sizes.json").write_text(json.dumps({"flops": flops, "peak_tflops": local_hardware().peak_tflops}))


def applies(trainer: str, workload: Workload) -> bool:
    families = {"lean": ["gpt2"], "keras": ["gpt2"], "predecessor": ["gpt2", "gpt_neo"]}.get(trainer)
    return families is None or workload.config["model_type"] in families


def compare(name: str, trainers: list[str], start_together: bool = False) -> dict[str, float]:
    """Print a row for each trainer, and return their rates. Leads are those of the first."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [sys.executable, __file__, name, "--prepare", folder]
        subprocess.run(command, env=shared_environment(), check=True)
        sizes = json.loads(Path(folder, "sizes.json").read_text())
        contestants = []
        for trainer in [trainer for trainer in trainers if applies(trainer, WORKLOADS[name])]:
            contestants.append(stack.enter_context(contextlib.closing(Contestant(name, trainer, folder))))
            if not start_together:
                contestants[-1].wait()
        for contestant in contestants:
            if start_together:
                contestant.wait()
        for _ in range(WARM_UP_WINDOWS - 1 + WINDOWS):
            for contestant in contestants:
                contestant.take_turn()
    return {each.trainer: _report(name, each, contestants[0], sizes) for each in contestants}


def _report(name: str, contestant: Contestant, first: Contestant, sizes: dict) -> float:
    workload = WORKLOADS[name]
    step = np.median(contestant.seconds[-WINDOWS:]) / workload.window_steps
    rate, leads = (
        workload.rows * workload.block_size / step,
        np.divide(contestant.seconds[-WINDOWS:], first.seconds[-WINDOWS:]),
    )
    cells = [
        name,
        PEERS.get(contestant.trainer, contestant.trainer),
        f"{rate:,.0f}",
        f"{1e3 * step:.1f}",
        "" if contestant is first else f"{np.median(leads):.2f}x ({leads.min():.2f} to {leads.max():.2f})",
        f"{rate * sizes['flops'] / sizes['peak_tflops'] / 1e12:.0%}" if sizes["peak_tflops"] else "",
        f"{contestant.peak_bytes / 2**30:.1f}",
        f"{contestant.seconds[0] - (workload.window_steps - 1) * step:.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return rate


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.9 * len(results)), layout="constrained")
    for axes, (name, rates) in zip(figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True):
        shown = sorted((rates[each], each) for each in rates if each in ("flax_clm", *PEERS))
        labels, colours = zip(
            *((PEERS.get(each, each), "#aaa" if each in PEERS else "#1f77b4") for _, each in shown), strict=True
        )
        axes.bar_label(axes.barh(labels, [rate for rate, _ in shown], color=colours), fmt="{:,.0f}", padding=3)
        axes.set(xticks=[], xmargin=0.12, title=f"Training tokens a second, {name} workload")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flax_clm"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", help=f"names or patterns, of: {', '.join(WORKLOADS)}")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=["flax_clm", "compiled", "lean"])
    parser.add_argument("--chart", type=Path, help="where to draw the rates")
    parser.add_argument(
        "--start_together", action="store_true", help="quicker on many cores, but slows the first steps"
    )
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare:
        prepare(WORKLOADS[args.workloads[0]], args.prepare)
        return
    names = [name for pattern in args.workloads for name in fnmatch.filter(WORKLOADS, pattern) or [None]]
    if None in names:
        parser.error(f"the workloads are {', '.join(WORKLOADS)}")
    print(HEADER)
    results = {name: compare(name, args.trainers, args.start_together) for name in names}
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
