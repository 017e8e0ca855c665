"""What a step minimises.

An objective is a function `(model, batch, rng) -> (loss, count, metrics)` of one micro-batch. It returns sums, never
means: the step adds up all three over micro-batches and devices, and only then divides by the count.

Shapes: B rows, T tokens, D width, V vocabulary.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flax_clm.distributed import sharding
from flax_clm.models.decoder import Decoder, Params, output_head
from flax_clm.ops import loss as losses


class MicroBatch(NamedTuple):
    input_ids: jax.Array  # [B,T]
    targets: jax.Array  # [B,T]: the token that follows each one, or -100 where none is to be predicted
    position_ids: jax.Array | None  # [B,T], if rows may hold several examples

    @property
    def is_target(self) -> jax.Array:
        return self.targets != losses.IGNORED


@dataclass(frozen=True)
class BoundModel:
    """The decoder with its weights. Only `logits` holds the logits of more than a chunk of tokens at once."""

    decoder: Decoder
    weights: Params

    def hidden_states(self, batch: MicroBatch, rng: jax.Array | None = None) -> Any:
        """[B,T,D]. An `rng` switches dropout on."""
        inputs = (batch.input_ids, rng, None, batch.position_ids)
        return self.decoder.apply({"params": self.weights}, *inputs, method=Decoder.hidden_states)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[B,T,V] in float32, all at once."""
        softcap, hardware = self.decoder.config.logit_softcap, self.decoder.hardware
        return losses.head_logits(hidden, output_head(self.weights), softcap, hardware)

    def cross_entropy(self, hidden: jax.Array, targets: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """The fused loss: the sum over the targets, each times its weight if there are [B,T] `weights`."""
        weights = None if weights is None else jnp.broadcast_to(weights, targets.shape)
        fused = functools.partial(losses.fused_loss, in_triton="softmax" in self.decoder.triton_kernels)
        form = losses.plain_loss if "loss" in self.decoder.switched_off else fused
        return self._through_head(lambda *given: form(*given)[None], hidden, targets, weights).sum()

    def token_losses(self, hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each target's loss, and the log of its softmax's denominator. Both are [B,T], and 0 where there is no target.

        Any function of them can be differentiated, at the cost of making the logits a second time.
        """
        both = self._through_head(losses.token_losses, hidden, targets).reshape(*targets.shape, 2)
        return both[..., 0], both[..., 1]

    def token_scores(self, hidden: jax.Array, targets: jax.Array) -> jax.Array:
        """[B,T,2], for evaluation: each target's loss, and whether it was the model's first choice."""
        return self._through_head(losses.token_scores, hidden, targets).reshape(*targets.shape, 2)

    def _through_head(self, op: Callable, hidden: jax.Array, targets: jax.Array, *more: jax.Array | None) -> jax.Array:
        decoder = self.decoder

        def of_rows(by_token: tuple, head: losses.Head) -> jax.Array:
            hidden, targets, *more = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), by_token)
            return op(hidden, head, targets, decoder.config.logit_softcap, decoder.hardware, *more)

        with jax.named_scope("loss"):
            return sharding.on_own_rows(of_rows, (hidden, targets, *more), whole=(output_head(self.weights),))


Objective = Callable[[BoundModel, MicroBatch, jax.Array], tuple[jax.Array, jax.Array, dict[str, jax.Array]]]


def language_modelling(model: BoundModel, batch: MicroBatch, rng: jax.Array) -> tuple[jax.Array, jax.Array, dict]:
    """The default objective: the cross-entropy of each next token."""
    hidden = model.hidden_states(batch, rng)
    return model.cross_entropy(hidden, batch.targets), batch.is_target.sum(), {}
