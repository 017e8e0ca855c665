"""Several hosts: joining them, and keeping them on one path.

Process 0, the leader, alone looks at the output folder and the weights' files, and tells the others what it found.
Work that can fail on one host only goes through `on_each` or `on_leader`, after which all hosts know of the failure;
otherwise the rest would wait in the next collective for ever. Such work must itself run no collective.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from flax_clm.errors import FlaxClmError, Interrupted, TrainingError, one_line
from flax_clm.signals import handled_by

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_HEARTBEAT_SECONDS = 60  # after which JAX ends the hosts that have lost one
_POLL_SECONDS = 2


def connect(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the other hosts, if there are any. This must come before any other use of JAX."""
    if jax.distributed.is_initialized():
        return
    if coordinator_address:
        where = {"coordinator_address": coordinator_address, "coordinator_bind_address": coordinator_address}
        _initialize(num_processes=num_processes, process_id=process_id, cluster_detection_method="deactivate", **where)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        _initialize(cluster_detection_method="slurm")
    elif _may_be_tpu_pod():
        # It fails where there is no pod after all, or where JAX is in use already. libtpu then finds any other hosts.
        with contextlib.suppress(TrainingError):
            _initialize()


def _may_be_tpu_pod() -> bool:
    has_tpu = importlib.util.find_spec("libtpu") is not None and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    workers = os.environ.get("TPU_WORKER_HOSTNAMES")
    return has_tpu and (workers is None or "," in workers or "MEGASCALE_NUM_SLICES" in os.environ)


def _initialize(**options: Any) -> None:
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    logger.info("Waiting for all hosts to join at %s", options.get("coordinator_address", "process 0"))
    # Python's handlers can't run until the wait is over, and there is nothing to save yet. A notebook must live on.
    with contextlib.nullcontext() if "ipykernel" in sys.modules else handled_by(signal.SIG_DFL):
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **options)
        except (RuntimeError, ValueError) as error:
            raise TrainingError(f"Can't join the other hosts: {one_line(error)}") from error


def check_alike() -> None:
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise TrainingError(f"Every host needs the same number of devices, but they have {counts}.")


def is_leader() -> bool:
    return jax.process_index() == 0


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


def exchange(value: Result) -> list[Result]:
    """Every host's `value`, in the order of the hosts."""
    if not are_several():
        return [value]
    mine = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(mine))).max())
    # Few sizes, since each is compiled. Unpickling stops before the padding.
    padded = np.pad(mine, (0, max(1 << longest.bit_length(), 256) - len(mine)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def from_leader(make: Callable[[], Result]) -> Result:
    """What `make` returns on the leader, on every host."""
    return exchange(on_leader(make))[0]


def on_leader(work: Callable[[], Result]) -> Result:
    """Do `work` on the leader. The others get None, which they must only pass to other work for the leader."""
    return on_each(work if is_leader() else lambda: None)  # type: ignore[return-value]


def leader_only(method: Function) -> Function:
    @functools.wraps(method)
    def wrapped(*args: Any, **options: Any) -> Any:
        return on_leader(lambda: method(*args, **options))

    return wrapped  # type: ignore[return-value]


def on_each(work: Callable[[], Result]) -> Result:
    """Do `work` on every host. If it raises on any, it raises on all."""
    if not are_several():
        return work()
    done, failure = threading.Event(), None

    def wait_for_all() -> None:
        # Asking again and again keeps each collective short: they time out, and tokenising can take hours.
        while not all(exchange(done.wait(_POLL_SECONDS))):
            pass

    with ThreadPoolExecutor(1, "flax_clm-hosts") as thread:
        waiting = thread.submit(wait_for_all)
        try:
            result = work()
        except BaseException as error:
            failure = error
        finally:
            done.set()
        waiting.result()
    failures = exchange(failure and _for_others(failure))
    if failure := failure or next(filter(None, failures), None):
        raise failure
    return result


def _for_others(error: BaseException) -> BaseException:
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return error
    if isinstance(error, FlaxClmError):
        return type(error)(f"On host {jax.process_index()}: {error}")
    return TrainingError(f"On host {jax.process_index()}: {type(error).__name__}: {one_line(error)}")


def broadcast(read: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The array that `read` gives on the leader, on every host."""
    array = on_leader(read)
    # It travels as a sum with zeros, which as floats would turn -0.0 into 0.0.
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    return multihost_utils.broadcast_one_to_all(np.zeros(shape, bits) if array is None else array.view(bits)).view(
        dtype
    )
