"""Where a run starts: afresh, from its own newest checkpoint, or from the one named.

docs/checkpoints.md has the rules.
"""

import dataclasses
import logging
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flax_clm.arguments import TrainingArguments
from flax_clm.checkpoint import Checkpoint
from flax_clm.errors import CheckpointError
from flax_clm.formats.files import json_checksum
from flax_clm.formats.paths import as_path
from flax_clm.identity import BATCH, Identity, describe
from flax_clm.models.config import DecoderConfig
from flax_clm.output_dir import OutputDir, step_of
from flax_clm.pretrained.location import STATE

logger = logging.getLogger(__name__)

_BATCH_FLAGS = ("total_train_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumed_from: dict[str, str] | None = None  # the --resume_from_checkpoint that this run has applied
    changed: frozenset[str] = frozenset()

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def counters(self) -> dict[str, Any] | None:
        return self.checkpoint.run.get("counters") if self.checkpoint else None


def named_checkpoint(output: OutputDir, name: str) -> Checkpoint:
    """What `--resume_from_checkpoint` stands for now: that folder, or what has been saved since it was applied."""
    path = as_path(name)
    try:
        named: Checkpoint | CheckpointError = Checkpoint.read(path)
    except CheckpointError as error:
        named = error  # which is no matter if it was applied and then rotated out
    for checkpoint in output.own_checkpoints[-1:]:
        origin = checkpoint.run["resumed_from"] or {}
        if (
            origin == _origin(output, named)
            if isinstance(named, Checkpoint)
            else origin.get("path") == _relative(output, path)
        ):
            newest = _newest_whole(output, may_be_none=isinstance(named, Checkpoint))
            if newest and newest.run["resumed_from"] == origin:
                return newest
    if isinstance(named, CheckpointError):
        raise CheckpointError(f"--resume_from_checkpoint: {named}")
    named.verify()
    return named


def _relative(output: OutputDir, path: Path) -> str:
    """A name for `path` that survives moving the output folder, if it lies inside."""
    return str(path.resolve()).removeprefix(f"{output.path.resolve()}/")


def _origin(output: OutputDir, checkpoint: Checkpoint) -> dict[str, str]:
    return {"path": _relative(output, checkpoint.path), "checksum": json_checksum(checkpoint.record)}


def choose_start(output: OutputDir, args: TrainingArguments, identity: Identity, named: Checkpoint | None) -> Start:
    return _from_named(output, args, identity, named) if named else _from_own(output, args, identity)


def _from_own(output: OutputDir, args: TrainingArguments, identity: Identity) -> Start:
    overwrite, afresh = (
        args.overwrite_output_dir,
        "Pass --overwrite_output_dir to start afresh, or use another --output_dir",
    )
    if output.finished and overwrite:
        return Start()
    if overwrite and output.own_checkpoints and (changed := identity.changed_settings(output.own_checkpoints[-1])):
        saved = output.own_checkpoints[-1]
        same_flags = all(saved.run["arguments"].get(name) == getattr(args, name) for name in _BATCH_FLAGS)
        if changed.keys() == {BATCH} and same_flags:
            raise CheckpointError(
                f"The command is the same, but the number of devices isn't: {describe(changed)}.\n"
                f"Pass --total_train_batch_size {changed[BATCH][0]} to keep it, "
                f"or --resume_from_checkpoint {saved.path} to change it."
            )
        return _overwriting(output, describe(changed))
    newest = _newest_whole(output, may_be_none=overwrite and not output.run_id)
    for folder in output.incomplete_checkpoints():
        # Only the first save can be cut short with no whole checkpoint before it.
        if newest is None and args.save_strategy == "steps" and step_of(folder) > args.save_steps:
            raise _none_is_whole(output, f"{folder / STATE} is missing.")
        if newest is None or step_of(folder) > newest.step:
            logger.warning("Skipping a checkpoint: %s is missing.", folder / STATE)
    if newest is None:
        if output.finished:
            raise CheckpointError(
                f"{output.path} holds a finished run but none of its checkpoints, so it can't go on. {afresh}."
            )
        if not overwrite and any(checkpoint.run for checkpoint in output.checkpoints):
            raise CheckpointError(f"{output.path} holds checkpoints of another run. {afresh}.")
        return Start()

    problem = describe(identity.changes(newest))
    if not problem and not newest.has_optimizer and newest.step < newest.run["total_steps"]:
        problem = "it was saved with --no_save_optimizer"
    if problem and overwrite:
        return _overwriting(output, problem)
    if problem:
        raise CheckpointError(
            f"Can't continue exactly from {newest.path}: {problem}.\nPass --resume_from_checkpoint {newest.path} to "
            "continue anyway, --overwrite_output_dir to start afresh, or another --output_dir."
        )
    return _continuing(newest)


def _overwriting(output: OutputDir, reason: str) -> Start:
    logger.warning(
        "Starting afresh, and removing the unfinished run in %s after the first step: %s.", output.path, reason
    )
    return Start()


def _continuing(checkpoint: Checkpoint) -> Start:
    logger.info("Continuing from %s", checkpoint.path)
    return Start(checkpoint, checkpoint.run["id"], checkpoint.run["resumed_from"])


def _from_named(output: OutputDir, args: TrainingArguments, identity: Identity, named: Checkpoint) -> Start:
    asked = as_path(args.resume_from_checkpoint)
    if differences := identity.changed_options(named, _architecture):
        raise CheckpointError(f"{named.path} has another architecture: {describe(differences)}. Use its config.")
    changed = identity.changes(named)
    same_run = bool(named.run) and named.run["id"] == output.run_id
    later = [checkpoint for checkpoint in output.checkpoints if checkpoint.step > named.step]

    if named.path != asked:  # applied before, and this is what the run has saved since
        if not changed:
            return _continuing(named)
        later = [named]
    elif later and same_run and not changed and later[-1] in output.own_checkpoints:
        newest = _newest_whole(output, may_be_none=True) or named
        if newest.step <= named.step:
            later = []  # all damaged, so this run replaces them
        elif newest.has_optimizer and not identity.changes(newest):
            return dataclasses.replace(_continuing(newest), resumed_from=_origin(output, named))
    if later:
        raise CheckpointError(
            f"{output.path} holds {later[-1].path.name}, from a later step of another run or of other settings, which "
            f"resuming from {asked} would lose.\n"
            f"Use another --output_dir, or pass --resume_from_checkpoint {later[-1].path}."
        )
    if not same_run and (output.finished or output.own_checkpoints) and not args.overwrite_output_dir:
        raise CheckpointError(f"{output.path} holds another run. Pass --overwrite_output_dir, or another --output_dir.")

    logger.info("Continuing from %s", named.path)
    if changed:
        logger.warning("Changed since that checkpoint: %s.", describe(changed))
    if named.is_predecessors:
        lacks = " or ".join(named.record["lacks"])
        logger.warning(
            "Hugging Face's recipe saved it, so it can't give %s. Its settings can't be compared either.", lacks
        )
    elif not named.has_optimizer:
        logger.warning("It was saved with --no_save_optimizer, so the optimizer's state starts again from zero.")
    start = Start(named, resumed_from=_origin(output, named), changed=frozenset(changed))
    return dataclasses.replace(start, run_id=named.run["id"]) if same_run else start


def _newest_whole(output: OutputDir, may_be_none: bool) -> Checkpoint | None:
    """Damaged checkpoints are skipped, but never in favour of starting again from nothing."""
    damage = {step_of(folder): error for folder, error in output.unreadable.items()}
    found = None
    for checkpoint in reversed(output.own_checkpoints):
        if (error := checkpoint.damage()) is None:
            found = checkpoint
            break
        damage[checkpoint.step] = error
    if damage and not found and not may_be_none:
        raise _none_is_whole(output, damage[max(damage)])
    for step in sorted(damage):
        if not found or step > found.step:
            logger.warning("Skipping a checkpoint: %s", damage[step])
    return found


def _none_is_whole(output: OutputDir, cause: object) -> CheckpointError:
    return CheckpointError(
        f"No checkpoint in {output.path} is whole: {cause}\n"
        "Restore one from a copy, or delete them to start again from step 0."
    )


def _architecture(config: DecoderConfig) -> DecoderConfig:
    """`config` without what only training sees."""
    layers = [
        dataclasses.replace(each, attention=dataclasses.replace(each.attention, dropout=0)) for each in config.layers
    ]
    rates = dict.fromkeys(("embedding_dropout", "residual_dropout", "activation_dropout", "init_std"), 0.0)
    return dataclasses.replace(config, layers=tuple(layers), padding_id=None, residual_init_std=None, **rates)  # type: ignore[arg-type]
