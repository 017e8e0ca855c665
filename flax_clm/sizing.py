"""`--dry_run`: whether a run fits, and how large it is, without allocating the model or writing to its folder."""

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from flax_clm import hosts
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.data.blocks import as_batch
from flax_clm.output_dir import OutputDir
from flax_clm.parallel import Parallelism
from flax_clm.plan import Plan, batch_shape
from flax_clm.reporting.flops import flops_per_token
from flax_clm.run import Run
from flax_clm.startup import Shared, joined, share_inputs, state_template
from flax_clm.steps import train_step


@dataclass(frozen=True)
class DryRun:
    steps: int
    tokens: int  # padding included
    flops: float
    state_bytes: int  # this and the next two are for one device
    needed_bytes: float  # infinite if the compiler gave up for lack of memory
    device_bytes: int
    remedy: str | None  # flags under which it fits, if it doesn't as it is

    def __str__(self) -> str:
        needed, state, available = (
            f"{size / 2**30:.3g}" for size in (self.needed_bytes, self.state_bytes, self.device_bytes)
        )
        verdict = "It fits." if self.needed_bytes <= self.device_bytes else "It doesn't fit."
        if self.needed_bytes > self.device_bytes:
            verdict += (
                f" It would with {self.remedy}" if self.remedy else " It needs more devices or a shorter --block_size."
            )
        return (
            f"Steps: {self.steps:,}\nTokens: {self.tokens:,}\nFLOPs: {self.flops:.3g}\n"
            f"Memory per device: {needed} GiB of {available} GiB, "
            f"with {state} GiB for weights and optimizer state\n{verdict}"
        )


def dry_run(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> DryRun:
    """The data is tokenised, since it sets the number of steps."""
    args = dataclasses.replace(args, do_train=True, dry_run=True)
    with joined(model_args, data_args, args) as interrupts:
        run = hosts.on_leader(
            interrupts.cut_short(lambda: Run(model_args, data_args, args, OutputDir(args.output_dir)))
        )
        plan = hosts.from_leader(lambda: run.plan)
        shared = share_inputs(lambda: run.inputs, interrupts, model_args, data_args, args)
        return hosts.on_each(interrupts.cut_short(lambda: _size_up(shared, plan)))


def _size_up(shared: Shared, plan: Plan) -> DryRun:
    assert shared.train is not None
    available, block_size = device_bytes(), shared.train.size
    state, needed = _memory(shared, plan, plan.args)
    leaner = _leaner_flags(plan.args) if needed > available else ()
    fitting = (flags for flags in leaner if _memory(shared, plan, _with(plan.args, flags))[1] <= available)
    spelt = (f"--{name}" if value is True else f"--{name} {value}" for name, value in next(fitting, {}).items())
    ramp = range(1, min(plan.order.rampup_steps, plan.total_steps) + 1)
    tokens = (sum(map(plan.order.size_at, ramp)) + (plan.total_steps - len(ramp)) * plan.order.batch_size) * block_size
    adapted = shared.lora.parameter_count if shared.lora else 0
    flops = tokens * flops_per_token(shared.model.decoder.config, block_size, adapted=adapted)
    return DryRun(plan.total_steps, tokens, flops, state, needed, available, " ".join(spelt) or None)


def device_bytes() -> int:
    """CPU devices share the host's memory."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", host)


def _with(args: TrainingArguments, flags: dict) -> TrainingArguments:
    return dataclasses.replace(args, **flags)


def _leaner_flags(args: TrainingArguments) -> Iterator[dict]:
    """Ever more flags, none of which changes the batches, with those that cost least speed first."""
    flags: dict = {}
    if jax.device_count() > 1 and not args.fsdp:
        yield (flags := flags | {"fsdp": True})
    total, _, rows = batch_shape(args)
    while rows > 1:
        rows = math.ceil(rows / 2)
        unset = {"gradient_accumulation_steps": 1} if args.gradient_accumulation_steps > 1 else {}
        yield (flags := flags | {"per_device_train_batch_size": rows, "total_train_batch_size": total} | unset)
    if not args.gradient_checkpointing:
        yield flags | {"gradient_checkpointing": True}


def _memory(shared: Shared, plan: Plan, args: TrainingArguments) -> tuple[int, float]:
    """The bytes on one device of the state, and of the whole step as the compiler lays it out."""
    model, corpus = shared.model, shared.train
    assert corpus is not None
    layout, decoder = Parallelism(args.fsdp), model.decoder.clone(gradient_checkpointing=args.gradient_checkpointing)
    template = state_template(dataclasses.replace(model, decoder=decoder), shared.lora, plan)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(x)), template)
    state_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state))
    names = as_batch([], corpus.size, corpus.is_packed)
    batch = dict.fromkeys(names, layout.batch_like(*batch_shape(args)[1:], corpus.size))
    try:
        sizes = layout.memory_analysis(train_step, state, batch)
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what won't fit
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return state_bytes, math.inf
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return state_bytes, kept + sizes.temp_size_in_bytes
