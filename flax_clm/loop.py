"""The order of steps, records, saves and evaluations. Every host runs this same sequence."""

import dataclasses
import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from flax_clm import hosts, parallel
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.data.loader import DataLoader
from flax_clm.errors import ArgumentError, DataError, explain_out_of_memory
from flax_clm.evaluation import evaluate_corpus
from flax_clm.interrupts import Interrupts, stopping
from flax_clm.output_dir import OutputDir
from flax_clm.outputs import Outputs, repository_for
from flax_clm.parallel import Parallelism
from flax_clm.plan import Plan, batch_shape
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.reporting.meter import Meter
from flax_clm.reporting.records import Record
from flax_clm.request_step import Request, RequestStep
from flax_clm.run import Run
from flax_clm.startup import joined, share_inputs, starting_state
from flax_clm.train_state import TrainState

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
) -> TrainResult:
    """Train, or continue the run in `args.output_dir`, and evaluate too if `args.do_eval`.

    A `datasets` object, or a list of strings or of dicts, may stand in for the training or the validation file.
    """
    data_args = data_args.with_datasets(train_dataset, eval_dataset)
    if args.dry_run:
        raise ArgumentError("train() always trains. For --dry_run, call flax_clm.dry_run() with the same arguments.")
    args, layout = dataclasses.replace(args, do_train=True), Parallelism(args.fsdp)
    with ExitStack() as stack:
        interrupts = stack.enter_context(joined(model_args, data_args, args))
        stack.enter_context(explain_out_of_memory(_LESS_MEMORY))
        repository = hosts.on_leader(lambda: repository_for(model_args, args))
        folder = hosts.on_leader(lambda: stack.enter_context(closing(OutputDir(args.output_dir, lock=True))))
        run = hosts.on_leader(interrupts.cut_short(lambda: Run(model_args, data_args, args, folder)))
        plan = hosts.from_leader(lambda: run.plan)
        shared = share_inputs(lambda: run.inputs, interrupts, model_args, data_args, args)
        outputs = stack.enter_context(closing(Outputs(run, repository)))
        outputs.prepare()

        def evaluate(state: TrainState) -> Record | None:
            assert shared.validation is not None
            rows = args.per_device_eval_batch_size
            results = evaluate_corpus(state.decoder, state.params, shared.validation, rows, layout, interrupts.agreed)
            if results:
                outputs.record({"step": int(state.step)} | results)
            return results

        assert shared.train is not None
        loader = DataLoader(shared.train, plan.order, batch_shape(args)[1], layout, plan.position, repeat=True)
        with closing(loader), closing(Meter(plan.start_step, plan.total_steps, plan.counters)) as meter:
            state = starting_state(shared.model, plan, lambda template: run.open_stored(template), layout)
            state = _take_steps(state, plan, RequestStep(layout), loader, meter, outputs, evaluate, interrupts)

        results = evaluate(state) if args.do_eval and not (plan.stops_early or interrupts.agreed()) else None
        if interrupt := interrupts.agreed():
            logger.info("Interrupted at step %d. Run the same command again to continue.", state.step)
            if interrupt != signal.SIGINT:
                raise stopping(interrupt)
        else:
            if plan.stops_early:
                outputs.stop(parallel.to_host(state.params) if args.push_to_hub else None, int(state.step))
            else:
                outputs.finish(parallel.to_host(state.params), meter.results(), results)
            hosts.on_leader(interrupts.cut_short(outputs.wait_for_push))
        model = dataclasses.replace(shared.model, params=state.params)
        return TrainResult(model, state, outputs.history(), bool(interrupt))


def _take_steps(
    state: TrainState,
    plan: Plan,
    take_step: RequestStep,
    loader: DataLoader,
    meter: Meter,
    outputs: Outputs,
    evaluate: Callable[[TrainState], object],
    interrupts: Interrupts,
) -> TrainState:
    first, interval, saved_at = plan.start_step + 1, plan.args.save_minutes * 60, time.monotonic()
    saved_step = plan.start_step
    if plan.is_at_home or first > plan.last_step:
        outputs.open()
        if not plan.is_at_home:
            outputs.save(state, loader.position, meter.counters())
        if plan.evaluates_at(first - 1) and not outputs.has_evaluated(first - 1):
            evaluate(state)  # the run was killed between a save and its evaluation

    def own_request() -> Request:
        if interrupts.received or outputs.save_has_failed:
            return Request.STOP
        return Request.SAVE if interval and time.monotonic() - saved_at > interval else Request.NOTHING

    for step in range(first, plan.last_step + 1):
        try:
            batch = next(loader)
        except DataError:
            # A stream has broken off. Other hosts may not have noticed, and saving takes them all.
            if step > first and not (hosts.are_several() or saved_step == step - 1 or step - 1 in plan.blocked_steps):
                meter.wait()
                outputs.save(state, loader.position, meter.counters(), is_extra=True)
                outputs.wait_for_save()
            raise
        if step == first:
            with meter.paused():
                hosts.on_each(partial(take_step.compile, state, batch))
            if interrupts.agreed():
                break
        state, metrics = take_step(state, batch, own_request())
        meter.add(metrics, loader.last_tokens)
        if step == first and not plan.is_at_home:
            with meter.paused():
                outputs.open()  # a former run's files go only once this one has shown that it can take a step
        if plan.logs_at(step):
            outputs.record(meter.record(plan.learning_rate_fn(step - 1), loader.epoch))
        if plan.evaluates_at(step) and not plan.saves_at(step):
            with meter.paused():
                evaluate(state)
                meter.requests = max(meter.requests, *hosts.exchange(own_request()))

        # Several hosts must act at one step, so they go by the requests that have come back from the devices.
        request = meter.requests if hosts.are_several() else own_request()
        if plan.saves_at(step) or (request and step not in plan.blocked_steps):
            with meter.paused():
                outputs.save(state, loader.position, meter.counters(), is_extra=not plan.saves_at(step))
                saved_at, saved_step, meter.requests = time.monotonic(), step, Request.NOTHING
                # After the save, so that a kill during the evaluation costs no steps.
                if plan.evaluates_at(step) and plan.saves_at(step):
                    evaluate(state)
            if interrupts.agreed():
                break
    outputs.wait_for_save()
    return state
