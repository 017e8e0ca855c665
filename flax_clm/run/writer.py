"""The leader's side of a run: it plans from the output folder, and writes records, checkpoints and the finished model.

Nothing here involves the other hosts.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from flax_clm.arguments.resolved import RunArguments
from flax_clm.checkpoint import check_finite, open_trained, save_checkpoint
from flax_clm.data.loader import Position
from flax_clm.errors import CheckpointError, ModelError, explain
from flax_clm.evaluation.best import BestSoFar
from flax_clm.formats.buckets import BucketError
from flax_clm.formats.files import write_json, write_text
from flax_clm.formats.paths import as_path
from flax_clm.formats.weights import SAFETENSORS
from flax_clm.hub.push import BackgroundPusher, steps_between_pushes
from flax_clm.hub.repository import Repository
from flax_clm.pretrained.config import config_options
from flax_clm.pretrained.location import STATE, Location
from flax_clm.pretrained.model import PretrainedModel, save_pretrained
from flax_clm.reporting import records
from flax_clm.reporting.card import write_card
from flax_clm.reporting.records import Record, Records
from flax_clm.reporting.trackers import DATE, run_info
from flax_clm.run import describing
from flax_clm.run.extensions import Extensions
from flax_clm.run.output_dir import OutputDir
from flax_clm.run.plan import make_plan
from flax_clm.run.resume import find_start, open_stored_state
from flax_clm.train_state import TrainState

logger = logging.getLogger(__name__)

_IF_FULL = "If the disk is full, free some space or lower --save_total_limit, and run the same command again."
_explain_os_errors = explain(OSError, CheckpointError, "Can't write to --output_dir", _IF_FULL)
_OF_ONE_HOST = ("coordinator_address", "num_processes", "process_id")


class Writer:
    """Making one locks the output folder, until the `stack` closes, but writes nothing to it."""

    def __init__(self, args: RunArguments, extensions: Extensions, stack: contextlib.ExitStack) -> None:
        self._args = training = args.training
        self._repository = _repository_for(args)
        self._output = output = OutputDir(training.output_dir, lock=True)
        stack.callback(output.close)
        output.check_usable(args.model.cache_root, training.overwrite_output_dir)
        inputs, identity, self._start = find_start(args, extensions, output)
        start, is_own = self._start, self._start.run_id == output.run_id
        history = records.read_records(output.path, start.step) if is_own else []
        self.plan = plan = make_plan(inputs, identity.order, start, output, history, extensions.follows_schedule)

        first_start = (start.notes.get("first_start") if is_own else None) or time.strftime(DATE)
        info = run_info(start.run_id, training, inputs.args.flags, first_start)
        self.records = Records(output.path, training.trackers, info, start.step if is_own else None, history)
        # What each checkpoint says about the run.
        self._notes = identity.notes() | {
            "id": start.run_id,
            "resumed_from": start.resumed_from,
            "total_steps": plan.total_steps,
            "tokenizer_recipe": inputs.tokenizer_recipe,
            "first_start": first_start,
            "provenance": describing.provenance(inputs, start.notes),
        }
        if not start.is_finished:
            describing.log_plan(inputs, plan, start)
        elif start.checkpoint is None:
            inputs = inputs.with_finished_model(Location(str(output.path)))
        self.inputs = inputs
        self._thread = ThreadPoolExecutor(1, "flax_clm-checkpoint")
        self._saving: Future | None = None
        self._pusher: BackgroundPusher | None = None
        self._pushed_step = start.step
        self._unproven_step = start.step if is_own and not start.is_finished else None
        self._push_interval = steps_between_pushes(
            training.hub_strategy, inputs.model.parameter_count, plan.total_steps
        )
        self._has_ended = False
        stack.callback(self._close)

    def prepare(self, shapes: TrainState) -> dict[str, Any]:
        """Check the disk and the Hub. It returns the starting state's fields that come from files, not yet read."""
        args, plan = self._args, self.plan
        if plan.finished_step is None:
            stored = len(self._output.own_checkpoints) if plan.owns_output_dir else 0
            describing.warn_of_too_little_disk(plan, shapes, self.inputs.model, stored)
        if self._repository:
            self._repository.only_for_run = None if args.hub_model_id else self._start.run_id
            self._pusher = BackgroundPusher(self._repository, self._output.path)
            if args.hub_strategy is None and args.save_strategy != "no" and self._push_interval > args.save_steps:
                reason = "since the Hub keeps each version. --hub_strategy changes that."
                logger.info("Pushing about every %d steps, %s", self._push_interval, reason)
        return open_stored_state(self._start, self.inputs, shapes)

    @_explain_os_errors
    def open(self) -> None:
        """Take the output folder over, and start writing records."""
        flags = self.inputs.args.flags
        if self.plan.finished_step is None:
            # A new limit applies before anything is written, since it may be the answer to a full disk.
            former_limit = self._start.notes.get("arguments", {}).get("save_total_limit")
            if self.plan.owns_output_dir and former_limit != self._args.save_total_limit:
                self._rotate(self.plan.start_step, self.plan.best.step)
            self._output.claim(self._start.run_id, self.inputs.reads)
            given = {name: value for name, value in flags.items() if value is not None and name not in _OF_ONE_HOST}
            write_text(
                self._output.path / records.ARGUMENTS, yaml.safe_dump(given, sort_keys=False, allow_unicode=True)
            )
        self.records.open()

    def start_save(self, state: Any, position: Position, counters: dict, best: BestSoFar, is_extra: bool) -> None:
        """`state` is a copy in the host's memory. It is written in the background."""
        notes = self._notes | {"counters": counters, "best": dataclasses.asdict(best), "is_extra": is_extra}
        step = int(state.step)

        def save() -> None:
            options: dict[str, Any] = {"position": position, "save_optimizer": self._args.save_optimizer, "run": notes}
            checkpoint = save_checkpoint(self._output.make_room(step), state, self.inputs.model, **options)
            self._output.add(checkpoint)
            self.records.add_files("checkpoint", step, checkpoint.path, [*checkpoint.record["files"], STATE])
            if step // self._push_interval > self._pushed_step // self._push_interval:
                self._push_checkpoint(state.params, step)

        self.records.flush()
        self._saving, self._unproven_step = self._thread.submit(save), step

    def rotate_if_proven(self, good_step: int, best_step: int | None) -> None:
        """A checkpoint pushes older ones out only once a later step has shown that its weights haven't diverged."""
        step, saving = self._unproven_step, self._saving
        if step is None or good_step <= step:
            return

        def rotate() -> None:
            if saving:
                saving.result()  # if that has failed, so does this
            self._rotate(step, best_step)

        self._saving, self._unproven_step = self._thread.submit(rotate), None

    def _rotate(self, newest_step: int, best_step: int | None) -> None:
        spared = best_step if self._args.load_best_model_at_end else None
        self._output.rotate(self._args.save_total_limit, newest_step, spared)

    @property
    def save_has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait_for_save(self) -> None:
        saving, self._saving = self._saving, None
        remedy = f"Earlier ones are untouched. {_IF_FULL}"
        if saving:
            # The libraries that write weights and tokenizers raise more than OSError.
            with explain(Exception, CheckpointError, "Can't save the checkpoint", remedy):
                saving.result()

    def open_weights_of(self, step: int, state: TrainState) -> Any:
        """The trained weights in that step's checkpoint, not yet read."""
        checkpoint = self._output.own_checkpoint_at(step)
        assert checkpoint is not None
        checkpoint.verify(optimizer=False)
        return open_trained(checkpoint, state)

    def _model_with(self, params: Any) -> PretrainedModel:
        """Under LoRA, the frozen weights are read from their files again."""
        return self.inputs.model_with(params, self.inputs.open_params() if self.inputs.lora else None)

    def _push_checkpoint(self, params: Any, step: int) -> None:
        """Push these weights, unless the finished model is about to be pushed."""
        if self._pusher and (step < self.plan.total_steps or self.plan.stops_early):
            self._pushed_step = step
            self._pusher.push(self._model_with(params), self._notes, step, self._output.checkpoint_path(step))

    def stop(self, params: Any, step: int) -> None:
        logger.info("Stopped at step %d of %d. To go on, drop or raise --stop_steps.", step, self.plan.total_steps)
        if step != self._pushed_step or step == self.plan.start_step:
            self._push_checkpoint(params, step)
        self._has_ended = True

    @_explain_os_errors
    def finish(self, params: Any, step: int, last_step: int, train_results: Callable[[], Record]) -> None:
        """Write the finished model, which has the trained weights of `step`."""
        folder, was_over = self._output.path, self.plan.finished_step is not None
        if step != last_step:
            logger.info("The finished model has the weights of step %d, the checkpoint with the lowest eval_loss", step)
        check_finite(params, step)
        model = self._model_with(params)
        if evaluation := self.records.evaluation_at(step):
            write_json(folder / records.EVAL_RESULTS, {name: evaluation[name] for name in evaluation if name != "step"})
        elif not was_over:
            (folder / records.EVAL_RESULTS).unlink(missing_ok=True)  # they were an earlier model's
        self.records.flush()

        # Exporting a finished run again would undo the user's edits to its files.
        is_exported = was_over and _has_readable_safetensors(folder)
        files = []
        if not is_exported:
            logger.info("Saving the finished model")
            files = save_pretrained(model, folder)
        history = [record for record in self.records.history if record["step"] <= step]
        files += write_card(folder, folder.resolve().name, model, self._notes, history)
        if not (is_exported and (folder / records.TRAIN_RESULTS).exists()):
            write_json(folder / records.TRAIN_RESULTS, train_results())
        self._output.finish(files, step, last_step, self._notes | {"config": config_options(model.config)})
        logger.info("The finished model is in %s", folder)

        if self._args.clean_checkpoints_at_end:
            self._output.remove_checkpoints()
        elif not was_over:
            self._rotate(last_step, step)
        if not is_exported:
            self.records.add_files("model", step, folder, files)
        if self._pusher:
            self._pusher.push(model, self._notes, step, folder)
        self._has_ended = True

    def wait_for_push(self) -> None:
        if self._pusher:
            self._pusher.finish()

    def _close(self) -> None:
        self._thread.shutdown()
        if self._pusher:
            self._pusher.close()
        try:
            self.records.close(has_failed=not self._has_ended)
        except BucketError:
            # It would hide why the run is ending. The records up to the last checkpoint are in the bucket already.
            if self._has_ended:
                raise


def _has_readable_safetensors(folder: Path) -> bool:
    try:
        files = Location(str(folder)).weights()
        return files.format == SAFETENSORS and bool(files.open())
    except ModelError:
        return False


def _repository_for(args: RunArguments) -> Repository | None:
    """Checks the name, and that there is a token, without yet asking the Hub."""
    training = args.training
    if not training.push_to_hub:
        return None
    name = training.hub_model_id or as_path(training.output_dir).resolve().name
    return Repository(name, training.hub_token or args.model.token, training.hub_revision, training.hub_private_repo)
