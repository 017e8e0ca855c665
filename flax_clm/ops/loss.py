"""The output head and cross-entropy, summed over targets.

The fused form never holds the whole batch's logits: it goes through chunks of tokens and makes each chunk's
gradients at once, so the backward pass only scales them.

Shapes: N tokens, C tokens in a chunk, D width, V vocabulary, K trained rows of a frozen head.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flax_clm.distributed.hardware import GIB, Hardware
from flax_clm.ops.matmul import einsum, einsum_float32
from flax_clm.ops.softmax import IGNORED, capped, softmax_gradient, softmax_scores

_VOCAB_TILE = 128
_SAMPLED_ROWS = 1024
_MOST_CHUNK_BYTES = 2 * GIB  # of logits
_CHUNK_MEMORY_SHARE = 1 / 16
_CPU_CHUNK_TOKENS = 256  # small enough for the cache, and large enough to pay for a pass over the head
_FLOAT16_LIFT = 2.0**14  # keeps probabilities of 1e-9 from vanishing in float16


class Head(NamedTuple):
    weight: jax.Array  # [V,D], float32
    bias: jax.Array | None = None
    # What LoRA adds to a few rows. Adding it to `weight` would copy the whole head, and need all of its gradient.
    row_changes: jax.Array | None = None  # [K,D]
    row_tokens: jax.Array | None = None  # [K], in ascending order


class _Static(NamedTuple):
    vocab: int  # further columns are padding
    softcap: float | None
    hardware: Hardware
    in_triton: bool = False


def head_logits(hidden: jax.Array, head: Head, softcap: float | None, hardware: Hardware) -> jax.Array:
    """Float32 logits for [...,D] hidden states."""
    logits = einsum_float32("...D,VD->...V", hidden, head.weight.astype(hidden.dtype), hardware)
    return capped(_with_additions(logits, hidden, head, hardware), softcap)


def _with_additions(logits: jax.Array, hidden: jax.Array, head: Head, hardware: Hardware) -> jax.Array:
    if head.row_changes is not None:
        changes = einsum_float32("...D,KD->...K", hidden, head.row_changes.astype(hidden.dtype), hardware)
        at_trained_rows = logits.at[..., head.row_tokens]
        logits = at_trained_rows.add(changes.astype(logits.dtype), indices_are_sorted=True, unique_indices=True)
    return logits if head.bias is None else logits + head.bias.astype(logits.dtype)


def centred(head: Head, softcap: float | None) -> Head:
    """The head less a typical row, which moves all of a token's logits alike and so leaves its softmax as it is.

    Trained models' logits share an offset of up to a thousand, which would use up the digits of a 16-bit type.
    """
    if softcap:
        return head
    return head._replace(weight=head.weight - _typical_row(head))


def _typical_row(head: Head) -> jax.Array:
    return jax.lax.stop_gradient(head.weight[:: max(len(head.weight) // _SAMPLED_ROWS, 1)].mean(axis=0))


def token_losses(
    hidden: jax.Array,
    head: Head,
    targets: jax.Array,
    softcap: float | None,
    hardware: Hardware,
    chunk_size: int | None = None,
) -> jax.Array:
    """[N,2]: each target's loss, and the log of its softmax's denominator. Both are 0 for one that is ignored.

    This is the definition. Its backward pass makes each chunk's logits again.
    """
    used = head if hidden.dtype == jnp.float32 else centred(head, softcap)

    @jax.checkpoint
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        states, labels = chunk
        logits = head_logits(states, used, softcap, hardware)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[:, None], axis=-1)[:, 0]
        log_total = jax.nn.logsumexp(logits, axis=-1)
        if used is not head:
            log_total += (states * _typical_row(head)).sum(axis=-1)
        return jnp.where((labels != IGNORED)[:, None], jnp.stack([-picked, log_total], axis=-1), 0)

    chunks = _in_chunks(hidden, targets, None, chunk_size or _chunk_size(head, hardware))
    return jax.lax.map(of_chunk, chunks[:2]).reshape(-1, 2)[: len(targets)]


def plain_loss(
    hidden: jax.Array,
    head: Head,
    targets: jax.Array,
    softcap: float | None,
    hardware: Hardware,
    weights: jax.Array | None = None,
    chunk_size: int | None = None,
) -> jax.Array:
    """The sum over [N] targets, for [N,D] hidden states. Each counts once, or as often as its weight says."""
    losses = token_losses(hidden, head, targets, softcap, hardware, chunk_size)[:, 0]
    return (losses if weights is None else losses * weights).sum()


def fused_loss(
    hidden: jax.Array,
    head: Head,
    targets: jax.Array,
    softcap: float | None,
    hardware: Hardware,
    weights: jax.Array | None = None,
    chunk_size: int | None = None,
    in_triton: bool = False,
) -> jax.Array:
    """The value and gradients of `plain_loss`, in less time. `in_triton` rounds the logits to the states' type."""
    static = _Static(len(head.weight), softcap, hardware, in_triton)
    chunk_size = chunk_size or _chunk_size(head, hardware, in_triton)
    hidden, targets, weights = _in_chunks(hidden, targets, weights, chunk_size)
    head = _prepared(head, hidden.dtype, softcap)
    if weights is None:
        return _chunked_loss(hidden, head, targets, None, static)
    largest = jax.lax.stop_gradient(jnp.maximum(abs(weights).max(), 1e-30))  # weights over 1 could overflow float16
    return _chunked_loss(hidden, head, targets, weights / largest, static) * largest


