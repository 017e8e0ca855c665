"""The output folder: which of its files belong to which run, and the only code that deletes any of them.

`flax_clm_run.json` names the run that the folder belongs to. Nothing is written or removed until `claim`, which a run
calls once it has taken a step.
"""

import fcntl
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax_clm.checkpoint import Checkpoint, clear_unfinished
from flax_clm.errors import CheckpointError
from flax_clm.formats.files import file_checksum, read_json, write_json
from flax_clm.formats.paths import RUN_MANIFEST, as_path, holds, is_url, make_folder, version
from flax_clm.formats.weights import MSGPACK, PICKLE, SAFETENSORS, is_weights_file
from flax_clm.pretrained.config import CONFIG, WRITTEN_BY_US
from flax_clm.pretrained.location import STATE
from flax_clm.pretrained.model import refuse_checkpoint
from flax_clm.reporting.records import is_report_file

logger = logging.getLogger(__name__)

_PROBE = ".flax_clm-probe"


class OutputDir:
    def __init__(self, path: str | Path, lock: bool = False) -> None:
        self._lock: int | None = None
        self.path = as_path(path)
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"--output_dir {path} is a file. Name a folder.")
        if lock:
            self.lock()
        self.checkpoints: list[Checkpoint] = []  # of any run, oldest first
        self.unreadable: dict[Path, CheckpointError] = {}
        for folder in self._numbered_folders():
            if (folder / STATE).exists():
                try:
                    self.checkpoints.append(Checkpoint.read(folder))
                except CheckpointError as error:
                    self.unreadable[folder] = error
        self._manifest = self._read_manifest()

    def _numbered_folders(self) -> list[Path]:
        folders = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(folders, key=step_of)

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self.path / RUN_MANIFEST)
            return {key: manifest[key] for key in ("run_id", "finished", "model_files")} | manifest
        except (OSError, ValueError, KeyError, TypeError):
            # Checkpoints that were copied here on their own still say whose they are.
            run_id = self.checkpoints[-1].run.get("id") if self.checkpoints else None
            return {"run_id": run_id, "finished": False, "model_files": {}}

    @property
    def run_id(self) -> str | None:
        return self._manifest["run_id"]

    @property
    def finished(self) -> bool:
        return self._manifest["finished"]

    @property
    def model_step(self) -> int | None:
        """Whose weights the finished model has."""
        return self._manifest.get("model_step")

    @property
    def last_step(self) -> int | None:
        """At which the finished run ended."""
        return self._manifest.get("last_step")

    @property
    def own_checkpoints(self) -> list[Checkpoint]:
        """Those of the run that the folder belongs to, oldest first."""
        return [
            checkpoint for checkpoint in self.checkpoints if self.run_id and checkpoint.run.get("id") == self.run_id
        ]

    def incomplete_checkpoints(self) -> list[Path]:
        """Folders with weights that this run began, or once had whole, but that have no state to commit them."""
        uncommitted = [folder for folder in self._numbered_folders() if not (folder / STATE).exists()]
        return [each for each in uncommitted if (each / MSGPACK).exists() and not self._holds_other_work(each)]

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def foreign_entry(self, cache_root: Path) -> str | None:
        """The name of something here that no run of ours wrote, unless a run has adopted the folder."""
        if self.run_id or not self.path.exists():
            return None
        for entry in sorted(self.path.glob("*")):
            # A shell that is sending this run's output here has made its log file already.
            is_incidental = (
                entry.name.startswith(".") or entry.name in ("lost+found", "nohup.out") or entry.suffix == ".log"
            )
            if not (is_incidental or holds(entry, cache_root)):
                return entry.name
        return None

    def check_usable(self, cache_root: Path, may_be_foreign: bool) -> None:
        """Refuse now what would otherwise come up only after the first step."""
        refuse_checkpoint(self.path)
        # Checkpoints that can't be read get a message of their own.
        if not (may_be_foreign or self.unreadable) and (name := self.foreign_entry(cache_root)):
            raise CheckpointError(
                f"--output_dir {self.path} is not empty, and no run of flax_clm wrote what it holds, such as {name}. "
                "Use another folder, or pass --overwrite_output_dir to write beside those files."
            )
        try:
            if is_url(self.path):
                (self.path / _PROBE).write_bytes(b"")
                (self.path / _PROBE).unlink()
            else:
                existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
                tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise CheckpointError(f"Can't write to --output_dir {self.path}: {error.strerror or error}.") from error

    def lock(self) -> None:
        """Keep other runs out until `close`. The system lifts the lock if this process dies."""
        if self._lock is None and not is_url(self.path) and self.path.is_dir():
            self._lock = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                raise CheckpointError(
                    f"Another run is using {self.path}. Stop it, or use another --output_dir."
                ) from None
            except OSError as error:
                logger.debug("This file system can't lock a folder: %s", error)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def in_the_way(self, run_id: str, reads: list[Path]) -> list[Path]:
        """The folders named like checkpoints that this run must neither remove nor write into."""
        owners = {checkpoint.path: checkpoint.run.get("id") for checkpoint in self.checkpoints}
        blocking = []
        for folder in self._numbered_folders():
            is_read = any(holds(folder, path) for path in reads)
            if owners.get(folder):
                blocks = owners[folder] != run_id and (is_read or run_id == self.run_id)
            elif folder in self.unreadable:
                blocks = run_id != self.run_id
            else:
                blocks = is_read or folder in owners or self._holds_other_work(folder)
            blocking += [folder] * blocks
        return blocking

    def _holds_other_work(self, folder: Path) -> bool:
        """Of a folder that is no checkpoint: whether it is more than the remains of one of ours."""
        if not folder.is_dir() or any(is_weights_file(path.name, (SAFETENSORS, PICKLE)) for path in folder.glob("*")):
            return True
        if (folder / CONFIG).exists():
            return not self.run_id or WRITTEN_BY_US.encode() not in (folder / CONFIG).read_bytes()
        return not self.run_id and (folder / MSGPACK).exists()

    def claim(self, run_id: str, reads: list[Path]) -> None:
        """Make the folder this run's, clearing a former run's own files but none of `reads`."""
        make_folder(self.path)
        self.lock()
        if self._read_manifest()["run_id"] != self.run_id:
            raise CheckpointError(f"Another run has taken {self.path} since this one began. Use another --output_dir.")
        for folder in self._numbered_folders():
            clear_unfinished(folder)
        if self.run_id not in (None, run_id):
            self._clear_former_run(reads)
        self._write_manifest(run_id=run_id, finished=False)

    def _clear_former_run(self, reads: list[Path]) -> None:
        for checkpoint in [checkpoint for checkpoint in self.checkpoints if checkpoint.run]:
            if not any(holds(checkpoint.path, path) for path in reads):
                self._remove(checkpoint)
        read = {path.resolve() for path in reads}
        for path in list(self.path.glob("*")):
            # Reading the folder means its config and tokenizer files. Weights that are read are listed by name.
            needed = self.path.resolve() in read and not is_weights_file(path.name)
            if path.resolve() not in read and (
                is_report_file(path.name) or (not needed and self._is_own_model_file(path, path.name))
            ):
                path.unlink()
        for name in self._manifest["model_files"]:
            if "/" in name and self.path.resolve() not in read and self._is_own_model_file(self.path / name, name):
                (self.path / name).unlink()

    def _is_own_model_file(self, path: Path, name: str) -> bool:
        """A file that the user has since changed is theirs."""
        files = self._manifest["model_files"]
        return name in files and path.is_file() and files[name] == _signature(path)

    def make_room(self, step: int) -> Path:
        """The folder for this step's checkpoint, cleared of a damaged one that was skipped when resuming."""
        folder = self.checkpoint_path(step)
        for checkpoint in [checkpoint for checkpoint in self.own_checkpoints if checkpoint.path == folder]:
            self._remove(checkpoint)
        if self.unreadable.pop(folder, None):
            (folder / STATE).unlink()
        return folder

    def add(self, checkpoint: Checkpoint) -> None:
        self.checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda each: each.step)

    def rotate(self, limit: int | None, newest_step: int, best_step: int | None) -> None:
        """Once the newest is durable. It and the best are always kept, and the best counts towards the limit."""
        # Those saved outside the plan rotate among themselves, so that they never evict the others.
        for is_extra, most in ((False, limit), (True, 1)):
            alike = [each for each in self.own_checkpoints if bool(each.run.get("is_extra")) == is_extra]
            alike = [each for each in alike if each.step <= newest_step]
            spare = [each for each in alike if each.step not in (newest_step, best_step)]
            for old in spare[: max(len(alike) - most, 0)] if most else []:
                self._remove(old)

    def remove_checkpoints(self) -> None:
        """The newest goes last, so that a kill meanwhile leaves a run that can still finish."""
        for checkpoint in self.own_checkpoints:
            self._remove(checkpoint)

    def _remove(self, checkpoint: Checkpoint) -> None:
        checkpoint.remove()
        self.checkpoints.remove(checkpoint)

    def finish(self, model_files: Iterable[str], step: int, last_step: int) -> None:
        """Note the finished model's files, beside those noted before."""
        checksums = {name: _signature(self.path / name) for name in model_files if (self.path / name).is_file()}
        self._write_manifest(
            finished=True, model_step=step, last_step=last_step, model_files=self._manifest["model_files"] | checksums
        )

    def _write_manifest(self, **changes: Any) -> None:
        self._manifest |= changes
        write_json(self.path / RUN_MANIFEST, self._manifest)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def _signature(path: Path) -> str:
    return version(path) if is_url(path) else file_checksum(path)
