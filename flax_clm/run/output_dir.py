"""The output folder: which run it belongs to, that run's checkpoints, and the only code that moves or deletes any.

`flax_clm_run.json` names the run. Nothing is written until `claim`, which a new run calls once it has taken a step.
"""

import dataclasses
import fcntl
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flax_clm.checkpoint import Checkpoint, clear_unfinished
from flax_clm.errors import CheckpointError, explain
from flax_clm.formats.files import DRAFT, file_checksum, read_json, write_json
from flax_clm.formats.paths import RUN_MANIFEST, as_path, copy_file, holds, is_url, make_folder, move_file, prune
from flax_clm.formats.weights import MSGPACK, PICKLE, SAFETENSORS, is_weights_file
from flax_clm.pretrained.adapter import ADAPTER_FILES
from flax_clm.pretrained.config import CONFIG, WRITTEN_BY_US, read_options
from flax_clm.pretrained.files import is_model_file, refuse_checkpoint
from flax_clm.pretrained.location import STATE, Location
from flax_clm.reporting.card import CARD, CURVE, users_card
from flax_clm.reporting.records import is_report_file

logger = logging.getLogger(__name__)

_PROBE = ".flax_clm-probe"


@dataclass(frozen=True)
class _Manifest:
    run_id: str | None = None
    finished: bool = False
    model_files: list[str] = field(default_factory=list)
    model_step: int | None = None  # whose weights the finished model has
    last_step: int | None = None  # at which the finished run ended
    notes: dict[str, Any] | None = None  # of the finished run, which may have kept no checkpoint
    replaced: list[str] = field(default_factory=list)  # the files that we have put in replaced/
    to_move: list[str] = field(default_factory=list)  # those of them that a kill may have left on their way


