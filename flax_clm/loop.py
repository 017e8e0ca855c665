"""Training: build the loader, the optimizer, the state and the step, then step, save and evaluate.

Every host runs this same sequence. A function whose name starts with `collective_` must be called by all hosts at
the same point, or the others wait for ever. Only one host, the leader, has a `Writer`, and only it touches files.
"""

import functools
import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.resolved import Job, RunArguments, resolve
from flax_clm.data.loader import DataLoader
from flax_clm.distributed import hosts, requests, sharding
from flax_clm.distributed.interrupts import stopping
from flax_clm.distributed.requests import Request
from flax_clm.errors import DataError, NotFiniteError, explain_out_of_memory, explain_step_failure
from flax_clm.objectives import Objective, language_modelling
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.reporting.callbacks import Callbacks
from flax_clm.reporting.meter import Meter
from flax_clm.reporting.records import Record
from flax_clm.reporting.stopwatch import Stopwatch
from flax_clm.run.describing import divergence_error
from flax_clm.run.extensions import Extensions, Weight
from flax_clm.run.plan import Plan
from flax_clm.run.startup import Started, collective_start
from flax_clm.run.writer import Writer
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState, collective_create_state, state_shapes

logger = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Lower --per_device_train_batch_size and raise --gradient_accumulation_steps to match, "
    "or pass --gradient_checkpointing or --fsdp. --dry_run says what would fit."
)


@dataclass(frozen=True, repr=False)
class TrainResult:
    model: PretrainedModel
    state: TrainState
    history: list[Record]  # what metrics.jsonl holds
    interrupted: bool  # by Ctrl-C, or a notebook's stop button

    def __repr__(self) -> str:
        return f"TrainResult({self.model}, step {self.state.step}, {len(self.history)} records)"


def train(
    model_args: ModelArguments,
    data_args: DataTrainingArguments,
    args: TrainingArguments,
    *,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    objective: Objective = language_modelling,
    optimizer: Any = None,
    trainable: Callable[[Weight], bool] | None = None,
    callbacks: Sequence[Callable] = (),
) -> TrainResult:
    """Train, or continue the run in `args.output_dir`, and evaluate too if `args.do_eval`.

    A `datasets` object, or a list of strings or of dicts, may stand in for the training or the validation file.
    `objective(model, batch, rng)` returns a summed loss, a count and summed metrics; objectives.py has the default.
    `optimizer` is an optax transformation, or a function that makes one from the schedule. `trainable(weight)` says
    which weights are trained. A callback takes `(record)`, or `(record, state)` and returns metrics to add.
    """
    resolved = resolve(Job.TRAIN, model_args, data_args.with_datasets(train_dataset, eval_dataset), args)
    return collective_train(resolved, Extensions(objective, optimizer, trainable), Callbacks(callbacks), Stopwatch())


def collective_train(
    args: RunArguments, extensions: Extensions, callbacks: Callbacks, stopwatch: Stopwatch
) -> TrainResult:
    extensions.refuse_idle_flags(args)
    make_writer = functools.partial(Writer, args, extensions)
    with collective_start(args, make_writer) as started, explain_out_of_memory(_LESS_MEMORY):
        # The model and the data are loaded. The leader has decided where the run starts and what happens at each step.
        inputs, writer, parallelism = started.inputs, started.leader, started.parallelism
        plan = writer.collective_call(lambda writer: writer.plan)
        model, training = inputs.model, args.training

        optimizer = extensions.create_optimizer(args, plan.learning_rate_fn, model.decoder.dtype)
        shapes = state_shapes(model.decoder, optimizer, inputs.lora, extensions.frozen_paths(model.decoder.config))
        stored = writer.collective_map(lambda writer: writer.prepare(shapes))
        state = collective_create_state(shapes, stored, plan.start_step, training.seed, parallelism)

        # jax.pmap(train_step) with the whole state on each device, or under --fsdp jax.jit with a shard of it.
        step = functools.partial(train_step, reduce_loss=training.reduce_loss, objective=extensions.objective)
        step = parallelism.compile(requests.carrying_requests(step), updates_state=True)

        assert inputs.train is not None
        loader = DataLoader(inputs.train, plan.order, parallelism, plan.position, repeat=True, step=plan.start_step)
        with closing(loader):
            loop = _Loop(started, plan, loader, state, step, callbacks, stopwatch)
            with closing(loop.meter):
                return loop.collective_run()


