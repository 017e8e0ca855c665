"""The start of every job: the hosts join, the leader finds the inputs, and the others make their copy of them."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax

from flax_clm.arguments.resolved import Job, RunArguments
from flax_clm.data.sources import open_sources
from flax_clm.distributed import hosts, joining
from flax_clm.distributed.compilations import collective_check_cache, keep_compilations
from flax_clm.distributed.hosts import OnLeader
from flax_clm.distributed.interrupts import Interrupts
from flax_clm.distributed.sharding import Parallelism, local_hardware
from flax_clm.distributed.signals import handled_by
from flax_clm.errors import ArgumentError, DataError, explain_step_failure
from flax_clm.formats.paths import is_url
from flax_clm.reporting.trackers import check_installed
from flax_clm.run.inputs import Inputs, LeadersInputs, make_blocks, model_of
from flax_clm.run.kernels import collective_check_kernels, uses_of
from flax_clm.run.output_dir import OutputDir

logger = logging.getLogger(__name__)

_DETERMINISTIC = "--xla_gpu_exclude_nondeterministic_ops=true"
# Hosts need no shared disk, so these may differ between them.
_OWN_FLAGS = {"process_id", "output_dir", "cache_dir", "resume_from_checkpoint", "train_file", "validation_file"}
_OWN_FLAGS |= {"dataset_name", "model_name_or_path", "config_name", "tokenizer_name", "preprocessing_num_workers"}
_OWN_FLAGS |= {"mixture", "chat_template", "eval_tasks"}


class Findings(Protocol):
    """What the leader makes at the start of a job."""

    @property
    def inputs(self) -> LeadersInputs: ...


Found = TypeVar("Found", bound=Findings)


class Started(NamedTuple, Generic[Found]):
    inputs: Inputs
    leader: OnLeader[Found]
    interrupts: Interrupts
    parallelism: Parallelism


@contextlib.contextmanager
def collective_start(args: RunArguments, find: Callable[[contextlib.ExitStack], Found]) -> Iterator[Started[Found]]:
    """`find` runs on the leader, and what it adds to the stack is closed at the end."""
    with collective_join(args) as interrupts, contextlib.ExitStack() as stack:
        leader = OnLeader(stack).collective_map(interrupts.interruptible(find))
        inputs = _collective_share(args, leader.map(lambda found: found.inputs), interrupts)
        decoder = inputs.model.decoder
        if args.job is not Job.DRY_RUN:
            decoder = collective_check_kernels(decoder, uses_of(inputs.train, inputs.validation, inputs.tasks))
        is_packed = bool(inputs.train and inputs.train.is_packed)
        logger.info("Attention: %s, since %s", *decoder.attention_kernel(args.training.do_train, is_packed))
        inputs = dataclasses.replace(inputs, model=dataclasses.replace(inputs.model, decoder=decoder))
        yield Started(inputs, leader, interrupts, Parallelism(args.training.fsdp))


@contextlib.contextmanager
def collective_join(args: RunArguments) -> Iterator[Interrupts]:
    """Start JAX on all hosts, check that they were all asked for the same, and choose the leader."""
    training = args.training
    check_installed(training.trackers)
    is_new_flag = training.deterministic and _DETERMINISTIC not in os.environ.get("XLA_FLAGS", "")
    if is_new_flag:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    keep_compilations(args.model.cache_root)
    if not training.hardware:
        joining.connect(training.coordinator_address, training.num_processes, training.process_id)
    if is_new_flag and jax.default_backend() == "gpu" and jax.live_arrays():
        raise ArgumentError(
            f"--deterministic must come before any other use of JAX. Restart, or set XLA_FLAGS={_DETERMINISTIC}."
        )
    interrupts = Interrupts()
    with handled_by(interrupts.handle), explain_step_failure(jax.errors.JaxRuntimeError), hosts.explain_lost_host():
        hosts.check_alike()
        _collective_compare_flags(args.flags)
        if hosts.are_several():
            hosts.collective_choose_leader(hosts.collective_on_each(lambda: _stored_run(training.output_dir)))
        with hosts.only_the_leader_logs():
            collective_check_cache(local_hardware().platform)
            yield interrupts


def _collective_compare_flags(own: dict[str, Any]) -> None:
    first, *others = hosts.collective_exchange(own)
    for number, flags in enumerate(others, start=1):
        if names := [f"--{name}" for name in flags.keys() - _OWN_FLAGS if flags[name] != first[name]]:
            raise ArgumentError(f"Hosts 0 and {number} differ in {', '.join(names)}. Run the same command on all.")


def _stored_run(output_dir: str) -> hosts.StoredRun | None:
    """The run on this host's own disk. A bucket looks the same from every host, so it has no say in who leads."""
    if is_url(output_dir):
        return None
    output = OutputDir(output_dir)
    return hosts.StoredRun(output.run_id, output.last_step, output.finished) if output.run_id else None


def _collective_share(args: RunArguments, leaders: OnLeader[LeadersInputs], interrupts: Interrupts) -> Inputs:
    """The others tokenise after the leader, so on a shared disk they find its cache."""

    def description(inputs: Inputs) -> tuple:
        model = inputs.model
        return inputs.args.flags, (model.config, model.tokenizer, model.generation_config), inputs.tasks, inputs.lora

    flags, about_model, tasks, lora = leaders.collective_call(description)

    def load() -> Inputs:
        if leaders.value:
            return leaders.value
        own = args.inheriting(flags)
        model = model_of(own, *about_model)
        return Inputs(own, model, *make_blocks(own, open_sources(own.data, own.model), model), tasks, lora)

    inputs = hosts.collective_on_each(interrupts.interruptible(load))
    corpora = filter(None, (inputs.train, inputs.validation))
    first, *others = hosts.collective_exchange([(corpus.checksum, corpus.token_shares) for corpus in corpora])
    for number, checksums in enumerate(others, start=1):
        if checksums != first:
            raise DataError(f"The data on host {number} differs from that on host 0. Give every host the same files.")
    return inputs
