"""Trainers in processes of their own that take turns on one device, so that a noisy machine slows all of them alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainers import TRAINERS
from workloads import WORKLOADS

_MARK = "window ended: "

# Peers that need other packages get them in a folder of their own: the installations, and the environment.
_ENVIRONMENTS = {
    "predecessor": ([["transformers==4.57.6", "scipy"]], {"USE_TORCH": "0"}),
    # keras-hub asks for TensorFlow, which only its tokenizers use.
    "keras": (
        [["keras==3.15.*", "kagglehub", "kagglesdk==0.1.28"], ["--no-deps", "keras-hub==0.32.0"]],
        {"KERAS_BACKEND": "jax"},
    ),
}


def shared_environment() -> dict[str, str]:
    # Several processes share the GPU, so JAX must not take most of its memory at the start.
    defaults = {"CUDA_VISIBLE_DEVICES": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return defaults | dict(os.environ) | {"TRANSFORMERS_VERBOSITY": "error"}


def _environment(trainer: str, folder: str) -> dict[str, str]:
    environment = shared_environment() | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{trainer}"}
    if trainer not in _ENVIRONMENTS:
        return environment
    installations, variables = _ENVIRONMENTS[trainer]
    packages = Path(tempfile.gettempdir(), "flax_clm-benchmarks", f"{trainer}-{sys.version_info.minor}")
    if not packages.exists():
        for names in installations:
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", packages, *names], check=True)
    return environment | variables | {"PYTHONPATH": str(packages)}


class Contestant:
    """It starts at once, trains a first window, and then one more at each `take_turn`."""

    def __init__(self, workload: str, trainer: str, folder: str) -> None:
        self.trainer, self.peak_bytes = trainer, 0
        self.seconds: list[float] = []  # of each window. The first is counted from the start of the process
        environment = _environment(trainer, folder)
        command = [sys.executable, __file__, workload, trainer, folder, str(time.time())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def wait(self) -> None:
        for line in map(bytes.decode, self._process.stdout):
            if line.startswith(_MARK):
                seconds, self.peak_bytes = json.loads(line.removeprefix(_MARK))
                self.seconds.append(seconds)
                return
        raise RuntimeError(f"{self.trainer} failed: see its error above.")

    def take_turn(self) -> None:
        os.write(self._process.stdin.fileno(), b"\n")
        self.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _train(workload: str, trainer: str, folder: str, started_at: float) -> None:
    def end_window(peak_bytes: int) -> None:
        nonlocal started_at
        print(_MARK + json.dumps([time.time() - started_at, peak_bytes]), flush=True)
        if not sys.stdin.readline():
            os._exit(1)  # the benchmark is gone
        started_at = time.time()

    TRAINERS[trainer](WORKLOADS[workload], Path(folder), end_window)


if __name__ == "__main__":
    _train(*sys.argv[1:4], float(sys.argv[4]))
