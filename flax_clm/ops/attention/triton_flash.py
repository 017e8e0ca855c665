"""Flash attention for NVIDIA GPUs, with dropout that follows a key, packed examples, windows, ALiBi and soft-capping.

The kernels read q, k and v from one array, [B,T,N+2K,H], and write their gradients to another like it. Where those
come from one product, XLA cancels the join against the split, and nothing is copied.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton

from flax_clm.distributed.hardware import Hardware
from flax_clm.ops.attention.plain import AttentionSpec, alibi_slopes, padded_to
from flax_clm.ops.gpu.attention import Constants, attention_dkv, attention_dq, attention_forward
from flax_clm.ops.gpu.launch import launch

_LARGEST_BLOCK = 128


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the size of a head: for the forward pass, the queries' gradient, and the keys' and values'. None spills registers.
_ON_HOPPER = {
    64: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(32, 64, 4, 3)),
    128: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(32, 128, 8, 3)),
    256: (Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), Tiling(32, 32, 8, 2)),
}
_ELSEWHERE = {  # within the 99 KiB of shared memory that an Ada GPU has
    64: (Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)),
    128: (Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 8, 2)),
    256: (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(16, 32, 8, 2)),
}


def tilings(constants: Constants, hardware: Hardware) -> tuple[Tiling, Tiling, Tiling]:
    return (_ON_HOPPER if hardware.generation == 9 else _ELSEWHERE)[max(constants.head_dim, 64)]


def triton_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    hardware: Hardware,
    positions: jax.Array | None = None,
    keys: jax.Array | None = None,
) -> jax.Array:
    batch, length, heads, head_dim = q.shape
    window = spec.window or length
    constants = Constants(
        length=length + -length % _LARGEST_BLOCK,
        heads=heads,
        kv_heads=k.shape[2],
        head_dim=max(triton.next_power_of_2(head_dim), 32),
        scale=spec.scale,
        softcap=spec.softcap or 0.0,
        alibi=spec.alibi,
        dropout=0.0 if keys is None else spec.dropout,
        is_limited=positions is not None or window < length,
    )
    padding = [(0, 0), (0, constants.length - length), (0, 0), (0, constants.head_dim - head_dim)]
    joined = jnp.pad(jnp.concatenate([q, k, v], axis=2), padding)

    # Windows and packing are the same thing to the kernels: each query has a first key that it sees.
    positions = jnp.broadcast_to(jnp.arange(length) if positions is None else positions, (batch, length))
    reach = padded_to(jnp.minimum(positions.astype(jnp.int32), window - 1), constants.length)
    first_keys = jnp.maximum(jnp.arange(constants.length) - reach, 0)
    return _attention(constants, hardware, (first_keys, keys, alibi_slopes(heads)), joined)[:, :length, :, :head_dim]


def _launch(
    kernel: Any, tiling: Tiling, constants: Constants, hardware: Hardware, inputs: list, outputs: list, **options: Any
) -> list[jax.Array]:
    block, heads = (tiling.keys, constants.kv_heads) if kernel is attention_dkv else (tiling.queries, constants.heads)
    grid = (constants.length // block, heads, len(inputs[0]))
    options |= {"num_warps": tiling.warps, "num_stages": tiling.stages}
    constants = dataclasses.replace(constants, queries=tiling.queries, keys=tiling.keys)
    return launch(kernel, inputs, outputs, grid, hardware, C=constants, **options)


def _forward(constants: Constants, hardware: Hardware, extras: tuple, joined: jax.Array) -> tuple[jax.Array, tuple]:
    batch, length, _, head_dim = joined.shape
    outputs = [
        jax.ShapeDtypeStruct((batch, length, constants.heads, head_dim), joined.dtype),
        jax.ShapeDtypeStruct((batch, constants.heads, length), jnp.float32),
    ]
    tiling, _, _ = tilings(constants, hardware)
    out, log_totals = _launch(attention_forward, tiling, constants, hardware, [joined, *extras], outputs)
    return out, (extras, joined, out, log_totals)


def _backward(constants: Constants, hardware: Hardware, saved: tuple, d_out: jax.Array) -> tuple:
    extras, joined, out, log_totals = saved
    _, by_queries, by_keys = tilings(constants, hardware)
    shared = [joined, *extras, d_out, log_totals]
    d_joined, expected = _launch(attention_dq, by_queries, constants, hardware, [*shared, out], [joined, log_totals])

    # The second kernel fills in the rest of the same array.
    inputs = [*shared, expected, _query_ranges(extras[0], by_keys.keys), d_joined]
    in_place = {len(inputs) - 1: 0}
    (d_joined,) = _launch(attention_dkv, by_keys, constants, hardware, inputs, [joined], input_output_aliases=in_place)
    return None, d_joined


def _query_ranges(first_keys: jax.Array, block: int) -> jax.Array:
    """[B,blocks,2]: for each block of keys, where the queries that see all of it end, and those that see any of it."""
    length = first_keys.shape[1]
    queries, starts = jnp.arange(length), jnp.arange(0, length, block)[:, None]
    whole_until = jnp.where(first_keys[:, None] > starts, queries, length).min(axis=-1)
    stop = jnp.where(first_keys[:, None] < starts + block, queries + 1, 0).max(axis=-1)
    return jnp.stack([whole_until, stop], axis=-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(constants: Constants, hardware: Hardware, extras: tuple, joined: jax.Array) -> jax.Array:
    return _forward(constants, hardware, extras, joined)[0]


_attention.defvjp(_forward, _backward)
