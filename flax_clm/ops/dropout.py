"""Dropout whose mask is a hash of the key and each element's index.

The hash takes ten integer operations per element, which XLA fuses into the neighbouring kernel. Threefry takes a
hundred, which it doesn't. The keys still come from `jax.random`.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zero a share `rate` of `x` and scale up the rest. `key` is a raw key of two words, or None to do nothing."""
    return dropout_by_row(x, rate, row_keys(x, rate, key))


def row_keys(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array | None:
    """[rows,2]: keys that give each row of `x` its part of the mask, on whichever device it is."""
    if key is None or rate == 0:
        return None
    starts = jnp.arange(len(x), dtype=jnp.uint32) * np.uint32(x.size // len(x))  # they wrap around at 2**32
    return jnp.stack([jnp.full(len(x), key[0]), starts * (key[0] | 1) + key[1]], axis=1)


def dropout_by_row(x: jax.Array, rate: float, keys: jax.Array | None) -> jax.Array:
    if keys is None:
        return x
    index = jnp.arange(x.size // len(x), dtype=jnp.uint32).reshape(x.shape[1:])
    first_words, second_words = keys.T.reshape(2, -1, *[1] * index.ndim)
    return jnp.where(is_kept(index, rate, first_words, second_words), x * (1 / (1 - rate)), 0)


def is_kept(index: jax.Array, rate: float, first_word: jax.Array, second_word: jax.Array) -> jax.Array:
    # An odd stride from the key, so that two keys never give shifted copies of one mask.
    return _mix(index * (first_word | 1) + second_word) >= np.uint32(rate * 2**32)
