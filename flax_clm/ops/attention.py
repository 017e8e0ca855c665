"""Causal attention: a plain form that runs anywhere, splash attention for TPUs, and cuDNN for NVIDIA GPUs.

Examples may be packed into a row. Then `positions`, [B,T], gives each token's place in its own example, which is also
how far back it may look.

Shapes: B batch, T queries, S keys, N query heads, K key heads, G = N / K, H head size.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flax_clm.ops.dropout import dropout
from flax_clm.ops.matmul import einsum

Kernel = Literal["plain", "splash", "cudnn"]

_QUERY_BLOCK = 256
_TPU_LANES = 128


@dataclass(frozen=True)
class AttentionSpec:
    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    alibi: bool = False
    dropout: float = 0.0


def choose_kernel(
    spec: AttentionSpec,
    dtype: DTypeLike,
    head_dim: int,
    platform: str,
    cuda_capability: float | None = None,
    deterministic: bool = False,
) -> tuple[Kernel, str]:
    """The quickest kernel that computes exactly `spec` on this platform, and the reason for the log."""
    if platform != "tpu" and cuda_capability is None:
        return "plain", f"there is no fused kernel for this {platform.upper()}"
    name = "splash attention" if platform == "tpu" else "cuDNN"
    if spec.dropout:
        return "plain", f"{name} can't apply attention dropout (set it to 0 with --config_overrides for more speed)"
    if spec.alibi:
        return "plain", f"{name} has no ALiBi"
    if cuda_capability is None:
        if dtype == jnp.float16:
            return "plain", "splash attention has no float16"
        return "splash", "it supports this model on a TPU"
    if deterministic:
        return "plain", "cuDNN attention isn't deterministic"
    if cuda_capability < 8:
        return "plain", "cuDNN attention needs an Ampere GPU or newer"
    if dtype == jnp.float32:
        return "plain", "cuDNN attention has no float32"
    if spec.softcap:
        return "plain", "cuDNN attention has no soft-capping"
    # Only on Hopper does the backward pass take the larger heads.
    if head_dim % 8 or head_dim > (256 if cuda_capability == 9 else 128):
        return "plain", f"cuDNN attention can't take heads of size {head_dim} on this GPU"
    return "cudnn", "it supports this model on this GPU"


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array | None = None,
    *,
    spec: AttentionSpec,
    kernel: Kernel,
    key: jax.Array | None = None,
) -> jax.Array:
    """[B,T,N,H] queries on [B,T,K,H] keys and values. A dropout `key` is for the plain kernel only."""
    if kernel == "plain":
        return plain_attention(q, k, v, spec, key, positions)
    if (key is not None and spec.dropout) or spec.alibi or (spec.softcap and kernel == "cudnn"):
        raise ValueError(f"{kernel} attention can't compute {spec}")
    return (splash_attention if kernel == "splash" else cudnn_attention)(q, k, v, spec, positions=positions)


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    key: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> jax.Array:
    """Works through blocks of queries, each on just the keys that it can see, which skips up to half the work."""
    length = q.shape[1]
    # At most 8 blocks, since each is compiled on its own.
    size = max(_QUERY_BLOCK, math.ceil(length / 8))

    def attend_block(q: jax.Array, k: jax.Array, v: jax.Array, positions: Any, key: Any) -> jax.Array:
        return attend(q, k, v, _distances(q.shape[1], k.shape[1], positions), spec, key)

    if length > 4 * _QUERY_BLOCK:
        # Kept for the backward pass, the probabilities of every layer would outgrow all else.
        attend_block = jax.checkpoint(attend_block)
    blocks = []
    for start in range(0, length, size):
        stop = min(start + size, length)
        first = max(0, start - spec.window + 1) if spec.window else 0
        own = None if positions is None else positions[:, start:stop]
        block_key = jax.random.fold_in(key, start) if key is not None and spec.dropout else None
        blocks.append(attend_block(q[:, start:stop], k[:, first:stop], v[:, first:stop], own, block_key))
    return jnp.concatenate(blocks, axis=1)


def _distances(queries: int, keys: int, positions: jax.Array | None) -> jax.Array:
    """From the last `queries` tokens back to all `keys`, and -1 to those of earlier examples."""
    distance = jnp.arange(keys - queries, keys)[None, :, None] - jnp.arange(keys)
    return distance if positions is None else jnp.where(distance <= positions[..., None], distance, -1)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, distance: jax.Array, spec: AttentionSpec, key: jax.Array | None = None
) -> jax.Array:
    """The definition. `distance` is [B or 1,T,S]: how far each key lies behind each query; negative hides it."""
    batch, length, heads, head_dim = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, head_dim)
    scores = einsum("BTKGH,BSKH->BKGTS", grouped, k, jnp.float32) * spec.scale
    distance = distance[:, None, None]
    if spec.softcap:
        scores = jnp.tanh(scores / spec.softcap) * spec.softcap
    if spec.alibi:
        scores -= _alibi_slopes(heads).reshape(k.shape[2], -1, 1, 1) * distance
    visible = (distance >= 0) & (distance < spec.window) if spec.window else distance >= 0
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
    weights = dropout(weights, spec.dropout, key).astype(v.dtype)
    return einsum("BKGTS,BSKH->BTKGH", weights, v).reshape(q.shape)


def _alibi_slopes(heads: int) -> np.ndarray:
    """A geometric series for a power of two; further heads take the midpoints between its terms."""
    whole = 2 ** int(math.log2(heads))
    exponents = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * exponents / whole).astype(np.float32)


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    implementation: Literal["cudnn", "xla"] = "cudnn",
    positions: jax.Array | None = None,
) -> jax.Array:
    """`implementation="xla"` is JAX's own model of the same call, for machines without cuDNN."""
    length, options = q.shape[1], {"scale": spec.scale, "is_causal": True, "implementation": implementation}
    if positions is None:
        window = (spec.window - 1, 0) if spec.window and spec.window < length else None
        return jax.nn.dot_product_attention(q, k, v, local_window_size=window, **options)  # type: ignore[call-overload]
    # With a mask, cuDNN takes no odd length, and no window of its own.
    q, k, v, positions = (_padded(x, length + length % 2) for x in (q, k, v, positions))
    distance = _distances(q.shape[1], q.shape[1], jnp.minimum(positions, (spec.window or length) - 1))
    return jax.nn.dot_product_attention(q, k, v, mask=distance[:, None] >= 0, **options)[:, :length]  # type: ignore[call-overload]


