"""Keeping several hosts on one path.

One host, the leader, alone looks at the output folder and the weights' files, and tells the others what it found.
A function named `collective_...` must be called by every host at the same point. Work that can fail on one host only
goes through `collective_on_each` or `OnLeader`, after which all hosts know of the failure; otherwise the rest would
wait in the next collective for ever. Such work must itself run no collective.
"""

import contextlib
import logging
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from flax_clm.errors import CheckpointError, FlaxClmError, Interrupted, TrainingError, one_line

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Value = TypeVar("Value")

_POLL_SECONDS = 2

_leader = 0  # its process index


def check_alike() -> None:
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise TrainingError(f"Every host needs the same number of devices, but they have {counts}.")


class StoredRun(NamedTuple):
    """The run in the output folder, as one host sees that folder."""

    id: str
    step: int
    is_finished: bool


def collective_choose_leader(own_run: StoredRun | None) -> None:
    """The host that has the most of the run leads, or else process 0.

    Hosts need no shared disk, and a restart can give the host that wrote the checkpoints another process index.
    """
    global _leader
    names, runs = zip(*collective_exchange((socket.gethostname(), own_run)), strict=True)
    holders = [process for process, run in enumerate(runs) if run]
    _leader = max(holders, key=lambda process: (runs[process].step, runs[process].is_finished), default=0)
    if others := [process for process in holders if runs[process].id != runs[_leader].id]:
        first, second = (f"{names[each]} (process {each}, step {runs[each].step})" for each in (_leader, others[0]))
        raise CheckpointError(
            f"--output_dir holds one run on {first} and another on {second}. "
            "Move one of the two folders away, or use another --output_dir."
        )
    logger.info("The leader is %s (process %d). It logs the run and writes --output_dir.", names[_leader], _leader)


def is_leader() -> bool:
    return jax.process_index() == _leader


def are_several() -> bool:
    return jax.process_count() > 1


@contextlib.contextmanager
def only_the_leader_logs() -> Iterator[None]:
    package = logging.getLogger("flax_clm")
    level = package.level
    package.setLevel(level if is_leader() else logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


@contextlib.contextmanager
def explain_lost_host() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if are_several() and any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE", "DEADLINE_EXCEEDED")):
            raise TrainingError(f"Lost another host, whose own log has the cause. ({one_line(error, 200)})") from error
        raise


def collective_exchange(value: Result) -> list[Result]:
    """Every host's `value`, in the order of the hosts."""
    if not are_several():
        return [value]
    mine = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(mine))).max())
    # Few sizes, since each is compiled. Unpickling stops before the padding.
    padded = np.pad(mine, (0, max(1 << longest.bit_length(), 256) - len(mine)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@dataclass(frozen=True)
class OnLeader(Generic[Value]):
    """A value that only the leader has."""

    value: Value | None  # None on the other hosts

    def map(self, get: Callable[[Value], Result]) -> "OnLeader[Result]":
        """Apply `get` on the leader. It must not raise, since the other hosts wouldn't know."""
        return OnLeader(get(cast(Value, self.value)) if is_leader() else None)

    def collective_map(self, work: Callable[[Value], Result]) -> "OnLeader[Result]":
        """Do `work` on the leader, which keeps the result. If it raises, it raises on all."""
        return collective_on_each(lambda: self.map(work))

    def collective_call(self, work: Callable[[Value], Result]) -> Result:
        """Do `work` on the leader, and give every host the result."""
        return cast(Result, collective_exchange(self.collective_map(work).value)[_leader])


def collective_on_each(work: Callable[[], Result]) -> Result:
    """Do `work` on every host. If it raises on any, it raises on all."""
    if not are_several():
        return work()
    done, failure = threading.Event(), None

    def collective_wait() -> None:
        # Asking again and again keeps each collective short: they time out, and tokenising can take hours.
        while not all(collective_exchange(done.wait(_POLL_SECONDS))):
            pass

    with ThreadPoolExecutor(1, "flax_clm-hosts") as thread:
        waiting = thread.submit(collective_wait)
        try:
            result = work()
        except BaseException as error:
            failure = error
        finally:
            done.set()
        waiting.result()
    failures = collective_exchange(failure and _for_others(failure))
    if failure := failure or next(filter(None, failures), None):
        raise failure
    return result


def _for_others(error: BaseException) -> BaseException:
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return error
    if isinstance(error, FlaxClmError):
        return type(error)(f"On host {jax.process_index()}: {error}")
    return TrainingError(f"On host {jax.process_index()}: {type(error).__name__}: {one_line(error)}")


def collective_broadcast(array: OnLeader[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    # It travels as a sum with zeros, which as floats would turn -0.0 into 0.0.
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    own = np.zeros(shape, bits) if array.value is None else array.value.view(bits)
    return multihost_utils.broadcast_one_to_all(own, is_source=is_leader()).view(dtype)
