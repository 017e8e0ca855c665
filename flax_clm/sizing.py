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
from flax_clm.data.corpus import Corpus
from flax_clm.models.config import DecoderConfig
from flax_clm.output_dir import OutputDir
from flax_clm.parallel import Parallelism
from flax_clm.plan import Plan, batch_shape
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.run import Run
from flax_clm.startup import joined, share_inputs, state_template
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
        assert shared.train is not None
        corpus = shared.train
        return hosts.on_each(interrupts.cut_short(lambda: _size_up(shared.model, plan, corpus)))


def _size_up(model: PretrainedModel, plan: Plan, corpus: Corpus) -> DryRun:
    available, block_size = device_bytes(), corpus.size
    state, needed = _memory(model, plan, plan.args, corpus)
    leaner = _leaner_flags(plan.args) if needed > available else ()
    fitting = (flags for flags in leaner if _memory(model, plan, _with(plan.args, flags), corpus)[1] <= available)
    spelt = (f"--{name}" if value is True else f"--{name} {value}" for name, value in next(fitting, {}).items())
    tokens = plan.total_steps * plan.order.batch_size * block_size
    flops = tokens * flops_per_token(model.decoder.config, block_size)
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


def _memory(model: PretrainedModel, plan: Plan, args: TrainingArguments, corpus: Corpus) -> tuple[int, float]:
    """The bytes on one device of the state, and of the whole step as the compiler lays it out."""
    layout, decoder = Parallelism(args.fsdp), model.decoder.clone(gradient_checkpointing=args.gradient_checkpointing)
    template = state_template(dataclasses.replace(model, decoder=decoder), plan)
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


def flops_per_token(config: DecoderConfig, block_size: int) -> int:
    """Of the matrix products, forward and backward. As is usual, it counts masked scores but no recomputation."""
    projections = 2 * config.width * config.head_dim * (config.heads + config.kv_heads)
    mlp = (3 if config.gated_mlp else 2) * config.width * config.mlp_width
    keys = sum(min(layer.attention.window or block_size, block_size) for layer in config.layers)
    head = config.vocab_size * (config.embedding_width or config.width)
    return 6 * (len(config.layers) * (projections + mlp) + 2 * keys * config.heads * config.head_dim + head)
