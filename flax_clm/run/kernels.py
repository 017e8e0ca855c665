"""Which fused kernels a run may use. On an accelerator, each must first agree with its plain form."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from flax.core import FrozenDict

from flax_clm.arguments import TrainingArguments
from flax_clm.data.corpus import Corpus
from flax_clm.distributed import hosts
from flax_clm.evaluation.tasks import Task
from flax_clm.models.decoder import Decoder
from flax_clm.ops.comparison import attention_fault, loss_fault, norm_fault

logger = logging.getLogger(__name__)

_TITLES = {
    "tiled": "tiled attention",
    "splash": "splash attention",
    "flash": "flash attention",
    "cudnn": "cuDNN attention",
    "triton": "Triton attention",
    "norm": "the Triton norm",
    "softmax": "the Triton softmax",
    "loss": "the fused loss",
}


class AttentionUse(NamedTuple):
    is_training: bool
    is_packed: bool
    length: int


def switched_off_by(args: TrainingArguments) -> Mapping[str, str]:
    """The kernels that the flags rule out, each with the reason."""
    if args.kernels == "plain":
        return FrozenDict(dict.fromkeys(_TITLES, "--kernels plain asks for it"))
    return FrozenDict({"cudnn": "cuDNN attention isn't deterministic"} if args.deterministic else {})


def uses_of(train: Corpus | None, validation: Corpus | None, tasks: list[Task]) -> list[AttentionUse]:
    uses = [AttentionUse(True, train.is_packed, train.size)] if train else []
    if validation:
        uses += [AttentionUse(False, part.blocks.is_packed, part.blocks.size) for part in validation.parts]
    return uses + [AttentionUse(False, True, task.packed.row_length) for task in tasks]


def collective_check_kernels(decoder: Decoder, uses: list[AttentionUse]) -> Decoder:
    """`decoder`, without the kernels that fail on any host."""
    if decoder.hardware.is_cpu:
        return decoder
    logger.info("Comparing the fused kernels with their plain forms")
    compared: set[tuple] = set()
    # A kernel that fails may give way to another fused one, which the next round compares.
    while due := {case: compare for case, compare in _comparisons(decoder, uses) if case not in compared}:
        compared.update(due)
        own = [(kernel, compare()) for (kernel, *_), compare in due.items()]
        faults: dict[str, str] = {}
        for host, found in enumerate(hosts.collective_exchange(own)):
            for kernel, fault in found:
                if fault and kernel not in faults:
                    faults[kernel] = f"{_TITLES[kernel]} failed its check"
                    where = f"on host {host} " if hosts.are_several() else ""
                    logger.warning("Doing without %s, since %s%s", _TITLES[kernel], where, fault)
        decoder = decoder.clone(switched_off=FrozenDict({**decoder.switched_off, **faults}))
    return decoder


def _comparisons(decoder: Decoder, uses: list[AttentionUse]) -> Iterator[tuple[tuple, Callable[[], str | None]]]:
    """Each kernel that these uses take, with its options, and a function that says what is wrong with it."""
    config, hardware, dtype = decoder.config, decoder.hardware, decoder.dtype
    # Layers differ in their windows. They may differ in their scales too, but that is only a constant.
    specs = {layer.attention.window: layer.attention for layer in config.layers}.values()
    heads = {"head_dim": config.head_dim, "group": config.heads // config.kv_heads}
    for is_training, is_packed, length in uses:
        kernel, _ = decoder.attention_kernel(is_training, is_packed)
        if kernel == "plain":
            continue
        for spec in specs:
            spec = spec if is_training else dataclasses.replace(spec, dropout=0.0)
            shape: dict = heads | {"length": length, "is_packed": is_packed}
            yield (
                (kernel, spec, length, is_packed),
                functools.partial(attention_fault, kernel, spec, hardware, dtype, **shape),
            )

    if "norm" in decoder.triton_kernels:
        options: dict = {"width": config.width, "has_bias": config.norm == "layer", "rate": config.residual_dropout}
        yield ("norm",), functools.partial(norm_fault, hardware, dtype, **options)
    if any(use.is_training for use in uses) and "loss" not in decoder.switched_off:
        in_triton = "softmax" in decoder.triton_kernels
        options = {"width": config.embedding_width or config.width, "has_bias": config.head_bias}
        options |= {"softcap": config.logit_softcap, "in_triton": in_triton}
        yield ("softmax" if in_triton else "loss",), functools.partial(loss_fault, hardware, dtype, **options)
