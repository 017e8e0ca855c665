"""The command line, made from the fields of the argument classes. It accepts what `HfArgumentParser` does.

That class isn't used because importing transformers would add a second or more to `--help` and to a mistyped flag.
"""

import argparse
import dataclasses
import difflib
import json
import typing
from pathlib import Path
from typing import Any, NoReturn

import yaml

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.errors import ArgumentError, one_line

ARGUMENT_CLASSES = (ModelArguments, DataTrainingArguments, TrainingArguments)

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


class Parser(argparse.ArgumentParser):
    """Raises, where argparse would print a screen of usage and exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would let a flag that we lack pass for one that we have.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message[0].upper()}{message[1:]}. See --help.")

    def parse(self, argv: list[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args([_with_underscores(word) for word in argv])
        # Names only: a stray value may be a token.
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if names:
            close = difflib.get_close_matches(names[0], self._option_string_actions, n=1, cutoff=0.75)
            raise ArgumentError(
                f"Unknown flag {', '.join(names)}. " + (f"Did you mean {close[0]}?" if close else "See --help.")
            )
        if unknown:
            raise ArgumentError(
                f"{unknown[0]!r} belongs to no flag. Each flag takes one value; quote one that has spaces."
            )
        return vars(values)


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(text)
    return _BOOLEANS[text.lower()]


def training_parser() -> Parser:
    parser = Parser(
        usage="%(prog)s [FILE.json | FILE.yaml] [FLAGS]",
        description="Train or evaluate a causal language model. Flags override the file's values.",
        epilog="Switch a flag off with --no_FLAG, or with --FLAG false.",
        argument_default=argparse.SUPPRESS,
    )
    for argument_class in ARGUMENT_CLASSES:
        group = parser.add_argument_group(argument_class.__doc__)
        for field in dataclasses.fields(argument_class):
            kind: Any = (typing.get_args(field.type) or [field.type])[0]
            help = field.metadata["help"].replace("%", "%%")
            if field.default not in (None, dataclasses.MISSING) and field.default is not False:
                help += f" [{field.default}]"
            if kind is bool:
                group.add_argument(f"--{field.name}", type=boolean, nargs="?", const=True, metavar="BOOL", help=help)
                group.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)
            else:
                metavar = "|".join(field.metadata.get("choices", ())) or {int: "N", float: "X", str: "TEXT"}[kind]
                group.add_argument(f"--{field.name}", type=kind, metavar=metavar, help=help)
    return parser


def parse_training_flags(argv: list[str]) -> tuple[ModelArguments, DataTrainingArguments, TrainingArguments]:
    if argv and not argv[0].startswith("-"):
        argv = _file_as_flags(Path(argv[0])) + argv[1:]
    values = training_parser().parse(argv)
    if not (values.get("do_train") or values.get("do_eval")):
        raise ArgumentError("There is nothing to do. Pass --do_train, --do_eval or both; --help lists all flags.")
    if "output_dir" not in values:
        raise ArgumentError("--output_dir is required.")

    def build(argument_class: Any) -> Any:
        return argument_class(
            **{f.name: values[f.name] for f in dataclasses.fields(argument_class) if f.name in values}
        )

    return build(ModelArguments), build(DataTrainingArguments), build(TrainingArguments)


def _file_as_flags(path: Path) -> list[str]:
    """Going through the flags' own parsing makes YAML's `3e-4`, which is a string to YAML, a number."""
    load = {".json": json.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}.get(path.suffix.lower())
    if load is None:
        raise ArgumentError(f"{path} is neither a flag nor a .json or .yaml file of arguments. See --help.")
    try:
        values = load(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        # YAML's message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1} isn't valid YAML" if mark else one_line(error)
        raise ArgumentError(f"Can't read the arguments in {path}: {cause}.") from error
    if not isinstance(values, dict):
        raise ArgumentError(f"{path} must map flags' names to their values.")
    return [f"--{name}={_as_text(name, value)}" for name, value in values.items() if value is not None]


def _as_text(name: str, value: Any) -> str:
    if name == "config_overrides" and isinstance(value, dict):
        return ",".join(f"{key}={item if isinstance(item, str) else json.dumps(item)}" for key, item in value.items())
    if isinstance(value, dict | list):
        raise ArgumentError(f"{name} takes one value, not a {type(value).__name__}.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