class _Loop:
    def __init__(
        self,
        started: Started[Writer],
        plan: Plan,
        loader: DataLoader,
        state: TrainState,
        step_fn: Any,
        callbacks: Callbacks,
        stopwatch: Stopwatch,
    ) -> None:
        self.inputs, self.writer, self.interrupts, self.parallelism = started
        self.plan, self.loader, self.step_fn, self.callbacks = plan, loader, step_fn, callbacks
        self.evaluator = self.inputs.evaluator(self.parallelism)
        self.meter = Meter(plan.workload, plan.args, plan.start_step, plan.counters, stopwatch, self._report)
        self.state, self.step, self.best = state, plan.start_step, plan.best
        self.is_open = False  # whether the run has begun to write to its output folder
        self.saved_step = plan.start_step if plan.owns_output_dir else None
        self.saved_at = time.monotonic()
        self.evaluated_step: int | None = None

    def collective_run(self) -> TrainResult:
        plan, error = self.plan, None
        try:
            self._collective_take_steps()
            is_over = plan.is_over_at(self.step, self.best) and not self.meter.divergence
            if is_over and self.evaluated_step != self.step and not self._collective_must_stop():
                self._collective_evaluate()
        except (DataError, NotFiniteError) as cause:  # a stream has broken off, or the last evaluation has failed
            if isinstance(cause, DataError) and hosts.are_several():
                raise  # other hosts may not have noticed, and saving takes them all
            error = cause

        # Whatever ends the run, its last step is saved, unless it is finishing under --save_strategy no.
        ends_early = self._collective_must_stop() or bool(error or self.meter.divergence)
        if ends_early or plan.saves_at_end:
            self._collective_save(is_extra=ends_early)
        if not self.meter.failed_steps:
            self._rotate(self.step + 1)  # no later step will come to prove the last checkpoint
        with self.meter.paused("saving"):
            self.writer.collective_call(Writer.wait_for_save)
        self.meter.close()
        hosts.collective_on_each(self.callbacks.raise_error)

        if received := self.interrupts.collective_signal():
            logger.info("Interrupted at step %d. Run the same command again to continue.", self.step)
            if received != signal.SIGINT:
                raise stopping(received)
            return self._collective_result(self.state.params, interrupted=True)
        if error:
            raise error
        if self.meter.divergence or not self.is_open:
            raise divergence_error(plan, self.meter, self.saved_step)
        return self._collective_result(self._collective_finish(), interrupted=False)

    def _collective_take_steps(self) -> None:
        plan, meter = self.plan, self.meter
        if plan.owns_output_dir or plan.start_step >= plan.last_step:
            self._collective_open()
        if plan.evaluates_first:
            self._collective_evaluate()

        for step in range(plan.start_step + 1, plan.last_step + 1):
            if meter.divergence or plan.has_stalled(self.step, self.best):
                break
            with meter.waiting_for_data():
                batch = next(self.loader) | {"request": requests.on_devices(self._own_request(), self.parallelism)}
            if step == plan.start_step + 1:
                self._collective_compile(batch)
                if self.interrupts.collective_signal():
                    break

            # This returns at once. The meter reads a step's metrics two steps later, so the devices stay busy.
            with meter.profiling(step, plan.last_step):
                self.state, metrics = self.step_fn(self.state, batch)
                self.step = step
                meter.add(metrics, self.loader, plan.rate_at(step), plan.logs_at(step))
            if not self.is_open or (self.callbacks.measuring and plan.logs_at(step)):
                meter.wait()
            if not self.is_open and meter.last_good_step:
                self._collective_open()  # a former run's files move only once this one has shown that it can train
            self._rotate(meter.last_good_step)

            # Saving comes first, so that a kill during the evaluation costs no steps.
            is_requested = meter.request if hosts.are_several() else self._own_request()
            saves, evaluates = plan.saves_at(step) or is_requested, plan.evaluates_at(step)
            if saves:
                self._collective_save(is_extra=not plan.saves_at(step))
            if evaluates:
                self._collective_evaluate()
            if (saves or evaluates) and step not in plan.blocked_steps and self._collective_must_stop():
                break
        meter.wait()

    def _collective_compile(self, batch: Any) -> None:
        logger.info("Compiling the training step")
        with self.meter.paused("compilation"), explain_step_failure(Exception), explain_out_of_memory(_LESS_MEMORY):
            hosts.collective_on_each(lambda: self.step_fn.lower(self.state, batch).compile())

    def _collective_open(self) -> None:
        with self.meter.paused("startup"):
            self.writer.collective_call(Writer.open)
        self.is_open = True

    def _own_request(self) -> Request:
        """STOP after a signal or a failure on this host, and SAVE after --save_minutes without a checkpoint."""
        writer = self.writer.value
        if self.interrupts.received or self.callbacks.error or (writer and writer.save_has_failed):
            return Request.STOP
        return Request.SAVE if time.monotonic() - self.saved_at > self.plan.seconds_between_saves else Request.NOTHING

    def _collective_must_stop(self) -> bool:
        return Request.STOP in hosts.collective_exchange(self._own_request())

    def _collective_save(self, is_extra: bool) -> None:
        """The leader gets a copy, and writes the checkpoint in the background. An extra one evicts no planned one."""
        if not self.is_open or self.step == self.saved_step or self.step in self.plan.blocked_steps:
            return
        with self.meter.paused("saving"):
            logger.info("Saving checkpoint-%d", self.step)
            self._rotate(self.meter.last_good_step)
            self.writer.collective_call(Writer.wait_for_save)  # so that the leader holds at most one copy
            opt_state = self.state.opt_state if self.plan.args.save_optimizer else None
            copy = sharding.collective_to_leader(self.state.replace(opt_state=opt_state, frozen=None))
            is_extra = is_extra or self.meter.failed_steps > 0  # those weights may have diverged
            progress = (self.loader.position, self.meter.counters(), self.best)
            self.writer.collective_call(lambda writer: writer.start_save(copy.value, *progress, is_extra))
        self.saved_step, self.saved_at, self.meter.request = self.step, time.monotonic(), Request.NOTHING

    def _rotate(self, good_step: int) -> None:
        if writer := self.writer.value:
            writer.rotate_if_proven(good_step, self.best.step)

    def _collective_evaluate(self) -> None:
        if not self.plan.args.evaluates:
            return
        step = self.plan.finished_step or self.step  # a run that was over already has its finished model's weights
        with self.meter.paused("evaluation"):
            logger.info("Evaluating at step %d", step)
            try:
                evaluation = self.evaluator.collective_evaluate(self.state, self.interrupts)
            except NotFiniteError as error:
                if self.step >= self.plan.total_steps:
                    raise
                logger.warning("Skipping the evaluation at step %d. %s", step, error)
                return
            if evaluation is None:  # it was interrupted
                return
            self.evaluated_step = self.step
            if "eval_loss" in evaluation.results:
                self.best = self.best.after(step, evaluation.results["eval_loss"], is_saved=step == self.saved_step)
            if evaluation.results:
                self._report({"step": step} | evaluation.results)
            if writer := self.writer.value:
                writer.records.add_samples(step, evaluation.samples)
        if self.plan.has_stalled(self.step, self.best):
            logger.info("Ending at step %d: eval_loss has stopped falling", self.step)
            self.meter.end_period()

    def _report(self, record: Record) -> None:
        record = self.callbacks.measure(record, self.state)
        if writer := self.writer.value:
            writer.records.add(record)
            self.callbacks.show(record)

    def _collective_finish(self) -> Any:
        """Write the finished model, unless --stop_steps has ended the run. It returns that model's trained weights."""
        plan, params = self.plan, self.state.params
        is_over = plan.is_over_at(self.step, self.best)
        step = plan.model_step(self.step, self.best)
        with self.meter.paused("saving"):
            if is_over and step != self.step and plan.finished_step is None:
                best = self.writer.collective_map(lambda writer: writer.open_weights_of(step, self.state))
                params = self.parallelism.collective_place(best, params)
            copy = sharding.collective_to_leader(params if is_over or plan.args.push_to_hub else None)
            if is_over:
                self.writer.collective_call(
                    lambda writer: writer.finish(copy.value, step, self.step, self.meter.results)
                )
            else:
                self.writer.collective_call(lambda writer: writer.stop(copy.value, self.step))
        self.writer.collective_call(self.interrupts.interruptible(Writer.wait_for_push))
        return params

    def _collective_result(self, params: Any, interrupted: bool) -> TrainResult:
        model = self.inputs.model_with(params, self.state.frozen)
        history = self.writer.collective_call(lambda writer: writer.records.history)
        return TrainResult(model, self.state, history, interrupted)
