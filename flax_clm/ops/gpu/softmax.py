"""Cross-entropy and its gradient in Triton, from 16-bit logits. The second reading of a row comes from the cache."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from flax_clm.distributed.hardware import Hardware
from flax_clm.ops.gpu.elementwise import LOG2_E, VERY_LOW, tanh
from flax_clm.ops.gpu.launch import launch

_WARPS = 32
_LOADS = 2  # of 16 bytes, that each thread has under way at once


def triton_softmax_gradient(
    logits: jax.Array, targets: jax.Array, weights: jax.Array, vocab: int, softcap: float | None, hardware: Hardware
) -> list[jax.Array]:
    """The gradient is written over the logits."""
    inputs = [logits, targets.astype(jnp.int32), weights]
    outputs = [jax.ShapeDtypeStruct(weights.shape, jnp.float32), logits]
    constants = {"VOCAB": vocab, "COLUMNS": logits.shape[1], "SOFTCAP": softcap or 0, "PIECES": 32 * _WARPS * _LOADS}
    options = {"num_warps": _WARPS, "input_output_aliases": {0: 1}}
    return launch(cross_entropy, inputs, outputs, (len(logits),), hardware, **constants, **options)


@triton.jit
def _capped(logits, SOFTCAP: tl.constexpr):
    """The logits in float32, and their derivative by the uncapped ones."""
    logits = logits.to(tl.float32)
    if SOFTCAP > 0:
        capped = tanh(logits * (1 / SOFTCAP))
        return capped * SOFTCAP, 1 - capped * capped
    else:
        return logits, 1.0


@triton.jit
def cross_entropy(
    all_logits,
    targets,
    weights,
    losses,
    all_d_logits,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PIECES: tl.constexpr,
):
    """One token's row. Each piece of 8 columns keeps its own maximum and sum, so no thread waits for another."""
    row = tl.program_id(0)
    logits, d_logits = all_logits + row.to(tl.int64) * COLUMNS, all_d_logits + row.to(tl.int64) * COLUMNS
    target = tl.load(targets + row)
    weight = tl.where(target >= 0, tl.load(weights + row), 0.0)
    picked = _capped(tl.load(logits + tl.maximum(target, 0)), SOFTCAP)[0]
    BLOCK: tl.constexpr = PIECES * 8
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    tile = tl.arange(0, PIECES)[:, None] * 8 + tl.arange(0, 8)[None, :]

    top = tl.full([PIECES], VERY_LOW, tl.float32)
    total = tl.zeros([PIECES], tl.float32)
    for block in range(BLOCKS):
        columns = block * BLOCK + tile
        values, _ = _capped(tl.load(logits + columns, columns < COLUMNS, eviction_policy="evict_last"), SOFTCAP)
        if (block + 1) * BLOCK > VOCAB:
            values = tl.where(columns < VOCAB, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values, 1) * LOG2_E)
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(values * LOG2_E - new_top[:, None]), 1)
        top = new_top
    highest = tl.max(top)
    log_total = highest + tl.log2(tl.sum(total * tl.exp2(top - highest)))
    tl.store(losses + row, tl.where(target >= 0, log_total * (1 / LOG2_E) - picked, 0.0))
    tl.debug_barrier()  # the gradient overwrites the logits, so every thread must have read the target's by now

    # Backwards, since the end of the row is the likeliest to be in the nearest cache.
    for done in range(BLOCKS):
        block = BLOCKS - 1 - done
        columns = block * BLOCK + tile
        values, derivative = _capped(
            tl.load(logits + columns, columns < COLUMNS, eviction_policy="evict_first"), SOFTCAP
        )
        gradient = tl.exp2(values * LOG2_E - log_total)
        if ((block + 1) * BLOCK > VOCAB) | (target // BLOCK == block):
            gradient = tl.where(columns < VOCAB, gradient - (columns == target).to(tl.float32), 0.0)
        gradient *= weight * derivative
        tl.store(
            d_logits + columns, gradient.to(d_logits.dtype.element_ty), columns < COLUMNS, eviction_policy="evict_first"
        )
