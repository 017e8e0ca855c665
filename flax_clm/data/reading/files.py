"""One data file, on disk or remote: its format by its name, its identity, and its rows."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import xxhash
from fsspec.compression import compr

from flax_clm.arguments import DataTrainingArguments
from flax_clm.data.reading import rows
from flax_clm.data.reading.arrow_rows import arrow_chunks, parquet_chunks
from flax_clm.data.reading.delimited import delimited_chunks
from flax_clm.data.reading.json_rows import json_chunks, json_values
from flax_clm.data.reading.rows import Chunk
from flax_clm.errors import DataError, one_line
from flax_clm.formats.files import file_checksum
from flax_clm.formats.paths import is_url

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_ENDINGS = {
    "text": ".txt .text .md",
    "json": ".json .jsonl .jsonlines .ndjson",
    "csv": ".csv",
    "tsv": ".tsv",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather",
    "ids": ".npy .bin",
    "unreadable": ".pdf .doc .docx .odt .rtf .epub .xls .xlsx .ods .zip .tar .tgz .bz2 .xz .npz .pkl .pt",
}
_FORMATS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_SHARD_NUMBER = re.compile(r"[.-]\d+(-of-\d+)?$")
_SAMPLE_BYTES = 2**16


def format_of(name: str) -> str | None:
    """None for any other ending, such as a program's source has."""
    path = PurePosixPath(name.lower())
    bare = path.stem if path.suffix in _COMPRESSIONS else path.name
    return _FORMATS.get(PurePosixPath(_SHARD_NUMBER.sub("", bare) or bare).suffix)


@dataclass(frozen=True)
class DataFile:
    path: Any  # a Path, or a UPath in a bucket or on the Hub
    options: DataTrainingArguments

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def format(self) -> str:
        return format_of(self.path.name) or "text"

    def is_readable(self) -> bool:
        """Under an unknown ending, a file is text unless it has a null character, which is Git's rule too."""
        if format_of(self.path.name) or self.is_remote:
            return self.format != "unreadable"
        with self._open() as file:
            return "\0" not in file.read(8000).decode(self.options.encoding, "replace")

    def checksum(self) -> list[str]:
        """Of the content. A file to be streamed may be too large to read through, so its size and ends stand for it."""
        ending = "".join(self.path.suffixes[-1 - (self.path.suffix.lower() in _COMPRESSIONS) :]).lower()
        if self.is_remote:
            return [ending, self.path.fs.info(self.path.path).get("blob_id") or self.path.fs.ukey(self.path.path)]
        if not self.options.streaming:
            return [ending, file_checksum(self.path)]
        with self.path.open("rb") as file:
            head, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLE_BYTES, 0))
            return [ending, xxhash.xxh3_128_hexdigest(head + file.read(), seed=size)]

    def last_change(self) -> list[int] | None:
        return None if self.is_remote else [(status := self.path.stat()).st_size, status.st_mtime_ns]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with ExitStack() as stack:
                file = stack.enter_context(self.path.open("rb"))
                # pandas' .parquet.gzip only says how the pages inside are compressed.
                if self.format != "parquet" and (compression := _COMPRESSIONS.get(self.path.suffix.lower())):
                    file = stack.enter_context(compr[compression](file, mode="rb"))
                yield file
        except UnicodeError as error:
            raise DataError(
                f"{self.name} isn't {self.options.encoding.upper()} text{_context(error)}. "
                "Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8."
            ) from None
        except Exception as error:
            is_damage = isinstance(error, EOFError | gzip.BadGzipFile | zlib.error | pa.ArrowInvalid)
            if is_damage or type(error).__name__ == "ZstdError" or (isinstance(error, OSError) and not self.is_remote):
                raise DataError(f"Can't read {self.name}: {one_line(error)}") from error
            raise

    def records(self) -> list[tuple[str, Any]]:
        """All the rows of a JSON or Parquet file as they stand, each with its place."""
        with self._open() as file:
            if self.format == "parquet":
                numbered = enumerate(pyarrow.parquet.read_table(file).to_pylist(), start=1)
                return [(f"{self.name}, row {number}", row) for number, row in numbered]
            return json_values(io.TextIOWrapper(file, "utf-8-sig", newline=""), self.name)

    def chunks(self, start: Any) -> Iterator[Chunk]:
        options, kind = self.options, self.format
        table = (self.name, options.text_column_name, start)
        with self._open() as file:
            if kind in ("parquet", "arrow"):
                yield from (parquet_chunks if kind == "parquet" else arrow_chunks)(file, *table)
                return
            encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
            with io.TextIOWrapper(file, encoding, newline="") as text:
                if kind == "text":
                    yield from _text_chunks(text, start, options.keep_linebreaks)
                elif kind == "json":
                    yield from json_chunks(text, *table)
                else:
                    yield from delimited_chunks(text, *table, "," if kind == "csv" else "\t", options.streaming)


def _context(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    return f", at {error.object[max(error.start - 20, 0) : error.end + 20]!r}"


def _text_chunks(file: io.TextIOWrapper, start: Any, keep_linebreaks: bool) -> Iterator[Chunk]:
    """The whole file is one row. If all its first lines end in CRLF, that is only how it was saved."""
    at, is_from_windows = start or (0, None)
    file.seek(at or 0)
    while at is not None:
        part = file.read(rows.CHUNK_CHARACTERS)
        is_unfinished = len(part) == rows.CHUNK_CHARACTERS
        part += file.read(part.endswith("\r"))
        if not at and part.count("\0") > max(len(part) // 4, 4):
            raise UnicodeError  # UTF-16 without a byte-order mark is valid UTF-8
        if is_from_windows is None and "\n" in part:
            is_from_windows = part.count("\r\n") == part.count("\n")
        if not keep_linebreaks:
            part = part.replace("\r", "").replace("\n", "")
        at = file.tell() if is_unfinished else None
        yield Chunk([part.replace("\r\n", "\n") if is_from_windows else part], [at, is_from_windows], is_unfinished)


def identity(path: Path) -> str:
    """The same for every name of one file."""
    return str(path) if is_url(path) else os.path.realpath(path)
