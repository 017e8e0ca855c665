"""Causal attention: a plain form that runs anywhere, and fused kernels that compute the same.

Examples may be packed into a row. Then `positions`, [B,T], gives each token's place in its own example, which is also
how far back it may look. Dropout takes `keys`, [B,N,2]: a raw key for each row and head.

Shapes: B batch, T queries, S keys, N query heads, K key heads, G = N / K, H head size.
"""

import functools
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_clm.distributed.hardware import Hardware
from flax_clm.ops import gpu
from flax_clm.ops.attention.libraries import cudnn_attention, splash_attention
from flax_clm.ops.attention.plain import AttentionSpec, attend, plain_attention
from flax_clm.ops.attention.tiled import tiled_attention

__all__ = ["AttentionSpec", "Kernel", "attend", "attention", "choose_kernel"]

Kernel = Literal["plain", "tiled", "splash", "flash", "cudnn", "triton"]

_LONGEST_PLAIN = 2048  # plain attention's memory grows with the square of the length
_LARGEST_HEAD = 256  # of the GPU's kernels


def choose_kernel(
    spec: AttentionSpec,
    dtype: DTypeLike,
    head_dim: int,
    is_packed: bool,
    hardware: Hardware,
    switched_off: Mapping[str, str],
) -> tuple[Kernel, str]:
    """The quickest kernel that computes exactly `spec` on this hardware, and the reason for the log.

    `switched_off` has the reason for each kernel that must not be used.
    """
    if hardware.is_cpu:
        choice: tuple[Kernel, str] = "tiled", "that keeps the scores in the CPU's cache"
    elif hardware.generation is None:
        choice = "plain", f"there is no fused kernel for this {hardware.platform.upper()}"
    elif hardware.platform == "tpu":
        choice = _tpu_kernel(spec, dtype, hardware.generation)
    else:
        choice = _nvidia_kernel(spec, dtype, head_dim, is_packed, hardware, switched_off)
    return ("plain", switched_off[choice[0]]) if choice[0] in switched_off else choice


def _tpu_kernel(spec: AttentionSpec, dtype: DTypeLike, version: float) -> tuple[Kernel, str]:
    if version < 4:
        return "plain", "the fused kernels need a TPU v4 or newer"
    if dtype == jnp.float16:
        return "plain", "the TPU's kernels have no float16"
    if dtype == jnp.float32:
        return "flash", "splash attention would round float32 to bfloat16"
    if spec.dropout or spec.alibi:
        return "flash", f"splash attention has no {'dropout' if spec.dropout else 'ALiBi'}"
    return "splash", "it supports this model on a TPU"


def _nvidia_kernel(
    spec: AttentionSpec,
    dtype: DTypeLike,
    head_dim: int,
    is_packed: bool,
    hardware: Hardware,
    switched_off: Mapping[str, str],
) -> tuple[Kernel, str]:
    if reason := gpu.unsupported(hardware, dtype):
        return "plain", reason
    if head_dim > _LARGEST_HEAD:
        return "plain", f"no fused kernel takes heads of size {head_dim}"
    against_cudnn = switched_off.get("cudnn") or _cudnn_obstacle(spec, head_dim, hardware)
    if against_triton := switched_off.get("triton") or gpu.not_installed():
        reasons = " and ".join(dict.fromkeys([against_triton, against_cudnn or against_triton]))
        return ("plain" if against_cudnn else "cudnn"), reasons
    if against_cudnn:
        return "triton", against_cudnn
    if is_packed:
        return "triton", "it skips the tiles between packed examples"
    return "cudnn", "it supports this model on this GPU"


def _cudnn_obstacle(spec: AttentionSpec, head_dim: int, hardware: Hardware) -> str | None:
    if spec.dropout:
        return "cuDNN's dropout can't follow the run's key"
    if spec.alibi or spec.softcap:
        return f"cuDNN attention has no {'ALiBi' if spec.alibi else 'soft-capping'}"
    # Only on Hopper does the backward pass take the larger heads.
    if head_dim % 8 or head_dim > (256 if hardware.generation == 9 else 128):
        return f"cuDNN attention can't take heads of size {head_dim} on this GPU"
    return None


@functools.partial(jax.jit, static_argnames=("spec", "kernel", "hardware"))  # identical layers are traced once
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array | None = None,
    keys: jax.Array | None = None,
    *,
    spec: AttentionSpec,
    kernel: Kernel,
    hardware: Hardware,
) -> jax.Array:
    """Attend from [B,T,N,H] queries to [B,T,K,H] keys and values."""
    if kernel == "plain" and q.shape[1] <= _LONGEST_PLAIN:
        return plain_attention(q, k, v, spec, hardware, positions, keys)
    if kernel in ("plain", "tiled"):
        return tiled_attention(q, k, v, spec, hardware, positions, keys)
    if kernel == "flash":
        from flax_clm.ops.attention.flash import flash_attention  # Pallas takes a while to import

        return flash_attention(q, k, v, spec, hardware, positions, keys)
    if kernel == "triton":
        from flax_clm.ops.attention.triton_flash import triton_attention

        return triton_attention(q, k, v, spec, hardware, positions, keys)
    if keys is not None or spec.alibi or (spec.softcap and kernel == "cudnn"):
        raise ValueError(f"{kernel} attention can't compute {spec}")
    return (splash_attention if kernel == "splash" else cudnn_attention)(q, k, v, spec, positions=positions)