def token_scores(
    hidden: jax.Array, head: Head, targets: jax.Array, softcap: float | None, hardware: Hardware
) -> jax.Array:
    """[N,2]: each target's loss, and 1 if no other token is as likely. Both are 0 for one that is ignored."""
    static = _Static(len(head.weight), softcap, hardware)
    chunks, chunk_targets, _ = _in_chunks(hidden, targets, None, _chunk_size(head, hardware))
    scores = _chunked_scores(chunks, _prepared(head, hidden.dtype, softcap), chunk_targets, static)
    return scores.reshape(-1, 2)[: len(targets)]


def _chunk_size(head: Head, hardware: Hardware, in_triton: bool = False) -> int:
    if hardware.is_cpu:
        return _CPU_CHUNK_TOKENS
    room = min(_MOST_CHUNK_BYTES, int(hardware.memory_gib * GIB * _CHUNK_MEMORY_SHARE))
    # Triton's logits have 16 bits, and their gradient takes their place. XLA's have 32, and it needs room beside them.
    return room // ((2 if in_triton else 8) * len(head.weight))


def _in_chunks(hidden: jax.Array, targets: jax.Array, weights: Any, largest: int) -> tuple[jax.Array, jax.Array, Any]:
    chunks = math.ceil(len(targets) / largest)
    size = math.ceil(len(targets) / chunks)
    extra = chunks * size - len(targets)
    hidden = jnp.pad(hidden, ((0, extra), (0, 0))).reshape(chunks, size, -1)
    targets = jnp.pad(targets, (0, extra), constant_values=IGNORED).reshape(chunks, size)
    if weights is not None:
        weights = jnp.pad(weights.astype(jnp.float32), (0, extra)).reshape(chunks, size, 1)
    return hidden, targets, weights


def _prepared(head: Head, dtype: Any, softcap: float | None) -> Head:
    """For 16-bit products, the head is centred, and padded to the whole tiles that tensor cores want."""
    if dtype == jnp.float32:
        return head
    padding = (0, -len(head.weight) % _VOCAB_TILE)
    bias = None if head.bias is None else jnp.pad(head.bias, padding)
    return head._replace(weight=jnp.pad(centred(head, softcap).weight, (padding, (0, 0))), bias=bias)


