"""`flax-clm check`: whether training works on this machine, as a report that can be pasted into a bug report."""

import dataclasses
import functools
import importlib.metadata
import logging
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.resolved import Job, resolve
from flax_clm.distributed import hosts
from flax_clm.distributed.hardware import Hardware
from flax_clm.distributed.sharding import local_hardware
from flax_clm.errors import one_line
from flax_clm.loop import train
from flax_clm.ops import gpu
from flax_clm.ops.attention import AttentionSpec, choose_kernel
from flax_clm.ops.comparison import attention_fault, loss_fault, norm_fault
from flax_clm.reporting.records import Record
from flax_clm.run.startup import collective_join

_PACKAGES = re.compile(
    r"flax.clm|jax|jaxlib|flax|optax|transformers|libtpu|(jax.)?triton|jax.cuda\d+.plugin|nvidia.(cudnn|nccl).cu\d+"
)
_VARIABLES = ("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "XLA_CLIENT_MEM_FRACTION")
_STEPS, _STOP_STEP, _ROWS = 24, 8, 8
_ROUNDING = 0.02  # how far the losses of two runs may differ, where their sums are taken in another order


class Finding(NamedTuple):
    subject: str
    text: str
    has_failed: bool = False

    def __str__(self) -> str:
        return f"{'FAILED' if self.has_failed else 'ok':8}{self.subject}: {self.text}"


class _AttentionCase(NamedTuple):
    title: str
    options: dict[str, Any]
    dtype: str = "auto"
    head_dim: int = 64
    group: int = 1
    is_packed: bool = False


_ATTENTION_CASES = [
    _AttentionCase("causal", {}),
    _AttentionCase("window, grouped heads of 128", {"window": 200}, head_dim=128, group=2),
    _AttentionCase("packed examples", {}, is_packed=True),
    _AttentionCase("dropout", {"dropout": 0.1}),
    _AttentionCase("ALiBi, packed examples", {"alibi": True}, is_packed=True),
    _AttentionCase("soft cap, heads of 256", {"softcap": 50.0}, head_dim=256),
    _AttentionCase("float32", {}, dtype="float32"),
    _AttentionCase("float16", {}, dtype="float16"),
]


def check(**joining: Any) -> bool:
    """Print the report, and return whether all is well. `joining` has the flags that join several hosts."""
    logger = logging.getLogger("flax_clm")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory(prefix="flax_clm-check-") as folder:
            args = TrainingArguments(output_dir=folder, **joining)
            with collective_join(resolve(Job.TRAIN, ModelArguments(), DataTrainingArguments(), args)):
                hardware = local_hardware()
            return _collective_report(hardware, args)
    finally:
        logger.setLevel(level)


def _collective_report(hardware: Hardware, args: TrainingArguments) -> bool:
    def show(line: object) -> None:
        if hosts.is_leader():
            print(line, flush=True)

    started_at, failures = time.monotonic(), 0
    show("\n".join(_machine(hardware)) + "\n")
    for findings in (kernel_findings(hardware), _collective_training_findings(hardware, args)):
        for own in findings:
            finding = max(hosts.collective_exchange(own), key=lambda each: each.has_failed)
            failures += finding.has_failed
            show(finding)
    verdict = f"{failures} of the checks failed" if failures else "All checks passed"
    show(f"\n{verdict}, in {time.monotonic() - started_at:.0f} s.")
    return not failures


def _machine(hardware: Hardware) -> list[str]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {version}" for name, version in sorted(installed.items()) if _PACKAGES.fullmatch(name)]
    device = jax.local_devices()[0]
    lines = [
        f"Devices: {hardware.count} x {device.device_kind} with {hardware.memory_gib:.3g} GiB",
        f"Hosts: {jax.process_count()}",
        f"Backend: {' '.join(device.client.platform_version.split())}",
        f"System: {platform.system()} {platform.machine()}, Python {platform.python_version()}",
        f"Versions: {', '.join(versions)}",
        *(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ),
    ]
    if hardware.is_cpu:
        lines.append("JAX sees no TPU or GPU. If this machine has one, install flax_clm with its tpu or cuda extra.")
    return lines


def kernel_findings(hardware: Hardware) -> Iterator[Finding]:
    """Each fused kernel that this hardware can be given, beside its plain form, forward and backward."""
    for case in _ATTENTION_CASES:
        spec = AttentionSpec(case.head_dim**-0.5, **case.options)
        dtype = np.dtype(hardware.compute_dtype(case.dtype))
        kernel, reason = choose_kernel(spec, dtype, case.head_dim, case.is_packed, hardware, {})
        subject = f"{kernel} attention ({case.title})"
        if kernel == "plain":
            yield Finding(subject, f"nothing to compare, since {reason}")
            continue
        shape = {"head_dim": case.head_dim, "group": case.group, "length": 640 if hardware.is_cpu else 1024}
        fault = functools.partial(attention_fault, kernel, spec, hardware, dtype, **shape, is_packed=case.is_packed)
        yield _comparison(subject, fault)
    dtype = np.dtype(hardware.compute_dtype("auto"))
    yield _comparison("fused loss", lambda: loss_fault(hardware, dtype, width=256, has_bias=True, softcap=None))
    if gpu.usable(hardware, dtype, {}):
        sizes: Any = {"width": 768, "has_bias": True}
        for title, softcap in {"Triton softmax": None, "Triton softmax (soft cap)": 30.0}.items():
            fault = functools.partial(loss_fault, hardware, dtype, **sizes, softcap=softcap, in_triton=True)
            yield _comparison(title, fault)
        yield _comparison("Triton norm", lambda: norm_fault(hardware, dtype, **sizes, rate=0.1))


def _comparison(subject: str, find_fault: Callable[[], str | None]) -> Finding:
    try:
        fault = find_fault()
    except Exception as error:  # even the plain form fails
        fault = _described(error)
    return Finding(subject, fault or "agrees with the plain form", bool(fault))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error, 600)}"


