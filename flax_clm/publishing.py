"""What a run hands out: the finished model with its card, and pushes to the Hub."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from flax_clm.arguments import ModelArguments, TrainingArguments
from flax_clm.formats.weights import SAFETENSORS, is_weights_file
from flax_clm.hub.card import write_card
from flax_clm.hub.push import BackgroundPusher
from flax_clm.hub.repository import Repository
from flax_clm.pretrained.model import PretrainedModel, save_pretrained
from flax_clm.reporting.records import Record
from flax_clm.run import Run

logger = logging.getLogger(__name__)


def repository_for(model_args: ModelArguments, args: TrainingArguments) -> Repository | None:
    """Checks the name, and that there is a token, without yet asking the Hub."""
    if not args.push_to_hub:
        return None
    name = args.hub_model_id or Path(args.output_dir).expanduser().resolve().name
    return Repository(name, args.hub_token or model_args.token, args.hub_revision, args.hub_private_repo)


class Publisher:
    def __init__(self, run: Run, repository: Repository | None) -> None:
        self._run, self._folder = run, run.output.path
        # Exporting a finished run again would undo the user's edits to its files.
        has_weights = any(is_weights_file(path.name, (SAFETENSORS,)) for path in self._folder.glob("*"))
        self._is_exported = run.output.finished and has_weights and run.is_at_home and run.start.step == run.total_steps
        if repository and not run.args.hub_model_id:
            repository.only_for_run = run.start.run_id
        self._pusher = BackgroundPusher(repository, self._folder) if repository else None
        self._pushed_step: int | None = None

    def push_checkpoint(self, params: Any, step: int, path: Path) -> None:
        """Unless the finished model is about to follow."""
        if self._pusher and step != self._pushed_step and (step < self._run.total_steps or self._run.stops_early):
            self._pushed_step = step
            self._pusher.push(dataclasses.replace(self._run.inputs.model, params=params), self._run.notes, step, path)

    def finish(self, model: PretrainedModel, history: list[Record]) -> None:
        files = [] if self._is_exported else save_pretrained(model, self._folder)
        files += write_card(self._folder, self._folder.resolve().name, model, self._run.notes, history)
        self._run.output.finish(files)
        logger.info("The finished model is in %s", self._folder)
        if self._pusher:
            self._pusher.push(model, self._run.notes, self._run.total_steps, self._folder)

    def wait(self) -> None:
        if self._pusher:
            self._pusher.finish()

    def close(self) -> None:
        if self._pusher:
            self._pusher.close()