def _losses_and_gradient(
    hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array, static: _Static
) -> tuple[jax.Array, jax.Array]:
    vocab, softcap, hardware, in_triton = static
    if in_triton:
        from flax_clm.ops.gpu.softmax import triton_softmax_gradient

        logits = _with_additions(einsum("CD,VD->CV", hidden, head.weight), hidden, head, hardware)
        losses, gradient = triton_softmax_gradient(logits, targets, weights, vocab, softcap, hardware)
    else:
        logits = head_logits(hidden, head, None, hardware)
        losses, gradient = softmax_gradient(logits, targets, weights, vocab, softcap, hardware)
    return losses, gradient.astype(hidden.dtype)


def _chunked_scores(hidden: jax.Array, head: Head, targets: jax.Array, static: _Static) -> jax.Array:
    head = head._replace(weight=head.weight.astype(hidden.dtype))

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = head_logits(chunk[0], head, None, static.hardware)
        return jnp.hstack(softmax_scores(logits, chunk[1], static.vocab, static.softcap)[:2])

    return jax.lax.map(of_chunk, (hidden, targets))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _chunked_loss(hidden: jax.Array, head: Head, targets: jax.Array, weights: Any, static: _Static) -> jax.Array:
    losses = _chunked_scores(hidden, head, targets, static)[..., :1]
    return (losses if weights is None else losses * weights).sum()


def _forward(
    hidden: jax.Array, head: Head, targets: jax.Array, weights: Any, static: _Static
) -> tuple[jax.Array, tuple]:
    narrow = head._replace(weight=head.weight.astype(hidden.dtype))
    lift = _lift(hidden)
    # On a CPU, the head's gradient is gathered as [D,V]: for [V,D], XLA would transpose each chunk's logits.
    axes, turn = ("DV", jnp.transpose) if static.hardware.is_cpu else ("VD", jnp.asarray)

    def add_chunk(d_head: Head, chunk: Any) -> tuple[Head, Any]:
        states, states_by_channel, labels, weight = chunk
        factors = jnp.full((len(labels), 1), lift) if weight is None else lift * weight
        losses, d_logits = _losses_and_gradient(states, narrow, labels, factors, static)
        d_weights, losses = (None, losses) if weight is None else (losses, losses * weight)
        d_states = einsum_float32("CV,VD->CD", d_logits, narrow.weight, static.hardware)
        d_weight = d_head.weight + einsum_float32(f"DC,CV->{axes}", states_by_channel, d_logits, static.hardware)
        d_bias = None if d_head.bias is None else d_head.bias + d_logits.sum(axis=0, dtype=jnp.float32)
        d_changes = None
        if head.row_changes is not None and d_head.row_changes is not None:
            changes, d_rows = head.row_changes.astype(states.dtype), d_logits[:, head.row_tokens]
            d_states += einsum_float32("CK,KD->CD", d_rows, changes, static.hardware)
            d_changes = d_head.row_changes + einsum_float32(
                f"DC,CV->{axes}", states_by_channel, d_rows, static.hardware
            )
        return Head(d_weight, d_bias, d_changes), (losses.sum(), (d_states / lift).astype(states.dtype), d_weights)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(turn(x)), head._replace(row_tokens=None))
    d_head, (losses, d_hidden, d_weights) = jax.lax.scan(
        add_chunk, zeros, (hidden, hidden.swapaxes(1, 2), targets, weights)
    )
    return losses.sum(), (d_hidden, jax.tree.map(turn, d_head), d_weights)


def _backward(_static: _Static, gradients: tuple, d_loss: jax.Array) -> tuple:
    d_hidden, d_head, d_weights = gradients
    d_head = jax.tree.map(lambda x: x * (d_loss / _lift(d_hidden)), d_head)
    return (d_hidden * d_loss).astype(d_hidden.dtype), d_head, None, None if d_weights is None else d_weights * d_loss


def _lift(hidden: jax.Array) -> float:
    return _FLOAT16_LIFT if hidden.dtype == jnp.float16 else 1.0


_chunked_loss.defvjp(_forward, _backward)
