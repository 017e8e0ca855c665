"""Lists a folder or expands a glob, on disk or in a bucket.

Hidden files are left out, as a shell leaves them out, and so are caches and the output folders of runs. The standard
library's `glob` passes over a folder that it can't read, and follows looping links, so it isn't used.
"""

import contextlib
import fnmatch
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flax_clm.formats.paths import RUN_MANIFEST, as_path, is_url


class Entry(NamedTuple):
    path: Any
    is_folder: bool
    info: dict[str, Any] | None = None  # what a bucket's listing says about it


def files_under(folder: Any) -> list[Entry]:
    """The files at any depth, sorted."""
    if is_url(folder):
        entries = _without_runs(_listed(folder, folder.fs.find(folder.path, detail=True)), folder)
    else:
        entries = list(_walk(Entry(folder, folder.is_dir()), set()))
    return [entry for entry in entries if not entry.is_folder]


def matches(pattern: Any) -> list[Entry]:
    """The matches, sorted. A pattern with `**` gives only files, and any other gives folders too."""
    is_deep = "**" in str(pattern)
    if is_url(pattern):
        entries = _listed(pattern, pattern.fs.glob(pattern.path, detail=True))
        entries = _without_runs(entries, pattern) if is_deep else entries
    else:
        entries = sorted(_expand(Path(), pattern.parts, is_deep), key=lambda entry: str(entry.path))
    return [entry for entry in entries if not (is_deep and entry.is_folder)]


def _listed(root: Any, infos: dict[str, dict[str, Any]]) -> list[Entry]:
    # A name that ends in a slash is an empty object, which some tools make to stand for a folder.
    names = [name for name in sorted(infos) if not name.endswith("/")]
    entries = [
        Entry(as_path(f"{root.protocol}://{name}"), infos[name]["type"] == "directory", infos[name]) for name in names
    ]
    return [entry for entry in entries if not entry.path.name.startswith(".")]


def _without_runs(entries: list[Entry], root: Any) -> list[Entry]:
    """Leaves out the output folders of runs, unless `root` itself names one."""
    runs = [str(entry.path).removesuffix(RUN_MANIFEST) for entry in entries if entry.path.name == RUN_MANIFEST]
    skipped = tuple(run for run in runs if not f"{root}/".startswith(run))
    return [entry for entry in entries if not str(entry.path).startswith(skipped)]


def _is_skipped(folder: Path) -> bool:
    if folder.name in ("__pycache__", "lost+found"):
        return True
    is_token_cache = folder.name == "flax_clm" and (folder / "tokens").is_dir()
    return is_token_cache or (folder / RUN_MANIFEST).exists()


def _children(folder: Path, pattern: str, skips_folders: bool) -> list[Entry]:
    """The matching entries, ordered so that the full paths of all their files come out sorted."""
    names = fnmatch.filter(os.listdir(folder), pattern)
    paths = [folder / name for name in names if pattern.startswith(".") or not name.startswith(".")]
    entries = [Entry(path, path.is_dir()) for path in paths]
    if skips_folders:
        entries = [entry for entry in entries if not (entry.is_folder and _is_skipped(entry.path))]
    return sorted(entries, key=lambda entry: f"{entry.path.name}/" if entry.is_folder else entry.path.name)


def _walk(entry: Entry, visited: set[str]) -> Iterator[Entry]:
    """This entry and all below it. Links are followed, but no folder is entered twice."""
    if not entry.is_folder:
        yield entry
    elif (real_path := os.path.realpath(entry.path)) not in visited:
        visited.add(real_path)
        yield entry
        for child in _children(entry.path, "*", skips_folders=True):
            yield from _walk(child, visited)


def _expand(path: Path, parts: tuple[str, ...], is_deep: bool) -> Iterator[Entry]:
    """What the remaining `parts` of a pattern match below `path`."""
    if not parts:
        with contextlib.suppress(FileNotFoundError):
            path.lstat()  # unlike `exists`, it finds a link to nothing too
            yield Entry(path, path.is_dir())
        return
    if not path.is_dir():
        return
    if parts[0] == "**":
        found = [entry.path for entry in _walk(Entry(path, True), set())]
    elif glob.has_magic(parts[0]):
        found = [entry.path for entry in _children(path, parts[0], skips_folders=is_deep)]
    else:
        found = [path / parts[0]]
    for each in found:
        yield from _expand(each, parts[1:], is_deep)
