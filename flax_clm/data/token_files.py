"""Files that hold token ids already: NumPy's .npy, and the .bin of nanoGPT and of llm.c."""

import bisect
import contextlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from flax_clm.data.tokens import ArrayFile, Scan, Tokens, change_stamp, scan
from flax_clm.errors import DataError, explain
from flax_clm.formats.files import json_checksum, read_json, write_json

_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number of the header
_LLMC_HEADER_BYTES = 1024
_REMEMBERED_TOKENS = 2**26  # fewer are scanned so quickly that the result isn't worth saving


class TokenFiles:
    """Several files, read in place as one array. 1-D arrays form one document, and 2-D arrays have a block per row."""

    def __init__(self, name: str, paths: list[Path], cache_root: Path) -> None:
        self._paths = paths
        self._stamps = [change_stamp(path) for path in paths]
        self._arrays, row_lengths = zip(*map(_open, paths), strict=True)
        for path, row_length in zip(paths, row_lengths, strict=True):
            if row_length != row_lengths[0]:
                raise DataError(f"{paths[0]} and {path} differ in shape. Make all 1-D, or all rows of one length.")
        self._starts = [0, *itertools.accumulate(map(len, self._arrays))]
        if not len(self):
            raise DataError(f"{name} is empty.")
        checksum, self.scans = self._scan() if len(self) < _REMEMBERED_TOKENS else self._remembered_scan(cache_root)
        step = row_length or len(self)
        self.tokens = Tokens(self, range(step, len(self) + 1, step), None, checksum, row_length, is_from_text=False)

    def _scan(self) -> tuple[str, list[Scan]]:
        """The checksum of all the ids and the scan of each file, in one pass."""
        whole = xxhash.xxh3_128()
        scans = [scan(array, running=whole) for array in self._arrays]
        return whole.hexdigest(), scans

    def _remembered_scan(self, cache_root: Path) -> tuple[str, list[Scan]]:
        versions = [(str(path.resolve()), stamp) for path, stamp in zip(self._paths, self._stamps, strict=True)]
        saved = cache_root / "tokens" / f"{json_checksum(versions)}.json"
        with contextlib.suppress(OSError, ValueError, TypeError):
            checksum, scans = read_json(saved)
            return checksum, [Scan(*each) for each in scans]
        result = self._scan()
        with contextlib.suppress(OSError):  # another run may be writing the same file
            saved.parent.mkdir(parents=True, exist_ok=True)
            write_json(saved, result)
        return result

    def check_vocabulary(self, vocab_size: int) -> None:
        for path, (_, smallest, largest) in zip(self._paths, self.scans, strict=True):
            if smallest < 0:
                raise DataError(f"{path} holds the negative token id {smallest}.")
            if largest >= vocab_size:
                raise DataError(
                    f"{path} holds token id {largest}, but the model's vocab_size is {vocab_size}. "
                    "Use the tokenizer that belongs to this model."
                )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        files = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        parts = [self._read(file, max(start - self._starts[file], 0), stop - self._starts[file]) for file in files]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def _read(self, file: int, start: int, stop: int) -> np.ndarray:
        """Raises if the file no longer holds the ids that were scanned."""
        path, array = self._paths[file], self._arrays[file]
        # A ValueError means that it has become shorter.
        with explain(OSError, DataError, f"Can't read {path} any more"), contextlib.suppress(ValueError):
            ids = array[start:stop]
            if (stamp := change_stamp(path)) == self._stamps[file]:
                return ids
            # It may only have been touched, or rewritten with the same content.
            if scan(array) == self.scans[file]:
                self._stamps[file] = stamp
                return self._read(file, start, stop)
        raise DataError(f"{path} changed during the run. Put it back as it was, and run the same command again.")


def _open(path: Path) -> tuple[Any, int | None]:
    """The flat ids, and the length of the rows if there are any."""
    if path.suffix.lower() == ".bin":
        return _open_bin(path), None
    if path.suffix.lower() != ".npy":
        raise DataError(f"{path} is compressed, but token ids are read in place. Decompress it.")
    with explain((ValueError, EOFError), DataError, f"{path} isn't a NumPy array of token ids"):
        array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise DataError(f"{path} must hold a 1-D or 2-D array of integers, not {array.ndim}-D {array.dtype}.")
    flat = ArrayFile(str(path), array.dtype, array.offset, array.size) if array.flags.c_contiguous else array.ravel()
    return flat, array.shape[1] if array.ndim == 2 else None


def _open_bin(path: Path) -> ArrayFile:
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) == 3 and header[0] in _LLMC_TYPES:
        dtype = np.dtype(_LLMC_TYPES[header[0]])
        if size != _LLMC_HEADER_BYTES + header[2] * dtype.itemsize:
            raise DataError(f"{path} doesn't hold the {header[2]:,} tokens that its header says. Is it truncated?")
        return ArrayFile(str(path), dtype, _LLMC_HEADER_BYTES, header[2])
    ids = ArrayFile(str(path), np.dtype("<u2"), 0, size // 2)
    # In 32-bit ids that are read as 16-bit, every second value is close to zero.
    sample = ids[:4096]
    looks_wider = len(sample) >= 32 and sample[1::2].max() < 4 and sample[::2].max() >= 4
    if size % 2 or looks_wider:
        raise DataError(f"{path} isn't 16-bit token ids, as nanoGPT writes them. Save wider ones as .npy.")
    return ids
