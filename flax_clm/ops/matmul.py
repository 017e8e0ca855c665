"""Matrix products at the precision that their inputs' type promises."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def einsum(spec: str, left: jax.Array, right: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    # By default, TPUs and GPUs round float32 inputs to 8 or 11 bits.
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=out_dtype)
