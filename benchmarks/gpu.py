"""All that needs a GPU, within ten minutes: the kernels and their gradients, then the speed beside compiled PyTorch.

    python benchmarks/gpu.py

It needs the cuda extra and a CUDA build of PyTorch, and downloads nothing. The most wanted rows come first. Whatever
the time doesn't allow is stopped, and the command for it is printed. It exits with 1 if anything failed.
"""

import argparse
import signal
import subprocess
import sys

from throughput import HEADER, compare

# Each workload, and the quickest compiled PyTorch for it.
ROWS = {"gpt2": "lean", "gpt_neo": "compiled", "gpt2-dropout": "lean", "llama": "compiled"}


def check_kernels() -> bool:
    from flax_clm.commands.check import kernel_findings
    from flax_clm.distributed.sharding import local_hardware

    print(f"Kernels on {local_hardware()}")
    has_failed = False
    for finding in kernel_findings(local_hardware()):
        print(finding, flush=True)
        has_failed |= finding.has_failed
    return has_failed


def _time_is_up(*_: object) -> None:
    raise TimeoutError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it stops")
    parser.add_argument("--rows", nargs="+", metavar="WORKLOAD=PEER", help="in place of the usual ones")
    parser.add_argument("--only_kernels", action="store_true")
    args = parser.parse_args()
    if args.only_kernels:
        return check_kernels()
    rows = dict(each.split("=") for each in args.rows) if args.rows else dict(ROWS)
    signal.signal(signal.SIGALRM, _time_is_up)
    signal.alarm(round(60 * args.minutes))

    has_failed = False
    try:
        has_failed = subprocess.run([sys.executable, __file__, "--only_kernels"]).returncode != 0
        print(f"\n{HEADER}", flush=True)
        for name, peer in list(rows.items()):
            try:
                compare(name, ["flax_clm", peer], start_together=True)
            except (RuntimeError, subprocess.CalledProcessError) as error:
                print(f"| {name} | {error} |", flush=True)
                has_failed = True
            del rows[name]
    except TimeoutError:
        print(f"\nOut of time. For the rest: python benchmarks/gpu.py --rows {' '.join(map('='.join, rows.items()))}")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
