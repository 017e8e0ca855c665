"""One checkpoint folder: writing it, checking it and restoring it. docs/checkpoints.md describes the format.

`training_state.json` is written last and commits the checkpoint. Without it, a folder counts for nothing.
"""

import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from flax_clm import parallel
from flax_clm.errors import CheckpointError, ModelError, TrainingError, one_line
from flax_clm.formats import flax_msgpack
from flax_clm.formats.arrays import LazyArray
from flax_clm.formats.files import file_checksum, json_checksum, make_durable, read_json, write_json
from flax_clm.formats.weights import MSGPACK, nested
from flax_clm.models.config import DecoderConfig
from flax_clm.models.conversion import from_tensors, to_tensors
from flax_clm.optimizer import with_schedule_at
from flax_clm.pretrained.location import Location
from flax_clm.pretrained.model import PretrainedModel, load_params, write_flax_model
from flax_clm.train_state import LossScale, TrainState

FORMAT_VERSION = 1
STATE, OPTIMIZER = "training_state.json", "opt_state.msgpack"


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, and what its `training_state.json` says."""

    path: Path
    record: dict[str, Any] = dataclasses.field(repr=False)

    @classmethod
    def read(cls, directory: str | os.PathLike) -> "Checkpoint":
        path = Path(directory)
        if not (path / STATE).is_file():
            cause = f"has no {STATE}, so it isn't a whole checkpoint" if path.is_dir() else "doesn't exist"
            raise CheckpointError(f"{path} {cause}.")
        try:
            record = dict(read_json(path / STATE))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{path / STATE} is damaged: {one_line(error)}.") from error
        if isinstance(record.get("format_version"), int) and record["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{path} has format {record['format_version']}, from a newer flax_clm. Upgrade.")
        if record.pop("checksum", None) != json_checksum(record):
            raise CheckpointError(f"{path / STATE} is damaged: it fails its checksum.")
        return cls(path, record)

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def rows_consumed(self) -> int:
        return self.record["rows_consumed"]

    @property
    def run(self) -> dict[str, Any]:
        """What the training loop noted. Empty for a checkpoint from a loop of the user's own."""
        return self.record["run"]

    @property
    def has_optimizer(self) -> bool:
        return OPTIMIZER in self.record["files"]

    def damage(self, prefix: str = "") -> CheckpointError | None:
        """What is wrong, if anything, with the files whose names start with `prefix`."""
        for name, checksum in self.record["files"].items():
            if name.startswith(prefix) and not (self.path / name).is_file():
                return CheckpointError(f"{self.path / name} is missing.")
            if name.startswith(prefix) and file_checksum(self.path / name) != checksum:
                return CheckpointError(f"{self.path / name} is damaged: it fails its checksum.")
        return None

    def verify(self) -> None:
        if error := self.damage():
            raise error

    def remove(self) -> None:
        """Delete its own files, and the folder unless the user has put more in it."""
        # The weights go last: by them, what a kill leaves behind is known as ours.
        for name in [STATE, *sorted(self.record["files"], key=lambda name: name == MSGPACK)]:
            (self.path / name).unlink(missing_ok=True)
        for folder in sorted(self.path.glob("**/"), reverse=True):
            if not any(folder.iterdir()):
                folder.rmdir()


def save_checkpoint(
    directory: str | os.PathLike,
    state: TrainState,
    model: PretrainedModel,
    *,
    rows_consumed: int = 0,
    save_optimizer: bool = True,
    run: dict[str, Any] | None = None,
) -> Checkpoint:
    """Write `state`, with `model`'s config and tokenizer, to a folder that holds no checkpoint yet."""
    path = Path(directory)
    if (path / STATE).exists():
        raise CheckpointError(f"{path} holds a checkpoint already. Save each step to a folder of its own.")
    if np.ndim(state.step):  # replicated with a leading axis, for a pmap of the user's own
        state = jax.tree.map(lambda leaf: np.asarray(leaf)[0], state)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.params)):
        raise TrainingError(
            f"The weights aren't finite at step {state.step}, so they weren't saved. Lower --learning_rate."
        )

    path.mkdir(parents=True, exist_ok=True)
    others = set(path.rglob("*"))
    write_flax_model(path, dataclasses.replace(model, params=state.params))
    if save_optimizer:
        flax_msgpack.write_tree(path / OPTIMIZER, _optimizer_tree(state))
    ours = {file for file in path.rglob("*") if file.is_file() and (file not in others or file.suffix == ".msgpack")}
    for file in ours:
        make_durable(file)
    record = {
        "format_version": FORMAT_VERSION,
        "step": int(state.step),
        "dropout_rng": np.asarray(state.dropout_rng).tolist(),
        "loss_scale": state.loss_scale and {k: v.item() for k, v in vars(state.loss_scale).items()},
        "rows_consumed": rows_consumed,
        "run": run or {},
        "files": {file.relative_to(path).as_posix(): file_checksum(file) for file in sorted(ours)},
    }
    write_json(path / STATE, record | {"checksum": json_checksum(record)})
    make_durable(path.parent)
    return Checkpoint(path, record)


