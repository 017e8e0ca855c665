"""A layer's feed-forward part. Its weights belong to the layer that calls it."""

import jax
import jax.numpy as jnp

from flax_clm.distributed.hardware import Hardware
from flax_clm.models.config import ACTIVATIONS, DecoderConfig
from flax_clm.models.layers import Dense, project
from flax_clm.ops.dropout import dropout


def mlp(config: DecoderConfig, hardware: Hardware, x: jax.Array, dropout_key: jax.Array | None) -> jax.Array:
    def widen(name: str) -> jax.Array:
        return project(
            x, hardware, Dense(config.width, config.mlp_width, config.mlp_bias, config.init_std, name=name)()
        )

    # Recomputing this in the backward pass costs no time, and spares several arrays of the MLP's width.
    @jax.checkpoint
    def activate(inner: jax.Array, up: jax.Array | None = None) -> jax.Array:
        active = ACTIVATIONS[config.activation](inner.astype(jnp.float32))
        return (active if up is None else active * up).astype(inner.dtype)

    inner = activate(widen("gate"), widen("up")) if config.gated_mlp else activate(widen("up"))
    std = config.residual_init_std or config.init_std
    down = Dense(config.mlp_width, config.width, config.mlp_bias, std, name="down")()
    return project(dropout(inner, config.activation_dropout, dropout_key), hardware, down)
