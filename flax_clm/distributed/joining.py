"""Finding the other hosts: by the flags, under Slurm, or on a TPU pod."""

import contextlib
import importlib.util
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from flax_clm.distributed.signals import handled_by
from flax_clm.errors import TrainingError, explain, one_line

logger = logging.getLogger(__name__)

JOIN_SECONDS = 300
_HEARTBEAT_SECONDS = 60  # after which JAX ends the hosts that have lost one
_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"

# What JAX says where it finds no cluster, and where it is in use already.
_HARMLESS_ERRORS = ("coordinator_address should be defined", "must be called before")


def connect(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the other hosts, if there are any. This must come before any other use of JAX."""
    if jax.distributed.is_initialized():
        return
    if coordinator_address:
        # Left to itself, JAX would listen on every interface.
        bind_address = os.environ.get(_BIND_ADDRESS) or coordinator_address
        if process_id == 0:
            _check_can_listen(bind_address)
        _initialize(
            coordinator_address=coordinator_address,
            coordinator_bind_address=bind_address,
            num_processes=num_processes,
            process_id=process_id,
            cluster_detection_method="deactivate",
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        _initialize(cluster_detection_method="slurm", local_device_ids=_gpus_of_slurm_task())
    elif _may_be_tpu_pod():
        _join_pod()


def _check_can_listen(address: str) -> None:
    """JAX crashes where it can't."""
    host, _, port = address.rpartition(":")
    remedy = f"Use a free port. If the others come through NAT, set {_BIND_ADDRESS} to this host's own address."
    with explain(OSError, TrainingError, f"Process 0 can't listen at {address}", remedy):
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, where = min(choices)  # IPv4 if the name has both, since IPv6 may be switched off
        socket.create_server(where, family=family).close()


def _gpus_of_slurm_task() -> list[int] | None:
    """This task's share of the GPUs that it sees. Empty means all of them, and None leaves the choice to JAX.

    JAX takes the one GPU whose number is the task's on its node. That GPU doesn't exist if Slurm shows each task only
    its own, and it leaves the rest idle if there are more GPUs than tasks.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks = _slurm_tasks_on_this_node()
    if tasks == 1:
        return []
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else on_node
    if not visible:
        return None
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # as in 2, or a100:2
    sees_only_its_own = visible < tasks or visible * tasks == on_node or per_task == str(visible)
    if sees_only_its_own:
        return []
    share = visible // tasks
    first = share * int(os.environ["SLURM_LOCALID"])
    return list(range(first, first + share))


def _slurm_tasks_on_this_node() -> int:
    """Slurm writes 2, 2, 2 and 1 tasks on four nodes as "2(x3),1"."""
    counts: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"]):
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(os.environ["SLURM_NODEID"])]


def _may_be_tpu_pod() -> bool:
    has_tpu = importlib.util.find_spec("libtpu") is not None and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    workers = os.environ.get("TPU_WORKER_HOSTNAMES")
    return has_tpu and (workers is None or "," in workers or "MEGASCALE_NUM_SLICES" in os.environ)


def _join_pod() -> None:
    try:
        _initialize()
    except TrainingError as error:
        if not any(words in str(error) for words in _HARMLESS_ERRORS):
            raise
        # On a pod, libtpu finds the other hosts all the same.
        if jax.process_count() > 1:
            logger.warning(
                "Going on without JAX's coordinator, so the other hosts may hang if one is lost: %s",
                one_line(error.__cause__ or error),
            )


def _initialize(**options: Any) -> None:
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    place = options.get("coordinator_address", "process 0")
    logger.info("Waiting for all hosts to join at %s", place)
    # Python's handlers can't run until the wait is over, and there is nothing to save yet. A notebook must live on.
    signals = contextlib.nullcontext() if "ipykernel" in sys.modules else handled_by(signal.SIG_DFL)
    explained = explain((RuntimeError, ValueError, OSError), TrainingError, "Can't join the other hosts")
    with signals, explained, _exiting_if_not_joined(place):
        jax.distributed.initialize(
            initialization_timeout=JOIN_SECONDS * 3, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **options
        )


@contextlib.contextmanager
def _exiting_if_not_joined(place: str) -> Iterator[None]:
    """JAX's wait can't be cancelled, and at its own time limit it aborts the process. So this ends it first."""

    def give_up() -> None:
        message = (
            f"Error: Not all hosts joined at {place} within {JOIN_SECONDS} s. Start the same command on every host, "
            "look in each one's log for an error, and check that all can reach process 0."
        )
        try:
            print(message, file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    timer = threading.Timer(JOIN_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
