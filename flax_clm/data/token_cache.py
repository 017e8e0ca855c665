"""Tokens on disk. Text is tokenised once, and only as far as needed, into flat files that serve any block size.

The files are append-only. `progress.json` records how much of them is durable and where in the source that ends, so
an interrupted or partial build continues from there. It also has each file's CRC, so that a damaged cache is rebuilt.
"""

import dataclasses
import functools
import logging
import math
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from flax_clm.console import progress_bar
from flax_clm.data.encoding import Encoded, Encoder
from flax_clm.data.sources import Source
from flax_clm.data.tokens import ArrayFile, Tokens, change_stamp, scan
from flax_clm.errors import DataError, explain
from flax_clm.formats.files import json_checksum, read_json, write_json

logger = logging.getLogger(__name__)

_VERSION = 3  # raise it when the same files and options would give other tokens
_TOKENS, _ENDS, _TRAINED, _PROGRESS = "tokens.bin", "document_ends.bin", "trained.bin", "progress.json"
_INTACT = "intact.json"  # the files' change stamps when they were last verified
_COMMIT_SECONDS = 2
_ALWAYS_CHECKED_TOKENS = 2**26  # so few are quick to verify
_READ_BYTES = 2**22


@dataclass
class Progress:
    tokens: int = 0
    documents: int = 0
    empty_rows: int = 0
    has_text: bool = False
    has_chats: bool = False
    bookmark: Any = None
    checksum: str | None = None  # set once the whole source is tokenised
    survey: list[int] | None = None
    crcs: dict[str, int] = field(default_factory=dict)  # by file; unlike xxHash, a CRC can be extended from its value


