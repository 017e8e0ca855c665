"""Learning rates by step: a linear warm-up from 0, and then a decay. The shapes are transformers'."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flax_clm.arguments.training import SCHEDULES
from flax_clm.errors import ArgumentError

_INVERSE_SQRT_STEPS = 10_000  # its time scale when there is no warm-up


def create_learning_rate_fn(
    total_steps: int,
    warmup_steps: int,
    learning_rate: float,
    kind: str = "linear",
    final_ratio: float = 0.0,
    decay_steps: int | None = None,
) -> optax.Schedule:
    """The rate as a function of the updates already made. `decay_steps` is for warmup_stable_decay."""
    if kind not in SCHEDULES:
        raise ArgumentError(f"The schedule must be one of {', '.join(SCHEDULES)}, not {kind!r}.")
    span = max(total_steps - warmup_steps, 1)
    if kind == "warmup_stable_decay":
        span = min(decay_steps or max(total_steps // 10, 1), span)

    def rate(done: Any) -> Any:
        # NumPy for a plain number, so that the log can call it without waiting for a device.
        xp: Any = jnp if isinstance(done, jax.Array) else np
        if kind == "inverse_sqrt":
            scale = warmup_steps or _INVERSE_SQRT_STEPS
            factor = xp.maximum(xp.sqrt(scale / (xp.maximum(done - warmup_steps, 0) + scale)), final_ratio)
        else:
            left = 1 if kind == "constant" else xp.clip((total_steps - done) / span, 0, 1)
            shape = left if kind == "linear" else xp.sin(left * math.pi / 2) ** 2
            factor = final_ratio + (1 - final_ratio) * shape
        value = learning_rate * xp.where(done < warmup_steps, done / max(warmup_steps, 1), factor)
        return value if xp is jnp or np.ndim(value) else float(value)

    return rate
