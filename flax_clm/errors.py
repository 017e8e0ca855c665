"""Errors that users can act on. Each message names the cause and the remedy; the command line prints only that."""

from collections.abc import Iterator
from contextlib import contextmanager


class FlaxClmError(Exception):
    """The base of every error that this package raises on purpose."""


class ArgumentError(FlaxClmError, ValueError):
    """A flag is unknown, out of range, or at odds with another."""


class DataError(FlaxClmError):
    """The training or validation data can't be used as it is."""


class ModelError(FlaxClmError):
    """A config, tokenizer or weights file can't be used as it is."""


class CheckpointError(FlaxClmError):
    """A checkpoint is damaged, or going on would lose or mix up saved work."""


class TrainingError(FlaxClmError):
    """The loss stopped being finite, or a device ran out of memory."""


class HubError(FlaxClmError):
    """The Hub refused a push, or couldn't be reached."""


class Interrupted(SystemExit):
    """SIGTERM ended the run, once it had saved what there was to save. Uncaught, it exits with 143."""


def one_line(error: BaseException, limit: int = 300, secret: str | None = None) -> str:
    """A library's message, cut down to fit inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    text = text.replace(secret.strip(), "***") if secret and secret.strip() else text
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn XLA's pages of allocation statistics into the flags that help."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text:
            raise TrainingError(f"Out of device memory. {remedy}") from error
        raise