def _collective_training_findings(hardware: Hardware, args: TrainingArguments) -> Iterator[Finding]:
    try:
        yield from _collective_train_and_resume(hardware, args)
    except Exception as error:  # whatever it is belongs in the report
        yield Finding("training", _described(error), True)


def _collective_train_and_resume(hardware: Hardware, args: TrainingArguments) -> Iterator[Finding]:
    # Large enough to keep the device busy, and small enough to compile and save in seconds.
    width, layers, block_size = (128, 2, 128) if hardware.is_cpu else (1024, 4, 1024)
    shape = f"hidden_size={width},intermediate_size={3 * width},num_hidden_layers={layers},num_attention_heads=8"
    model_args = ModelArguments(model_type="llama", config_overrides=f"{shape},vocab_size={4 * width}")
    folder = Path(args.output_dir)
    np.save(folder / "blocks.npy", _learnable_blocks(16 * _ROWS, block_size, 4 * width))
    data_args = DataTrainingArguments(train_file=str(folder / "blocks.npy"))
    peak = hardware.peak_tflops or max(hosts.collective_exchange(measured_tflops(hardware)))
    args = dataclasses.replace(
        args,
        per_device_train_batch_size=_ROWS,
        max_steps=_STEPS,
        learning_rate=0.5 / width,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        peak_tflops=peak,
    )

    def run(name: str, **flags: Any) -> list[Record]:
        result = train(model_args, data_args, dataclasses.replace(args, output_dir=str(folder / name), **flags))
        if result.interrupted:
            raise KeyboardInterrupt
        return result.history

    unbroken = run("unbroken")
    first, last = unbroken[0]["train_loss"], unbroken[-1]["train_loss"]
    yield Finding("training", f"the loss goes from {first:.3f} to {last:.3f} in {_STEPS} steps", not last < first - 0.5)
    yield _speed(unbroken[_STEPS // 2 :], hardware, f"a Llama of width {width} at {_ROWS} x {block_size} a device")

    for fsdp in (False, True) if hardware.count > 1 else (False,):
        name = "with --fsdp" if fsdp else "data-parallel"
        run(name, fsdp=fsdp, stop_steps=_STOP_STEP)
        pairs = zip(run(name, fsdp=fsdp), unbroken, strict=True)
        gap = max(abs(resumed["train_loss"] - wanted["train_loss"]) for resumed, wanted in pairs)
        allowed = 0 if hardware.is_cpu and not fsdp else _ROUNDING
        text = f"losses within {gap:.2g} of the unbroken run's" if gap else "the same losses as the unbroken run"
        yield Finding(f"stopping and resuming, {name}", text, not gap <= allowed)


def _learnable_blocks(count: int, size: int, vocab_size: int) -> np.ndarray:
    """Each token is one or two more than the token before, within an eighth of the vocabulary."""
    return np.random.default_rng(0).integers(1, 3, (count, size)).cumsum(axis=1) % (vocab_size // 8)


def _speed(records: list[Record], hardware: Hardware, workload: str) -> Finding:
    rate, mfu = (statistics.median(each[name] for each in records) for name in ("train_tokens_per_second", "train_mfu"))
    of_what = "" if hardware.peak_tflops else " of a large product's rate"
    return Finding("speed", f"{rate:,.0f} tokens/s, MFU {mfu:.0%}{of_what}, for {workload}")


def measured_tflops(hardware: Hardware) -> float:
    """What a large product reaches on one device. It stands in for a peak that isn't known."""
    size = 2048 if hardware.is_cpu else 8192
    square, product = jax.numpy.ones((size, size), hardware.compute_dtype("auto")), jax.jit(lambda x: x @ x)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        product(square).block_until_ready()
        seconds.append(time.perf_counter() - start)
    sharing = jax.local_device_count() if hardware.is_cpu else 1  # CPU devices share the cores
    return 2 * size**3 / min(seconds) / 1e12 / sharing
