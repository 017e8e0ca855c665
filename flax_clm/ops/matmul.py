"""Matrix products at the precision that their inputs' type promises."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def widened_for_cpu(left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA on a CPU lacks 16-bit products with a float32 result for some shapes. Widening first is exact."""
    return (left.astype(jnp.float32), right.astype(jnp.float32)) if jax.default_backend() == "cpu" else (left, right)


def einsum(spec: str, left: jax.Array, right: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    if out_dtype == jnp.float32:
        left, right = widened_for_cpu(left, right)
    # By default, TPUs and GPUs round float32 inputs to 8 or 11 bits.
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=out_dtype)
