"""AdamW, Adafactor and Muon, each with gradient clipping and weight decay, and the schedules of their rate."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from flax_clm.arguments.training import SCHEDULES, TrainingArguments
from flax_clm.errors import ArgumentError
from flax_clm.models.weights import Role, has_role
from flax_clm.ops.orthogonalise import orthogonalise

_MUON_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2  # what AdamW's updates typically have. Muon's are scaled to it, so one rate suits both
_INVERSE_SQRT_STEPS = 10_000  # its time scale when there is no warm-up
# By name, since optax doesn't export the second, which inject_hyperparams uses.
_SCHEDULE_STATES = ("ScaleByScheduleState", "WrappedScheduleState")


def create_learning_rate_fn(
    total_steps: int,
    warmup_steps: int,
    learning_rate: float,
    kind: str = "linear",
    final_ratio: float = 0.0,
    decay_steps: int | None = None,
) -> optax.Schedule:
    """The rate after so many updates, in transformers' shapes. `decay_steps` is for warmup_stable_decay."""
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


def decay_mask_fn(params: Any) -> Any:
    """True for the weights that decay: matrices and embeddings, but no bias and no norm's scale."""
    return has_role(params, Role.MATRIX, Role.EMBEDDING, Role.ADAPTER)


def _decay_mask_beside_muon(params: Any) -> Any:
    return has_role(params, Role.EMBEDDING)


def _muon_labels(params: Any) -> Any:
    return jax.tree.map(lambda is_matrix: "muon" if is_matrix else "adam", has_role(params, Role.MATRIX, Role.ADAPTER))


def _direction(args: TrainingArguments, dtype: DTypeLike) -> optax.GradientTransformation:
    if args.optimizer_name == "adafactor":
        # Without its rate and decay: it doesn't scale the decay by the rate.
        # Nor are adapters' steps relative to their size, which starts at zero.
        others = set(Role) - {Role.ADAPTER, Role.TOKEN_ROWS}
        relative = optax.masked(optax.scale_by_param_block_rms(), lambda params: has_role(params, *others))
        return optax.chain(optax.adafactor(multiply_by_parameter_scale=False), relative, optax.scale(-1))
    adam = optax.scale_by_adam(args.adam_beta1, args.adam_beta2, args.adam_epsilon)
    if args.optimizer_name == "adamw":
        return adam
    narrow = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    speed = 1 if args.muon_learning_rate is None else args.muon_learning_rate / args.learning_rate
    decay = args.weight_decay if args.muon_weight_decay is None else args.muon_weight_decay

    # One stage, whatever Muon's flags are, so that they don't change the checkpoint's layout.
    def orthogonalise_and_decay(updates: Any, params: Any) -> Any:
        updates = jax.tree.map(
            lambda x: x * (_ADAM_UPDATE_RMS * math.sqrt(max(x.shape))), orthogonalise(updates, narrow)
        )
        return optax.tree.scale(speed, optax.tree.add_scale(updates, decay, params))

    muon = optax.chain(optax.trace(_MUON_MOMENTUM, nesterov=True), optax.stateless(orthogonalise_and_decay))
    return optax.partition({"muon": muon, "adam": adam}, _muon_labels)


def create_optimizer(
    args: TrainingArguments, learning_rate_fn: optax.Schedule, dtype: DTypeLike = jnp.float32
) -> optax.GradientTransformation:
    """`dtype` is what the model computes in. Muon's products follow it."""
    decays = _decay_mask_beside_muon if args.optimizer_name == "muon" else decay_mask_fn
    optimizer = optax.chain(
        _direction(args, dtype),
        optax.add_decayed_weights(args.weight_decay, decays),
        optax.scale_by_learning_rate(learning_rate_fn),
    )
    return with_clipping(optimizer, args.max_grad_norm)


def with_clipping(optimizer: optax.GradientTransformation, max_norm: float) -> optax.GradientTransformation:
    if not max_norm:
        return optimizer

    # Not optax.chain, which would nest the state and so change the checkpoint's layout with this flag.
    def clip_and_update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        factor = jnp.minimum(1, max_norm / optax.tree.norm(grads))
        return optimizer.update(optax.tree.scale(factor, grads), state, params)

    return optax.GradientTransformation(optimizer.init, clip_and_update)


def _is_schedule(node: Any) -> bool:
    return type(node).__name__ in _SCHEDULE_STATES


def with_schedule_at(opt_state: optax.OptState, step: Any) -> optax.OptState:
    """`opt_state` with its schedule moved to `step`, and its moments and their own count left alone."""
    return jax.tree.map(lambda node: type(node)(step) if _is_schedule(node) else node, opt_state, is_leaf=_is_schedule)


def with_schedule_of(opt_state: optax.OptState, other: optax.OptState) -> optax.OptState:
    """`opt_state` with its schedule where `other` has it."""
    return jax.tree.map(lambda own, given: given if _is_schedule(own) else own, opt_state, other, is_leaf=_is_schedule)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def raw_keys(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def with_raw_keys(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The same optimizer, with any typed PRNG keys in its state kept as integers, which a checkpoint can hold."""

    def typed(like: Any, leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key(like) else leaf

    def update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        updates, state = optimizer.update(grads, jax.tree.map(typed, optimizer.init(params), state), params)
        return updates, raw_keys(state)

    return optax.GradientTransformation(lambda params: raw_keys(optimizer.init(params)), update)
