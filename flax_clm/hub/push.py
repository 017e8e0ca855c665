"""Pushing a model: once, or after the saves of a run.

The files are staged in a folder of their own, so that no stray file is uploaded, and deleting an old checkpoint can't
break an upload.
"""

import logging
import math
import re
import shlex
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from flax_clm.errors import HubError, explain, one_line
from flax_clm.formats.buckets import BucketError
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.paths import is_url, on_disk
from flax_clm.hub.repository import HubUnavailableError, Repository
from flax_clm.pretrained.config import CONFIG, RUN_ID
from flax_clm.pretrained.model import PretrainedModel, save_pretrained
from flax_clm.reporting.card import CARD, CURVE, users_card, write_card
from flax_clm.reporting.records import event_files, read_records

logger = logging.getLogger(__name__)

# The Hub keeps every version, and a free account's private repositories may hold 100 GB between them.
DEFAULT_UPLOAD_BYTES = 20e9
_STAGING = ".flax_clm-push"


def stage(
    folder: Path, model: PretrainedModel, name: str, run: dict[str, Any], step: int, run_folder: Path | None, dtype: str
) -> None:
    """Write the files to upload. `run_folder` has the run's records and logs, and perhaps the user's card."""
    save_pretrained(model, folder, dtype=dtype, with_msgpack=False)
    for path in folder.rglob("*config.json"):
        options = {key: value for key, value in read_json(path).items() if not _is_local_path(value)}
        write_json(path, options | {RUN_ID: run["id"]} if run and path.name == CONFIG else options)
    history = read_records(run_folder, step) if run_folder and run else []
    write_card(folder, name.rpartition("/")[2], model, run, history)
    if not run_folder:
        return
    if card := users_card(run_folder):
        with explain(UnicodeDecodeError, HubError, f"{card} isn't UTF-8, which the Hub needs", "Save it as UTF-8."):
            text = card.read_text("utf-8")
        (folder / CARD).write_text(text, "utf-8")
        if CURVE not in text:
            (folder / CURVE).unlink(missing_ok=True)
    for path in event_files(run_folder):
        # Leave out the host's name, which stands between the time and our suffix.
        parts = path.name.split(".")
        (folder / "runs").mkdir(exist_ok=True)
        shutil.copyfile(on_disk(path), folder / "runs" / ".".join(parts[:4] + parts[-2:]))


def _is_local_path(value: Any) -> bool:
    """Other programs leave their local paths in configs."""
    return isinstance(value, str) and bool(re.match(r"(~|\.{1,2})?/[\w.]|[A-Za-z]:\\", value))


def steps_between_pushes(strategy: str | None, parameter_count: int, total_steps: int) -> int:
    """A run pushes its first checkpoint at or after each multiple of this, and at its end."""
    if strategy == "every_save":
        return 1
    pushes = 1 if strategy == "end" else int(DEFAULT_UPLOAD_BYTES // (4 * parameter_count))
    return math.ceil(total_steps / max(pushes, 1))


class BackgroundPusher:
    """Uploads while training goes on. If saves come faster than uploads, only the newest is queued."""

    def __init__(self, repository: Repository, output_dir: Path) -> None:
        self._repository, self._output_dir = repository, output_dir
        self._staging = Path(tempfile.mkdtemp(prefix=_STAGING)) if is_url(output_dir) else output_dir / _STAGING
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._source = output_dir
        self._is_closed = False
        try:
            repository.prepare()
        except HubUnavailableError as error:
            logger.warning("%s Training goes on, and each save will try again.", error)

    def push(self, model: PretrainedModel, run: dict[str, Any], step: int, source: Path) -> None:
        """Returns once the files are staged. `source` is where the user can push the same weights from."""
        self._source = source
        try:
            self._staging.mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._staging))
            stage(folder, model, self._repository.id, run, step, self._output_dir, "float32")
        except (OSError, HubError, BucketError) as error:
            self._wait()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._failed(error)
            return
        with self._lock:
            superseded, self._waiting = self._waiting, (folder, step)
            if self._thread is None:
                # A daemon, so that Ctrl-C doesn't have to wait for an upload.
                self._thread = threading.Thread(target=self._upload, name="flax_clm-push", daemon=True)
                self._thread.start()
        if superseded:
            shutil.rmtree(superseded[0])

    def _upload(self) -> None:
        while True:
            with self._lock:
                job, self._waiting = self._waiting, None
                if job is None or self._is_closed:
                    self._thread = None
                    return
            folder, step = job
            try:
                address = self._repository.commit(folder, f"Step {step}", self._is_worth_retrying)
                logger.info("Pushed step %d to %s", step, address)
                self._error = None
            except HubError as error:
                self._failed(error)
            shutil.rmtree(folder, ignore_errors=True)

    def _is_worth_retrying(self) -> bool:
        return not (self._waiting or self._is_closed)

    def _failed(self, error: Exception) -> None:
        self._error = error
        logger.warning("The upload failed: %s", one_line(error, 600))

    def _wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def finish(self) -> None:
        """Wait for the last upload, and raise if it failed."""
        self._wait()
        if self._error:
            command = ["flax-clm", "push", str(self._source), self._repository.id]
            if self._repository.revision:
                command += ["--hub_revision", self._repository.revision]
            if not self._repository.private:
                command.append("--no_hub_private_repo")
            raise HubError(
                f"{one_line(self._error, 600)} The model is safe in {self._source}.\n"
                f"With a login, HF_TOKEN or --hub_token, try again: {shlex.join(command)}"
            )

    def close(self) -> None:
        self._is_closed = True
        shutil.rmtree(self._staging, ignore_errors=True)
