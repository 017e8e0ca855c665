"""What a run will do at each step. The leader works it out, and every host follows it."""

import dataclasses
import functools
import logging
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import optax

from flax_clm.arguments import TrainingArguments
from flax_clm.data.corpus import ENDLESS
from flax_clm.data.loader import BatchOrder, Position
from flax_clm.errors import ArgumentError, CheckpointError
from flax_clm.evaluation.best import BestSoFar
from flax_clm.formats.paths import holds
from flax_clm.optimizer import create_learning_rate_fn
from flax_clm.reporting.flops import flops_per_token
from flax_clm.reporting.meter import Workload
from flax_clm.reporting.records import Record, is_evaluation
from flax_clm.run.inputs import LeadersInputs
from flax_clm.run.output_dir import OutputDir, step_of
from flax_clm.run.resume import Start

logger = logging.getLogger(__name__)

_RECORDS_IN_A_RUN, _MOST_LOGGING_STEPS = 50, 500


@dataclass(frozen=True)
class Plan:
    args: TrainingArguments
    order: BatchOrder
    workload: Workload
    start_step: int
    position: Position  # in the data. This and the next two are as they stand at the start
    counters: dict[str, Any] | None
    best: BestSoFar
    evaluates_first: bool  # for --eval_on_start, or because a kill came between a save and its evaluation
    follows_schedule: bool  # an optimizer of the user's own may have another rate
    owns_output_dir: bool  # already, because the run continues there
    finished_step: int | None  # if the run is over already: the step whose weights its finished model has
    blocked_steps: frozenset[int]  # whose checkpoint folders hold something that isn't this run's to replace

    @property
    def total_steps(self) -> int:
        return self.workload.total_steps

    @property
    def stops_early(self) -> bool:
        return self.args.stop_steps is not None and self.args.stop_steps <= self.total_steps

    @property
    def last_step(self) -> int:
        """The last step that this process takes, which --stop_steps may bring forward."""
        if self.finished_step is not None:
            return self.start_step
        return min(self.args.stop_steps or self.total_steps, self.total_steps)

    @property
    def learning_rate_fn(self) -> optax.Schedule:
        return schedule_of(vars(self.args), self.total_steps)

    def rate_at(self, step: int) -> float | None:
        return float(self.learning_rate_fn(step - 1)) if self.follows_schedule else None

    def logs_at(self, step: int) -> bool:
        usual = min(max(self.total_steps // _RECORDS_IN_A_RUN, 1), _MOST_LOGGING_STEPS)
        return step % (self.args.logging_steps or usual) == 0 or step == self.total_steps

    def saves_at(self, step: int) -> bool:
        """Planned checkpoints: by --save_strategy, at the last step, and at each evaluation that may be the best."""
        strategy = self.args.save_strategy
        if step == self.last_step and self.saves_at_end:
            return True
        if self.args.load_best_model_at_end and self.evaluates_at(step):
            return True
        if strategy == "steps":
            return step % self.args.save_steps == 0
        return strategy == "epoch" and self._ends_epoch(step)

    @property
    def saves_at_end(self) -> bool:
        return self.args.save_strategy != "no" or self.stops_early

    @property
    def seconds_between_saves(self) -> float:
        """After this long without a checkpoint, the run saves an extra one."""
        is_on = self.args.save_strategy != "no" and self.args.save_minutes
        return 60 * self.args.save_minutes if is_on else math.inf

    def evaluates_at(self, step: int) -> bool:
        """Whether an evaluation follows this step. Those at the start and at the end are decided by the loop."""
        if not (self.args.evaluates and 0 < step < self.total_steps):
            return False
        return step % self.args.eval_steps == 0 if self.args.eval_steps else self._ends_epoch(step)

    def has_stalled(self, step: int, best: BestSoFar) -> bool:
        patience = self.args.early_stopping_patience or math.inf
        return self.finished_step is None and step < self.total_steps and best.patience_used >= patience

    def is_over_at(self, step: int, best: BestSoFar) -> bool:
        """Whether a run that ends at this step has a finished model."""
        has_taken_all = step == self.total_steps and not self.stops_early
        return has_taken_all or self.finished_step is not None or self.has_stalled(step, best)

    def model_step(self, last_step: int, best: BestSoFar) -> int:
        """The step whose weights the finished model gets."""
        return self.finished_step or (best.step if self.args.load_best_model_at_end else None) or last_step

    @functools.cached_property
    def _epoch_ends(self) -> list[Container[int]]:
        return self.order.epoch_ends(self.position.rows_consumed, self.start_step)

    def _ends_epoch(self, step: int) -> bool:
        return any(step in ends for ends in self._epoch_ends)


def warmup_steps_of(flags: dict[str, Any], total_steps: int) -> int:
    return flags["warmup_steps"] or math.ceil(round(flags["warmup_ratio"] * total_steps, 6))


def schedule_of(flags: dict[str, Any], total_steps: int) -> optax.Schedule:
    """The schedule that this run's flags describe, or a stored run's settings."""
    shape = (flags["lr_scheduler_type"], flags["final_lr_ratio"], flags["lr_decay_steps"])
    return create_learning_rate_fn(total_steps, warmup_steps_of(flags, total_steps), flags["learning_rate"], *shape)


def steps_of(args: TrainingArguments, order: BatchOrder, rows_consumed: int = 0, step: int = 0) -> int:
    """The step at which a run ends that goes on from this place."""
    return args.max_steps if args.max_steps > 0 else order.last_step(rows_consumed, step, args.num_train_epochs)


def make_plan(
    inputs: LeadersInputs,
    order: BatchOrder,
    start: Start,
    output: OutputDir,
    history: list[Record],
    follows_schedule: bool,
) -> Plan:
    """`history` has the records up to the starting step, if the run continues in its own folder."""
    args, owns_output_dir = inputs.args.training, start.run_id == output.run_id
    rows_consumed = _starting_position(start, order, inputs)
    total_steps = start.notes["total_steps"] if start.is_finished else steps_of(args, order, rows_consumed, start.step)
    plan = Plan(
        args=dataclasses.replace(args, hub_token=None),
        order=order,
        workload=_workload(inputs, order, total_steps),
        start_step=start.step,
        position=Position(rows_consumed, start.checkpoint.position.sources if start.checkpoint else None),
        counters=start.notes.get("counters"),
        best=_best_so_far(inputs, start, output, history),
        evaluates_first=args.eval_on_start and not owns_output_dir,
        follows_schedule=follows_schedule,
        owns_output_dir=owns_output_dir,
        finished_step=output.model_step if start.is_finished else None,
        blocked_steps=frozenset(map(step_of, output.in_the_way(start.run_id, inputs.reads))),
    )
    if start.is_finished:
        return plan
    _check(plan, start, output, inputs)
    is_evaluated = any(record["step"] == start.step and is_evaluation(record) for record in history)
    if owns_output_dir and plan.evaluates_at(start.step) and not is_evaluated:
        return dataclasses.replace(plan, evaluates_first=True)
    return plan


def _workload(inputs: LeadersInputs, order: BatchOrder, total_steps: int) -> Workload:
    assert inputs.train is not None
    args, decoder, block_size = inputs.args.training, inputs.model.decoder, inputs.train.size
    adapted = inputs.lora.parameter_count if inputs.lora else 0
    return Workload(
        total_steps=total_steps,
        batch_tokens=order.batch_size * block_size,
        model_flops=flops_per_token(decoder.config, block_size, False, adapted),
        device_flops=flops_per_token(decoder.config, block_size, args.gradient_checkpointing, adapted),
        peak_tflops=args.peak_tflops or decoder.hardware.peak_tflops,
    )


def _starting_position(start: Start, order: BatchOrder, inputs: LeadersInputs) -> int:
    checkpoint = start.checkpoint
    if checkpoint is None:
        return 0
    if checkpoint.rows_consumed is None:  # the predecessor's, which had no ramp-up
        epochs, steps = divmod(checkpoint.step, order.steps_per_epoch)
        return epochs * order.blocks + steps * order.batch_size
    has_other_seed = "seed" in start.changed and order.seed is not None
    if not (has_other_seed or start.changed & {"data", "block_size", "shuffle"}):
        return checkpoint.rows_consumed
    if len(inputs.sources) > 1 or order.blocks == ENDLESS:
        logger.warning("Each source whose blocks or order changed starts again from its beginning.")
        return checkpoint.rows_consumed
    # The old position means nothing in the new order, and keeping it would skip blocks that were never seen.
    epoch = checkpoint.rows_consumed // checkpoint.run["epoch_blocks"]
    logger.warning("The blocks or their order changed, so epoch %d starts again from its beginning.", epoch + 1)
    return epoch * order.blocks


def _best_so_far(inputs: LeadersInputs, start: Start, output: OutputDir, history: list[Record]) -> BestSoFar:
    validation = [inputs.validation.checksum, inputs.validation.size] if inputs.validation else None
    best, is_own = BestSoFar(**start.notes.get("best", {})), start.run_id == output.run_id
    if best.step and not (is_own and output.own_checkpoint_at(best.step)):
        if inputs.args.training.load_best_model_at_end and not start.is_finished:
            logger.warning("The best checkpoint so far, of step %d, isn't in --output_dir, so it can't win.", best.step)
        best = dataclasses.replace(best, step=None, loss=None)
    if not is_own or best.validation != validation:
        return BestSoFar(validation, start.step)
    # A checkpoint is saved before its step's evaluation, so the records may know more.
    for record in history:
        if "eval_loss" in record:
            best = best.after(record["step"], record["eval_loss"], bool(output.own_checkpoint_at(record["step"])))
    return best.with_fresh_patience(start.step) if start.changed else best


def _check(plan: Plan, start: Start, output: OutputDir, inputs: LeadersInputs) -> None:
    if start.step > plan.total_steps or (start.changed and start.step == plan.total_steps):
        raise CheckpointError(
            f"The checkpoint is at step {start.step}, and this run ends at step {plan.total_steps}. "
            "Raise --max_steps or --num_train_epochs."
        )
    room = max(plan.total_steps - warmup_steps_of(vars(plan.args), plan.total_steps), 0)
    if (plan.args.lr_decay_steps or 0) > room:
        raise ArgumentError(f"--lr_decay_steps is more than the {room} steps after the warm-up. Lower it.")
    for step in sorted(plan.blocked_steps):
        if start.step < step <= plan.last_step and plan.saves_at(step):
            folder = output.checkpoint_path(step)
            why = "reads" if any(holds(folder, path) for path in inputs.reads) else "didn't write"
            raise CheckpointError(
                f"This run would overwrite {folder}, which it {why}. Move it, or use another --output_dir."
            )
