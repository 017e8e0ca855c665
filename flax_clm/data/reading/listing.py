"""Which files a list of paths, globs and folders stands for."""

import glob
import logging
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from flax_clm.arguments import DataTrainingArguments
from flax_clm.data.reading.files import DataFile, format_of
from flax_clm.data.reading.split_names import is_repository, other_split
from flax_clm.data.reading.walking import Entry, files_under, matches
from flax_clm.errors import DataError, explain
from flax_clm.formats.files import read_json
from flax_clm.formats.paths import as_path

logger = logging.getLogger(__name__)


def list_files(
    names: list[str], split: str, options: DataTrainingArguments, validation: Collection[str] = ()
) -> list[DataFile]:
    """The files come in the order named, and sorted within a folder or glob.

    Those whose identity is in `validation` are listed but not checked, since the caller takes them out.
    """
    flag = f"--{split}_file"
    files: dict[str, DataFile] = {}
    for name in names:
        path = as_path(name)
        with explain(OSError, DataError, f"Can't read {flag} {name}"):
            if path.is_file():
                found = [DataFile(path, options)]
                if found[0].format == "unreadable":
                    raise DataError(
                        f"Can't tell the format of {flag} {path}. It isn't text in --encoding {options.encoding}, "
                        "nor does it end in .json, .jsonl, .csv, .tsv, .parquet, .arrow, .npy or .bin."
                    )
            elif is_saved_dataset(path):
                found = [DataFile(each, options) for each in _saved_files(path, split)]
            else:
                listed = [DataFile(entry.path, options, entry.info) for entry in _entries(path, flag, split)]
                found = _worth_reading(name, listed, validation)
        files |= {file.identity: file for file in found}
    for file in files.values():
        if not file.is_remote:  # a remote one is checked when it is read, which saves a request
            file.refuse_lfs_pointer()
    return list(files.values())


def leave_out(files: list[DataFile], reason: str, is_unwanted: Callable[[DataFile], bool]) -> list[DataFile]:
    unwanted = dict.fromkeys(file.name for file in files if is_unwanted(file))
    if unwanted:
        logger.info("Leaving out %s: %s", first_and_more(list(unwanted)), reason)
    return [file for file in files if file.name not in unwanted]


def first_and_more(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def has_split(folder: Path, split: str) -> bool:
    return (folder / "dataset_dict.json").is_file() and (folder / split).is_dir()


def _saved_files(folder: Path, split: str) -> list[Path]:
    try:
        if (folder / "dataset_dict.json").is_file():
            if not has_split(folder, split):
                splits = ", ".join(read_json(folder / "dataset_dict.json")["splits"])
                raise DataError(f"{folder} has no split named {split}, only {splits}. Name one of those folders.")
            folder = folder / split
        return [folder / each["filename"] for each in read_json(folder / "state.json")["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder} was written by save_to_disk, but is incomplete: {error!r}.") from error


def _entries(path: Any, flag: str, split: str) -> list[Entry]:
    """The files in a folder, or those of a glob and of the folders that it matches."""
    if path.is_dir():
        return files_under(path)
    if not glob.has_magic(str(path)):
        if path.exists():
            raise DataError(f"{flag} {path} is a pipe or a device, which can't be read twice. Save it as a file.")
        raise DataError(f"{flag} {path} doesn't exist.")
    entries = []
    for entry in matches(path):
        if not entry.is_folder:
            entries.append(entry)
        elif is_saved_dataset(entry.path):
            entries += [Entry(each, is_folder=False) for each in _saved_files(entry.path, split)]
        else:
            entries += files_under(entry.path)
    return entries


def _worth_reading(name: str, files: list[DataFile], validation: Collection[str]) -> list[DataFile]:
    for file in files:
        if file.path.name in ("state.json", "dataset_dict.json") and is_saved_dataset(file.path.parent):
            raise DataError(f"{name} takes in {file.path.parent}, which save_to_disk wrote. Name that folder itself.")
        if not (file.is_remote or file.path.exists()):
            raise DataError(f"{file.name} is a broken link.")
    held = [file for file in files if file.identity in validation]
    files = _only_data([file for file in files if file.identity not in validation])
    if not (files or held):
        raise DataError(f"There is no file to read in {name}.")
    if other := other_split(files):
        raise DataError(
            f"{name} takes in {other} too, whose name says that it isn't for training. Name only the training "
            "files, or pass the folder as --dataset_name. To train on every split, name each."
        )
    if len(endings := Counter(file.path.suffix.lower() or "other" for file in files)) > 1:
        logger.info("%s has %s", name, ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common(8)))
    return files + held


def _only_data(files: list[DataFile]) -> list[DataFile]:
    files = leave_out(files, "a pipe or a device", lambda file: not (file.is_remote or file.path.is_file()))
    files = leave_out(files, "not text", lambda file: file.format == "unreadable")
    formats = {file.format for file in files if not file.is_about_the_data}
    if formats and "text" not in formats:
        files = leave_out(files, "not data", lambda file: file.is_about_the_data)
    if is_repository(files):
        files = leave_out(files, "a Git LFS pointer", lambda file: not file.is_remote and file.is_lfs_pointer())
    if 2 * sum(file.format == "text" and not format_of(file.path.name) for file in files) > len(files):
        files = leave_out(files, "not a table of text, among source code", _has_no_rows)
    return files


def _has_no_rows(file: DataFile) -> bool:
    try:
        return file.format == "ids" or (file.format != "text" and next(file.chunks(None), None) is None)
    except DataError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return True
