"""The command line, made from the fields of the argument classes. It accepts what `HfArgumentParser` does.

That class isn't used because importing transformers would add a second or more to `--help` and to a mistyped flag.
"""

import argparse
import dataclasses
import difflib
import functools
import re
from pathlib import Path
from typing import Any, NoReturn

from flax_clm.arguments import FLAGS, DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.fields import flag_fields, takes_several, value_type
from flax_clm.arguments.files import boolean, integer, read_argument_file, text_reader
from flax_clm.errors import ArgumentError

ABOUT_FLAGS = (
    "Each flag is also a key of a JSON or YAML file given first, whose values flags override, and a field of an\n"
    "argument class in Python. Switch one off with `--no_FLAG`, or with `--FLAG false`.\n"
    "A value in a file is read by its flag's type, so `1.10` is still that folder's name. A repeated key is an error."
)


class Parser(argparse.ArgumentParser):
    """Raises, where argparse would print a screen of usage and exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would let a flag that we lack pass for one that we have.
        formatter = functools.partial(argparse.HelpFormatter, max_help_position=40)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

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
                f"{unknown[0]!r} belongs to no flag. Quote a value that has spaces, and put a file of arguments first."
            )
        return vars(values)


def _with_underscores(word: str) -> str:
    """Only a flag's name is changed, never a value that happens to start with dashes."""
    return re.sub(r"^--(\w[\w-]*)(?==|$)", lambda match: "--" + match[1].replace("-", "_"), word)


def training_parser(command: str = "train", description: str = "Train or evaluate a causal language model.") -> Parser:
    parser = Parser(
        usage=f"flax-clm {command} [FILE.json | FILE.yaml] [FLAGS]",
        description=description,
        epilog=ABOUT_FLAGS.replace("`", ""),
        argument_default=argparse.SUPPRESS,
    )
    for field in FLAGS.values():
        if "heading" in field.metadata:
            group = parser.add_argument_group(field.metadata["heading"])
        help = field.metadata["help"].replace("%", "%%") + (f" [{field.default}]" if shows_default(field) else "")
        if value_type(field) is bool:
            group.add_argument(f"--{field.name}", type=boolean, nargs="?", const=True, metavar="BOOL", help=help)
            group.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)
        else:
            reader, nargs = text_reader(field), "+" if takes_several(field) else None
            group.add_argument(f"--{field.name}", type=reader, nargs=nargs, metavar=placeholder(field), help=help)
    return parser


def shows_default(field: dataclasses.Field) -> bool:
    return field.default not in (None, dataclasses.MISSING) and field.default is not False


def placeholder(field: dataclasses.Field) -> str:
    by_type = {int: "N", float: "X", str: "TEXT", bool: ""}
    return "|".join(field.metadata.get("choices", ())) or by_type[value_type(field)]


AllArguments = tuple[ModelArguments, DataTrainingArguments, TrainingArguments]


def parse_training_flags(argv: list[str]) -> AllArguments:
    values = _file_and_flags(argv, training_parser())
    if values.get("dry_run"):  # it sizes the training, and writes nothing
        values = {"do_train": True, "output_dir": "."} | values
    if not any(map(values.get, ("do_train", "do_eval", "eval_tasks", "sample_prompts"))):
        raise ArgumentError("There is nothing to do. Pass --do_train, --do_eval or both; --help lists all flags.")
    if "output_dir" not in values:
        raise ArgumentError("--output_dir is required.")
    return _as_arguments(values)


def parse_preview_flags(argv: list[str]) -> tuple[AllArguments, int]:
    """A run's own command line will do. With it comes the number of blocks to show."""
    parser = training_parser("preview", "Count a run's data, and show its first blocks as the model will see them.")
    parser.add_argument("--blocks", type=integer, metavar="N", help="How many blocks of each source to show. [2]")
    values = _file_and_flags(argv, parser)
    return _as_arguments({"output_dir": "."} | values), values.get("blocks", 2)


def _file_and_flags(argv: list[str], parser: Parser) -> dict[str, Any]:
    if not argv or argv[0].startswith("-"):
        return parser.parse(argv)
    values = read_argument_file(Path(argv[0]))
    # The parser knows a command's own flags, such as --blocks, and what to suggest for a mistyped one.
    others = [f"--{name}={values.pop(name)}" for name in list(values) if name not in FLAGS]
    return values | parser.parse(others) | parser.parse(argv[1:])


def _as_arguments(values: dict[str, Any]) -> AllArguments:
    def build(argument_class: Any) -> Any:
        return argument_class(**{f.name: values[f.name] for f in flag_fields(argument_class) if f.name in values})

    return build(ModelArguments), build(DataTrainingArguments), build(TrainingArguments)
