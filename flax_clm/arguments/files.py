"""A JSON or YAML file of arguments. Each value is read from its text by its flag's type, as on the command line.

YAML's own typing would turn the folder `1.10` into 1.1, the seed `0123` into 83, and the strategy `no` into False.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from flax_clm.arguments import FLAGS
from flax_clm.arguments.fields import takes_several, value_type
from flax_clm.errors import ArgumentError, one_line

_TRUE_WORDS = ("true", "yes", "on")
_FALSE_WORDS = ("false", "no", "off")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


def boolean(text: str) -> bool:
    if text.lower() in (*_TRUE_WORDS, "t", "y", "1"):
        return True
    if text.lower() in (*_FALSE_WORDS, "f", "n", "0"):
        return False
    raise ValueError(text)


def integer(text: str) -> int:
    """Reads a decimal integer, which may be written as 1e4 or 2.0."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise
        return int(float(text))


def text_reader(field: dataclasses.Field) -> Callable[[str], Any]:
    """The function that turns a flag's text into its value, or raises ValueError."""
    kind = value_type(field)
    return {bool: boolean, int: integer}.get(kind, kind)


class _Unquoted(str):
    """The text of a value that stood without quotes, which matters only where no flag gives its type."""


def _refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"{key} is given twice. Keep one")
        seen.add(key)


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # This runs before `<<` merges in other mappings, whose keys may be overridden.
        node = super().compose_mapping_node(anchor)
        _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def construct_text(self, node: Any) -> str:
        text = self.construct_scalar(node)
        return text if node.style else _Unquoted(text)


for _tag in ("str", "bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_text)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return json.loads(path.read_bytes(), object_pairs_hook=_json_object, parse_int=_Unquoted, parse_float=_Unquoted)
    return yaml.load(path.read_bytes(), _TextLoader)


def read_argument_file(path: Path) -> dict[str, Any]:
    """The values by their flags' names. A key that names no flag is left for the caller to judge."""
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise ArgumentError(f"{path} is neither a flag nor a .json or .yaml file of arguments. See --help.")
    try:
        given = _load(path)
        if not isinstance(given, dict):
            raise ValueError("it must map flags' names to their values")
        pairs = [_flag_and_value(str(key), value) for key, value in given.items() if value is not None]
        _refuse_repeats(name for name, _ in pairs)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        # YAML's message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1} isn't valid YAML" if mark else one_line(error)
        raise ArgumentError(f"Can't read the arguments in {path}: {cause}.") from error
    return {name: value for name, value in pairs if value is not None}


def _flag_and_value(key: str, value: Any) -> tuple[str, Any]:
    name = key.replace("-", "_")
    if name in FLAGS:
        return name, _typed(FLAGS[name], value)
    switched_off = FLAGS.get(name.removeprefix("no_"))
    if switched_off and value_type(switched_off) is bool:
        # `no_shuffle: true` stands for the bare flag, and `no_shuffle: false` for its absence.
        return (switched_off.name, False) if _scalar(switched_off, value) else (name, None)
    return name, value


def _typed(field: dataclasses.Field, value: Any) -> Any:
    if field.name == "mixture" and isinstance(value, list):
        return [_source(entry) for entry in value]
    if field.name == "mixture" and isinstance(value, dict):
        return {str(name): _source(entry) for name, entry in value.items()}
    if "convert" in field.metadata and isinstance(value, dict | list):
        return _like_json(value)
    if takes_several(field) and isinstance(value, list):
        return [_scalar(field, each) for each in value]
    return _scalar(field, value)


def _scalar(field: dataclasses.Field, value: Any) -> Any:
    if not isinstance(value, str | bool | float):
        found = "an empty one" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{field.name} needs a single value there, not {found}")
    text = str(value) if isinstance(value, str) else json.dumps(value)
    try:
        return text_reader(field)(text)
    except ValueError:
        raise ValueError(f"{field.name} must be {_EXPECTED[value_type(field)]}, not {text!r}") from None


def _source(entry: Any) -> Any:
    """One source of a mixture. What is wrong with its shape or its keys is reported when the mixture is checked."""
    if not isinstance(entry, dict):
        return entry
    source = {}
    for key, value in entry.items():
        if key in FLAGS and value is not None:
            source[str(key)] = _typed(FLAGS[key], value)
        elif key == "name" and isinstance(value, str):
            source["name"] = str(value)
        else:
            source[str(key)] = _like_json(value)
    return source


def _like_json(value: Any) -> Any:
    """Where no flag gives the type, as in a config, text that looks like a number or a boolean becomes one."""
    if isinstance(value, dict):
        return {str(key): _like_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_like_json(child) for child in value]
    if not isinstance(value, _Unquoted):
        return value
    if value.lower() in (*_TRUE_WORDS, *_FALSE_WORDS):
        return boolean(value)
    if _NUMBER.fullmatch(value):
        return float(value) if re.search("[.eE]", value) else int(value)
    return str(value)
