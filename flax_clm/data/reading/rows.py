"""What every format is read into, and which columns of a table hold the text or the chat."""

import json
import logging
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flax_clm.errors import DataError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 2**27
CHUNK_CHARACTERS = 2**18
SAMPLE_ROWS = 100

_USUAL_COLUMNS = (("text",), ("content",), ("messages",), ("prompt", "completion"))
_CHAT_EXTRAS = ("system", "tools")
_MESSAGES_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    replies: list[int]  # which of the messages are trained on
    tools: Any
    is_plain_pair: bool  # a prompt and a completion as strings, which make sense without a template too
    place: str  # its file and line


Row = str | Chat | None  # None and "" are empty rows


class Chunk(NamedTuple):
    rows: list[Row]
    end: Any  # plain JSON; reading from this position gives the chunks that follow
    is_unfinished: bool = False  # its one row goes on in the next chunk


def too_long(place: str) -> DataError:
    return DataError(f"{place}: a row may have at most {MAX_ROW_CHARACTERS:,} characters. Split it into several.")


def named_column(columns: Iterable[str], name: str) -> str | None:
    """The column of that name, in any letter case and spacing."""
    alike = [column for column in columns if _plain(column) == _plain(name)]
    return name if name in alike else next(iter(alike), None)


def _plain(name: object) -> str:
    return "".join(str(name).split()).casefold()


def usual_columns(columns: Iterable[str], wanted: str | None) -> list[str]:
    """The column that is `wanted`, else those with the usual names for text or for chats, else none."""
    columns = list(columns)
    for names in [(wanted,)] if wanted else _USUAL_COLUMNS:
        found = [column for name in names if (column := named_column(columns, name)) is not None]
        if len(found) == len(names):
            return found
    return []


def choose_columns(columns: Sequence[str], candidates: Sequence[str], wanted: str | None, origin: str) -> list[str]:
    """One column, or a prompt's and a completion's. `candidates` are the columns of strings, lists or objects."""
    if not wanted and usual_columns(columns, None) == [named_column(columns, "content")] and "role" in columns:
        raise DataError(
            f'{origin} has bare messages. Put each chat in a row, as {{"messages": [...]}}, '
            "or pass --text_column_name content to train on them as plain text."
        )
    if chosen := usual_columns(columns, wanted):
        chats = usual_columns([column for column in columns if column not in chosen], None)
        if not wanted and _plain(chosen[0]) in ("text", "content") and chats and _plain(chats[0]) != "content":
            logger.info("Reading %s as the text in column %r, not as the chats in %r", origin, chosen[0], chats[0])
        return chosen
    if not wanted and len(candidates) == 1:
        logger.info("Reading column %r of %s, its only column of text", candidates[0], origin)
        return [candidates[0]]
    listed = ", ".join(repr(str(column)[:40]) for column in columns[:20])
    raise DataError(
        f"{origin} has no column {wanted or 'text'!r}. Choose one of its columns with --text_column_name: {listed}."
    )


def columns_of(values: Sequence[Any], wanted: str | None, origin: str) -> list[str] | None:
    """The same choice, from a table's first rows. None if none of them has any column."""
    objects = [value for value in values if isinstance(value, Mapping) and value][:SAMPLE_ROWS]
    columns = list(dict.fromkeys(key for row in objects for key in row))
    candidates = [name for name in columns if any(isinstance(row.get(name), str | list | dict) for row in objects)]
    return choose_columns(columns, candidates, wanted, origin) if columns else None


def with_chat_extras(chosen: list[str], columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column in chosen or _plain(column) in _CHAT_EXTRAS]


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, with nulls that a template would write out."""
    if isinstance(value, dict):
        return {key: without_nulls(child) for key, child in value.items() if child is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_row(value: Any, columns: list[str] | None, place: str) -> Row:
    """The text or the chat in a string, or in these columns of a mapping."""
    if not (columns and isinstance(value, Mapping)):
        return None if value == {} else _text(value, "a row", place)
    if len(columns) == 2:
        return _pair(value, _cell(value, columns[0], place), _cell(value, columns[1], place), place)
    cell = _cell(value, columns[0], place)
    is_chat = isinstance(cell, list) and all(isinstance(message, Mapping) for message in cell)
    if isinstance(cell, str) and cell.lstrip().startswith("[") and _plain(columns[0]) == "messages":
        cell, is_chat = _from_json(cell, columns[0], place), True
    if is_chat:
        return _chat(value, [], _messages(cell, place), False, place) if cell else None
    return _text(cell, repr(columns[0]), place)


def _cell(row: Mapping[str, Any], column: str, place: str) -> Any:
    key = column if column in row else named_column(row, column)
    if key is None and row:
        raise DataError(f"{place}: there is no {column!r} in this row. Add it, or drop the row.")
    return None if key is None else row[key]


def _text(value: Any, what: str, place: str) -> str | None:
    if not isinstance(value, str):
        if value is None:
            return None
        raise DataError(f"{place}: {what} must be a string, not {reprlib.repr(value)[:40]}.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long(place)
    try:
        _ = value.isascii() or value.encode()
    except UnicodeEncodeError:
        raise DataError(f"{place}: the text holds half of a \\u surrogate pair. Mend it.") from None
    return value


def _from_json(text: str, column: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise DataError(f"{place}: {column!r} must be a list, or one written as JSON.") from None


def _pair(row: Mapping[str, Any], prompt: Any, completion: Any, place: str) -> Chat | None:
    if prompt in (None, "", []) and completion in (None, "", []):
        return None

    if all(isinstance(cell, str) and _MESSAGES_AS_JSON.match(cell) for cell in (prompt, completion)):
        prompt, completion = _from_json(prompt, "prompt", place), _from_json(completion, "completion", place)

    def messages(cell: Any, role: str, what: str) -> list[Message]:
        if isinstance(cell, list):
            return _messages(cell, place)
        return [{"role": role, "content": _text(cell, what, place) or ""}]

    is_plain = not (isinstance(prompt, list) or isinstance(completion, list))
    answer = [] if completion in (None, "") else messages(completion, "assistant", "the completion")
    return _chat(row, messages(prompt, "user", "the prompt"), answer, is_plain, place)


def _chat(row: Mapping[str, Any], given: list[Message], taught: list[Message], is_plain: bool, place: str) -> Chat:
    system, tools = (row.get(named_column(row, name) or name) for name in _CHAT_EXTRAS)
    if system and all(message["role"] != "system" for message in given + taught):
        given = [{"role": "system", "content": _text(system, "'system'", place)}, *given]
    if tools and isinstance(tools, str):
        tools = _from_json(tools, "tools", place)
    replies = [
        number
        for number, message in enumerate(taught, start=len(given))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Chat(given + taught, replies, tools or None, is_plain, place)


def _messages(cell: list[Any], place: str) -> list[Message]:
    messages = []
    for number, given in enumerate(cell, start=1):
        items = given.items() if isinstance(given, Mapping) else []
        message = {_plain(key): value for key, value in items if value is not None}
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(message.get("role"), str) or content is None:
            raise DataError(f"{place}: message {number} needs a 'role' and a 'content', but is {reprlib.repr(given)}.")
        content = _text(content, f"the content of message {number}", place)
        messages.append(message | {"role": _plain(message["role"]), "content": content})
    return messages
