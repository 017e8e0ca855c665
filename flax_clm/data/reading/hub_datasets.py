"""`--dataset_name`: `datasets` finds each split's files. We read those whose text it might alter."""

import functools
from pathlib import Path
from typing import Any

from flax_clm.arguments import DataTrainingArguments, ModelArguments
from flax_clm.data.reading.files import DataFile, format_of
from flax_clm.data.reading.listing import has_split, is_saved_dataset, list_files
from flax_clm.data.reading.objects import IterableRows, Rows, object_rows
from flax_clm.data.reading.walking import files_under
from flax_clm.errors import DataError, FlaxClmError, one_line
from flax_clm.formats.paths import is_url

_SPLITS = ("train", "validation")
_TABLES_AND_TEXT = ("text", "json", "csv", "tsv", "parquet", "arrow")


def dataset_splits(data: DataTrainingArguments, model: ModelArguments) -> dict[str, list[DataFile] | list[Rows]]:
    name = str(data.dataset_name)
    if is_url(name):
        raise DataError("--dataset_name takes a Hub name or a local folder. For files in a bucket, use --train_file.")
    if Path(name).is_file():
        raise DataError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    if is_saved_dataset(Path(name)):
        saved = _SPLITS if has_split(Path(name), "validation") else ["train"]
        return {split: list_files([name], split, data) for split in saved}
    try:
        splits = _load(name, data, model)
    except FlaxClmError:
        raise
    except Exception as error:  # it raises many kinds, for the network, the Hub and each format
        cause = one_line(error.__cause__ or error, secret=model.token)
        raise DataError(f"Can't load --dataset_name {name}: {cause}") from error
    if not splits.keys() & _SPLITS:
        raise DataError(f"{name} has no split named train or validation, only {', '.join(splits)}.")
    return {split: splits[split] for split in _SPLITS if split in splits}


def _load(name: str, data: DataTrainingArguments, model: ModelArguments) -> dict[str, Any]:
    import datasets

    # Listed first, since `datasets` passes over a folder that it can't read.
    present = [entry.path for entry in files_under(Path(name))] if Path(name).is_dir() else []
    where = {"path": name, "name": data.dataset_config_name, "cache_dir": model.cache_dir, "token": model.token}
    builder = datasets.load_dataset_builder(**where)
    files = {str(split): list(names) for split, names in (builder.config.data_files or {}).items()}
    names = [each for some in files.values() for each in some]
    is_local = not any(map(is_url, names))
    # The copy that `datasets` keeps of a Parquet or Arrow dataset is exact, and works offline.
    is_wanted_whole = not (data.streaming or data.max_train_samples)
    is_left_to_it = builder.name in ("parquet", "arrow") and is_wanted_whole and not is_local
    if names and not is_left_to_it and all(format_of(each) in _TABLES_AND_TEXT and "::" not in each for each in names):
        if is_local:
            _check_folder(Path(name), present, files)
        return {split: [DataFile(path, data) for path in _paths(some, model.token)] for split, some in files.items()}
    # Left to its defaults, `datasets` drops line ends and reads "NA" as nothing.
    faithful: dict[str, dict] = {
        "csv": {"keep_default_na": False},
        "text": {"sample_by": "document", "encoding": "utf-8-sig"},
    }
    loaded = datasets.load_dataset(**where, streaming=data.streaming, **faithful.get(builder.name, {}))
    read: Any = object_rows
    if data.streaming:
        read = functools.partial(IterableRows, is_remote=not is_local, has_exact_state=True)
    return {str(split): [read(f"{name} ({split})", rows, data.text_column_name)] for split, rows in loaded.items()}


def _paths(names: list[str], token: str | None) -> list[Path]:
    from upath import UPath

    paths: list[Any] = [UPath(name, token=token) if name.startswith("hf://") else Path(name) for name in names]
    for folder in {path.parent for path in paths if is_url(path)}:
        folder.fs.ls(folder.path)  # the client caches this, which saves a request for each file
    return paths


def _check_folder(folder: Path, present: list[Path], files: dict[str, list[str]]) -> None:
    """`datasets` sorts files into splits by their names and takes one format only, and silently skips the rest."""
    taken = {Path(name).resolve() for names in files.values() for name in names}
    card = folder / "README.md"
    if card.is_file() and card.read_bytes().startswith(b"---"):
        return  # its metadata may choose the files
    for path in present:
        is_hidden = any(part.startswith("__") for part in path.relative_to(folder).parts)
        is_data = format_of(path.name) in _TABLES_AND_TEXT and path.is_file()
        is_about = path.stem in ("README", "dataset_info", "dataset_infos")
        if is_data and not (is_hidden or is_about) and path.resolve() not in taken:
            raise DataError(
                f"{path} would be left out of {folder}, whose splits are {', '.join(files)}. Use one format, and "
                "put train, validation or test in the name of every file or of none."
            )
