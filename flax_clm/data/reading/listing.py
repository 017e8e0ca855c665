"""Which files a list of paths, globs and folders stands for."""

import functools
import glob
import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from flax_clm.arguments import DataTrainingArguments
from flax_clm.data.reading.files import DataFile, format_of, identity
from flax_clm.errors import DataError
from flax_clm.formats.files import read_json
from flax_clm.formats.paths import RUN_MANIFEST, as_path, is_url

logger = logging.getLogger(__name__)

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|_success)(\.\w+)?", re.IGNORECASE)


def list_files(
    names: list[str], split: str, options: DataTrainingArguments, validation: frozenset[str] = frozenset()
) -> list[DataFile]:
    """In the order named, and sorted within a folder or glob. Those leave out the `validation` files."""
    flag = f"--{split}_file"
    files: dict[str, DataFile] = {}
    for name in names:
        path = as_path(name)
        if path.is_file():
            found = [_named_file(DataFile(path, options), flag)]
        elif is_saved_dataset(path):
            found = [DataFile(each, options) for each in _saved_files(path, split)]
        else:
            found = _worth_reading(name, _matches(name, path, flag, split), options, validation)
        files |= {identity(file.path): file for file in found}
    return list(files.values())


def _named_file(file: DataFile, flag: str) -> DataFile:
    if not file.is_readable():
        raise DataError(
            f"Can't tell the format of {flag} {file.name}. It isn't text in --encoding {file.options.encoding}, nor "
            "does it end in .json, .jsonl, .csv, .tsv, .parquet, .arrow, .npy or .bin."
        )
    return file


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
        raise DataError(f"{folder} isn't a whole folder of save_to_disk: {error!r}.") from error


def _matches(name: str, path: Any, flag: str, split: str) -> list[Path]:
    """Hidden files are left out, as a shell leaves them out, and so are caches and the output of runs."""
    is_folder = path.is_dir()
    if not (is_folder or glob.has_magic(name)):
        raise DataError(f"{flag} {name} doesn't exist.")
    if is_url(path):
        found = path.fs.find(path.path) if is_folder else path.fs.glob(path.path)
        paths = [as_path(f"{path.protocol}://{each}") for each in sorted(found)]
        paths = [each for each in paths if not each.name.startswith(".")]
    else:
        pattern = os.path.join(glob.escape(str(path)), "**") if is_folder else str(path)
        paths = list(map(Path, sorted(glob.glob(pattern, recursive=True))))

    @functools.cache
    def is_skipped(folder: Path) -> bool:
        if folder == path or folder in path.parents or folder == folder.parent:
            return False
        is_cache = folder.name == "__pycache__" or (folder.name == "flax_clm" and (folder / "tokens").is_dir())
        return is_cache or (folder / RUN_MANIFEST).exists() or is_skipped(folder.parent)

    if is_folder or "**" in name:
        return [each for each in paths if not (each.is_dir() or is_skipped(each.parent))]
    within = [
        (_saved_files(each, split) if is_saved_dataset(each) else _matches(str(each), each, flag, split))
        if each.is_dir()
        else [each]
        for each in paths
    ]
    return [each for some in within for each in some]


def _worth_reading(
    name: str, paths: list[Path], options: DataTrainingArguments, validation: frozenset[str]
) -> list[DataFile]:
    files = [DataFile(path, options) for path in paths]

    def leave_out(reason: str, unwanted: list[bool]) -> list[DataFile]:
        if any(unwanted):
            count, first = sum(unwanted), files[unwanted.index(True)].name
            logger.info("Leaving out %s%s: %s", first, f" and {count - 1:,} more" if count > 1 else "", reason)
        return [file for file, is_unwanted in zip(files, unwanted, strict=True) if not is_unwanted]

    for path in paths:
        if path.name in ("state.json", "dataset_dict.json") and is_saved_dataset(path.parent):
            raise DataError(f"{name} takes in {path.parent}, which save_to_disk wrote. Name that folder itself.")
        if not (is_url(path) or path.exists()):
            raise DataError(f"{path} is a link to nothing.")
    files = leave_out("not text", [not file.is_readable() for file in files])
    files = leave_out("validation data", [identity(file.path) in validation for file in files])
    is_about = [bool(_ABOUT_THE_DATA.fullmatch(file.path.name)) for file in files]
    if not all(is_about) and all(about or file.format != "text" for file, about in zip(files, is_about, strict=True)):
        files = leave_out("not data", is_about)
    if 2 * sum(format_of(file.path.name) is None for file in files) > len(files):
        files = leave_out("among source code, and no table of text", [not _has_rows(file) for file in files])
    if not files:
        raise DataError(f"There is no file to read in {name}.")
    splits = {_split_of(file): file.name for file in files}
    if "train" in splits and "other" in splits:
        raise DataError(
            f"{name} takes in {splits['other']} too. Name the training files, or pass it as --dataset_name."
        )
    if len(endings := Counter(file.path.suffix.lower() or "other" for file in files)) > 1:
        logger.info("%s has %s", name, ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common(8)))
    return files


def _has_rows(file: DataFile) -> bool:
    try:
        return file.format == "text" or (file.format != "ids" and bool(next(file.chunks(None), None)))
    except DataError:
        return False


def _split_of(file: DataFile) -> str | None:
    """What its name says that a data file is for."""
    match = re.match(r"(train|test|val|valid|validation|dev)[._-]", file.path.name.lower())
    return None if not (match and format_of(file.path.name)) else "train" if match[1] == "train" else "other"
