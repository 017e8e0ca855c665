"""`--dry_run`: whether a run fits, and how large it is. It reads no weights and leaves the output folder alone."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.resolved import Job, resolve
from flax_clm.data.blocks import as_batch
from flax_clm.data.corpus import ENDLESS
from flax_clm.data.loader import BatchOrder
from flax_clm.data.preparation import default_block_size
from flax_clm.distributed import hosts
from flax_clm.distributed.hardware import GIB, Hardware, hardware_named
from flax_clm.distributed.sharding import Parallelism
from flax_clm.errors import explain_step_failure
from flax_clm.models.decoder import Decoder
from flax_clm.models.lora import Lora
from flax_clm.optimizer import create_optimizer
from flax_clm.reporting.flops import flops_per_token
from flax_clm.run.describing import log_model
from flax_clm.run.inputs import Inputs, LeadersInputs, load_inputs
from flax_clm.run.model_choice import Earlier
from flax_clm.run.plan import schedule_of, steps_of
from flax_clm.run.startup import collective_start
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState, state_shapes

logger = logging.getLogger(__name__)

_GPU_SHARE, _OLDER_GPU_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"

Flags = dict[str, Any]


@dataclass(frozen=True)
class DryRun:
    hardware: Hardware
    steps: int | None  # this and the next two are None without data or --max_steps
    tokens: int | None  # padding included
    flops: float | None
    state_bytes: int  # this and the next two are for one device
    needed_bytes: float  # infinite if the compiler gave up for lack of memory
    device_bytes: int
    remedy: str | None  # flags under which the same batches fit, if they don't as it is
    advice: str | None  # what else it would take if there are no such flags, or what else they change

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.device_bytes

    def __str__(self) -> str:
        lines = [f"Compiled for: {self.hardware}"]
        if self.steps is not None:
            lines += [f"Steps: {self.steps:,}", f"Tokens: {self.tokens:,}", f"FLOPs: {self.flops:.3g}"]
        needed = f"{_gib(self.needed_bytes)}" if math.isfinite(self.needed_bytes) else f"over {_gib(self.device_bytes)}"
        lines.append(
            f"Memory per device: {needed} GiB of {_gib(self.device_bytes)} GiB, "
            f"with {_gib(self.state_bytes)} GiB for weights and optimizer state"
        )
        if self.hardware.is_cpu:
            lines.append("That figure holds only for a CPU. For a TPU or a GPU, pass --hardware, as in v5e-8 or h100.")
        elif self.hardware.platform == "gpu":
            share = f"{self.device_bytes / GIB / self.hardware.memory_gib:.0%} of the GPU's memory"
            lines.append(f"JAX takes {share}. {_GPU_SHARE}=0.9 in the environment makes that 90%.")
        if self.remedy:
            lines += [f"It doesn't fit. It would with {self.remedy}", *filter(None, [self.advice])]
        else:
            lines.append("It fits." if self.fits else f"It doesn't fit. {self.advice}")
        return "\n".join(lines)


def _gib(size: float) -> str:
    return f"{size / GIB:.3g}" if size < 999 * GIB else f"{size / GIB:.0f}"


@dataclass(frozen=True)
class AbstractStep:
    """A training step, from shapes alone."""

    args: TrainingArguments
    decoder: Decoder
    lora: Lora | None
    block_size: int
    is_packed: bool
    devices: tuple[Any, ...] = ()  # to compile for, in place of those that JAX runs on

    def with_flags(self, flags: Flags) -> "AbstractStep":
        return dataclasses.replace(self, args=dataclasses.replace(self.args, **flags))

    def order(self, blocks: int = ENDLESS) -> BatchOrder:
        return BatchOrder.for_run(self.args, blocks, self.block_size, self.decoder.hardware.count, shuffle=False)

    @functools.cached_property
    def state(self) -> TrainState:
        decoder = self.decoder.clone(gradient_checkpointing=self.args.gradient_checkpointing)
        optimizer = create_optimizer(self.args, schedule_of(vars(self.args), 1000), decoder.dtype)
        sharding_of = Parallelism(self.args.fsdp, self.devices).sharding
        shapes = state_shapes(decoder, optimizer, self.lora)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)), shapes)

    @property
    def least_bytes(self) -> int:
        """The bytes of the state and the gradients, which no smaller batch or block reduces."""
        return _bytes_on_a_device([self.state, self.state.params])

    def trace(self) -> jax.stages.Traced:
        parallelism, order = Parallelism(self.args.fsdp, self.devices), self.order()
        rows = order.rows_per_device(self.decoder.hardware.count)
        names = as_batch([], self.block_size, self.is_packed)
        batch = dict.fromkeys(names, parallelism.batch_like(order.micro_batches, rows, self.block_size))
        return parallelism.trace(functools.partial(train_step, reduce_loss=self.args.reduce_loss), self.state, batch)

    def compile(self) -> jax.stages.Compiled:
        # With no GPU to time candidates on, XLA would take an untuned Triton product where a real run takes cuBLAS.
        is_absent_gpu = self.devices and self.decoder.hardware.platform == "gpu"
        return self.trace().lower().compile({"xla_gpu_enable_triton_gemm": False} if is_absent_gpu else None)

    def needed_bytes(self) -> float:
        names = ("per_device_train_batch_size", "fsdp", "gradient_checkpointing")
        logger.info("Compiling the step with %s", _spelt({name: getattr(self.args, name) for name in names}))
        with explain_step_failure(Exception):
            try:
                return program_bytes(self.compile())
            except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what won't fit
                if "RESOURCE_EXHAUSTED" not in str(error) or "memory space vmem" in str(error):
                    raise
                return math.inf


def _bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def program_bytes(compiled: jax.stages.Compiled) -> int:
    """What one device needs to run it, with its arguments."""
    sizes: Any = compiled.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes


def _spelt(flags: Flags) -> str:
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items() if value)


class _Found(NamedTuple):
    inputs: LeadersInputs


def dry_run(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> DryRun:
    """Any data is tokenised, since it sets the number of steps and whether examples are packed."""
    resolved = resolve(Job.DRY_RUN, model_args, data_args, args)

    def find(_: contextlib.ExitStack) -> _Found:
        inputs = load_inputs(resolved, Earlier.named_by(resolved))
        log_model(inputs)
        return _Found(inputs)

    with contextlib.ExitStack() as stack:
        devices: tuple = ()
        if args.hardware:  # first, so that a missing extra is known before any long work
            from flax_clm.distributed.compilers import absent_devices

            devices = stack.enter_context(absent_devices(hardware_named(args.hardware)))
        started = stack.enter_context(collective_start(resolved, find))
        return hosts.collective_on_each(started.interrupts.interruptible(lambda: _size_up(started.inputs, devices)))


def _size_up(inputs: Inputs, devices: tuple) -> DryRun:
    args, data, decoder, corpus = inputs.args.training, inputs.args.data, inputs.model.decoder, inputs.train
    block_size = corpus.size if corpus else data.block_size or default_block_size(decoder.config.max_positions)
    is_packed = corpus.is_packed if corpus else data.isolate_documents
    step = AbstractStep(args, decoder, inputs.lora, block_size, is_packed, devices)

    steps = tokens = flops = None
    if corpus or args.max_steps > 0:
        order = step.order(corpus.epoch_blocks if corpus else ENDLESS)
        steps = steps_of(args, order)
        ramp = range(1, min(order.rampup_steps, steps) + 1)
        tokens = (sum(map(order.size_at, ramp)) + (steps - len(ramp)) * order.batch_size) * block_size
        adapted = inputs.lora.parameter_count if inputs.lora else 0
        flops = tokens * flops_per_token(decoder.config, block_size, adapted=adapted)

    available, needed = device_bytes(decoder.hardware, is_present=not devices), step.needed_bytes()
    remedy, advice = _remedy(step, available) if needed > available else (None, None)
    return DryRun(
        decoder.hardware, steps, tokens, flops, _bytes_on_a_device(step.state), needed, available, remedy, advice
    )


def device_bytes(hardware: Hardware, is_present: bool) -> int:
    """What JAX may use of one device. CPU devices share the host's memory."""
    if hardware.is_cpu:
        return int(hardware.memory_gib * GIB / jax.local_device_count())
    if is_present and (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return limit
    share = os.environ.get(_GPU_SHARE) or os.environ.get(_OLDER_GPU_SHARE) or 0.75
    return int(hardware.memory_gib * GIB * (float(share) if hardware.platform == "gpu" else 1))


def _remedy(step: AbstractStep, available: int) -> tuple[str | None, str | None]:
    """Flags under which the same batches fit, as compiled; or else what it would take."""

    def fits(flags: Flags) -> bool:
        leaner = step.with_flags(flags)
        return leaner.least_bytes <= available and leaner.needed_bytes() <= available

    # By bisection, since each try is a compilation.
    candidates = list(_leaner_flags(step.args, step.decoder.hardware.count))
    first = bisect.bisect_left(candidates, True, key=fits)
    if first < len(candidates):
        alters_ramp = step.args.batch_size_rampup_steps and "per_device_train_batch_size" in candidates[first]
        advice = "Smaller micro-batches make the ramp-up's steps finer." if alters_ramp else None
        return _spelt(candidates[first]), advice
    return None, _advice(step.with_flags(candidates[-1] if candidates else {}), available)


def _advice(leanest: AbstractStep, available: int) -> str:
    least, ways = leanest.least_bytes, []
    if least <= available:
        cause = "Even one row at a time, with --gradient_checkpointing, is too much"
        ways.append("a shorter --block_size")
    else:
        cause = f"The weights, gradients and optimizer state alone take {_gib(least)} GiB a device"
    enough = 2 ** math.ceil(math.log2(leanest.decoder.hardware.count * max(least / available, 2)))
    ways.append(f"at least {enough} such devices with --fsdp")

    if not leanest.lora:
        sharding = " with --fsdp" if leanest.args.fsdp else ""
        if leanest.with_flags({"optim": "adafactor"}).least_bytes < min(least, available):
            ways.append(f"--optim adafactor{sharding}")
        if _bytes_on_a_device(leanest.state.params) < available:
            ways.append(f"adapters in place of full training (--lora_rank){sharding}")
    return f"{cause}. Try {', or '.join(ways)}."


def _leaner_flags(args: TrainingArguments, devices: int) -> Iterator[Flags]:
    """Ever more flags, none of which changes the batches, with those that cost least speed first."""
    flags: Flags = {}
    if devices > 1 and not args.fsdp:
        flags = {"fsdp": True}
        yield flags
    rows = args.per_device_train_batch_size
    while rows > 1:
        # A divisor, so that the micro-batches add up to the same batch whichever flag sets its size.
        rows = max(each for each in range(1, rows) if rows % each == 0)
        flags = flags | {"per_device_train_batch_size": rows}
        if not (args.total_train_batch_size or args.total_train_batch_tokens):
            factor = args.per_device_train_batch_size // rows
            flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps * factor
        yield flags
    if not args.gradient_checkpointing:
        yield flags | {"gradient_checkpointing": True}
