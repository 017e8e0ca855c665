"""One checkpoint folder: writing it, checking it and restoring it. docs/checkpoints.md describes the format.

`training_state.json` is written last and commits the checkpoint. Without it, a folder counts for nothing.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from flax_clm.data.loader import Position
from flax_clm.distributed.sharding import Parallelism
from flax_clm.errors import CheckpointError, ModelError, TrainingError, explain, one_line
from flax_clm.formats import flax_msgpack, format_1, old_checkpoint
from flax_clm.formats.files import (
    DRAFT,
    draft_folder,
    file_checksum,
    files_in,
    json_checksum,
    make_durable,
    move_in,
    read_json,
    write_json,
)
from flax_clm.formats.paths import as_path, last_folder_with, move_file, on_disk, prune
from flax_clm.formats.weights import OPTIMIZER, write_msgpack
from flax_clm.models.conversion import from_tensors, to_tensors
from flax_clm.models.optimizer_state import as_stored, from_stored
from flax_clm.pretrained.adapter import Adapter, read_adapter, write_adapter
from flax_clm.pretrained.location import STATE, Location
from flax_clm.pretrained.model import PretrainedModel, write_description
from flax_clm.train_state import LossScale, TrainState

FORMAT_VERSION = 2
_UNCOMMITTED = ".flax_clm-uncommitted.json"  # the state's name while files come or go; it lists them


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A committed checkpoint, and what its `training_state.json` says."""

    path: Path
    record: dict[str, Any]  # as the newest format has it, but for its `format_version`
    record_checksum: str  # as it is stored

    def __repr__(self) -> str:
        return f"Checkpoint({self.path}, step {self.step})"

    @classmethod
    def read(cls, directory: str | os.PathLike) -> "Checkpoint":
        path = as_path(directory)
        if not (path / STATE).is_file():
            cause = f"has no {STATE}, so it isn't a whole checkpoint" if path.is_dir() else "doesn't exist"
            inside = last_folder_with(path, STATE)
            hint = f"Did you mean {inside}?" if inside else "For weights alone, use --model_name_or_path."
            raise CheckpointError(f"{path} {cause}. {hint}" if path.is_dir() else f"{path} {cause}.")
        with explain((ValueError, TypeError), CheckpointError, f"{path / STATE} is damaged"):
            record = dict(read_json(path / STATE))
        if record.keys() == {"step"}:
            record = old_checkpoint.read_record(path, record["step"], lambda: Location(str(path)).weights().paths)
            return cls(path, record, json_checksum(record))
        if isinstance(record.get("format_version"), int) and record["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{path} has format {record['format_version']}, from a newer flax_clm. Upgrade.")
        if (checksum := record.pop("checksum", None)) != json_checksum(record):
            raise CheckpointError(f"{path / STATE} is damaged: it fails its checksum.")
        if record["format_version"] == 1:
            record |= {"run": format_1.migrated_run(record["run"]), "sources": record["run"].get("sources")}
        return cls(path, record, checksum)

    @property
    def is_predecessors(self) -> bool:
        return "lacks" in self.record

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def rows_consumed(self) -> int | None:
        """The position in the data, or None for the predecessor's checkpoints, which don't record it."""
        return self.record["rows_consumed"]

    @property
    def position(self) -> Position:
        return Position(self.rows_consumed or 0, self.record.get("sources"))

    @property
    def run(self) -> dict[str, Any]:
        """What the training loop noted. Empty for a checkpoint from a loop of the user's own."""
        return self.record["run"]

    @property
    def has_optimizer(self) -> bool:
        return OPTIMIZER in self.record["files"]

    def damage(self, is_needed: Callable[[str], bool] = bool) -> CheckpointError | None:
        """What is wrong, if anything, with the files whose names are needed."""
        for name in filter(is_needed, [] if self.is_predecessors else self.record["files"]):
            if not (self.path / name).is_file():
                return CheckpointError(f"{self.path / name} is missing.")
            if file_checksum(self.path / name) != self.record["files"][name]:
                return CheckpointError(f"{self.path / name} is damaged: it fails its checksum.")
        return None

    def verify(self, optimizer: bool = True) -> None:
        if error := self.damage(lambda name: optimizer or name != OPTIMIZER):
            raise error

    def remove(self) -> None:
        """Delete its own files, and the folder unless the user has put more in it. Of a link, only the link goes."""
        if self.path.is_symlink():
            self.path.unlink()
        elif (self.path / STATE).exists():
            move_file(self.path / STATE, self.path / _UNCOMMITTED)
            clear_unfinished(self.path)


def clear_unfinished(folder: Path) -> None:
    """Delete what a save or a removal that didn't finish has left in `folder`, and nothing else."""
    if folder.is_symlink() or not folder.is_dir():
        return
    if any(folder.glob("*")) and not any((folder / name).exists() for name in (DRAFT, _UNCOMMITTED)):
        return
    if (folder / _UNCOMMITTED).exists():
        # Beside the state itself, it is only left over from renaming in a bucket.
        listed = [] if (folder / STATE).exists() else read_json(folder / _UNCOMMITTED)["files"]
        for name in [*listed, _UNCOMMITTED]:
            (folder / name).unlink(missing_ok=True)
    prune(folder, DRAFT)


