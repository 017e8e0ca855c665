"""Checksums, and writes that a kill or a power cut can't leave half done."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

DRAFT = ".flax_clm-draft"


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def json_checksum(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def make_durable(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """A place inside `folder` to write files that must not be seen until all are whole."""
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def move_in(draft: Path, names: list[str]) -> None:
    """Make these files durable, and only then let them replace those beside the draft folder."""
    for name in names:
        make_durable(draft / name)
    for name in names:
        (draft.parent / name).parent.mkdir(exist_ok=True)
        (draft / name).replace(draft.parent / name)
    make_durable(draft.parent)


def write_text(path: Path, text: str) -> None:
    """Afterwards `path` holds either all of `text` or what it held before."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    make_durable(draft)
    draft.replace(path)
    make_durable(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