class OutputDir:
    def __init__(self, path: str | Path, lock: bool = False) -> None:
        """Only a run that takes the `lock` may write."""
        self._lock: int | None = None
        self.path = as_path(path)
        self.replaced = self.path / "replaced"
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"--output_dir {path} is a file. Name a folder.")
        if lock:
            self.lock()
        self._manifest = self._read_manifest()
        if lock:
            self._finish_moving()
        self._read_checkpoints()
        if self.run_id is None and self.checkpoints:  # those that were copied here on their own say whose they are
            self._manifest = _Manifest(self.checkpoints[-1].run.get("id"))
        # A run whose finished model has been deleted is an unfinished one.
        weights = filter(is_weights_file, self._manifest.model_files)
        self.finished = self._manifest.finished and any((self.path / name).exists() for name in weights)

    def _read_manifest(self) -> _Manifest:
        try:
            return _Manifest(**read_json(self.path / RUN_MANIFEST))
        except (OSError, ValueError, TypeError):
            return _Manifest()

    def _write_manifest(self, manifest: _Manifest) -> None:
        write_json(self.path / RUN_MANIFEST, dataclasses.asdict(manifest))
        self._manifest = manifest

    def _read_checkpoints(self) -> None:
        self.checkpoints: list[Checkpoint] = []  # of any run, oldest first
        self.unreadable: dict[Path, CheckpointError] = {}
        for folder in self._numbered_folders():
            if (folder / STATE).exists():
                try:
                    self.checkpoints.append(Checkpoint.read(folder))
                except CheckpointError as error:
                    self.unreadable[folder] = error

    def _numbered_folders(self) -> list[Path]:
        folders = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(folders, key=step_of)

    @property
    def run_id(self) -> str | None:
        return self._manifest.run_id

    @property
    def last_step(self) -> int:
        """The step at which the finished run ended, or else that of the newest checkpoint."""
        newest = self.own_checkpoints[-1].step if self.own_checkpoints else 0
        return (self.finished and self._manifest.last_step) or newest

    @property
    def model_step(self) -> int:
        """The step whose weights the finished model has."""
        return self._manifest.model_step or self.last_step

    def finished_notes(self) -> dict[str, Any] | None:
        """What the finished run's checkpoints said about it, with its `config`. None if that isn't known."""
        if not self.finished or self._manifest.notes:
            return self._manifest.notes if self.finished else None
        last = self.own_checkpoint_at(self.last_step)  # format 1 has them only there
        if last is None or last.damage(lambda name: name == CONFIG):
            return None
        return last.run | {"config": read_options(Location(str(last.path)))}

    @property
    def own_checkpoints(self) -> list[Checkpoint]:
        """The checkpoints of the run that owns the folder, oldest first."""
        return [each for each in self.checkpoints if self.run_id and each.run.get("id") == self.run_id]

    def own_checkpoint_at(self, step: int) -> Checkpoint | None:
        return next((each for each in self.own_checkpoints if each.step == step), None)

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
            is_log = entry.name == "nohup.out" or entry.suffix == ".log"
            if not (is_log or entry.name.startswith(".") or entry.name == "lost+found" or holds(entry, cache_root)):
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
        with explain(OSError, CheckpointError, f"Can't write to --output_dir {self.path}"):
            if is_url(self.path):
                (self.path / _PROBE).write_bytes(b"")
                (self.path / _PROBE).unlink()
            else:
                existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
                tempfile.TemporaryFile(dir=existing).close()

    def check_claim(self, run_id: str, reads: list[Path]) -> None:
        """Refuse a run that would write over a file that it reads or clear one away."""
        remedy = "Move it, or use another --output_dir."
        for path in reads:
            if is_report_file(path.name) and path.parent.resolve() == self.path.resolve():
                raise CheckpointError(f"This run would write its records over {path}, which it reads. {remedy}")
        if run_id == self.run_id or not self._has_work_to_keep():
            return
        for path in reads:
            is_cleared = any(holds(path, self.replaced / name) for name in self._manifest.replaced)
            if is_cleared and holds(self.replaced, path):
                raise CheckpointError(f"Starting afresh clears {self.replaced}, but this run reads {path}. {remedy}")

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
        is_new_run = run_id != self.run_id

        def is_in_the_way(folder: Path) -> bool:
            is_read = any(holds(folder, path) for path in reads)
            if owners.get(folder):  # a new run clears those of former runs away, unless it reads them
                return owners[folder] != run_id and (is_read or not is_new_run)
            if folder in self.unreadable:
                return is_new_run
            return is_read or folder in owners or self._holds_other_work(folder)

        return list(filter(is_in_the_way, self._numbered_folders()))

    def _holds_other_work(self, folder: Path) -> bool:
        """True if this folder, which is no whole checkpoint, has files that we didn't write."""
        if not folder.is_dir() or any(is_weights_file(path.name, (SAFETENSORS, PICKLE)) for path in folder.glob("*")):
            return True
        if (folder / CONFIG).exists():
            return not self.run_id or WRITTEN_BY_US.encode() not in (folder / CONFIG).read_bytes()
        return not self.run_id and (folder / MSGPACK).exists()

    def claim(self, run_id: str, reads: list[Path]) -> None:
        """Make the folder this unfinished run's."""
        make_folder(self.path)
        self.lock()
        if self._read_manifest().run_id not in (None, self.run_id):
            raise CheckpointError(f"Another run has taken {self.path} since this one began. Use another --output_dir.")
        for folder in self._numbered_folders():
            clear_unfinished(folder)
        if run_id != self.run_id:
            self._replace_former_run(run_id, reads)
        else:
            is_only_copy = self.finished and not self.own_checkpoint_at(self.model_step)
            if is_only_copy:
                self._keep_originals([name for name in self._manifest.model_files if (self.path / name).exists()])
            self._write_manifest(dataclasses.replace(self._manifest, finished=False))
        self.finished = False

    def _has_work_to_keep(self) -> bool:
        """A run that saved nothing must not push the run before it out of replaced/."""
        return self.finished or any(checkpoint.run for checkpoint in self.checkpoints)

    def _replace_former_run(self, run_id: str, reads: list[Path]) -> None:
        """Each step leaves the former run's newest work on the disk, so a kill at any point loses none of it."""
        present = {path.name for path in self.path.glob("*")} | {*ADAPTER_FILES, *self._manifest.model_files}
        users_own = (CARD, CURVE) if users_card(self.path) else ()
        names = [name for name in sorted(present.difference(users_own)) if (self.path / name).is_file()]
        ours = [name for name in names if name in self._manifest.model_files or (self.run_id and is_report_file(name))]
        at_risk = [name for name in names if is_model_file(name) or is_report_file(name)]
        self._keep_originals([name for name in at_risk if name not in ours])
        if not self._has_work_to_keep():
            for name in filter(is_report_file, names):
                (self.path / name).unlink()
            self._write_manifest(_Manifest(run_id, replaced=self._manifest.replaced))
            return

        for name in self._manifest.replaced:
            (self.replaced / name).unlink(missing_ok=True)
        resolved, to_move = {path.resolve() for path in reads}, self._thin_former_checkpoints(reads)
        for name in ours:
            path, is_description = self.path / name, not (is_weights_file(name) or is_report_file(name))
            if path.resolve() in resolved or (is_description and path.parent.resolve() in resolved):
                copy_file(path, self.replaced / name)  # this run reads it, so it stays here as well
            else:
                to_move.append(name)
        self._write_manifest(_Manifest(run_id, replaced=sorted({*ours, *to_move}), to_move=to_move))
        self._finish_moving()
        self._read_checkpoints()
        logger.info("The former run is in %s, until another run starts afresh here.", self.replaced)

    def _keep_originals(self, names: list[str]) -> None:
        """Copy files that this run may write over, and that have no other copy, to a folder that is never cleared."""
        for number in itertools.count(1):
            folder = self.replaced / f"originals-{number}"
            taken = [name for name in names if (folder / name).exists()]
            if all(file_checksum(folder / name) == file_checksum(self.path / name) for name in taken):
                break
        for name in set(names).difference(taken):
            copy_file(self.path / name, folder / name)
        if names:
            logger.info("%s has a copy of the files that this run will write over, such as %s.", folder, names[0])

    def _thin_former_checkpoints(self, reads: list[Path]) -> list[str]:
        """Remove all but each former run's newest whole one and its best, and return the files of those."""
        names: list[str] = []
        best_steps: dict[str, int | None] = {}  # of each run whose newest whole checkpoint has been found
        for checkpoint in [each for each in reversed(self.checkpoints) if each.run]:
            run = checkpoint.run
            is_kept = best_steps.get(run["id"], checkpoint.step) == checkpoint.step
            if run["id"] not in best_steps and not checkpoint.damage():
                wants_best = run.get("arguments", {}).get("load_best_model_at_end")
                best_steps[run["id"]] = run.get("best", {}).get("step") if wants_best else None
            if any(holds(checkpoint.path, path) for path in reads):
                continue
            if is_kept and not checkpoint.path.is_symlink():
                names += [f"{checkpoint.path.name}/{name}" for name in (*checkpoint.record["files"], STATE)]
            else:
                self._remove(checkpoint)
        return names

    def _finish_moving(self) -> None:
        names = self._manifest.to_move
        for name in names:
            if (self.path / name).exists():
                move_file(self.path / name, self.replaced / name)
        for folder in {self.replaced, *((self.path / name).parent for name in names)} - {self.path} if names else ():
            prune(folder, DRAFT)
        if names:
            self._write_manifest(dataclasses.replace(self._manifest, to_move=[]))

    def make_room(self, step: int) -> Path:
        """The folder for this step's checkpoint, cleared of a damaged one that was skipped when resuming."""
        folder = self.checkpoint_path(step)
        if damaged := self.own_checkpoint_at(step):
            self._remove(damaged)
        if self.unreadable.pop(folder, None):
            (folder / STATE).unlink()
        return folder

    def add(self, checkpoint: Checkpoint) -> None:
        self.checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda each: each.step)

    def rotate(self, limit: int | None, newest_step: int, best_step: int | None) -> None:
        """Call it once the newest is durable. It and the best are always kept, and count towards the limit."""
        # Those saved outside the plan rotate among themselves, so that they never evict the others.
        for is_extra, most in ((False, limit), (True, 1)):
            alike = [each for each in self.own_checkpoints if bool(each.run.get("is_extra")) == is_extra]
            alike = [each for each in alike if each.step <= newest_step]
            spare = [each for each in alike if each.step not in (newest_step, best_step)]
            for old in spare[: max(len(alike) - most, 0)] if most else []:
                self._remove(old)

    def remove_checkpoints(self) -> None:
        for checkpoint in self.own_checkpoints:
            self._remove(checkpoint)

    def _remove(self, checkpoint: Checkpoint) -> None:
        checkpoint.remove()
        self.checkpoints.remove(checkpoint)

    def finish(self, model_files: Iterable[str], model_step: int, last_step: int, notes: dict[str, Any]) -> None:
        names = sorted({*self._manifest.model_files, *model_files})
        self._write_manifest(_Manifest(self.run_id, True, names, model_step, last_step, notes, self._manifest.replaced))
        self.finished = True


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))
