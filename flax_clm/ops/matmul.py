"""Matrix products at the precision that their inputs' type promises, forward and backward."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from flax_clm.distributed.hardware import Hardware


def widened_for_cpu(left: jax.Array, right: jax.Array, hardware: Hardware) -> tuple[jax.Array, jax.Array]:
    """XLA on a CPU lacks 16-bit products with a float32 result for some shapes. Widening first is exact."""
    return (left.astype(jnp.float32), right.astype(jnp.float32)) if hardware.is_cpu else (left, right)


def einsum(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # By default, TPUs and GPUs round float32 inputs to 8 or 11 bits.
    return jnp.einsum(spec, left, right, precision="highest" if left.dtype == jnp.float32 else None)


def einsum_float32(spec: str, left: jax.Array, right: jax.Array, hardware: Hardware) -> jax.Array:
    """A product whose result is float32, whatever the type of its inputs."""
    left, right = widened_for_cpu(left, right, hardware)
    return einsum(spec, left, right) if left.dtype == jnp.float32 else _narrow_product(spec, left, right)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """JAX's own gradient would multiply by the float32 cotangent, which makes both backward products float32."""
    return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32)


def _narrow_product_backward(spec: str, inputs: tuple[jax.Array, jax.Array], d_out: jax.Array) -> tuple:
    _, pull_back = jax.vjp(functools.partial(einsum, spec), *inputs)
    return pull_back(d_out.astype(inputs[0].dtype))


_narrow_product.defvjp(lambda spec, *inputs: (_narrow_product(spec, *inputs), inputs), _narrow_product_backward)


class Linear(NamedTuple):
    kernel: jax.Array  # [D,F]
    bias: jax.Array | None
    lora_a: jax.Array | None  # [D,rank]
    lora_b: jax.Array | None  # [rank,F]


def project_together(x: jax.Array, linears: Sequence[Linear], hardware: Hardware) -> jax.Array:
    """Several projections of one [B,T,D] input as a single product. Either all have a bias or none has."""
    y = _project(x, jnp.hstack([each.kernel for each in linears]), hardware)
    if biases := [each.bias for each in linears if each.bias is not None]:
        y += jnp.hstack(biases)
    if downs := [each.lora_a for each in linears if each.lora_a is not None]:
        # A projection without an adapter is a block with no rows.
        ups = [each.kernel[:0] if each.lora_b is None else each.lora_b for each in linears]
        y += _project(_project(x, jnp.hstack(downs), hardware), block_diag(*ups), hardware)
    return y


def _project(x: jax.Array, kernel: jax.Array, hardware: Hardware) -> jax.Array:
    if hardware.is_cpu and x.dtype == jnp.float32 and kernel.shape[0] <= kernel.shape[1]:
        return _widening(x, kernel)
    return einsum("BTD,DF->BTF", x, kernel)


@jax.custom_vjp
def _widening(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """For the kernel's gradient, XLA on a CPU copies one operand transposed. This makes it the narrower one."""
    return einsum("BTD,DF->BTF", x, kernel)


def _widening_backward(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    by_channel = x.reshape(-1, x.shape[-1]).T
    return einsum("BTF,DF->BTD", d_y, kernel), einsum("DN,NF->DF", by_channel, d_y.reshape(-1, d_y.shape[-1]))


_widening.defvjp(lambda x, kernel: (_widening(x, kernel), (x, kernel)), _widening_backward)
