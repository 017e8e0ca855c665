"""A run's records, kept in memory, in `metrics.jsonl` and in TensorBoard under the same names."""

import json
import logging
import re
import tempfile
import uuid
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from flax_clm.errors import CheckpointError
from flax_clm.formats.files import make_durable, write_text
from flax_clm.formats.paths import is_url, upload

logger = logging.getLogger(__name__)

METRICS, TRAIN_RESULTS, EVAL_RESULTS = "metrics.jsonl", "train_results.json", "eval_results.json"
_EVENTS_SUFFIX = ".flax_clm"
_EVENTS = f"events.out.tfevents.*{_EVENTS_SUFFIX}"

Record = dict[str, Any]


def is_report_file(name: str) -> bool:
    return fnmatch(name, _EVENTS) or name in (METRICS, TRAIN_RESULTS, EVAL_RESULTS)


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_EVENTS))


def read_records(folder: Path, last_step: int) -> list[Record]:
    path, records = folder / METRICS, []
    # What follows the last line end was cut short by a kill.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], start=1):
        try:
            records += [
                record for record in map(json.loads, [line] if line.strip() else []) if record["step"] <= last_step
            ]
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{path}, line {number} isn't a record. Mend or delete that line.") from None
    return records


class Records:
    def __init__(self, folder: Path) -> None:
        self.history: list[Record] = []
        self._home = folder
        # An object in a bucket can't be appended to, so the files grow on disk and are uploaded at each flush.
        self._scratch = tempfile.TemporaryDirectory(prefix="flax_clm-records-") if is_url(folder) else None
        self._folder = Path(self._scratch.name) if self._scratch else folder
        self._tensorboard: Any = None

    def open(self, resumed_at: int | None) -> None:
        """Start writing. After a resume, records beyond that step are dropped, since their steps run again."""
        from tensorboardX import SummaryWriter

        self.history = [] if resumed_at is None else read_records(self._home, resumed_at)
        self._rewrite()
        # The name holds the time only to the second.
        suffix = f".{uuid.uuid4().hex[:8]}{_EVENTS_SUFFIX}"
        purge_step = None if resumed_at is None else resumed_at + 1
        self._tensorboard = SummaryWriter(
            str(self._folder), purge_step=purge_step, filename_suffix=suffix, flush_secs=30
        )

    def _rewrite(self) -> None:
        write_text(self._folder / METRICS, "".join(json.dumps(record) + "\n" for record in self.history))

    def evaluation_at(self, step: int) -> Record | None:
        return next((each for each in reversed(self.history) if each["step"] == step and "eval_loss" in each), None)

    def add(self, record: Record) -> None:
        """A second evaluation of one step replaces the first."""
        former = self.evaluation_at(record["step"]) if "eval_loss" in record else None
        logger.info("%s", summary(record))
        if former == record:
            return
        self.history.append(record)
        if former:
            self.history.remove(former)
            self._rewrite()
        else:
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        for name, value in record.items():
            if name != "step" and value is not None:
                self._tensorboard.add_scalar(name, min(value, 3e38), record["step"])  # it stores float32

    def flush(self) -> None:
        """Called before a checkpoint is saved, so that no record that it stands for can be lost."""
        make_durable(self._folder / METRICS)
        self._tensorboard.flush()
        self._upload()

    def _upload(self) -> None:
        for path in self._folder.iterdir() if self._scratch else []:
            upload(path, self._home / path.name)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
            self._upload()
        if self._scratch:
            self._scratch.cleanup()


def summary(record: Record) -> str:
    if "eval_loss" in record:
        form = "eval loss {eval_loss:.4f}, perplexity {eval_perplexity:.5g} on {eval_tokens:,} tokens"
        sources = [name for name in record if re.fullmatch("eval_.+_loss", name)]
        form += "".join(f"; {name[5:-5]} {record[name]:.4f}" for name in sources)
    else:
        form = "loss {train_loss:.4f}, rate {train_learning_rate:.3g}, {train_tokens_per_second:,.0f} tokens/s"
    return f"Step {record['step']}: {form.format(**record)}"
