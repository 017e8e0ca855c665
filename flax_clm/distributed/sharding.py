"""Where arrays live, and how a step is spread over the devices. No other module knows either."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_clm.distributed import hosts
from flax_clm.distributed.hardware import Hardware, hardware_of
from flax_clm.formats.arrays import LazyArray, contiguous

AXIS = "batch"
_SHARD = "shard"
_ROWS = ("slice", _SHARD)  # FSDP's mesh, over all of which rows are spread
_READERS = 3

Tree = TypeVar("Tree")


def local_hardware() -> Hardware:
    return hardware_of(jax.devices(), jax.local_devices()[0])


@dataclass(frozen=True)
class Parallelism:
    """Data parallelism under `pmap`, with the whole state on each device; or FSDP under `jit`, with a shard."""

    fsdp: bool = False
    devices: tuple[Any, ...] = ()  # to compile for, in place of those that JAX runs on

    @functools.cached_property
    def mesh(self) -> Mesh:
        if not self.fsdp:
            return Mesh(np.array(self.devices or jax.local_devices()), (AXIS,))
        return Mesh(device_grid(self.devices or jax.devices()), _ROWS)

    def sharding(self, leaf: Any) -> NamedSharding:
        mesh = self.mesh
        return NamedSharding(mesh, _weight_spec(leaf.shape, mesh.shape[_SHARD]) if self.fsdp else PartitionSpec())

    def create(self, make: Callable[..., Tree], *args: Any) -> Tree:
        """`make(*args)`, with each piece made directly where it belongs."""
        return jax.jit(make, out_shardings=jax.tree.map(self.sharding, jax.eval_shape(make, *args)))(*args)

    def place(self, arrays: Any, like: Any = None) -> Any:
        """Put this host's own tree of arrays, lazy or not, on the devices, with the types and shardings of `like`."""
        leaves, structure = jax.tree.flatten(arrays if like is None else like)

        def put(array: Any, like: Any) -> jax.Array:
            is_placed = isinstance(like, jax.Array) and like.committed
            sharding = like.sharding if is_placed else self.sharding(like)
            return _put(_read(array, like.dtype), sharding, is_shared=not isinstance(array, LazyArray))

        with ThreadPoolExecutor(_READERS) as threads:
            return jax.tree.unflatten(structure, list(threads.map(put, jax.tree.leaves(arrays), leaves)))

    def collective_place(self, arrays: hosts.OnLeader, like: Any) -> Any:
        """Like `place`, for a tree that only the leader has. It reads and sends one array at a time."""
        if not hosts.are_several():
            return self.place(arrays.value, like)
        leaves, structure = jax.tree.flatten(like)
        remaining, placed = arrays.map(lambda tree: iter(jax.tree.leaves(tree))), []
        for leaf in leaves:
            array = remaining.collective_map(lambda arrays, dtype=leaf.dtype: _read(next(arrays), dtype))  # type: ignore[misc]
            placed.append(_put(hosts.collective_broadcast(array, leaf.shape, leaf.dtype), self.sharding(leaf), True))
        return jax.tree.unflatten(structure, placed)

    def batch_like(self, micro_batches: int, rows: int, *rest: int) -> jax.ShapeDtypeStruct:
        """What `shard` makes of `rows` on each device."""
        if self.fsdp:
            shape, spec = (micro_batches, self.mesh.size * rows, *rest), PartitionSpec(None, _ROWS)
        else:
            shape, spec = (self.mesh.size, micro_batches, rows, *rest), PartitionSpec(AXIS)
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=NamedSharding(self.mesh, spec))

    def shard(self, array: np.ndarray) -> jax.Array:
        """This host's [micro-batches, devices, rows, ...], dealt out to its devices."""
        like = self.batch_like(len(array), *array.shape[2:])
        if self.fsdp:
            return jax.make_array_from_process_local_data(
                like.sharding, array.reshape(len(array), -1, *array.shape[3:])
            )
        return jax.device_put(array.swapaxes(0, 1), like.sharding)

    def compile(self, step: Callable[..., Any], updates_state: bool = False) -> Any:
        """`step(state, batch, axis_name)` on all devices. It returns metrics, after the new state if it updates it."""
        donated = (0,) if updates_state else ()
        if not self.fsdp:
            on_one_device = functools.partial(step, axis_name=AXIS)
            return jax.pmap(on_one_device, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=donated)

        def step_on_all_devices(state: Any, batch: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                result = step(state, batch, None)
                state, metrics = result if updates_state else (None, result)
                metrics = jax.lax.with_sharding_constraint(metrics, PartitionSpec())
                return (as_stored(state), metrics) if updates_state else metrics

        return jax.jit(step_on_all_devices, donate_argnums=donated)

    def trace(self, step: Callable[..., Any], state: Any, batch: Any) -> jax.stages.Traced:
        """What `compile` makes of a step that updates its state, from shapes alone."""
        if self.fsdp:
            return self.compile(step, updates_state=True).trace(state, batch)

        # What pmap does, spelt out: on several hosts, pmap itself can't be lowered without arrays.
        @jax.shard_map(
            mesh=self.mesh, in_specs=(PartitionSpec(), PartitionSpec(AXIS)), out_specs=PartitionSpec(), check_vma=False
        )
        def on_one_device(state: Any, batch: Any) -> Any:
            return step(state, jax.tree.map(lambda leaf: leaf[0], batch), AXIS)

        return jax.jit(on_one_device, donate_argnums=0).trace(state, batch)


def _read(array: Any, dtype: Any) -> np.ndarray:
    return contiguous(array.make() if isinstance(array, LazyArray) else np.asarray(array), dtype)


def _put(array: np.ndarray, sharding: Any, is_shared: bool) -> jax.Array:
    """A step donates its state, which must therefore share no memory with the caller or between devices."""
    pieces = sharding.addressable_devices_indices_map(array.shape).items()
    shards = [jax.device_put(array[at], device, may_alias=not is_shared and len(pieces) == 1) for device, at in pieces]
    return jax.block_until_ready(jax.make_array_from_single_device_arrays(array.shape, sharding, shards))


def device_grid(devices: Sequence[Any]) -> np.ndarray:
    """[slices, devices]: weights are sharded within a TPU slice, where links are quick, and copied across them."""
    slices: dict[int, list[Any]] = {}
    for device in sorted(devices, key=lambda device: (device.process_index, device.id)):
        slices.setdefault(getattr(device, "slice_index", 0) if device.platform == "tpu" else 0, []).append(device)
    return np.array(list(slices.values()))


def _weight_spec(shape: tuple[int, ...], shards: int) -> PartitionSpec:
    """Split the longest axis that divides evenly, if any does."""
    axis = max((at for at, size in enumerate(shape) if size % shards == 0), key=shape.__getitem__, default=None)
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _SHARD)


