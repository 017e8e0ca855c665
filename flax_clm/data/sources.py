"""Where documents come from: files, or a dataset on the Hub. A text file is one document, and so is a row."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax_clm.arguments import DataTrainingArguments, ModelArguments
from flax_clm.data import tables
from flax_clm.data.delimited import delimited_texts
from flax_clm.errors import DataError, one_line
from flax_clm.formats.files import file_checksum, json_checksum
from flax_clm.formats.paths import as_path, is_url, on_disk

# A document comes in consecutive parts, so that none has to fit in memory. An empty one has no parts.
Document = Iterable[str]

_TEXT, _JSON, _DELIMITED = (".txt", ".text", ".md"), (".json", ".jsonl", ".ndjson"), {".csv": ",", ".tsv": "\t"}
_READABLE = (*_TEXT, *_JSON, *_DELIMITED)
_PART_CHARACTERS = 2**18


@dataclass(frozen=True)
class TextSource:
    name: str
    checksum: Callable[[], str]  # changes whenever the documents would
    documents: Callable[[], Iterator[Document]]


Source = TextSource | Path  # a path holds token ids


def open_sources(data: DataTrainingArguments, model: ModelArguments) -> tuple[Source | None, Source | None]:
    """The training and the validation data, where there is any."""
    splits = _dataset_splits(data, model) if data.dataset_name else {}
    train = _file_source(data.train_file, "--train_file", data) if data.train_file else splits.get("train")
    if data.validation_file:
        return train, _file_source(data.validation_file, "--validation_file", data)
    return train, splits.get("validation")


def _file_source(name: str, flag: str, data: DataTrainingArguments) -> Source:
    path = as_path(name)
    if not path.is_file():
        cause = "is a folder. Name a file, or pass it as --dataset_name" if path.is_dir() else "doesn't exist"
        raise DataError(f"{flag} {name} {cause}.")
    if path.stat().st_size == 0:
        raise DataError(f"{flag} {name} is empty.")
    if path.suffix.lower() == ".npy":
        return on_disk(path)
    if path.suffix.lower() not in _READABLE:
        raise DataError(f"Can't tell the format of {flag} {name}. Its name must end in {', '.join(_READABLE)} or .npy.")
    return _from_files(name, [path], data)


def _from_files(name: str, paths: list[Path], data: DataTrainingArguments) -> TextSource:
    @functools.cache
    def checksum() -> str:
        files = [(path.suffix.lower(), file_checksum(path)) for path in paths]
        return json_checksum([files, data.text_column_name, data.keep_linebreaks])

    return TextSource(name, checksum, lambda: (document for path in paths for document in _read_file(path, data)))


def _read_file(path: Path, data: DataTrainingArguments) -> Iterator[Document]:
    suffix = path.suffix.lower()
    if suffix in _TEXT:
        yield _decoded(path, lambda file: _text_parts(file, data.keep_linebreaks))
    elif suffix in _JSON:
        yield from map(_row, _decoded(path, lambda file: tables.json_texts(file, data.text_column_name)))
    else:
        read = functools.partial(delimited_texts, wanted=data.text_column_name, usual_delimiter=_DELIMITED[suffix])
        yield from map(_row, _decoded(path, read))


def _decoded(path: Path, read: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    try:
        with on_disk(path).open(encoding="utf-8-sig", newline="") as file:
            yield from read(file)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} isn't UTF-8, at {error.object[max(error.start - 20, 0) : error.end + 20]!r}. Save it as UTF-8."
        ) from None


def _text_parts(file: Any, keep_linebreaks: bool) -> Iterator[str]:
    while part := file.read(_PART_CHARACTERS):
        yield part if keep_linebreaks else part.replace("\r", "").replace("\n", "")


def _row(text: str | None) -> Document:
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)] if text else []


def _dataset_splits(data: DataTrainingArguments, model: ModelArguments) -> dict[str, TextSource]:
    import datasets

    name = str(data.dataset_name)
    if is_url(name):
        raise DataError("--dataset_name takes a Hub name or a local folder. For a file in a bucket, use --train_file.")
    if Path(name).is_file():
        raise DataError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    where = {"path": name, "name": data.dataset_config_name, "cache_dir": model.cache_dir, "token": model.token}
    try:
        builder = datasets.load_dataset_builder(**where)
        files = {str(split): list(map(Path, paths)) for split, paths in (builder.config.data_files or {}).items()}
        if files and all(
            path.suffix.lower() in _READABLE and path.is_file() for each in files.values() for path in each
        ):
            _check_folder(Path(name), files)
            return {split: _from_files(f"{name} ({split})", paths, data) for split, paths in files.items()}
        # Left to its defaults, `datasets` drops line ends and reads "NA" as nothing.
        faithful: dict[str, dict] = {
            "csv": {"keep_default_na": False},
            "text": {"sample_by": "document", "encoding": "utf-8-sig"},
        }
        splits = datasets.load_dataset(**where, **faithful.get(builder.name, {}))
    except DataError:
        raise
    except Exception as error:  # it raises many kinds, for the network, the Hub and each format
        raise DataError(f"Can't load --dataset_name {name}: {one_line(error.__cause__ or error)}") from error
    wanted = [split for split in ("train", "validation") if split in splits]
    if not wanted:
        raise DataError(f"{name} has no split named train or validation, only {', '.join(splits)}.")
    return {split: _from_dataset(f"{name} ({split})", splits[split], data.text_column_name) for split in wanted}


def _check_folder(folder: Path, files: dict[str, list[Path]]) -> None:
    """`datasets` sorts files into splits by their names and takes one format only, without a word on the rest."""
    taken = {path.resolve() for paths in files.values() for path in paths}
    card = folder / "README.md"
    if card.is_file() and card.read_bytes().startswith(b"---"):
        return  # its metadata may choose the files
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        is_data = path.suffix.lower() in _READABLE and path.stem not in ("README", "dataset_info", "dataset_infos")
        if is_data and not is_hidden and path.resolve() not in taken:
            raise DataError(
                f"{path} would be left out of {folder}, whose splits are {', '.join(files)}. Use one format, and "
                "put train, validation or test in the name of every file or of none."
            )


def _from_dataset(name: str, dataset: Any, wanted: str | None) -> TextSource:
    with_strings = [key for key, kind in dataset.features.items() if "string" in str(getattr(kind, "dtype", ""))]
    nested = [key for key, kind in dataset.features.items() if not hasattr(kind, "pa_type") or hasattr(kind, "feature")]
    column = tables.choose_column(dataset.column_names, with_strings + nested, wanted, name)
    if column not in with_strings:
        raise DataError(f"Column {column!r} of {name} doesn't hold strings. Choose another with --text_column_name.")

    def documents() -> Iterator[Document]:
        for rows in dataset.select_columns(column).iter(batch_size=1000):
            yield from map(_row, rows[column])

    return TextSource(name, lambda: json_checksum([dataset._fingerprint, column]), documents)
