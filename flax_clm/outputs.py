"""All that a run writes: records, checkpoints in the background, the finished model, and pushes to the Hub."""

import dataclasses
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from flax_clm import hosts, parallel
from flax_clm.arguments import ModelArguments, TrainingArguments
from flax_clm.data.loader import Position
from flax_clm.errors import CheckpointError, FlaxClmError, one_line
from flax_clm.formats.files import write_json
from flax_clm.formats.paths import as_path
from flax_clm.formats.weights import SAFETENSORS, is_weights_file
from flax_clm.hub.push import BackgroundPusher
from flax_clm.hub.repository import Repository
from flax_clm.pretrained.model import save_pretrained
from flax_clm.reporting.card import write_card
from flax_clm.reporting.records import EVAL_RESULTS, TRAIN_RESULTS, Record, Records
from flax_clm.run import Run
from flax_clm.train_state import TrainState

logger = logging.getLogger(__name__)


def repository_for(model_args: ModelArguments, args: TrainingArguments) -> Repository | None:
    """Checks the name, and that there is a token, without yet asking the Hub."""
    if not args.push_to_hub:
        return None
    name = args.hub_model_id or as_path(args.output_dir).resolve().name
    return Repository(name, args.hub_token or model_args.token, args.hub_revision, args.hub_private_repo)


class Outputs:
    """Every host calls these methods. They act on the leader, the only host with a `run`, and fail on all alike."""

    def __init__(self, run: Run, repository: Repository | None) -> None:
        self._run, self._repository = run, repository
        self._writer = ThreadPoolExecutor(1, "flax_clm-checkpoint")
        self._saving: Future | None = None
        self._pusher: BackgroundPusher | None = None
        self._pushed_step: int | None = None
        self._records: Records | None = None

    @hosts.leader_only
    def prepare(self) -> None:
        """Before the first step, and without writing to the folder."""
        run = self._run
        self._folder = run.output.path
        # Exporting a finished run again would undo the user's edits to its files.
        has_weights = any(is_weights_file(path.name, (SAFETENSORS,)) for path in self._folder.glob("*"))
        is_done = run.plan.is_at_home and run.plan.start_step == run.plan.total_steps
        self._is_exported = run.output.finished and has_weights and is_done
        if self._repository:
            self._repository.only_for_run = None if run.args.hub_model_id else run.start.run_id
            self._pusher = BackgroundPusher(self._repository, self._folder)

    @hosts.leader_only
    def open(self) -> None:
        run = self._run
        run.output.claim(run.start.run_id, run.inputs.reads)
        self._records = Records(self._folder)
        self._records.open(resumed_at=run.start.step if run.plan.is_at_home else None)

    @property
    def _open_records(self) -> Records:
        assert self._records is not None
        return self._records

    def history(self) -> list[Record]:
        return hosts.from_leader(lambda: self._records.history if self._records else [])

    def has_evaluated(self, step: int) -> bool:
        return hosts.from_leader(lambda: self._open_records.evaluation_at(step) is not None)

    @hosts.leader_only
    def record(self, record: Record) -> None:
        self._open_records.add(record)

    def save(self, state: TrainState, position: Position, counters: dict[str, Any], is_extra: bool = False) -> None:
        """Returns once `state` is copied off the devices. `is_extra` is for a save by the clock or at an interrupt."""
        self.wait_for_save()  # so that the host holds at most one copy
        keeps_optimizer = hosts.from_leader(lambda: self._run.args.save_optimizer)
        copy = parallel.to_host(state if keeps_optimizer else state.replace(opt_state=None))

        def write() -> None:
            self._push_checkpoint(copy.params, int(copy.step), self._run.save(copy, position, counters, is_extra))

        def start() -> None:
            self._open_records.flush()
            self._saving = self._writer.submit(write)

        hosts.on_leader(start)

    @property
    def save_has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    @hosts.leader_only
    def wait_for_save(self) -> None:
        saving, self._saving = self._saving, None
        try:
            _ = saving and saving.result()
        except FlaxClmError:
            raise
        except Exception as error:  # a bucket's driver raises more than OSError
            raise CheckpointError(
                f"Can't save the checkpoint: {one_line(error)}. Earlier ones are untouched."
            ) from error

    def _push_checkpoint(self, params: Any, step: int, path: Path) -> None:
        """Unless the finished model is about to follow."""
        plan = self._run.plan
        if self._pusher and step != self._pushed_step and (step < plan.total_steps or plan.stops_early):
            self._pushed_step = step
            self._pusher.push(dataclasses.replace(self._run.inputs.model, params=params), self._run.notes, step, path)

    @hosts.leader_only
    def stop(self, params: Any, step: int) -> None:
        logger.info("Stopped at step %d of %d. To go on, drop or raise --stop_steps.", step, self._run.plan.total_steps)
        self._push_checkpoint(params, step, self._run.output.checkpoint_path(step))

    @hosts.leader_only
    def finish(self, params: Any, train_results: Record, eval_results: Record | None) -> None:
        run, records = self._run, self._open_records
        step, model = run.plan.total_steps, dataclasses.replace(run.inputs.model, params=params)
        if eval_results:
            write_json(self._folder / EVAL_RESULTS, eval_results)
        elif step > run.plan.start_step:
            (self._folder / EVAL_RESULTS).unlink(missing_ok=True)  # they were an earlier model's
        write_json(self._folder / TRAIN_RESULTS, train_results)
        records.flush()
        files = [] if self._is_exported else save_pretrained(model, self._folder)
        files += write_card(self._folder, self._folder.resolve().name, model, run.notes, records.history)
        run.output.finish(files)
        logger.info("The finished model is in %s", self._folder)
        if self._pusher:
            self._pusher.push(model, run.notes, step, self._folder)

    def wait_for_push(self) -> None:
        if self._pusher:
            self._pusher.finish()

    def close(self) -> None:
        self._writer.shutdown()
        if self._records:
            self._records.close()
        if self._pusher:
            self._pusher.close()
