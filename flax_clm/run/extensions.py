"""What a researcher may pass to `train()` in place of the defaults: an objective, an optimizer, and what to train."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import xxhash
from jax.extend import core

from flax_clm.arguments.resolved import RunArguments
from flax_clm.errors import ArgumentError
from flax_clm.formats.files import json_checksum
from flax_clm.models.config import DecoderConfig
from flax_clm.models.conversion import tensor_table
from flax_clm.models.decoder import Decoder
from flax_clm.models.fresh import param_shapes
from flax_clm.models.weights import Path, Role, spec_of
from flax_clm.objectives import BoundModel, MicroBatch, Objective, language_modelling
from flax_clm.optimizer import create_optimizer, raw_keys, with_clipping

_OPTIMIZER_FLAGS = ("optim", "adafactor", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SCHEDULE_FLAGS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "final_lr_ratio")
_UNSUPPORTED_STATES = {
    optax.MultiStepsState: "optax.MultiSteps would slow the schedule down. Use --gradient_accumulation_steps.",
    optax.contrib.ScheduleFreeState: "A schedule-free optimizer trains other weights than those to evaluate and "
    "publish, so train() would save the wrong ones. Use it in a loop of your own.",
}


class Weight(NamedTuple):
    """What `trainable` is asked about."""

    name: str  # as in model.safetensors
    role: Role
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Extensions:
    objective: Objective = language_modelling
    optimizer: optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation] | None = None
    trainable: Callable[[Weight], bool] | None = None

    def __post_init__(self) -> None:
        if not (self.follows_schedule or hasattr(self.optimizer, "update")):
            raise ArgumentError("optimizer= takes an optax transformation, or a function that makes one.")

    @property
    def follows_schedule(self) -> bool:
        """Whether the learning rate is the one that the flags give."""
        return self.optimizer is None or callable(self.optimizer)

    def refuse_idle_flags(self, args: RunArguments) -> None:
        if self.trainable and args.model.lora_rank:
            raise ArgumentError("--lora_rank already says which weights are trained. Drop it, or trainable=.")
        given = args.training.changed() if self.optimizer else []
        for name in given:
            if name in _OPTIMIZER_FLAGS:
                raise ArgumentError(f"optimizer= takes the place of --{name}. Drop the flag.")
            if name in _SCHEDULE_FLAGS and not self.follows_schedule:
                raise ArgumentError(
                    f"This optimizer has a rate of its own, so --{name} would do nothing. "
                    "Drop the flag, or pass a function of the schedule, as in optimizer=optax.lion."
                )

    def create_optimizer(
        self, args: RunArguments, schedule: optax.Schedule, dtype: Any
    ) -> optax.GradientTransformation:
        if self.optimizer is None:
            return create_optimizer(args.training, schedule, dtype)
        own = self.optimizer(schedule) if callable(self.optimizer) else self.optimizer
        return with_clipping(own, args.training.max_grad_norm)

    def frozen_paths(self, config: DecoderConfig) -> frozenset[Path]:
        if self.trainable is None:
            return frozenset()
        table = tensor_table(config, "torch")
        frozen = [name for name in table if not self.trainable(Weight(name, *spec_of(table[name].sources[0])))]
        if len(frozen) == len(table):
            raise ArgumentError(
                f"trainable= chose none of the weights, whose names are like {frozen[len(frozen) // 2]}."
            )
        return frozenset(path for name in frozen for path in table[name].sources)

    def settings(self, config: DecoderConfig, block_size: int, is_packed: bool) -> dict[str, Any]:
        """A function is known by the program that JAX traces from it, so an edit to its body or a constant counts."""
        settings: dict[str, Any] = {}
        if self.objective is not language_modelling:
            settings["objective"] = _program_checksum(self._objective_on_shapes(config, block_size, is_packed))
        if self.optimizer is not None:
            settings["optimizer"] = _program_checksum(_optimizer_on_shapes(self.optimizer, config))
        if frozen := self.frozen_paths(config):
            names = [name for name, tensor in tensor_table(config, "torch").items() if tensor.sources[0] in frozen]
            settings["trainable"] = json_checksum(sorted(names))
        return settings

    def _objective_on_shapes(self, config: DecoderConfig, block_size: int, is_packed: bool) -> Any:
        """Trace the objective with a default decoder, so that the program is the same on any hardware."""
        ids: Any = jax.ShapeDtypeStruct((2, block_size), np.int32)
        bound = functools.partial(BoundModel, Decoder(config))
        traced, results = jax.make_jaxpr(
            lambda weights, *rest: self.objective(bound(weights), *rest), return_shape=True
        )(param_shapes(config), MicroBatch(ids, ids, ids if is_packed else None), np.zeros(2, np.uint32))
        is_triple = isinstance(results, tuple) and len(results) == 3 and isinstance(results[2], dict)
        if not (is_triple and all(getattr(each, "shape", None) == () for each in (*results[:2], *results[2].values()))):
            raise ArgumentError(
                "An objective must return a summed loss, a count and a dict of summed metrics: all scalars."
            )
        return traced


def _optimizer_on_shapes(optimizer: Any, config: DecoderConfig) -> Any:
    """Trace one update, and refuse an optimizer with which the run's records or its model would be wrong."""
    steps_asked_for = []

    def schedule(step: Any) -> Any:
        steps_asked_for.append(step)
        return 1.0 / (1 + step)

    own = optimizer(schedule) if callable(optimizer) else optimizer
    trace = jax.make_jaxpr(lambda weights: own.update(weights, own.init(weights), weights), return_shape=True)
    traced, (_, state) = trace(param_shapes(config))
    if callable(optimizer) and not steps_asked_for:
        raise ArgumentError("This optimizer= ignores the schedule that it is given. Pass the transformation itself.")
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _UNSUPPORTED_STATES):
        if reason := _UNSUPPORTED_STATES.get(type(node)):
            raise ArgumentError(reason)
    return traced


def _program_checksum(traced: Any) -> str:
    text = re.sub(r"0x[0-9a-f]+| at \S+:\d+", "", str(traced))  # without addresses and places in the source
    checksum = xxhash.xxh3_128(text.encode())
    for constant in _constants(traced):
        checksum.update(np.asarray(raw_keys(constant)).tobytes())
    return checksum.hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    """The arrays that a jaxpr closes over, such as a teacher's weights, also inside the functions that it calls."""
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (each.val for each in equation.invars if isinstance(each, core.Literal))
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _constants(inner)
