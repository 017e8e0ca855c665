"""A run in words: the lines that start its log, its warnings, and where its model card says that it came from."""

import logging
import shlex
import shutil
from collections.abc import Sized
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_clm.arguments import DataTrainingArguments, as_list
from flax_clm.data.corpus import ENDLESS
from flax_clm.errors import TrainingError
from flax_clm.formats.paths import as_path, is_url
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.reporting.meter import Meter
from flax_clm.run.inputs import LeadersInputs
from flax_clm.run.plan import Plan, schedule_of, warmup_steps_of
from flax_clm.run.resume import Start
from flax_clm.train_state import TrainState

logger = logging.getLogger(__name__)


def provenance(inputs: LeadersInputs, stored_notes: dict[str, Any]) -> dict[str, Any]:
    """For the model card, which names what is on the Hub but gives away no local path."""

    def on_hub(name: str | None) -> str | None:
        return name if name and not as_path(name).exists() else None

    base, dataset = on_hub(inputs.args.model.model_name_or_path), on_hub(inputs.args.data.dataset_name)
    origin = {"base_model": base, "start": base or ("a local model" if inputs.weights else "none, from scratch")}
    stored = stored_notes.get("provenance", origin)
    return {
        **{key: stored[key] for key in origin},
        "dataset": dataset,
        "data": dataset or ", ".join(name or _short_name(options) for name, _, options in inputs.args.data.sources()),
    }


def _short_name(data_args: DataTrainingArguments) -> str:
    names = as_list(data_args.train_file or data_args.dataset_name)
    if not names:
        return "a dataset in memory"
    return Path(names[0]).name + (" and more" if len(names) > 1 else "")


def log_model(inputs: LeadersInputs) -> None:
    model = inputs.model
    size = f"{model.config.model_type} with {model.parameter_count:,} parameters"
    origin = f"from {inputs.weights}" if inputs.weights else "from scratch"
    dtype = np.dtype(model.decoder.dtype).name
    logger.info("Model: %s, %s, computing in %s on %s", size, origin, dtype, model.decoder.hardware)
    if not (inputs.args.training.do_train or inputs.weights):
        logger.warning("These are fresh, random weights. To evaluate trained ones, pass --model_name_or_path.")
    if inputs.lora:
        logger.info("Training %s parameters: %s", f"{inputs.lora.parameter_count:,}", inputs.lora)


def log_plan(inputs: LeadersInputs, plan: Plan, start: Start) -> None:
    args, order, corpus = plan.args, plan.order, inputs.train
    assert corpus is not None
    log_model(inputs)
    rows = plan.total_steps * order.batch_size
    for line, part, share in zip(corpus.describe(), corpus.parts, corpus.row_shares, strict=True):
        if part.name and isinstance(part.blocks, Sized):
            line += f"; {rows * share / len(part.blocks):.3g} passes"
        logger.info("Data: %s", line)
    epoch = "" if order.blocks == ENDLESS or args.batch_size_rampup_steps else f", {order.steps_per_epoch:,} an epoch"
    logger.info("Updates: %s%s; blocks in each: %d", f"{plan.total_steps:,}", epoch, order.batch_size)
    if args.total_train_batch_tokens:
        logger.info("Accumulating %d micro-batches in each", order.micro_batches)
    if args.batch_size_rampup_steps > plan.total_steps:
        logger.warning("The batch's ramp-up outlasts the run, so it won't reach its full size.")
    if isinstance(args.profile_steps, list):
        first, last = args.profile_steps
        if first > plan.last_step or last <= plan.start_step:
            logger.warning("--profile_steps names none of the steps to be taken now, so there will be no profile.")
    if plan.follows_schedule:
        _log_schedule(plan, start)


def _log_schedule(plan: Plan, start: Start) -> None:
    rate = plan.learning_rate_fn
    if (warmup_steps := warmup_steps_of(vars(plan.args), plan.total_steps)) >= plan.total_steps:
        logger.warning(
            "The warm-up takes %d steps and the run %d, so the learning rate will reach only %.3g, not %g. "
            "Lower --warmup_steps.",
            *(warmup_steps, plan.total_steps, rate(plan.total_steps - 1), plan.args.learning_rate),
        )
    if start.changed and "settings" in start.notes:
        former = schedule_of(start.notes["settings"], start.notes["total_steps"])
        if former(start.step) != rate(start.step):
            logger.warning(
                "The learning rate was %.3g at step %d. The new schedule goes on at %.3g, and ends at %.3g in step %d.",
                *(former(start.step - 1), start.step, rate(start.step), rate(plan.total_steps - 1), plan.total_steps),
            )


def warn_of_too_little_disk(plan: Plan, shapes: TrainState, model: PretrainedModel, stored_checkpoints: int) -> None:
    args, folder = plan.args, as_path(plan.args.output_dir).absolute()
    if is_url(folder):
        return
    epoch = plan.order.steps_per_epoch
    intervals = {"steps": {args.save_steps}, "epoch": {epoch}, "no": set()}[args.save_strategy]
    if args.load_best_model_at_end:
        intervals.add(args.eval_steps or epoch)
    count = int(plan.saves_at_end) + sum((plan.last_step - 1) // each - plan.start_step // each for each in intervals)
    if limit := args.save_total_limit:  # a new checkpoint is whole before an old one goes
        count = min(count, limit + 1 - stored_checkpoints)

    saved = jax.tree.leaves([shapes.params, shapes.opt_state if args.save_optimizer else None])
    checkpoint_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in saved)
    model_bytes = 2 * 4 * model.parameter_count  # as safetensors and as msgpack
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if (needed := count * checkpoint_bytes + model_bytes) > free:
        logger.warning(
            "This run will need %s of disk: %d x %s for checkpoints, and %s for the finished model. Only %s is free "
            "in --output_dir. Free some, or lower --save_total_limit.",
            *(_size(needed), max(count, 0), _size(checkpoint_bytes), _size(model_bytes), _size(free)),
        )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def divergence_error(plan: Plan, meter: Meter, saved_step: int | None) -> TrainingError:
    """Failed updates were skipped, so what is saved is the last good state."""
    earlier = "an earlier checkpoint into another --output_dir"
    if not meter.last_good_step:
        remedy = (
            f"Those weights have probably diverged. With a lower --learning_rate, start again, or resume from {earlier}"
        )
        return TrainingError(
            f"Stopped: from step {plan.start_step + 1} on, the loss or its gradient was never finite, so no update was "
            f"made.\n{remedy if plan.start_step else 'Check the config, and try --dtype float32 or --kernels plain'}."
        )
    saved = shlex.quote(str(as_path(plan.args.output_dir) / f"checkpoint-{saved_step}"))
    onward = f"Pass --resume_from_checkpoint {saved} with a lower --learning_rate, or a wider --dtype"
    if saved_step == plan.total_steps:
        onward = "If only those batches were bad, run the same command again to finish with these weights"
    return TrainingError(
        f"Stopped: {meter.divergence}. Those updates were skipped, and the state before them is saved.\n"
        f"{onward}. If the weights have diverged already, resume from {earlier} with a lower --learning_rate."
    )
