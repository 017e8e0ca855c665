"""All that one update reads and writes, and how it is created directly on the devices that hold it."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from flax_clm.distributed.hosts import OnLeader
from flax_clm.distributed.sharding import Parallelism
from flax_clm.models.decoder import Decoder, Params
from flax_clm.models.fresh import init_params, param_shapes
from flax_clm.models.lora import Lora
from flax_clm.models.weights import Path, map_with_paths
from flax_clm.optimizer import is_key, raw_keys, with_raw_keys, with_schedule_at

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
    untrained: frozenset[Path] = struct.field(pytree_node=False, default=frozenset())  # among `params`

    @classmethod
    def create(
        cls, *, decoder: Any, params: Any, tx: optax.GradientTransformation, dropout_rng: Any, **fields: Any
    ) -> "TrainState":
        loss_scale = LossScale() if decoder.dtype == jnp.float16 else None
        state = cls(np.int32(0), params, None, raw_keys(dropout_rng), loss_scale, decoder, tx, **fields)
        opt_state = tx.init(state.trainable_params)
        has_keys = any(map(is_key, jax.tree.leaves(opt_state)))
        return state.replace(opt_state=raw_keys(opt_state), tx=with_raw_keys(tx) if has_keys else tx)

    @property
    def trainable_params(self) -> Any:
        """`params`, with None for those that get no gradient and no optimizer state."""
        if not self.untrained:
            return self.params
        return map_with_paths(lambda path, weight: None if path in self.untrained else weight, self.params)

    def _with_the_rest(self, trainable: Any) -> Any:
        return jax.tree.map(lambda own, given: own if given is None else given, self.params, trainable)

    def weights(self, trainable: Any = None) -> Any:
        """What the decoder reads, with these `trainable` parameters or the state's own."""
        params = self.params if trainable is None else self._with_the_rest(trainable)
        return self.lora.attach(self.frozen, params) if self.lora else params

    def __repr__(self) -> str:
        return f"TrainState(step {self.step}, {getattr(self.decoder, 'config', None)})"

    @property
    def apply_fn(self) -> Callable[..., Any]:
        return self.decoder.apply

    def apply_gradients(self, *, grads: Any) -> "TrainState":
        updates, opt_state = self.tx.update(grads, self.opt_state, self.trainable_params)
        params = self._with_the_rest(optax.apply_updates(self.trainable_params, updates))
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state)


def state_shapes(decoder: Decoder, tx: Any, lora: Lora | None, untrained: frozenset[Path] = frozenset()) -> TrainState:
    weights, key = param_shapes(decoder.config), np.zeros(2, np.uint32)
    create = functools.partial(TrainState.create, decoder=decoder, tx=tx, lora=lora, untrained=untrained)
    if lora:
        return jax.eval_shape(create, params=jax.eval_shape(lora.init, key), frozen=weights, dropout_rng=key)
    return jax.eval_shape(create, params=weights, dropout_rng=key)


def collective_create_params(shapes: TrainState, stored: OnLeader, seed: int, parallelism: Parallelism) -> Params:
    """The leader's `stored` ones, read an array at a time, or fresh ones if it has None."""
    if stored.collective_call(lambda params: params is not None):
        return parallelism.collective_place(stored, shapes.params)
    key: Any = np.array([0, seed], np.uint32)
    if shapes.lora:
        return parallelism.create(shapes.lora.init, key)
    return init_params(shapes.decoder.config, key, parallelism.create)


def collective_create_state(
    shapes: TrainState, stored: OnLeader[dict[str, Any]], step: int, seed: int, parallelism: Parallelism
) -> TrainState:
    """With the fields that the leader has `stored`, and fresh values for the rest."""
    fields = {"params": collective_create_params(shapes, stored.map(lambda own: own.get("params")), seed, parallelism)}
    for name in stored.collective_call(lambda own: sorted(own.keys() - {"params"})):
        fields[name] = parallelism.collective_place(stored.map(itemgetter(name)), getattr(shapes, name))

    def the_rest(params: Params) -> TrainState:
        key = np.array([1, seed], np.uint32)  # apart from that of the fresh weights, which is [0, seed]
        static = {"decoder": shapes.decoder, "tx": shapes.tx, "lora": shapes.lora, "untrained": shapes.untrained}
        state = TrainState.create(params=params, dropout_rng=key, **static)
        state = state.replace(step=np.int32(step), opt_state=with_schedule_at(state.opt_state, np.int32(step)))
        return state.replace(**dict.fromkeys(fields))  # passing those through would copy them

    return parallelism.create(the_rest, fields["params"]).replace(**fields)
