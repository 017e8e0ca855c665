"""What a run will do at each step. The leader works it out, and every host follows it."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import optax

from flax_clm.arguments import TrainingArguments
from flax_clm.data.loader import BatchOrder, Position
from flax_clm.optimizer import create_learning_rate_fn


def batch_shape(args: TrainingArguments) -> tuple[int, int, int]:
    """The rows in an update, its micro-batches, and each device's rows in one. Rows left over are padding."""
    devices, rows = jax.device_count(), args.per_device_train_batch_size
    if args.total_train_batch_size is None:
        return devices * rows * args.gradient_accumulation_steps, args.gradient_accumulation_steps, rows
    micro_batches = math.ceil(args.total_train_batch_size / (devices * rows))
    return (
        args.total_train_batch_size,
        micro_batches,
        math.ceil(args.total_train_batch_size / (devices * micro_batches)),
    )


@dataclass(frozen=True)
class Plan:
    args: TrainingArguments
    order: BatchOrder
    start_step: int
    total_steps: int
    position: Position  # at the start
    counters: dict[str, Any] | None  # likewise
    is_at_home: bool  # the output folder belongs to this run already
    blocked_steps: frozenset[int]  # whose checkpoint folders hold something that isn't this run's to replace

    @property
    def stops_early(self) -> bool:
        return self.args.stop_steps is not None and self.args.stop_steps <= self.total_steps

    @property
    def last_step(self) -> int:
        return min(self.args.stop_steps or self.total_steps, self.total_steps)

    @property
    def learning_rate_fn(self) -> optax.Schedule:
        return create_learning_rate_fn(self.total_steps, self.args.warmup_steps, self.args.learning_rate)

    def logs_at(self, step: int) -> bool:
        return step % self.args.logging_steps == 0 or step == self.total_steps

    def saves_at(self, step: int) -> bool:
        return step % self.args.save_steps == 0 or step == self.last_step

    def evaluates_at(self, step: int) -> bool:
        """Apart from the evaluation at the end."""
        every = self.args.eval_steps or self.total_steps
        return self.args.do_eval and step % every == 0 and 0 < step < self.total_steps
