"""The `flax-clm` command. Heavy libraries are imported only once the flags are known to be good."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from flax_clm.errors import ArgumentError, FlaxClmError
from flax_clm.flags import parse_training_flags


def _train(argv: list[str]) -> None:
    """Train or evaluate a model."""
    model_args, data_args, args = parse_training_flags(argv)
    from flax_clm import loop

    (loop.train if args.do_train else loop.evaluate)(model_args, data_args, args)


_COMMANDS: dict[str, Callable[[list[str]], None]] = {"train": _train}


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: flax-clm COMMAND [--help]\n")
        print("\n".join(f"  {name:10}{function.__doc__}" for name, function in _COMMANDS.items()))
        return 0
    # transformers would warn that it has no PyTorch, which we don't need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        if command not in _COMMANDS:
            raise ArgumentError(f"Unknown command {command!r}. Choose from: {', '.join(_COMMANDS)}.")
        with _logging_to_console():
            _COMMANDS[command](rest)
    except (FlaxClmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr)


@contextmanager
def _logging_to_console() -> Iterator[None]:
    logger, handler = logging.getLogger("flax_clm"), _AboveProgressBars()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # libraries add handlers to the root logger, which would print each line twice
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
