"""A layer's attention, from its projections to its output. Its weights belong to the layer that calls it."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from flax_clm.distributed.hardware import Hardware
from flax_clm.distributed.sharding import on_own_rows
from flax_clm.models.config import DecoderConfig, LayerConfig
from flax_clm.models.layers import Dense, Kernels, Norm, project
from flax_clm.models.positions import rotate
from flax_clm.ops.attention import attend, attention


class Cursor(struct.PyTreeNode):
    """Where new tokens go in the key-value cache, which is the decoder's `cache` collection."""

    slot: Any  # of the first new token, in every row
    padding: jax.Array  # [B]: how many slots at the left of each row hold no token
    capacity: int = struct.field(pytree_node=False)


class Places(NamedTuple):
    """Where the tokens stand."""

    positions: jax.Array  # [B or 1,T]
    packing: jax.Array | None  # the same positions, if rows may hold several examples
    cursor: Cursor | None  # when generating


class _Cache(nn.Module):
    @nn.compact
    def __call__(self, new: jax.Array, cursor: Cursor) -> jax.Array:
        """Add keys or values, and return all of them. They are kept heads first, as the products read them."""
        batch, _, heads, head_dim = new.shape
        cache = self.variable("cache", "held", jnp.zeros, (batch, heads, cursor.capacity, head_dim), new.dtype)
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new.swapaxes(1, 2), cursor.slot, axis=2)
        return cache.value.swapaxes(1, 2)


def self_attention(
    config: DecoderConfig,
    layer: LayerConfig,
    kernels: Kernels,
    x: jax.Array,
    places: Places,
    dropout_key: jax.Array | None,
) -> jax.Array:
    (rows, length, _), hardware = x.shape, kernels.hardware
    q, k, v = _queries_keys_and_values(config, layer, hardware, x, places)
    if cursor := places.cursor:
        slots, queries = jnp.arange(cursor.capacity), cursor.slot + jnp.arange(length)[:, None]
        distance = jnp.where(slots >= cursor.padding[:, None, None], queries - slots, -1)
        k, v = _Cache(name="keys")(k, cursor), _Cache(name="values")(v, cursor)
        mixed = attend(q, k, v, distance, layer.attention, hardware)
    else:
        head_keys = None
        if dropout_key is not None and layer.attention.dropout:
            head_keys = jax.random.bits(dropout_key, (rows, config.heads, 2))
        mix = functools.partial(attention, spec=layer.attention, kernel=kernels.attention, hardware=hardware)
        mixed = on_own_rows(mix, q, k, v, places.packing, head_keys)
    std = config.residual_init_std or config.init_std
    out = Dense(config.heads * config.head_dim, config.width, config.out_bias, std, name="out")()
    return project(mixed.reshape(rows, length, -1), hardware, out)


def _queries_keys_and_values(
    config: DecoderConfig, layer: LayerConfig, hardware: Hardware, x: jax.Array, places: Places
) -> tuple[jax.Array, jax.Array, jax.Array]:
    to_q, to_k, to_v = (
        Dense(config.width, heads * config.head_dim, config.qkv_bias, config.init_std, name=name)()
        for name, heads in {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}.items()
    )
    # Pythia's key biases reach 65 and its queries 1,300, so rounding a key to 16 bits would drown its scores.
    # Moving all keys by one vector leaves the softmax as it is: the bias is added in float32 and taken off again.
    key_bias = None
    if to_k.bias is not None and layer.rotary and x.dtype != jnp.float32 and not layer.attention.softcap:
        key_bias, to_k = to_k.bias.reshape(-1, config.head_dim), to_k._replace(bias=jnp.zeros_like(to_k.bias))

    # One product, except when generating, where joining the weights for each token would cost more than it saves.
    groups = [(to_q,), (to_k,), (to_v,)] if places.cursor else [(to_q, to_k, to_v)]
    joined = jnp.concatenate([project(x, hardware, *group) for group in groups], axis=-1)
    joined = joined.reshape(*x.shape[:2], -1, config.head_dim)
    q, k, v = jnp.split(joined, [config.heads, config.heads + config.kv_heads], axis=2)
    if key_bias is not None:
        k += key_bias
    if config.qk_norm:
        q, k = Norm(config, name="q_norm")(q.astype(jnp.float32)), Norm(config, name="k_norm")(k.astype(jnp.float32))
    if layer.rotary:
        q, k = rotate(q, places.positions, layer.rotary), rotate(k, places.positions, layer.rotary)
    if key_bias is not None and not config.qk_norm:
        k -= key_bias
    return q.astype(v.dtype), k.astype(v.dtype), v