def collective_to_leader(tree: Tree) -> hosts.OnLeader[Tree]:
    """A copy in the leader's memory that later steps can't touch."""

    def collective_fetch(leaf: jax.Array) -> np.ndarray | None:
        leaf = collective_gather(leaf)
        if not hosts.is_leader():
            return None
        # On a CPU, asarray can give a view of the very buffer that the next step overwrites.
        is_view = leaf.is_fully_replicated and jax.default_backend() == "cpu"
        return np.array(leaf.addressable_data(0) if leaf.is_fully_replicated else leaf, copy=is_view or None)

    copy = jax.tree.map(collective_fetch, tree)
    return hosts.OnLeader(copy if hosts.is_leader() else None)


def collective_gather(leaf: jax.Array) -> jax.Array:
    """The same array, with all of it on this host's devices."""
    if leaf.is_fully_addressable or leaf.is_fully_replicated:
        return leaf
    return jax.block_until_ready(_replicated(leaf.sharding.mesh)(leaf))  # type: ignore[attr-defined]


@functools.cache
def _replicated(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda leaf: leaf, out_shardings=NamedSharding(mesh, PartitionSpec()))


# The rest tells XLA's partitioner what FSDP means. Outside an FSDP step, each does nothing.


def _shards() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[_SHARD] if _SHARD in mesh.axis_names and not mesh.manual_axes else 0


def as_stored(tree: Tree) -> Tree:
    """Weights, or their gradients or moments, each in shards."""
    if not (shards := _shards()):
        return tree
    return jax.tree.map(lambda leaf: jax.lax.with_sharding_constraint(leaf, _weight_spec(leaf.shape, shards)), tree)


def by_rows(x: jax.Array) -> jax.Array:
    """Activations stay with the device that has their rows."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec(_ROWS)) if _shards() else x


def with_whole_weights(use: Callable[[jax.Array, Tree], jax.Array], x: jax.Array, weights: Tree) -> jax.Array:
    """`use(x, weights)`. They are gathered just for that, and again in the backward pass, rather than kept."""
    if not (shards := _shards()):
        return use(x, weights)
    specs = jax.tree.map(lambda weight: _weight_spec(weight.shape, shards), weights)

    def gather(shard: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.all_gather(shard, _SHARD, axis=len(spec) - 1, tiled=True) if len(spec) else shard

    # Spelt out, so that the gradient is always reduced straight into shards. Left alone, XLA may keep it whole.
    @jax.checkpoint
    @jax.shard_map(in_specs=(PartitionSpec(_ROWS), specs), out_specs=PartitionSpec(_ROWS), check_vma=False)
    def gather_and_use(x: jax.Array, weights: Tree) -> jax.Array:
        return use(x, jax.tree.map(gather, weights, specs))

    return gather_and_use(x, weights)


def on_own_rows(function: Callable[..., Tree], *by_row: Any, whole: tuple = ()) -> Tree:
    """`function(*by_row, *whole)`, each device on its rows: for what XLA can't partition, such as a Pallas kernel."""
    if not _shards():
        return function(*by_row, *whole)
    specs = (PartitionSpec(_ROWS),) * len(by_row) + (PartitionSpec(),) * len(whole)
    return jax.shard_map(function, in_specs=specs, out_specs=PartitionSpec(_ROWS), check_vma=False)(*by_row, *whole)
