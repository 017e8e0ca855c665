"""The text in the rows of JSON and JSON Lines files, and the choice of a table's text column.

This uses the standard library's parser: the one in `datasets` retypes mixed columns and reformats dates.
"""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from flax_clm.errors import DataError

logger = logging.getLogger(__name__)

_USUAL_COLUMNS = ("text", "content")
SAMPLE_ROWS = 100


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


def choose_column(columns: Sequence[str], candidates: Sequence[str], wanted: str | None, origin: object) -> str:
    """`candidates` are the columns that could hold the data: those of strings, and those of lists or objects."""
    column = named_column(columns, wanted)
    if column is not None:
        return column
    if not wanted and len(candidates) == 1:
        logger.info("Reading column %r of %s, its only column of text", candidates[0], origin)
        return candidates[0]
    listed = ", ".join(repr(column[:40]) for column in columns[:20])
    raise DataError(
        f"{origin} has no column {wanted or 'text'!r}. Choose one of its columns with --text_column_name: {listed}."
    )


def json_texts(file: TextIO, wanted: str | None) -> Iterator[str | None]:
    rows = _json_rows(file, wanted)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    objects = [row for _, row in sample if isinstance(row, dict)]
    columns = list(dict.fromkeys(key for row in objects for key in row))
    candidates = [name for name in columns if any(isinstance(row.get(name), str | list | dict) for row in objects)]
    column = choose_column(columns, candidates, wanted, file.name) if columns else wanted or "text"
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


def _json_rows(file: TextIO, wanted: str | None) -> Iterator[tuple[str, Any]]:
    """Either extension may hold either form: one value a line, or one value in all."""
    start = list(itertools.islice((line.strip() for line in file if line.strip()), 2))
    file.seek(0)
    if len(start) == 1 or (start and (start[0][0] == "[" or start[0][-1] in "{[,")):
        rows = _unwrapped(_parse(file.read(), file.name, 1), wanted)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        return
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield f"line {number}", _parse(line.rstrip(), file.name, number)


def _unwrapped(whole: Any, wanted: str | None) -> list[Any]:
    """The rows of a file's one value: an array, a table by columns as pandas writes it, or rows under one key."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    if column := named_column(whole, wanted):
        texts = whole[column]
        return list(texts.values()) if isinstance(texts, dict) else texts if isinstance(texts, list) else [whole]
    arrays = [value for value in whole.values() if isinstance(value, list)]
    return (
        arrays[0] if len(arrays) == 1 and (len(whole) == 1 or all(type(row) is dict for row in arrays[0])) else [whole]
    )


def _parse(text: str, origin: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{origin}, line {first_line + error.lineno - 1} isn't valid JSON: {error.msg}.") from None
    except RecursionError:
        raise DataError(f"{origin}, line {first_line}: the JSON is nested too deeply.") from None
