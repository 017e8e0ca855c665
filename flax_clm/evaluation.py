"""Loss and perplexity over a whole validation set."""

import functools
import itertools
import math
from collections.abc import Callable
from contextlib import closing

import jax
from tqdm.auto import tqdm

from flax_clm import hosts
from flax_clm.data.blocks import Blocks
from flax_clm.data.corpus import Corpus
from flax_clm.data.loader import BatchOrder, DataLoader
from flax_clm.data.streams import Stream
from flax_clm.errors import TrainingError, explain_out_of_memory
from flax_clm.models.decoder import Decoder, Params
from flax_clm.parallel import Parallelism
from flax_clm.steps import eval_step
from flax_clm.train_state import TrainState

_BATCHES_BETWEEN_CHECKS = 8

_compiled_step = functools.cache(lambda layout: layout.compile(eval_step))


def evaluate_corpus(
    decoder: Decoder,
    params: Params,
    corpus: Corpus,
    per_device_batch_size: int,
    layout: Parallelism,
    is_interrupted: Callable[[], object] = lambda: False,
) -> dict[str, float] | None:
    """A mixture's loss weighs its sources' losses as training does. None if it was interrupted."""
    loss, tokens = 0.0, 0
    by_source: dict[str, float] = {}
    for (name, _, blocks), share in zip(corpus.parts, corpus.token_shares, strict=True):
        assert not isinstance(blocks, Stream)
        results = evaluate_blocks(decoder, params, blocks, per_device_batch_size, layout, is_interrupted)
        if results is None or name is None:
            return results
        loss, tokens = loss + share * results["eval_loss"], tokens + int(results["eval_tokens"])
        by_source |= {key.replace("eval_", f"eval_{name}_", 1): value for key, value in results.items()}
    return _results(loss, tokens) | by_source


def evaluate_blocks(
    decoder: Decoder,
    params: Params,
    blocks: Blocks,
    per_device_batch_size: int,
    layout: Parallelism,
    is_interrupted: Callable[[], object] = lambda: False,
) -> dict[str, float] | None:
    """Every target counts once, whatever the batch size. None if it was interrupted."""
    # More rows than there are blocks would be all padding.
    rows = min(per_device_batch_size, math.ceil(len(blocks) / jax.device_count()))
    order = BatchOrder(len(blocks), rows * jax.device_count())
    weights_only = TrainState(None, params, None, None, None, decoder, None)
    loss, targets = 0.0, 0
    with (
        explain_out_of_memory("Lower --per_device_eval_batch_size or --block_size."),
        closing(DataLoader(Corpus.of(blocks), order, 1, layout)) as loader,
        tqdm(
            None, "Evaluating", order.steps_per_epoch, leave=False, delay=1, disable=None if hosts.is_leader() else True
        ) as bar,
    ):
        while batches := list(itertools.islice(loader, _BATCHES_BETWEEN_CHECKS)):
            for metrics in jax.device_get([_compiled_step(layout)(weights_only, batch) for batch in batches]):
                loss += float(metrics["loss"]) * int(metrics["targets"])
                targets += int(metrics["targets"])
            bar.update(len(batches))
            if is_interrupted():
                return None
    return _results(loss / max(targets, 1), targets)


def _results(loss: float, targets: int) -> dict[str, float]:
    if not math.isfinite(loss):
        raise TrainingError(f"The evaluation loss is {loss}. Try a lower --learning_rate, or a wider --dtype.")
    # Capped, since JSON has no infinity.
    return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700)), "eval_tokens": targets}
