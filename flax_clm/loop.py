"""The order of steps, records, saves and evaluations."""

import dataclasses
import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from flax_clm import parallel
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.checkpoint import BackgroundWriter
from flax_clm.errors import explain_out_of_memory
from flax_clm.evaluation import evaluate_blocks
from flax_clm.formats.files import write_json
from flax_clm.output_dir import OutputDir
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.publishing import Publisher, repository_for
from flax_clm.reporting.meter import Meter
from flax_clm.reporting.records import EVAL_RESULTS, TRAIN_RESULTS, Record, Records
from flax_clm.run import Run
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState

logger = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Lower --per_device_train_batch_size and raise --gradient_accumulation_steps to match, "
    "pass --gradient_checkpointing, or lower --block_size."
)


@dataclass(frozen=True, repr=False)
class TrainResult:
    model: PretrainedModel
    state: TrainState
    history: list[Record]  # what metrics.jsonl holds

    def __repr__(self) -> str:
        return f"TrainResult({self.model}, step {self.state.step}, {len(self.history)} records)"


def train(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> TrainResult:
    """Train, or continue the run in `args.output_dir`, and evaluate too if `args.do_eval`."""
    repository = repository_for(model_args, args)
    with ExitStack() as stack:
        stack.enter_context(explain_out_of_memory(_LESS_MEMORY))
        output = stack.enter_context(closing(OutputDir(args.output_dir, lock=True)))
        run = Run(model_args, data_args, dataclasses.replace(args, do_train=True), output)
        publisher = stack.enter_context(closing(Publisher(run, repository)))
        records = stack.enter_context(closing(Records(output.path)))
        with closing(Meter(run.start.step, run.total_steps, run.start.counters)) as meter:
            state = _take_steps(run, records, meter, publisher)

        model, step = dataclasses.replace(run.inputs.model, params=state.params), int(state.step)
        if run.stops_early:
            logger.info("Stopped at step %d of %d. To go on, drop or raise --stop_steps.", step, run.total_steps)
            publisher.push_checkpoint(state.params, step, output.checkpoint_path(step))
        else:
            if args.do_eval:
                write_json(output.path / EVAL_RESULTS, _evaluate(run, state, records))
            elif not records.evaluation_at(step) and step > run.start.step:
                (output.path / EVAL_RESULTS).unlink(missing_ok=True)  # they were an earlier model's
            write_json(output.path / TRAIN_RESULTS, meter.results())
            records.flush()
            publisher.finish(model, records.history)
        publisher.wait()
    return TrainResult(model, state, records.history)


def _take_steps(run: Run, records: Records, meter: Meter, publisher: Publisher) -> TrainState:
    state, first = run.starting_state(), run.start.step + 1
    parallel_step = parallel.data_parallel(train_step, donate_state=True)

    def open_output() -> None:
        run.output.claim(run.start.run_id, run.inputs.reads)
        records.open(resumed_at=run.start.step if run.is_at_home else None)

    def save(state: TrainState, rows_consumed: int, counters: dict) -> None:
        publisher.push_checkpoint(state.params, int(state.step), run.save(state, rows_consumed, counters))

    with closing(run.data_loader()) as loader, closing(BackgroundWriter()) as writer:
        if run.is_at_home or first > run.last_step:
            open_output()
            if not run.is_at_home:
                run.save(state, loader.rows_consumed, meter.counters())
            if run.evaluates_at(first - 1) and not records.evaluation_at(first - 1):
                _evaluate(run, state, records)  # the run was killed between a save and its evaluation

        for step, batch in zip(range(first, run.last_step + 1), loader, strict=False):
            if step == first:
                with meter.paused():
                    parallel_step.lower(state, batch).compile()  # type: ignore[attr-defined]
            state, metrics = parallel_step(state, batch)
            meter.add(metrics, loader.last_tokens)
            if step == first and not run.is_at_home:
                with meter.paused():
                    open_output()  # a former run's files go only once this one has shown that it can take a step
            if run.logs_at(step):
                records.add(meter.record(run.learning_rate_fn(step - 1), loader.rows_consumed / len(run.blocks)))
            if run.saves_at(step):
                with meter.paused():
                    records.flush()
                    writer.start(state, partial(save, rows_consumed=loader.rows_consumed, counters=meter.counters()))
            if run.evaluates_at(step):
                with meter.paused():
                    _evaluate(run, state, records)
            writer.check()
        writer.wait()
    return state


def _evaluate(run: Run, state: TrainState, records: Records) -> dict[str, float]:
    assert run.inputs.validation is not None
    results = evaluate_blocks(state.decoder, state.params, run.inputs.validation, run.args.per_device_eval_batch_size)
    records.add({"step": int(state.step)} | results)
    return results