class TokenCache:
    def __init__(self, source: Source, encoder: Encoder, cache_root: Path) -> None:
        self._source, self.encoder = source, encoder
        self._last_changes = [file.last_change() for file in source.files]
        key = [_VERSION, source.checksum, encoder.checksum(), [shard.cache_key() for shard in source.shards]]
        self._folder = cache_root / "tokens" / json_checksum(key)
        self._must_rebuild = source.options.overwrite_cache
        self._intact_stamps: Any = None
        self.progress = Progress()

    def tokens(self, at_least: float = math.inf, documents: int = 0) -> Tokens:
        """All the tokens, or a prefix with at least this many tokens and this many whole documents."""

        def has_enough() -> bool:
            progress = self.progress
            return bool(progress.checksum) or (progress.tokens >= at_least and progress.documents >= documents)

        with self._opened(has_enough):
            if not has_enough():
                self._extend(has_enough)
            ids, ends = self._mapped(_TOKENS, self.encoder.dtype), self._mapped(_ENDS, np.int64)
            trained = self._mapped(_TRAINED, bool) if self.progress.has_chats else None
        return Tokens(ids, ends, trained, self.progress.checksum)

    def survey(self) -> list[int]:
        """The numbers of documents and characters in the source, counted without tokenising it."""
        with self._opened(lambda: self.progress.survey is not None):
            if self.progress.survey is None:
                logger.info("Counting the documents of %s, to hold out a share of them", self._source.name)
                documents = characters = length = 0
                for chunk in self._source.chunks():
                    for row in chunk.rows:
                        length += len(row) if isinstance(row, str) else bool(row)
                        if length and not chunk.is_unfinished:
                            documents += 1
                            characters += length
                            length = 0
                self.progress.survey = [documents, characters]
                self._commit()
            return self.progress.survey

    def _sizes(self) -> dict[str, int]:
        """How many bytes of each file are durable."""
        tokens = self.progress.tokens
        return {
            _TOKENS: tokens * self.encoder.dtype.itemsize,
            _ENDS: self.progress.documents * 8,
            _TRAINED: tokens if self.progress.has_chats else 0,
        }

    def _mapped(self, name: str, dtype: Any) -> np.ndarray:
        size = self._sizes()[name]
        # A plain array is several times quicker to slice than a memmap.
        return np.frombuffer(np.memmap(self._folder / name, mode="r", shape=size) if size else b"", dtype)

    @contextmanager
    def _opened(self, has_enough: Callable[[], bool]) -> Iterator[None]:
        """Takes the lock and loads the progress. A read-only cache is used unlocked if it has enough."""
        failure = f"Can't write the tokens of {self._source.name} to {self._folder.parent}"
        remedy = "Make room there, or pass a --cache_dir that can be written."
        with explain(OSError, DataError, failure, remedy), ExitStack() as stack:
            try:
                stack.enter_context(self._lock())
            except OSError:
                if self._must_rebuild or not (self._load_progress() and has_enough()):
                    raise
            else:
                if self._must_rebuild or not self._load_progress():
                    self._start_anew()
            yield

    def _lock(self) -> Any:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            logger.info("Waiting for another process that is tokenising %s", self._source.name)
            return lock.acquire()

    def _start_anew(self) -> None:
        # New files, rather than rewritten ones: another run may have the old ones mapped.
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for name in self._sizes():
            (self._folder / name).touch()
        self.progress = Progress()
        self._must_rebuild = False

    def _load_progress(self) -> bool:
        """False if there is no saved progress, or if the files don't match it."""
        if not (self._folder / _PROGRESS).exists():
            return False
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = read_json(self._folder / _PROGRESS)
            self.progress = Progress(**stored["progress"])
            if stored["checksum"] == json_checksum(stored["progress"]) and self._files_are_intact():
                return True
        logger.warning("The tokens in %s are damaged, so they are rebuilt.", self._folder)
        return False

    def _files_are_intact(self) -> bool:
        """Large files are verified only if something has written to them since they were last verified."""
        stamps = self._stamps()
        if self.progress.tokens > _ALWAYS_CHECKED_TOKENS:
            with suppress(OSError, ValueError):
                self._intact_stamps = read_json(self._folder / _INTACT)
        if stamps == self._intact_stamps:
            return True
        for name, size in self._sizes().items():
            if _crc(self._folder / name, size) != self.progress.crcs.get(name, 0):
                return False
        self._note_intact(stamps)
        return True

    def _stamps(self) -> list[list[int]]:
        return [change_stamp(self._folder / name) for name in self._sizes()]

    def _note_intact(self, stamps: list[list[int]]) -> None:
        self._intact_stamps = stamps
        if self.progress.tokens > _ALWAYS_CHECKED_TOKENS:
            with suppress(OSError):  # it only saves time
                write_json(self._folder / _INTACT, stamps)

    def _commit(self) -> None:
        progress = dataclasses.asdict(self.progress)
        write_json(self._folder / _PROGRESS, {"progress": progress, "checksum": json_checksum(progress)})
        self._note_intact(self._stamps())

    def _extend(self, has_enough: Callable[[], bool]) -> None:
        progress, name = self.progress, self._source.name
        if progress.tokens:
            logger.info("Tokenising %s, from the %s tokens in the cache", name, f"{progress.tokens:,}")
        read = functools.partial(self._source.chunks, has_chats=progress.has_chats if progress.tokens else None)
        bar = progress_bar(f"Tokenising {name}", delay=1, initial=progress.tokens, unit=" tokens", unit_scale=True)
        with bar, ExitStack() as stack:
            files = {file: stack.enter_context((self._folder / file).open("ab")) for file in self._sizes()}
            for file, size in self._sizes().items():
                files[file].truncate(size)
            committed_at = time.monotonic()
            for batch in stack.enter_context(closing(self.encoder.encode(read, progress.bookmark))):
                self._append(batch, files)
                bar.update(len(batch.ids))
                if has_enough():
                    break
                if time.monotonic() - committed_at > _COMMIT_SECONDS:
                    self._commit_files(files)
                    committed_at = time.monotonic()
            else:
                self._finish()
            self._commit_files(files)

    def _append(self, batch: Encoded, files: dict[str, Any]) -> None:
        progress = self.progress
        arrays = {_TOKENS: batch.ids, _ENDS: progress.tokens + batch.document_ends, _TRAINED: batch.trained}
        for name, array in arrays.items():
            if array is not None:
                files[name].write(array.data)
                files[name].flush()
                progress.crcs[name] = zlib.crc32(array.data, progress.crcs.get(name, 0))
        progress.tokens += len(batch.ids)
        progress.documents += len(batch.document_ends)
        progress.empty_rows += batch.empty_rows
        progress.has_text |= batch.has_text
        progress.has_chats |= batch.trained is not None
        progress.bookmark = list(batch.end)

    def _commit_files(self, files: dict[str, Any]) -> None:
        if [file.last_change() for file in self._source.files] != self._last_changes:
            shutil.rmtree(self._folder)
            raise DataError(f"{self._source.name} changed while it was being read. Run again once it is written.")
        for file in files.values():
            os.fsync(file.fileno())
        self._commit()

    def _finish(self) -> None:
        progress, encoder, name = self.progress, self.encoder, self._source.name
        if not progress.has_text:
            raise DataError(f"{name} is empty: it holds no text.")
        if not progress.has_chats and progress.tokens == progress.documents * len(encoder.prefix + encoder.suffix):
            raise DataError(f"The tokenizer turns all of {name} into nothing. Name another with --tokenizer_name.")
        progress.checksum = scan(ArrayFile(str(self._folder / _TOKENS), encoder.dtype, 0, progress.tokens)).checksum


def _crc(path: Path, size: int) -> int:
    """The CRC of the first `size` bytes. A shorter file raises a ValueError."""
    content = ArrayFile(str(path), np.dtype("uint8"), 0, size)
    crc = 0
    for start in range(0, size, _READ_BYTES):
        crc = zlib.crc32(content[start : start + _READ_BYTES].data, crc)
    return crc