def save_checkpoint(
    directory: str | os.PathLike,
    state: TrainState,
    model: PretrainedModel,
    *,
    rows_consumed: int = 0,
    position: Position | None = None,
    save_optimizer: bool = True,
    run: dict[str, Any] | None = None,
) -> Checkpoint:
    """Write `state`, with `model`'s config and tokenizer, to a folder that holds no checkpoint yet.

    The place in the data is a loader's `position`. For one source that isn't streamed, `rows_consumed` is enough.
    """
    position = position or Position(rows_consumed)
    path = as_path(directory)
    if (path / STATE).exists():
        raise CheckpointError(f"{path} holds a checkpoint already. Save each step to a folder of its own.")
    if np.ndim(state.step):  # replicated with a leading axis, for a pmap of the user's own
        state = jax.tree.map(lambda leaf: np.asarray(leaf)[0], state)
    check_finite(state.params, int(state.step))

    try:
        with draft_folder(path) as draft:
            if state.lora:
                write_adapter(draft, Adapter(state.lora, state.params))
            else:
                write_msgpack(draft, to_tensors(state.params, state.decoder.config, "flax"))
            write_description(draft, model)
            if save_optimizer:
                moments = as_stored(serialization.to_state_dict(state.opt_state), state.decoder.config)
                flax_msgpack.write_tree(draft / OPTIMIZER, moments)
            record: dict[str, Any] = {
                "format_version": FORMAT_VERSION,
                "step": int(state.step),
                "dropout_rng": np.asarray(state.dropout_rng).tolist(),
                "loss_scale": state.loss_scale and {k: v.item() for k, v in vars(state.loss_scale).items()},
                "rows_consumed": int(position.rows_consumed),
                "sources": position.sources,
                "run": run or {},
                **({"base": state.lora.base._asdict()} if state.lora else {}),
                "files": {name: file_checksum(draft / name) for name in files_in(draft)},
            }
            write_json(path / _UNCOMMITTED, record | {"checksum": json_checksum(record)})
            move_in(draft, path, list(record["files"]))
    except OSError:
        with contextlib.suppress(OSError):
            clear_unfinished(path)
            prune(path, DRAFT)
        raise
    move_file(path / _UNCOMMITTED, path / STATE)
    make_durable(path)
    make_durable(path.parent)
    return Checkpoint(path, record, json_checksum(record))


def check_finite(params: Any, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise TrainingError(f"The weights aren't finite at step {step}, so they weren't saved. Lower --learning_rate.")


def restore_checkpoint(directory: str | os.PathLike, state: TrainState) -> tuple[TrainState, Checkpoint]:
    """`state` with the saved values in it, sharded as it is, and the checkpoint, whose `position` restarts a loader."""
    checkpoint = Checkpoint.read(directory)
    checkpoint.verify()
    if not checkpoint.has_optimizer:
        raise CheckpointError(f"{directory} has no optimizer state to restore. load_pretrained reads its weights.")
    stored = open_state(checkpoint, state) | {"opt_state": open_optimizer(checkpoint, state)}
    return state.replace(**Parallelism().place(stored, {name: getattr(state, name) for name in stored})), checkpoint


def open_trained(checkpoint: Checkpoint, template: TrainState) -> Any:
    """The weights, or under LoRA the adapters."""
    location, config = Location(str(checkpoint.path)), template.decoder.config
    adapter = read_adapter(location, config)
    saved, wanted = (
        lora and (lora.rank, lora.modules, lora.tokens) for lora in (adapter and adapter.lora, template.lora)
    )
    if saved != wanted:
        raise CheckpointError(
            f"{checkpoint.path} was saved with {adapter.lora if adapter else 'no LoRA'}, unlike this run. "
            "Pass the same model and LoRA flags, or start a new run from its weights with --model_name_or_path."
        )
    if adapter and adapter.lora.base.checksum != template.lora.base.checksum:
        raise CheckpointError(
            f"{checkpoint.path} adapts {adapter.lora.base.name}, whose weights were not this run's. "
            "Pass the unchanged frozen model as --model_name_or_path."
        )
    if adapter:
        return adapter.params
    files = location.weights()
    return from_tensors(files.open(), config, files.style, checkpoint.path)


def open_state(checkpoint: Checkpoint, template: TrainState) -> dict[str, Any]:
    """The fields of a verified checkpoint's state, but for the optimizer's, not yet read. `template` gives shapes."""
    record = checkpoint.record
    stored: dict[str, Any] = {"step": np.int32(checkpoint.step), "params": open_trained(checkpoint, template)}
    if record["dropout_rng"]:
        stored["dropout_rng"] = np.array(record["dropout_rng"], np.uint32)
    if template.loss_scale and record["loss_scale"]:
        stored["loss_scale"] = LossScale(**record["loss_scale"])
    return stored


def open_optimizer(checkpoint: Checkpoint, template: TrainState) -> Any:
    path, config = checkpoint.path / OPTIMIZER, template.decoder.config
    try:
        if checkpoint.is_predecessors:
            stored = old_checkpoint.read_optimizer(path).adamw
        else:
            stored = flax_msgpack.read_tree(on_disk(path))
        if checkpoint.record.get("format_version") == 1:
            stored = as_stored(stored, config)  # it had the state of Muon and Adafactor under the decoder's names
        loaded = from_stored(stored, serialization.to_state_dict(template.opt_state), config, path)
    except KeyError:
        raise CheckpointError(f"{path} holds the state of another optimizer than this run's.") from None
    except (ValueError, ModelError) as error:
        raise CheckpointError(f"Can't restore {path}: {one_line(error)}") from error
    return serialization.from_state_dict(template.opt_state, loaded)
