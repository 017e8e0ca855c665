"""Tokens on disk. Text is tokenised once into a flat file, which is memory-mapped and serves every block size."""

import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from tqdm.auto import tqdm

from flax_clm.arguments import DataTrainingArguments
from flax_clm.data.encoding import Encoder
from flax_clm.data.sources import Document, TextSource
from flax_clm.errors import DataError, one_line
from flax_clm.formats.files import json_checksum, make_durable, read_json, write_json

logger = logging.getLogger(__name__)

_VERSION = 1  # raise it when the same files and options would give other tokens
_TOKENS, _ENDS, _SUMMARY = "tokens.bin", "document_ends.bin", "summary.json"
_SCAN_TOKENS = 2**22


@dataclass(frozen=True)
class Tokens:
    name: str
    ids: np.ndarray  # every document's, end to end
    document_ends: np.ndarray | range
    checksum: str  # of the ids alone, whatever file and type they came in
    largest_id: int
    row_length: int | None = None  # set when the file has cut the blocks already


def cached_tokens(source: TextSource, tokenizer: Any, data: DataTrainingArguments, cache_root: Path) -> Tokens:
    encoder = Encoder(tokenizer, data.append_eos)
    folder = cache_root / "tokens" / json_checksum([_VERSION, source.checksum(), encoder.checksum()])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if data.overwrite_cache or not _is_whole(folder):
            if data.preprocessing_num_workers:
                os.environ["RAYON_NUM_THREADS"] = str(data.preprocessing_num_workers)
            # New files, rather than rewritten ones: another run may have the old ones mapped.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _build(folder, source, encoder, "uint16" if max(tokenizer.get_vocab().values()) < 2**16 else "uint32")
        summary = read_json(folder / _SUMMARY)
        ids = np.memmap(folder / _TOKENS, summary["dtype"], "r")
        ends = np.memmap(folder / _ENDS, np.int64, "r")
    if summary["empty_rows"]:
        logger.info("Skipped %s empty rows in %s", f"{summary['empty_rows']:,}", source.name)
    return Tokens(source.name, ids, ends, summary["checksum"], summary["largest_id"])


def _is_whole(folder: Path) -> bool:
    try:
        return all(
            (folder / name).stat().st_size == size for name, size in read_json(folder / _SUMMARY)["bytes"].items()
        )
    except (OSError, ValueError):
        return False


def _build(folder: Path, source: TextSource, encoder: Encoder, dtype: str) -> None:
    rows, has_text = 0, False

    def watch_parts(document: Document) -> Iterator[str]:
        nonlocal has_text
        for part in document:
            has_text = has_text or bool(part.strip())
            yield part

    def watch_rows() -> Iterator[Document]:
        nonlocal rows
        for document in source.documents():
            rows += 1
            yield document if has_text else watch_parts(document)

    checksum, count, documents, largest_id = xxhash.xxh3_128(), 0, 0, 0
    with (
        (folder / _TOKENS).open("wb") as tokens_file,
        (folder / _ENDS).open("wb") as ends_file,
        tqdm(desc=f"Tokenising {source.name}", unit=" tokens", unit_scale=True, delay=1, disable=None) as bar,
    ):
        for tokens, ends in encoder.encode(watch_rows()):
            ids = np.array(tokens, np.uint32)
            checksum.update(ids.data)
            tokens_file.write(ids.astype(dtype).data)
            ends_file.write((count + np.array(ends, np.int64)).data)
            count, documents, largest_id = count + len(ids), documents + len(ends), int(ids.max(initial=largest_id))
            bar.update(len(ids))
    if not has_text:
        raise DataError(f"{source.name} is empty: it holds no text.")
    if count == documents * len(encoder.prefix + encoder.suffix):
        raise DataError(f"The tokenizer turns all of {source.name} into nothing. Name another with --tokenizer_name.")
    for name in (_TOKENS, _ENDS):
        make_durable(folder / name)
    sizes = {name: (folder / name).stat().st_size for name in (_TOKENS, _ENDS)}
    summary = {"dtype": dtype, "checksum": checksum.hexdigest(), "largest_id": largest_id, "bytes": sizes}
    # Written last: until it is there, the folder counts for nothing.
    write_json(folder / _SUMMARY, summary | {"empty_rows": rows - documents})


def npy_tokens(path: Path) -> Tokens:
    """A 1-D array is one document. A 2-D array has a block in each row."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} isn't a NumPy array of token ids: {one_line(error)}") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise DataError(f"{path} must hold a 1-D or 2-D array of integers, not {array.ndim}-D {array.dtype}.")
    if array.size == 0:
        raise DataError(f"{path} is empty.")
    ids, checksum, largest_id = array.reshape(-1), xxhash.xxh3_128(), 0
    for start in range(0, len(ids), _SCAN_TOKENS):
        part = ids[start : start + _SCAN_TOKENS]
        if part.min() < 0:
            raise DataError(f"{path} holds the negative token id {part.min()}.")
        checksum.update(part.astype(np.uint32).data)
        largest_id = max(largest_id, int(part.max()))
    length = array.shape[-1]
    ends = range(length, len(ids) + 1, length)
    return Tokens(str(path), ids, ends, checksum.hexdigest(), largest_id, length if array.ndim == 2 else None)
