"""All that decides which weights a run ends with, and how that differs from what a checkpoint was saved with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.fields import flag_fields
from flax_clm.checkpoint import Checkpoint
from flax_clm.data.loader import BatchOrder
from flax_clm.formats.files import file_checksum, json_checksum
from flax_clm.formats.weights import ADAPTER
from flax_clm.inputs import Inputs
from flax_clm.models.families import Config, decoder_config
from flax_clm.pretrained import old_flax
from flax_clm.pretrained.config import build_config, config_options, read_options
from flax_clm.pretrained.location import Location

_MATHS = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "warmup_steps",
    "warmup_ratio",
    "lr_scheduler_type",
    "final_lr_ratio",
    "lr_decay_steps",
    "reduce_loss",
    "batch_size_rampup_steps",
    "seed",
    "dataloader_drop_last",
)
# Settings that are checksums, whose values would tell the user nothing.
DATA, TOKENIZER, WEIGHTS = "training data", "tokenizer", "starting weights"
LORA = "the adaptation"
BATCH = "the global batch size (--total_train_batch_size, or else devices x per-device batch x accumulation)"
DATA_FLAGS = (
    "--max_train_samples",
    "--append_eos",
    "--keep_linebreaks",
    "--validation_split_percentage under --do_eval",
    "--isolate_documents",
    "--streaming",
    "--shuffle_buffer_size",
)

# A checkpoint that doesn't mention one of these was saved without it.
_UNLESS_SAVED = {f"--{field.name}": field.default for field in flag_fields(TrainingArguments)} | {LORA: "none"}


@dataclass(frozen=True)
class Identity:
    """All that decides which weights a run ends with."""

    settings: dict[str, Any]
    config: Config

    def changed_settings(self, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
        saved = checkpoint.run.get("settings", {})
        saved = saved and _UNLESS_SAVED | saved
        changed = {name: (saved[name], now) for name, now in self.settings.items() if saved.get(name, now) != now}
        # `auto` may mean another type on other hardware, and a type by name may be the one that `auto` meant.
        if not {"--dtype", "dtype"} <= changed.keys():
            changed.pop("--dtype", None)
        # Flags that shape the data matter only if they changed it, and then say why.
        hidden = {"dtype", "blocks", *(() if DATA in changed else DATA_FLAGS)}
        return {name: values for name, values in changed.items() if name not in hidden}

    def changed_options(
        self, checkpoint: Checkpoint, essence: Any = lambda config: config
    ) -> dict[str, tuple[Any, Any]]:
        """The config's options that differ, if the decoder's `essence` does."""
        options = read_options(Location(str(checkpoint.path)))
        saved = build_config(options)
        if checkpoint.is_predecessors and saved.model_type == self.config.model_type:
            # Where its config may not say what was trained, the user's overrides have settled it.
            unsure, now = [*old_flax.readings(saved), "tie_word_embeddings"], config_options(self.config)
            saved = build_config(options, {name: now[name] for name in unsure})
        if essence(decoder_config(saved)) == essence(decoder_config(self.config)):
            return {}
        if saved.model_type != self.config.model_type:
            return {"model_type": (saved.model_type, self.config.model_type)}
        old, new = config_options(saved), config_options(self.config)
        shared = sorted(old.keys() & new.keys() - {"architectures", "transformers_version", "dtype"})
        return {name: (old[name], new[name]) for name in shared if old[name] != new[name]} or {"config": ("", "")}

    def changes(self, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
        return self.changed_options(checkpoint) | self.changed_settings(checkpoint)


def settings_of(
    inputs: Inputs,
    order: BatchOrder,
    model_args: ModelArguments,
    data_args: DataTrainingArguments,
    args: TrainingArguments,
) -> dict[str, Any]:
    model, corpus = inputs.model, inputs.train
    assert corpus is not None
    held_out = data_args.validation_split_percentage if args.do_eval and not data_args.validation_file else 0
    shaping: tuple = (data_args.max_train_samples, data_args.append_eos, data_args.keep_linebreaks, held_out)
    shaping += (data_args.isolate_documents, data_args.streaming, data_args.shuffle_buffer_size)
    return {
        **{f"--{name}": getattr(args, name) for name in _MATHS},
        **dict(zip(DATA_FLAGS, shaping, strict=True)),
        "--max_steps": max(args.max_steps, 0) or None,
        "--num_train_epochs": None if args.max_steps > 0 else args.num_train_epochs,
        "--optim": args.optimizer_name,
        "the micro-batches of the ramp-up": order.micro_batches if args.batch_size_rampup_steps else None,
        LORA: str(inputs.lora or "none"),
        "--dtype": args.dtype_name(model_args),
        "dtype": np.dtype(model.decoder.dtype).name,
        BATCH: order.batch_size,
        "--block_size": corpus.size,
        "--shuffle": data_args.shuffle,
        DATA: corpus.checksum,
        "the mixture's shares": [round(share, 12) for share in corpus.token_shares],
        "blocks": order.blocks,
        TOKENIZER: None if model.tokenizer is None else json_checksum(model.tokenizer.get_vocab()),
    }


def weights_identity(inputs: Inputs, output: Path) -> str | None:
    weights = inputs.weights
    if weights is None:
        return None
    if weights.path is None:
        return "@".join(filter(None, [weights.name.lower(), weights.revision]))
    if weights.path.resolve() == output.resolve():
        return "."  # the finished model replaces them, so their content can't tell one run from another
    if (weights.path / ADAPTER).is_file():
        return file_checksum(weights.path / ADAPTER)
    return (inputs.lora.base.checksum if inputs.lora else None) or weights.weights_checksum()


def describe(changes: dict[str, tuple[Any, Any]]) -> str:
    return "; ".join(
        f"the content of the {name} differs"
        if name in (DATA, TOKENIZER, WEIGHTS, "config")
        else f"{name} was {old}, is now {new}"
        for name, (old, new) in changes.items()
    )
