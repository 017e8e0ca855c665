"""The output folder: which of its files belong to which run, and the only code that deletes any of them.

`flax_clm_run.json` names the run that the folder belongs to. Nothing is written or removed until `claim`, which a run
calls once it has taken a step.
"""

import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax_clm.checkpoint import STATE, Checkpoint
from flax_clm.errors import CheckpointError
from flax_clm.formats.files import file_checksum, read_json, write_json
from flax_clm.formats.weights import MSGPACK, is_weights_file
from flax_clm.reporting.records import is_report_file

MANIFEST = "flax_clm_run.json"


class OutputDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"--output_dir {path} is a file. Name a folder.")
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
            manifest = read_json(self.path / MANIFEST)
            return {key: manifest[key] for key in ("run_id", "finished", "model_files")}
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
    def own_checkpoints(self) -> list[Checkpoint]:
        """Those of the run that the folder belongs to, oldest first."""
        return [
            checkpoint for checkpoint in self.checkpoints if self.run_id and checkpoint.run.get("id") == self.run_id
        ]

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def foreign_entry(self, cache_root: Path) -> str | None:
        """The name of something here that no run of ours wrote, unless a run has adopted the folder."""
        if self.run_id or not self.path.exists():
            return None
        for entry in sorted(self.path.iterdir()):
            if not (entry.name.startswith(".") or entry.name == "lost+found" or holds(entry, cache_root)):
                return entry.name
        return None

    def check_usable(self, cache_root: Path, may_be_foreign: bool) -> None:
        """Refuse now what would otherwise come up only after the first step."""
        # Checkpoints that can't be read get a message of their own.
        if not (may_be_foreign or self.unreadable) and (name := self.foreign_entry(cache_root)):
            raise CheckpointError(
                f"--output_dir {self.path} is not empty, and no run of flax_clm wrote what it holds, such as {name}. "
                "Use another folder, or pass --overwrite_output_dir to write beside those files."
            )
        existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise CheckpointError(f"Can't write to --output_dir {self.path}: {error.strerror}.") from error

    def _is_torn(self, folder: Path) -> bool:
        """Whether a run of ours was killed while writing or removing it."""
        if not self.run_id or not folder.is_dir() or (folder / STATE).exists():
            return False
        return (folder / MSGPACK).exists() or not any(folder.iterdir())

    def in_the_way(self, run_id: str, reads: list[Path]) -> list[Path]:
        """The folders named like checkpoints that this run must neither remove nor write into."""
        ours = {checkpoint.path: checkpoint for checkpoint in self.checkpoints if checkpoint.run}
        blocking = []
        for folder in self._numbered_folders():
            is_read = any(holds(folder, path) for path in reads)
            if folder in ours:
                blocks = ours[folder].run["id"] != run_id and (is_read or run_id == self.run_id)
            elif folder in self.unreadable:
                blocks = run_id != self.run_id
            else:
                blocks = (is_read or not self._is_torn(folder)) and folder not in self._emptied()
            blocking += [folder] * blocks
        return blocking

    def _emptied(self) -> list[Path]:
        """Folders that hold only what the user added to a checkpoint that has since been removed."""
        names = ("config.json", STATE, MSGPACK)
        return [f for f in self._numbered_folders() if f.is_dir() and not any((f / name).exists() for name in names)]

    def claim(self, run_id: str, reads: list[Path]) -> None:
        """Make the folder this run's, clearing a former run's own files but none of `reads`."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in self._numbered_folders():
            if self._is_torn(folder) and not any(holds(folder, path) for path in reads):
                shutil.rmtree(folder)
        if self.run_id not in (None, run_id):
            self._clear_former_run(reads)
        self._write_manifest(run_id=run_id, finished=False)

    def _clear_former_run(self, reads: list[Path]) -> None:
        for checkpoint in [checkpoint for checkpoint in self.checkpoints if checkpoint.run]:
            if not any(holds(checkpoint.path, path) for path in reads):
                self._remove(checkpoint)
        read = {path.resolve() for path in reads}
        for path in list(self.path.iterdir()):
            # Reading the folder means its config and tokenizer files. Weights that are read are listed by name.
            needed = self.path.resolve() in read and not is_weights_file(path.name)
            if path.resolve() not in read and (
                is_report_file(path.name) or (not needed and self._is_own_model_file(path))
            ):
                path.unlink()

    def _is_own_model_file(self, path: Path) -> bool:
        """A file that the user has since changed is theirs."""
        files = self._manifest["model_files"]
        return path.name in files and path.is_file() and files[path.name] == file_checksum(path)

    def make_room(self, step: int) -> Path:
        """The folder for this step's checkpoint, cleared of a damaged one that was skipped when resuming."""
        folder = self.checkpoint_path(step)
        for checkpoint in [checkpoint for checkpoint in self.own_checkpoints if checkpoint.path == folder]:
            self._remove(checkpoint)
        if self.unreadable.pop(folder, None):
            shutil.rmtree(folder)
        return folder

    def add(self, checkpoint: Checkpoint, limit: int | None) -> None:
        """Note a checkpoint that is now durable, and only then rotate older ones out."""
        self.checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda each: each.step)
        if limit:
            for old in [each for each in self.own_checkpoints if each.step <= checkpoint.step][:-limit]:
                self._remove(old)

    def _remove(self, checkpoint: Checkpoint) -> None:
        checkpoint.remove()
        self.checkpoints.remove(checkpoint)

    def finish(self, model_files: Iterable[str]) -> None:
        checksums = {name: file_checksum(self.path / name) for name in model_files if (self.path / name).is_file()}
        self._write_manifest(finished=True, model_files=checksums)

    def _write_manifest(self, **changes: Any) -> None:
        self._manifest |= changes
        write_json(self.path / MANIFEST, self._manifest)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def holds(folder: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