def _padded(x: jax.Array, length: int) -> jax.Array:
    """Causality hides padding at the end from every real query."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spec: AttentionSpec,
    interpret: bool = False,
    positions: jax.Array | None = None,
) -> jax.Array:
    """`interpret=True` runs the kernel's own code on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    padded = math.ceil(length / _TPU_LANES) * _TPU_LANES  # the kernel takes whole tiles
    if spec.window:
        mask = splash.LocalMask((padded, padded), window_size=(spec.window - 1, 0), offset=0)
    else:
        mask = splash.CausalMask((padded, padded))  # type: ignore[assignment]
    tile = math.gcd(padded, 512)
    sizes = splash.BlockSizes(
        block_q=tile, block_kv=tile, block_q_dkv=tile, block_kv_dkv=tile, block_q_dq=tile, block_kv_dq=tile
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, attn_logits_soft_cap=spec.softcap, interpret=interpret
    )
    q = (q.astype(jnp.float32) * spec.scale).astype(q.dtype)
    q, k, v = (_padded(x, padded).swapaxes(1, 2) for x in (q, k, v))
    examples = None if positions is None else jnp.cumsum(_padded(positions, padded) == 0, axis=1)
    segments = None if examples is None else splash.SegmentIds(examples, examples)
    return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)[:, :length]
