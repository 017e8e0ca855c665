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


def project(x: jax.Array, kernel: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """[B,T,D] by [D,F]."""
    if jax.default_backend() == "cpu" and x.dtype == jnp.float32 and kernel.shape[0] <= kernel.shape[1]:
        return _widening(x, kernel)
    return einsum("BTD,DF->BTF", x, kernel, out_dtype)


@jax.custom_vjp
def _widening(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """For the kernel's gradient, XLA on a CPU copies one operand transposed. This makes it the narrower one."""
    return einsum("BTD,DF->BTF", x, kernel)


def _widening_backward(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    by_channel = x.reshape(-1, x.shape[-1]).T
    return einsum("BTF,DF->BTD", d_y, kernel), einsum("DN,NF->DF", by_channel, d_y.reshape(-1, d_y.shape[-1]))


_widening.defvjp(lambda x, kernel: (_widening(x, kernel), (x, kernel)), _widening_backward)
