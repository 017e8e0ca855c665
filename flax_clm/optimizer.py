"""AdamW with a decay mask, gradient clipping, and a rate that warms up and then decays linearly."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from flax_clm.arguments import TrainingArguments


def create_learning_rate_fn(total_steps: int, warmup_steps: int, learning_rate: float) -> optax.Schedule:
    """The rate as a function of the updates already made: from 0 up to `learning_rate`, then down to 0."""

    # Plain arithmetic, so that the log can call it on the host without waiting for a device.
    def rate(done: Any) -> Any:
        rising = (done < warmup_steps) * done / max(warmup_steps, 1)
        left = (done >= warmup_steps) * (done < total_steps) * (total_steps - done)
        return learning_rate * (rising + left / max(total_steps - warmup_steps, 1))

    return rate


def decay_mask_fn(params: Any) -> Any:
    """True for the weights that decay: matrices and embeddings, but no bias and no norm's scale."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding"), params)


def create_optimizer(args: TrainingArguments, learning_rate_fn: optax.Schedule) -> optax.GradientTransformation:
    adamw = optax.adamw(
        learning_rate_fn,
        b1=args.adam_beta1,
        b2=args.adam_beta2,
        eps=args.adam_epsilon,
        weight_decay=args.weight_decay,
        mask=decay_mask_fn,
    )
    if not args.max_grad_norm:
        return adamw

    # Not optax.chain, which would nest the state and so change the checkpoint's layout with this flag.
    def clip_and_update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        factor = jnp.minimum(1, args.max_grad_norm / optax.tree.norm(grads))
        return adamw.update(optax.tree.scale(factor, grads), state, params)

    return optax.GradientTransformation(adamw.init, clip_and_update)


def with_schedule_at(opt_state: optax.OptState, step: Any) -> optax.OptState:
    """`opt_state` with its schedule moved to `step`, and its moments and their own count left alone."""

    def is_schedule(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    return jax.tree.map(
        lambda node: optax.ScaleByScheduleState(step) if is_schedule(node) else node, opt_state, is_leaf=is_schedule
    )
