"""Comparing a fused kernel with its plain form, forward and backward, on a small input and on the default device."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flax_clm.distributed.hardware import Hardware
from flax_clm.errors import one_line
from flax_clm.ops.attention import AttentionSpec, Kernel, attention
from flax_clm.ops.loss import IGNORED, Head, fused_loss, plain_loss
from flax_clm.ops.norm import Residual, add_and_norm

# Of `_error`. Right kernels stay under a third of these, and rounding float32 to bfloat16 is well over its own.
_TOLERANCES = {"bfloat16": 0.08, "float16": 0.01, "float32": 0.0005}
_LONGEST = 1024  # two of a TPU's tiles
_SCORE_DEVIATION = 2.0
_SOFTCAP = 3.0
_NORM_ELEMENTS = 2**19  # in each row of the batch


def attention_fault(
    kernel: Kernel,
    spec: AttentionSpec,
    hardware: Hardware,
    dtype: DTypeLike,
    *,
    head_dim: int,
    group: int,
    length: int,
    is_packed: bool,
) -> str | None:
    """What is wrong with this kernel, for rows of `length` tokens and `group` query heads to a key head, or None."""
    # A window and a soft cap are shrunk with the input, or they would have nothing to act on.
    if spec.window and _LONGEST // 2 < spec.window < length:
        spec = dataclasses.replace(spec, window=_LONGEST // 2)
    spec = dataclasses.replace(spec, softcap=spec.softcap and min(spec.softcap, _SOFTCAP))
    length = min(length, _LONGEST - length % 2)

    rng = np.random.default_rng(0)
    q, d_out = rng.standard_normal((2, 2, length, 2 * group, head_dim), np.float32)
    k, v = rng.standard_normal((2, 2, length, 2, head_dim), np.float32)
    q *= _SCORE_DEVIATION / (spec.scale * math.sqrt(head_dim))
    # One row has two examples, and the other many short ones.
    positions = np.arange(length) % np.array([[length * 2 // 3 + 1], [length // 7 + 1]]) if is_packed else None
    keys = rng.integers(2**32, size=(2, 2 * group, 2), dtype=np.uint32) if spec.dropout else None

    def results(kernel: Kernel, inputs: list[jax.Array], positions: Any, keys: Any) -> dict[str, jax.Array]:
        form = functools.partial(attention, positions=positions, keys=keys, spec=spec, kernel=kernel, hardware=hardware)
        out, pull_back = jax.vjp(form, *inputs[:3])
        d_q, d_k, d_v = pull_back(inputs[3])
        return {"output": out, "gradient by q": d_q, "gradient by k": d_k, "gradient by v": d_v}

    forms = functools.partial(results, kernel), functools.partial(results, "plain")
    return _fault(*forms, dtype, [q, k, v, d_out], positions, keys)


def loss_fault(
    hardware: Hardware, dtype: DTypeLike, *, width: int, has_bias: bool, softcap: float | None, in_triton: bool = False
) -> str | None:
    """What is wrong with the fused loss, or None. The sizes leave both the last chunk and the vocabulary padded."""
    tokens, vocab, rng = 250, 1000, np.random.default_rng(0)
    weight: Any = rng.standard_normal((vocab, width), np.float32) / math.sqrt(width)
    bias: Any = rng.standard_normal(vocab, np.float32) if has_bias else None
    targets = np.where(rng.random(tokens) < 0.2, IGNORED, rng.integers(vocab, size=tokens))

    def results(form: Callable, inputs: list[jax.Array], head: Head, targets: jax.Array) -> dict[str, jax.Array]:
        with_gradients = jax.value_and_grad(form, argnums=(0, 1))
        loss, (d_hidden, d_head) = with_gradients(inputs[0], head, targets, softcap and _SOFTCAP, hardware, None, 96)
        found = {"value": loss[None], "gradient by the states": d_hidden, "gradient by the head": d_head.weight}
        return found | ({"gradient by the bias": d_head.bias} if has_bias else {})

    fused = functools.partial(fused_loss, in_triton=in_triton)
    forms = functools.partial(results, fused), functools.partial(results, plain_loss)
    return _fault(*forms, dtype, [rng.standard_normal((tokens, width), np.float32)], Head(weight, bias), targets)


def norm_fault(hardware: Hardware, dtype: DTypeLike, *, width: int, has_bias: bool, rate: float) -> str | None:
    """What is wrong with the Triton norm, or None. There are enough tokens for its backward pass to loop."""
    rng = np.random.default_rng(0)
    inputs = list(rng.standard_normal((4, 3, _NORM_ELEMENTS // width + 1, width), np.float32) + np.float32(0.5))
    scale, bias = rng.standard_normal((2, width), np.float32)
    keys = rng.integers(2**32, size=(3, 2), dtype=np.uint32) if rate else None

    def results(in_triton: bool, inputs: list[jax.Array], keys: Any, *weights: Any) -> dict[str, jax.Array]:
        # Under float16, only the update is that narrow.
        x, *cotangents = (each.astype(jnp.float32) if dtype == jnp.float16 else each for each in inputs[1:])
        uses: dict[str, tuple] = {"alone": (None, None), "with an update": (inputs[0], None)}
        if rate:
            uses["with dropout"] = (inputs[0], keys)
        form = functools.partial(add_and_norm, epsilon=1e-5, rate=rate, hardware=hardware, in_triton=in_triton)
        found: dict[str, jax.Array] = {}
        for use, (update, own_keys) in uses.items():
            (total, out), pull_back = jax.vjp(form, Residual(x, update, own_keys), *weights)
            d_residual, d_scale, d_bias = pull_back(tuple(cotangents))
            gradients = {"stream": d_residual.x, "update": d_residual.update, "scale": d_scale, "bias": d_bias}
            found |= {f"sum {use}": total, f"output {use}": out}
            found |= {f"gradient by the {name} {use}": each for name, each in gradients.items() if each is not None}
        return found

    forms = functools.partial(results, True), functools.partial(results, False)
    return _fault(*forms, dtype, inputs, keys, scale, bias if has_bias else None)


def _fault(fused: Callable, plain: Callable, dtype: DTypeLike, inputs: list[np.ndarray], *others: Any) -> str | None:
    """The fused form gets the inputs in `dtype`, and the plain form gets the same values in float32."""
    narrow = [each.astype(dtype) for each in inputs]
    try:
        found = jax.device_get(jax.jit(fused)(narrow, *others))
    except Exception as error:  # tracing, lowering, each compiler and each runtime have errors of their own
        return f"it fails with {type(error).__name__}: {one_line(error, 200)}"
    wanted = jax.device_get(jax.jit(plain)([each.astype(np.float32) for each in narrow], *others))
    for name in wanted:
        size = _error(found[name].astype(np.float32), wanted[name])
        if not size <= _TOLERANCES[jnp.dtype(dtype).name]:  # which also catches NaN
            return f"its {name} differs from the plain form's by {size:.2%}"
    return None


def _error(found: np.ndarray, wanted: np.ndarray) -> float:
    """That of the worst vector, so that one wrong token counts, relative to its own size plus a typical one's."""
    sizes = np.linalg.norm(wanted, axis=-1)
    return float(np.max(np.linalg.norm(found - wanted, axis=-1) / (sizes + np.sqrt(np.mean(sizes**2)))))
