"""Where arrays live, and how a step is spread over the devices. No other module knows either."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_clm.errors import ArgumentError

AXIS = "batch"

Tree = TypeVar("Tree")


class Hardware(NamedTuple):
    platform: str  # cpu, gpu or tpu
    cuda_capability: float | None = None


def local_hardware() -> Hardware:
    device = jax.local_devices()[0]
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return Hardware(device.platform, float(device.compute_capability) if is_nvidia else None)


def resolve_dtype(name: str, hardware: Hardware | None = None) -> np.dtype:
    """`auto` is bfloat16 where the hardware multiplies it natively, and float32 elsewhere."""
    if name == "auto":
        platform, capability = hardware or local_hardware()
        name = "float32" if platform == "cpu" or (capability is not None and capability < 8) else "bfloat16"
    return np.dtype(name)


def keep_compilations(cache_root: Path) -> None:
    """Keep compiled programs between runs, unless the user has already told JAX where to."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root / "compiled"))


def start(cache_root: Path) -> None:
    keep_compilations(cache_root)
    if jax.process_count() > 1:
        raise ArgumentError("Training across several hosts isn't supported. Run on a single host.")


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), (AXIS,)), PartitionSpec(*axes))


def replicate(tree: Tree) -> Tree:
    """A copy on every device. Shapes stay as they are: there is no leading axis for the devices."""
    sharding = _sharding()
    # A step donates its state, which must therefore share no memory with what the caller holds.
    return jax.tree.map(lambda leaf: jax.device_put(leaf, sharding, may_alias=False), tree)


def create_replicated(create: Callable[..., Tree], *args: Any) -> Tree:
    """`create(*args)`, made directly on every device."""
    return jax.jit(create, out_shardings=_sharding())(*args)


def shard(batch: Tree) -> Tree:
    """Deal the leading axis out to the devices."""
    return jax.device_put(batch, _sharding(AXIS))


def to_host(tree: Tree) -> Tree:
    """A copy in host memory that later steps can't touch. `tree` is replicated, so one device's copy is read."""
    local = jax.tree.map(lambda leaf: leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf, tree)
    # On a CPU, device_get gives views of the very buffers that the next step overwrites.
    return jax.tree.map(np.array, local) if jax.default_backend() == "cpu" else jax.device_get(local)


def data_parallel(step: Callable[..., Any], donate_state: bool = False) -> Callable[..., Any]:
    """`step(state, batch, axis_name)` on all devices, for a replicated state and a sharded batch."""

    def on_one_device(state: Any, batch: Any) -> Any:
        return step(state, batch, AXIS)

    on_one_device.__name__ = getattr(step, "__name__", "step")
    return jax.pmap(on_one_device, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=(0,) if donate_state else ())
