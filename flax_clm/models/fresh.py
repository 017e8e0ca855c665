"""A decoder's fresh weights, and their shapes."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flax_clm.models.config import DecoderConfig
from flax_clm.models.decoder import Decoder, Params


def init_params(config: DecoderConfig, key: jax.Array, create: Callable = operator.call) -> Params:
    """Fresh weights, drawn from the distributions that transformers uses for the family.

    They are made by `create(function, key)`, a layer at a time and by one function, so that depth adds no compiling.
    """
    shallow = Decoder(dataclasses.replace(config, layers=config.layers[:1]))

    @jax.jit
    def with_one_layer(key: jax.Array) -> Params:
        return shallow.init(key, jnp.zeros((1, 1), jnp.int32), method=Decoder.hidden_states)["params"]

    params, make_layer = create(with_one_layer, key), jax.jit(lambda key: with_one_layer(key)["layer_0"])
    for index in range(1, len(config.layers)):
        params[f"layer_{index}"] = create(make_layer, jax.random.fold_in(key, index))
    return params


@functools.lru_cache(maxsize=8)
def param_shapes(config: DecoderConfig) -> Params:
    """Callers share the result, and must not change it."""
    return jax.eval_shape(lambda: init_params(config, jax.random.PRNGKey(0)))
