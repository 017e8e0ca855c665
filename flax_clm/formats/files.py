"""Checksums, and writes that a kill or a power cut can't leave half done."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from flax_clm.formats.paths import is_url, on_disk, upload

DRAFT = ".flax_clm-draft"


def file_checksum(path: Path) -> str:
    with on_disk(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def json_checksum(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def make_durable(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    if is_url(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """A local folder for files that must stay hidden until all are whole. It is inside `folder` if that is local."""
    draft = Path(tempfile.mkdtemp(prefix=DRAFT)) if is_url(folder) else folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def move_in(draft: Path, folder: Path, names: list[str]) -> None:
    """Make these files durable, and only then let them replace those in `folder`."""
    if is_url(folder):
        for name in names:
            upload(draft / name, folder / name)
        return
    for name in names:
        make_durable(draft / name)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (draft / name).replace(folder / name)
    make_durable(folder)


def write_text(path: Path, text: str) -> None:
    """Afterwards `path` holds either all of `text` or what it held before."""
    if is_url(path):
        path.write_bytes(text.encode())
        return
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    make_durable(draft)
    draft.replace(path)
    make_durable(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
