"""The text in the rows of CSV and TSV files.

This uses the standard library's parser: the one in `datasets` turns `NA` into nothing and `007` into 7, and loses the
end of a row with a stray comma.
"""

import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from flax_clm.data.tables import SAMPLE_ROWS, choose_column, named_column
from flax_clm.errors import DataError

logger = logging.getLogger(__name__)

_MAX_CELL_CHARACTERS = 2**30
_MAX_TITLE_ROWS = 4
_COLUMN_NAME = re.compile(r"\s*([^\W\d][\w-]*( \w+)?)?\s*")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    delimiter: str
    row: _Row
    body: list[_Row]  # the first rows under it
    titles: int


def delimited_texts(file: TextIO, wanted: str | None, usual_delimiter: str) -> Iterator[str | None]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    header = _find_header(file, wanted, usual_delimiter)
    if header is None:
        return
    if header.titles:
        logger.info("Taking line %d of %s as its header, and what stands above as a title", header.row.line, file.name)
    names = header.row.cells
    column = choose_column(names, _columns_of_words(header), wanted, file.name)
    if names.count(column) > 1:
        raise DataError(f"{file.name} has several columns named {column!r}. Rename all but one.")
    index = names.index(column)
    for line, cells in _rows(file, header.delimiter, _has_quoting(file, header), after=header.row.line):
        if not any(cells):
            yield None
        elif len(cells) != len(names):
            raise DataError(
                f"{file.name}, line {line} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes round any text that holds {header.delimiter!r} or a line break."
            )
        else:
            yield cells[index]


def _rows(file: TextIO, delimiter: str, quoting: bool = True, after: int = 0) -> Iterator[_Row]:
    file.seek(0)
    reader = csv.reader(
        file, delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    )
    line = 1
    try:
        for cells in reader:
            if line > after:
                yield _Row(line, [] if len(cells) == 1 and not cells[0].strip(" ") else cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file.name}, line {line} has a stray or unclosed quote ({error}). Quote that cell, and double its quotes."
        ) from None


def _has_quoting(file: TextIO, header: _Header) -> bool:
    """Spreadsheets quote a TSV's cells, and most programs don't, so there a quote may be only text.

    It is text if every line is a whole row, and reading quotes would fail or would merge rows.
    """
    if header.delimiter != "\t":
        return True
    width, lines = len(header.row.cells), 0
    for _, cells in _rows(file, "\t", quoting=False, after=header.row.line):
        if any(cells) and len(cells) != width:
            return True
        lines += 1
    try:
        return sum(1 for _ in _rows(file, "\t", after=header.row.line)) == lines or width == 1
    except DataError:
        return False


def _find_header(file: TextIO, wanted: str | None, usual_delimiter: str) -> _Header | None:
    """The likeliest of: each delimiter's first row of several cells, and the first rows read as one column."""
    tables, lists = [], []
    for delimiter in dict.fromkeys([usual_delimiter, ",", ";", "\t", "|"]):
        rows: list[_Row] = []
        # Under the right delimiter, an error comes up again when the rows are read.
        with contextlib.suppress(DataError):
            rows.extend(itertools.islice((row for row in _rows(file, delimiter) if any(row.cells)), SAMPLE_ROWS))
        headers = [_Header(delimiter, row, rows[at + 1 :], at) for at, row in enumerate(rows[: _MAX_TITLE_ROWS + 1])]
        # A title fills one cell. So does a header of two columns whose first is pandas' unnamed index.
        is_table = [sum(map(bool, row.cells)) > 1 or (len(row.cells) == 2 and not row.cells[0]) for row in rows]
        tables += list(itertools.compress(headers, is_table))[:1]
        if delimiter == usual_delimiter:
            # In a single column, a title looks like a header and a header like a row, so little may be skipped.
            lists += [header for header in headers[:2] if not is_table[header.titles]]

    def is_even(header: _Header) -> bool:
        return 2 * sum(len(row.cells) == len(header.row.cells) for row in header.body) > len(header.body)

    named = [header for header in tables + lists if named_column(header.row.cells, wanted) is not None]
    # A cell that reads "text" under a real header is no header itself.
    named = [h for h in named if not any(is_even(t) and t.row.line < h.row.line for t in tables)]
    ranked = [
        *filter(is_even, named),
        *named,
        *filter(is_even, tables),
        *sorted(lists + tables, key=lambda h: h.titles),
    ]
    if not ranked:
        list(_rows(file, usual_delimiter))  # raises if a stray quote hid every row
    return next(iter(ranked), None)


def _columns_of_words(header: _Header) -> list[str]:
    """None at all if the header doesn't read like names: it may be the first row of a file that has no header."""
    names = header.row.cells
    if not all(map(_COLUMN_NAME.fullmatch, names)):
        return []
    columns = zip(names, itertools.zip_longest(*(row.cells for row in header.body), fillvalue=""), strict=False)
    return [name for name, cells in columns if any(map(str.isalpha, "".join(cells)))]
