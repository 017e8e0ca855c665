"""Cross-entropy from a chunk's [C,V] logits, of which the columns from `vocab` on are padding."""

import jax
import jax.numpy as jnp

from flax_clm.distributed.hardware import Hardware

IGNORED = -100  # the label of a token that is not predicted, as in transformers


def capped(logits: jax.Array, softcap: float | None) -> jax.Array:
    return jnp.tanh(logits / softcap) * softcap if softcap else logits


def softmax_scores(
    logits: jax.Array, targets: jax.Array, vocab: int, softcap: float | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's [C,1] loss, whether it is the likeliest, and the gradient by the logits. XLA drops any unused."""
    logits, columns = capped(logits, softcap), jnp.arange(logits.shape[-1])
    real = logits if len(columns) == vocab else jnp.where(columns < vocab, logits, -jnp.inf)
    counted = (targets != IGNORED)[:, None]
    top = real.max(axis=-1, keepdims=True)
    odds = jnp.exp(real - top)
    total = odds.sum(axis=-1, keepdims=True)
    picked = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], axis=-1)
    gradient = jnp.where(counted, odds * (1 / total) - (columns == targets[:, None]), 0)
    if softcap:
        gradient *= 1 - jnp.square(logits / softcap)
    is_best = counted & (jnp.where(columns == targets[:, None], -jnp.inf, real).max(axis=-1, keepdims=True) < picked)
    return jnp.where(counted, top - picked + jnp.log(total), 0), is_best, gradient


def softmax_gradient(
    logits: jax.Array, targets: jax.Array, weights: jax.Array, vocab: int, softcap: float | None, hardware: Hardware
) -> tuple[jax.Array, jax.Array]:
    """The [C,1] losses, and the gradient by the logits of their sum under these [C,1] `weights`."""
    losses, _, gradient = softmax_scores(logits, targets, vocab, softcap)
    return losses, gradient * weights
