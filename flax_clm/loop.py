"""The order of steps, records, saves and evaluations."""

import dataclasses
import functools
import logging
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flax_clm import parallel
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.checkpoint import BackgroundWriter, Checkpoint
from flax_clm.errors import CheckpointError, explain_out_of_memory
from flax_clm.evaluation import evaluate_blocks
from flax_clm.formats.files import write_json
from flax_clm.inputs import load_inputs
from flax_clm.output_dir import OutputDir, holds
from flax_clm.pretrained.model import PretrainedModel, save_pretrained
from flax_clm.reporting.meter import Meter
from flax_clm.reporting.records import EVAL_RESULTS, TRAIN_RESULTS, Record, Records, summary
from flax_clm.run import Run, log_model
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
    run = Run(model_args, data_args, dataclasses.replace(args, do_train=True))
    with (
        explain_out_of_memory(_LESS_MEMORY),
        closing(Records(run.output.path)) as records,
        closing(Meter(run.start.step, run.total_steps, run.start.counters)) as meter,
    ):
        state = _take_steps(run, records, meter)
        meter.close()
        model = dataclasses.replace(run.inputs.model, params=state.params)
        if run.stops_early:
            logger.info("Stopped at step %d of %d. To go on, drop or raise --stop_steps.", state.step, run.total_steps)
        else:
            if args.do_eval:
                write_json(run.output.path / EVAL_RESULTS, _evaluate(run, state, records))
            write_json(run.output.path / TRAIN_RESULTS, meter.results())
            run.output.finish(save_pretrained(model, run.output.path))
            logger.info("The finished model is in %s", run.output.path)
    return TrainResult(model, state, records.history)


def _take_steps(run: Run, records: Records, meter: Meter) -> TrainState:
    state, first = run.starting_state(), run.start.step + 1
    parallel_step = parallel.data_parallel(train_step, donate_state=True)
    # A former run's files go only once this one has shown that it can take a step.
    replaces_a_run = run.start.run_id != run.output.run_id and first <= run.last_step
    if not replaces_a_run:
        _open_output(run, records)
        if run.evaluates_at(first - 1) and not records.evaluation_at(first - 1):
            _evaluate(run, state, records)  # the run was killed between a save and its evaluation

    with closing(run.data_loader()) as loader, closing(BackgroundWriter()) as writer:
        for step, batch in zip(range(first, run.last_step + 1), loader, strict=False):
            if step == first:
                with meter.paused():
                    parallel_step.lower(state, batch).compile()  # type: ignore[attr-defined]
            state, metrics = parallel_step(state, batch)
            meter.add(metrics, loader.last_tokens)
            if step == first and replaces_a_run:
                with meter.paused():
                    _open_output(run, records)
            if run.logs_at(step):
                records.add(meter.record(run.learning_rate_fn(step - 1), loader.rows_consumed / len(run.blocks)))
            if run.saves_at(step):
                with meter.paused():
                    records.flush()
                    save = functools.partial(run.save, rows_consumed=loader.rows_consumed, counters=meter.counters())
                    writer.start(state, save)
            if run.evaluates_at(step):
                with meter.paused():
                    _evaluate(run, state, records)
            writer.check()
        writer.wait()
    return state


def _open_output(run: Run, records: Records) -> None:
    is_ours = run.start.run_id == run.output.run_id
    run.output.claim(run.start.run_id, run.inputs.reads)
    records.open(resumed_at=run.start.step if is_ours else None)


def _evaluate(run: Run, state: TrainState, records: Records) -> dict[str, float]:
    assert run.inputs.validation is not None
    results = evaluate_blocks(state.decoder, state.params, run.inputs.validation, run.args.per_device_eval_batch_size)
    records.add({"step": int(state.step)} | results)
    return results


def evaluate(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> dict[str, float]:
    """Evaluate the model named, without training. It removes nothing, and leaves a training run's records alone."""
    args = dataclasses.replace(args, do_train=False, do_eval=True)
    output = OutputDir(args.output_dir)
    evaluated = Path(args.resume_from_checkpoint or model_args.model_name_or_path or "/").expanduser()
    is_at_home = evaluated.exists() and holds(output.path, evaluated)
    output.check_usable(model_args.cache_root, args.overwrite_output_dir or is_at_home)
    has_run = output.finished or bool(output.checkpoints)
    if has_run and not (is_at_home or args.overwrite_output_dir):
        raise CheckpointError(
            f"{output.path} holds a training run, and this would put another model's results in it. "
            f"To evaluate that run's model, pass --model_name_or_path {output.path}; else use another --output_dir."
        )
    parallel.start(model_args.cache_root)
    named = Checkpoint.read(evaluated) if args.resume_from_checkpoint else None
    if named:
        named.verify()
    inputs = load_inputs(model_args, data_args, args, named=named, newest=None)
    assert inputs.validation is not None
    log_model(inputs, training=False)
    with explain_out_of_memory("The weights alone don't fit on one device."):
        params = inputs.starting_params(args.seed)
    results = evaluate_blocks(inputs.model.decoder, params, inputs.validation, args.per_device_eval_batch_size)

    record = {"step": named.step if named else 0} | results
    if has_run or output.foreign_entry(model_args.cache_root):
        logger.info("%s", summary(record))
    else:
        output.claim(output.run_id or uuid.uuid4().hex, inputs.reads)
        with closing(Records(output.path)) as records:
            records.open(resumed_at=None)
            records.add(record)
    write_json(output.path / EVAL_RESULTS, results)
    return results
