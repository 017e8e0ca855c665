"""The text in the rows of JSON, JSON Lines, CSV and TSV files.

These use the standard library's parsers: those in `datasets` turn `NA` into nothing, `007` into 7 and dates into
other dates, and lose the end of a row with a stray comma.
"""

import contextlib
import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from flax_clm.errors import DataError

_USUAL_COLUMNS = ("text", "content")
_SAMPLE_ROWS = 100
_MAX_CELL_CHARACTERS = 2**30


def named_column(columns: Iterable[str], wanted: str | None) -> str | None:
    """The column that `wanted` or else a usual name stands for, in any letter case and spacing."""
    columns = list(columns)
    for name in [wanted] if wanted else _USUAL_COLUMNS:
        if name in columns:
            return name
        for column in columns:
            if column.strip().casefold() == name.strip().casefold():
                return column
    return None


def choose_column(columns: Sequence[str], with_strings: Sequence[str], wanted: str | None, origin: object) -> str:
    column = named_column(columns, wanted)
    if column is not None:
        return column
    if not wanted and len(with_strings) == 1:
        return with_strings[0]
    listed = ", ".join(repr(column[:40]) for column in columns[:20])
    raise DataError(
        f"{origin} has no column {wanted or 'text'!r}. Choose one of its columns with --text_column_name: {listed}."
    )


def json_texts(file: TextIO, wanted: str | None) -> Iterator[str | None]:
    rows = _json_rows(file)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    objects = [row for _, row in sample if isinstance(row, dict)]
    columns = list(dict.fromkeys(key for row in objects for key in row))
    with_strings = [column for column in columns if any(isinstance(row.get(column), str) for row in objects)]
    column = choose_column(columns, with_strings, wanted, file.name) if columns else wanted or "text"
    for place, row in itertools.chain(sample, rows):
        text = row
        if isinstance(row, dict):
            key = column if column in row else named_column(row, column)
            if row and key is None:
                raise DataError(f"{file.name}, {place}: there is no {column!r} in this row. Add it, or drop the row.")
            text = row.get(key)
        if not isinstance(text, str | None):
            raise DataError(f"{file.name}, {place}: {column!r} must be a string, not {json.dumps(text)[:40]}.")
        try:
            _ = text and text.encode()
        except UnicodeEncodeError:
            raise DataError(f"{file.name}, {place}: the text holds half of a \\u surrogate pair. Mend it.") from None
        yield text


def _json_rows(file: TextIO) -> Iterator[tuple[str, Any]]:
    """Either extension may hold either form: one value a line, or one value in all."""
    start = list(itertools.islice((line.strip() for line in file if line.strip()), 2))
    file.seek(0)
    if len(start) == 1 or (start and (start[0][0] == "[" or start[0][-1] in "{[,")):
        whole = _parse(file.read(), file.name, 1)
        if isinstance(whole, dict):
            # {"data": [rows]} and {"text": [strings]} wrap their rows.
            only = next(iter(whole.values())) if len(whole) == 1 else None
            whole = only if isinstance(only, list) else [whole]
        yield from ((f"row {number}", row) for number, row in enumerate(whole if type(whole) is list else [whole], 1))
        return
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield f"line {number}", _parse(line.rstrip(), file.name, number)


def _parse(text: str, origin: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{origin}, line {first_line + error.lineno - 1} isn't valid JSON: {error.msg}.") from None
    except RecursionError:
        raise DataError(f"{origin}, line {first_line}: the JSON is nested too deeply.") from None


def delimited_texts(file: TextIO, wanted: str | None, usual_delimiter: str) -> Iterator[str | None]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    delimiter, header_line, header, column = _find_header(file, wanted, usual_delimiter)
    if header.count(column) > 1:
        raise DataError(f"{file.name} has several columns named {column!r}. Rename all but one.")
    index = header.index(column)
    for line, cells in _delimited_rows(file, delimiter):
        if line <= header_line:
            continue
        if not any(cells):
            yield None
        elif len(cells) <= index or (len(cells) != len(header) and not all(map(str.isspace, cells))):
            raise DataError(
                f"{file.name}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes round any text that holds {delimiter!r} or a line break."
            )
        else:
            yield cells[index]


def _delimited_rows(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, [] if len(cells) == 1 and cells[0].strip(" ") == "" else cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file.name}, line {line} has a stray or unclosed quote ({error}). Quote that cell, and double its quotes."
        ) from None


def _find_header(file: TextIO, wanted: str | None, usual_delimiter: str) -> tuple[str, int, list[str], str]:
    """The delimiter, the header's line and cells, and the text column. Only titles may stand above the header."""
    samples: dict[str, list[tuple[int, list[str]]]] = {}
    for delimiter in dict.fromkeys([usual_delimiter, ",", ";", "\t", "|"]):
        filled = (row for row in _delimited_rows(file, delimiter) if any(row[1]))
        # Under the right delimiter, an error comes up again when the rows are read.
        with contextlib.suppress(DataError):
            samples.setdefault(delimiter, []).extend(itertools.islice(filled, _SAMPLE_ROWS))

    def header_of(rows: list[tuple[int, list[str]]]) -> int:
        return next((at for at, (_, cells) in enumerate(rows[:5]) if sum(map(bool, cells)) > 1), 0)

    for delimiter, rows in samples.items():
        candidates = rows[header_of(rows) :: -1] if header_of(rows) else rows[:5]
        for line, cells in candidates:
            if (column := named_column(cells, wanted)) is not None:
                return delimiter, line, cells, column

    delimiter = max(samples, key=lambda option: len(samples[option][0][1]) if samples[option] else 0)
    if not samples[delimiter]:
        return delimiter, 0, ["text"], "text"
    (line, header), *body = samples[delimiter]
    with_strings = [
        name
        for at, name in enumerate(header)
        if any(c.isalpha() for _, cells in body for c in "".join(cells[at : at + 1]))
    ]
    # A header that reads like a sentence is more likely the first document of a file that has none.
    with_strings = with_strings if all(len(name.split()) <= 2 for name in with_strings) else []
    return delimiter, line, header, choose_column(header, with_strings, wanted, file.name)