def _is_like_params(node: Any, params: Any) -> bool:
    return isinstance(node, dict) and node.keys() == params.keys()


def _optimizer_tree(state: TrainState) -> dict[str, Any]:
    """Optax's state, with every tree of moments under the names that the weights have on disk."""

    def convert(node: Any) -> Any:
        if _is_like_params(node, state.params):
            return nested(to_tensors(node, state.decoder.config, "flax"))
        return {key: convert(child) for key, child in node.items()} if isinstance(node, dict) else np.asarray(node)

    return convert(serialization.to_state_dict(state.opt_state))


def restore_checkpoint(directory: str | os.PathLike, state: TrainState) -> tuple[TrainState, Checkpoint]:
    """`state` with the saved values in it, and the checkpoint, whose `rows_consumed` restarts the data loader."""
    checkpoint = Checkpoint.read(directory)
    checkpoint.verify()
    if not checkpoint.has_optimizer:
        raise CheckpointError(f"{directory} was saved without its optimizer. load_pretrained reads its weights.")
    return load_state(checkpoint, state), checkpoint


def load_state(checkpoint: Checkpoint, template: TrainState) -> TrainState:
    """A verified checkpoint's state on the devices. Only `template`'s shapes are used, so it may be abstract."""
    config, record = template.decoder.config, checkpoint.record
    params = load_params(Location(str(checkpoint.path)).weights(), config, checkpoint.path)
    if checkpoint.has_optimizer:
        opt_state = _load_optimizer(checkpoint.path / OPTIMIZER, template, config)
    else:
        opt_state = parallel.create_replicated(template.tx.init, params)
        opt_state = with_schedule_at(opt_state, parallel.replicate(np.int32(checkpoint.step)))
    loss_scale = template.loss_scale and LossScale()
    if loss_scale and record["loss_scale"]:
        loss_scale = LossScale(
            np.float32(record["loss_scale"]["scale"]), np.int32(record["loss_scale"]["finite_steps"])
        )
    small = {
        "step": np.int32(checkpoint.step),
        "dropout_rng": np.uint32(record["dropout_rng"]),
        "loss_scale": loss_scale,
    }
    return template.replace(params=params, opt_state=opt_state, **parallel.replicate(small))


def _load_optimizer(path: Path, template: TrainState, config: DecoderConfig) -> Any:
    def convert(wanted: Any, stored: Any) -> Any:
        if _is_like_params(wanted, template.params) and isinstance(stored, dict):
            return from_tensors(flatten_dict(stored, sep="."), config, "flax", path)
        if isinstance(wanted, dict) and isinstance(stored, dict) and wanted.keys() == stored.keys():
            return {key: convert(wanted[key], stored[key]) for key in wanted}
        if isinstance(stored, LazyArray) and stored.shape == getattr(wanted, "shape", None):
            return parallel.replicate(stored.read().astype(wanted.dtype))
        raise CheckpointError(f"{path} holds the state of another optimizer than this run's.")

    try:
        loaded = convert(serialization.to_state_dict(template.opt_state), flax_msgpack.read_tree(path))
    except (ValueError, ModelError) as error:
        raise CheckpointError(f"Can't restore {path}: {one_line(error)}") from error
    return serialization.from_state_dict(template.opt_state, loaded)


class BackgroundWriter:
    """Runs one save at a time beside the training. A save that failed raises at the next call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "flax_clm-checkpoint")
        self._saving: Future | None = None

    def start(self, state: TrainState, write: Callable[[TrainState], None]) -> None:
        """Returns once `state` is copied off the devices."""
        self.wait()  # so that the host holds at most one copy
        self._saving = self._thread.submit(write, parallel.to_host(state))

    def check(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        try:
            _ = saving and saving.result()
        except OSError as error:
            raise CheckpointError(f"Can't save the checkpoint: {error}. Earlier ones are untouched.") from error

    def close(self) -> None:
        self._thread.shutdown()
