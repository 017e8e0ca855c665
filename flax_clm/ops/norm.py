"""Layer norm, or without a bias RMS norm, in float32; and the residual addition that comes before it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flax_clm.distributed.hardware import Hardware
from flax_clm.ops.dropout import dropout_by_row


class Residual(NamedTuple):
    """The residual stream, with its latest update not yet added, so that the next norm's kernel can do that."""

    x: jax.Array  # [B,T,D]
    update: jax.Array | None = None
    dropout_keys: jax.Array | None = None  # [B,2], for the update

    def total(self, dropout_rate: float) -> jax.Array:
        if self.update is None:
            return self.x
        return self.x + dropout_by_row(self.update, dropout_rate, self.dropout_keys)


def norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    x = x.astype(jnp.float32)
    if bias is not None:
        x -= x.mean(axis=-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon) * scale
    return x if bias is None else x + bias


@functools.partial(jax.jit, static_argnames=("epsilon", "rate", "hardware", "in_triton"))  # traced once for all layers
def add_and_norm(
    residual: Residual,
    scale: jax.Array,
    bias: jax.Array | None,
    epsilon: float,
    rate: float,
    hardware: Hardware,
    in_triton: bool,
) -> tuple[jax.Array, jax.Array]:
    """The stream's total, and its norm in the same type. `rate` is that of the update's dropout."""
    if in_triton:
        from flax_clm.ops.gpu.norm import triton_add_and_norm

        return triton_add_and_norm(residual, scale, bias, epsilon, rate, hardware)
    x = residual.total(rate)
    return x, norm(x, scale, bias, epsilon).astype(x.dtype)
