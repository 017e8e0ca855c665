"""`--do_eval` alone: scoring a model without training it."""

import dataclasses
import logging
import uuid
from contextlib import closing
from pathlib import Path

from flax_clm import parallel
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.checkpoint import Checkpoint
from flax_clm.errors import ArgumentError, CheckpointError, explain_out_of_memory
from flax_clm.evaluation import evaluate_blocks
from flax_clm.formats.files import write_json
from flax_clm.inputs import load_inputs
from flax_clm.output_dir import OutputDir, holds
from flax_clm.reporting.records import EVAL_RESULTS, Records, summary
from flax_clm.run import log_model

logger = logging.getLogger(__name__)


def evaluate(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> dict[str, float]:
    """Evaluate the model named. It removes nothing, and leaves a training run's records alone."""
    if args.push_to_hub:
        raise ArgumentError("--push_to_hub needs --do_train. To push a model as it is, use flax-clm push.")
    args = dataclasses.replace(args, do_train=False, do_eval=True)
    with closing(OutputDir(args.output_dir, lock=True)) as output:
        has_run = output.finished or bool(output.checkpoints)
        _check_output(output, has_run, model_args, args)
        parallel.start(model_args.cache_root)
        named = Checkpoint.read(args.resume_from_checkpoint) if args.resume_from_checkpoint else None
        if named:
            named.verify(optimizer=False)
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


def _check_output(output: OutputDir, has_run: bool, model_args: ModelArguments, args: TrainingArguments) -> None:
    """Results may stand beside the model that they describe, but not beside another."""
    name = args.resume_from_checkpoint or model_args.model_name_or_path
    evaluated = Path(name).expanduser() if name else None
    is_inside = evaluated is not None and evaluated.exists() and holds(output.path, evaluated)
    is_own = is_inside and evaluated is not None and (not output.finished or holds(evaluated, output.path))
    output.check_usable(model_args.cache_root, args.overwrite_output_dir or is_inside)
    if has_run and not (is_own or args.overwrite_output_dir):
        raise CheckpointError(
            f"{output.path} holds a training run, and this would put another model's results in it. "
            f"To evaluate that run's model, pass --model_name_or_path {output.path}; else use another --output_dir."
        )
