"""`--do_eval` alone: scoring a model without training it."""

import contextlib
import functools
import logging
import time
import uuid
from typing import Any

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.resolved import Job, RunArguments, resolve
from flax_clm.distributed.interrupts import stopping
from flax_clm.errors import CheckpointError, explain_out_of_memory
from flax_clm.evaluation.evaluator import Evaluation
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.paths import as_path, holds
from flax_clm.reporting.records import EVAL_RESULTS, Records
from flax_clm.reporting.trackers import DATE, run_info
from flax_clm.run.describing import log_model
from flax_clm.run.inputs import load_inputs
from flax_clm.run.model_choice import Earlier
from flax_clm.run.output_dir import OutputDir
from flax_clm.run.startup import collective_start
from flax_clm.train_state import TrainState, collective_create_params

logger = logging.getLogger(__name__)


def evaluate(
    model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments, *, eval_dataset: Any = None
) -> dict[str, float]:
    """Evaluate the model named. It removes nothing, and leaves a training run's records alone."""
    resolved = resolve(Job.EVALUATE, model_args, data_args.with_datasets(None, eval_dataset), args)
    with collective_start(resolved, functools.partial(_Reporter, resolved)) as started:
        inputs, leader, interrupts, parallelism = started
        evaluator = inputs.evaluator(parallelism)
        shapes = TrainState(None, inputs.model.params, None, None, None, inputs.model.decoder, None)
        stored = leader.collective_map(lambda reporter: reporter.inputs.open_params())
        with explain_out_of_memory("The weights alone don't fit. Pass --fsdp to shard them over the devices."):
            params = collective_create_params(shapes, stored, args.seed, parallelism)
        logger.info("Evaluating")
        evaluation = evaluator.collective_evaluate(shapes.replace(params=params), interrupts)
        if evaluation is None:
            raise stopping(interrupts.collective_signal())
        leader.collective_call(lambda reporter: reporter.report(evaluation))
    return evaluation.results


class _Reporter:
    """The leader's side of an evaluation."""

    def __init__(self, args: RunArguments, stack: contextlib.ExitStack) -> None:
        self._output = OutputDir(args.training.output_dir, lock=True)
        stack.callback(self._output.close)
        self._check_output(args)
        earlier = Earlier.named_by(args)
        if earlier.named:
            earlier.named.verify(optimizer=False)
        self._step = earlier.named.step if earlier.named else 0
        self.inputs = load_inputs(args, earlier)
        log_model(self.inputs)

    def _check_output(self, args: RunArguments) -> None:
        """Results may stand beside the model that they describe, but not beside another."""
        output, may_overwrite = self._output, args.training.overwrite_output_dir
        name = args.training.resume_from_checkpoint or args.model.model_name_or_path
        evaluated = as_path(name) if name else None
        is_inside = is_own = False
        if evaluated and evaluated.exists() and holds(output.path, evaluated):
            is_inside, is_own = True, not output.finished or holds(evaluated, output.path)
        output.check_usable(args.model.cache_root, may_overwrite or is_inside)
        if (output.finished or output.checkpoints) and not (is_own or may_overwrite):
            raise CheckpointError(
                f"{output.path} holds a training run, and this would put another model's results in it. "
                f"To evaluate that run's model, pass --model_name_or_path {output.path}; else use another --output_dir."
            )

    def report(self, evaluation: Evaluation) -> None:
        output, args = self._output, self.inputs.args
        info = run_info(uuid.uuid4().hex, args.training, args.flags, time.strftime(DATE))
        has_other_work = output.finished or output.checkpoints or output.foreign_entry(args.model.cache_root)
        with contextlib.closing(Records(output.path, args.training.trackers, info, None, [])) as records:
            records.add_samples(self._step, evaluation.samples)
            if not evaluation.results:
                return
            records.add({"step": self._step} | evaluation.results)
            if not has_other_work:
                output.claim(output.run_id or uuid.uuid4().hex, self.inputs.reads)
                records.open()
            elif "wandb" in args.training.trackers:
                logger.warning("No tracker gets these results, since %s holds other work.", output.path)
        # A run's model keeps its other scores.
        path = output.path / EVAL_RESULTS
        is_same_model = output.finished and path.exists() and not args.training.overwrite_output_dir
        earlier = read_json(path) if is_same_model and not args.training.do_eval else {}
        write_json(path, earlier | evaluation.results)
