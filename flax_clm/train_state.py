"""All that one update reads and writes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

_GROWTH_INTERVAL = 2000


class LossScale(struct.PyTreeNode):
    """Float16's dynamic loss scale: halved at each overflow, and doubled after a long run without one."""

    scale: Any = np.float32(2**16)
    finite_steps: Any = np.int32(0)

    def after(self, finite: jax.Array) -> "LossScale":
        streak = jnp.where(finite, self.finite_steps + 1, 0)
        grow = streak == _GROWTH_INTERVAL
        return LossScale(self.scale * jnp.where(finite, jnp.where(grow, 2, 1), 0.5), jnp.where(grow, 0, streak))


class TrainState(struct.PyTreeNode):
    step: Any  # the updates made so far
    params: Any  # float32, whatever the decoder computes in
    opt_state: optax.OptState
    # A raw key that never changes: each step folds its own number in, so nothing else can move the masks.
    dropout_rng: Any
    loss_scale: LossScale | None
    decoder: Any = struct.field(pytree_node=False)
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    # Under LoRA, `params` are the adapters, and these are the model's own weights.
    frozen: Any = None
    lora: Any = struct.field(pytree_node=False, default=None)

    @classmethod
    def create(cls, *, decoder: Any, params: Any, tx: optax.GradientTransformation, dropout_rng: Any) -> "TrainState":
        if jnp.issubdtype(dropout_rng.dtype, jax.dtypes.prng_key):
            dropout_rng = jax.random.key_data(dropout_rng)
        return cls(
            step=np.int32(0),
            params=params,
            opt_state=tx.init(params),
            dropout_rng=dropout_rng,
            loss_scale=LossScale() if decoder.dtype == jnp.float16 else None,
            decoder=decoder,
            tx=tx,
        )

    def weights(self, params: Any = None) -> Any:
        """What the decoder reads, with these `params` or the state's own."""
        params = self.params if params is None else params
        return self.lora.attach(self.frozen, params) if self.lora else params

    def __repr__(self) -> str:
        return f"TrainState(step {self.step}, {getattr(self.decoder, 'config', None)})"

    @property
    def apply_fn(self) -> Callable[..., Any]:
        return self.decoder.apply

    def apply_gradients(self, *, grads: Any) -> "TrainState":
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        return self.replace(step=self.step + 1, params=optax.apply_updates(self.params, updates), opt_state=opt_state)
