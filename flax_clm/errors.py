"""Errors that users can act on. Each message names the cause and the remedy; the command line prints only that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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
    """The loss stopped being finite, a device ran out of memory, or the step failed."""


class NotFiniteError(TrainingError):
    """An evaluation's loss isn't finite."""


class HubError(FlaxClmError):
    """The Hub refused a push, or couldn't be reached."""


class Interrupted(SystemExit):
    """A signal ended the run, once it had saved what there was to save. Its status is 128 plus the signal's number."""


def one_line(error: BaseException, limit: int = 300, secret: str | None = None) -> str:
    """A library's message, cut down to fit inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    text = text.replace(secret.strip(), "***") if secret and secret.strip() else text
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def explain(
    caught: Any, kind: type[FlaxClmError], failure: str, remedy: str = "", secret: str | None = None
) -> Iterator[None]:
    """Turn a library's error of the `caught` types into a `kind` that gives the failure, cause and remedy."""
    try:
        yield
    except FlaxClmError:
        raise
    except caught as error:
        raise kind(f"{failure}: {one_line(error, secret=secret).rstrip('.')}. {remedy}".rstrip()) from error


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn XLA's pages of allocation statistics into the flags that help."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        text = str(error).lower()
        is_exhausted = isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text
        # A smaller batch doesn't help a kernel whose tiles outgrow a TPU core's own memory.
        if is_exhausted and "memory space vmem" not in text:
            raise TrainingError(f"Out of device memory. {remedy}") from error
        raise


@contextmanager
def explain_step_failure(kind: type[Exception]) -> Iterator[None]:
    """Turn an error of this kind from the compiler or a device into one that names the way round a fused kernel."""
    try:
        yield
    except FlaxClmError:
        raise
    except kind as error:
        raise TrainingError(
            f"The step failed with {type(error).__name__}: {one_line(error, 600)}\n"
            "If a fused kernel is the cause, --kernels plain switches them all off."
        ) from error
