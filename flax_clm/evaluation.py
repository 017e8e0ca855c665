"""Loss and perplexity over a whole validation set."""

import math
from contextlib import closing

import jax
from tqdm.auto import tqdm

from flax_clm import parallel
from flax_clm.data.blocks import Blocks
from flax_clm.data.loader import data_loader
from flax_clm.errors import TrainingError, explain_out_of_memory
from flax_clm.models.decoder import Decoder, Params
from flax_clm.steps import eval_step
from flax_clm.train_state import TrainState

_parallel_eval_step = parallel.data_parallel(eval_step)


def evaluate_blocks(decoder: Decoder, params: Params, blocks: Blocks, per_device_batch_size: int) -> dict[str, float]:
    """Every target counts once, whatever the batch size."""
    # More rows than there are blocks would be all padding.
    rows = min(per_device_batch_size, math.ceil(len(blocks) / jax.device_count()))
    batches = math.ceil(len(blocks) / (rows * jax.device_count()))
    weights_only = TrainState(None, params, None, None, None, decoder, None)
    loss, targets = 0.0, 0
    with (
        explain_out_of_memory("Lower --per_device_eval_batch_size or --block_size."),
        closing(data_loader(blocks, rows)) as loader,
    ):
        progress = tqdm(loader, "Evaluating", batches, leave=False, unit="batch", delay=1, disable=None)
        for metrics in jax.device_get([_parallel_eval_step(weights_only, batch) for batch in progress]):
            loss += float(metrics["loss"]) * int(metrics["targets"])
            targets += int(metrics["targets"])
    loss /= targets
    if not math.isfinite(loss):
        raise TrainingError(f"The evaluation loss is {loss}. Try a lower --learning_rate, or a wider --dtype.")
    # Capped, since JSON has no infinity.
    return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700)), "eval_tokens": targets}
