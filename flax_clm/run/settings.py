"""All that decides which weights a run ends with, and how that differs from what a stored run noted.

The keys of the settings are part of the checkpoint format, which docs/checkpoints.md describes.
"""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_clm.arguments import FLAGS, DataTrainingArguments, as_list
from flax_clm.arguments.fields import Compared, flag_fields
from flax_clm.checkpoint import Checkpoint
from flax_clm.data.corpus import Corpus
from flax_clm.data.loader import BatchOrder
from flax_clm.data.shuffling import MOST_STORED
from flax_clm.formats.files import file_checksum, json_checksum
from flax_clm.formats.weights import ADAPTER
from flax_clm.models.families import Config, decoder_config
from flax_clm.pretrained import old_flax
from flax_clm.pretrained.config import Options, build_config, config_options, read_options
from flax_clm.pretrained.location import Location
from flax_clm.run.extensions import Extensions
from flax_clm.run.inputs import LeadersInputs

Notes = dict[str, Any]  # what a checkpoint, or the manifest of a finished run, says about the run
Changes = dict[str, str]  # a sentence for each setting that differs, by its key

_BY_VALUE = [name for name, field in FLAGS.items() if field.metadata["compared"] is Compared.BY_VALUE]
_BY_RESULT = [name for name, field in FLAGS.items() if field.metadata["compared"] is Compared.BY_RESULT]
_DATA_FLAGS = {field.name for field in flag_fields(DataTrainingArguments)} | {"do_eval", "chat_template"}
_TITLES = {
    "batch_size": "the global batch size (devices x per-device batch x accumulation, or --total_train_batch_size)",
    "rampup_micro_batches": "the number of micro-batches in the ramp-up",
    "mixture_shares": "each source's share of the mixture",
    "lora": "LoRA",
}
_CHECKSUMS = {
    "tokenizer": "the tokenizer's vocabulary",
    "objective": "the objective",
    "optimizer": "the optimizer",
    "trainable": "the choice of trainable weights",
}
_MOST_FILES_NAMED = 3


class _Difference(NamedTuple):
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name} was {self.old}, is now {self.new}"


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    arguments: dict[str, Any]
    data_files: dict[str, str]  # each training file's checksum
    config: Config
    corpus: Corpus
    order: BatchOrder

    def notes(self) -> Notes:
        """What a checkpoint stores of this, to be compared with a later start."""
        about_data = {"data_files": self.data_files, "epoch_blocks": self.order.blocks}
        return {"settings": self.settings, "arguments": self.arguments} | about_data

    def is_same_command(self, notes: Notes) -> bool:
        """Whether the flags that can change the weights are the stored ones, whatever the files now hold."""
        differing = self._differing_flags(notes, _BY_VALUE + _BY_RESULT)
        # A shell's glob gives another list when its folder gains or loses a file.
        return all(each.name.endswith("_file") and {*as_list(each.old)} & {*as_list(each.new)} for each in differing)

    def _differing_flags(self, notes: Notes, names: Sequence[str]) -> list[_Difference]:
        """A flag that is newer than the stored run has, as its default, what that run did."""
        both = [(name, notes["arguments"].get(name, FLAGS[name].default), self.arguments[name]) for name in names]
        return [_Difference(f"--{name}", old, new) for name, old, new in both if old != new]

    def changed_settings(self, notes: Notes) -> Changes:
        if "settings" not in notes:  # from the predecessor, or from a loop of the user's own
            return {}
        saved = {name: FLAGS[name].default for name in _BY_VALUE} | notes["settings"]
        # A key that only one side has is a difference too.
        keys = [key for key in self.settings | saved if saved.get(key, "unknown") != self.settings.get(key, "unknown")]
        # `auto` may mean another type on other hardware, and a type by name may be the one that `auto` meant.
        if "dtype" in keys and "compute_dtype" not in keys:
            keys.remove("dtype")
        changes = {key: self._sentence(key, saved.get(key, "unknown"), notes) for key in keys if key != "compute_dtype"}
        return self._since_format_1(changes, saved) if notes.get("is_from_format_1") else changes

    def _since_format_1(self, changes: Changes, saved: dict[str, Any]) -> Changes:
        """It knew a remote file by its metadata, and shuffled a very long epoch in another way."""
        if "data" in changes and saved["data"] == self.corpus.former_checksum:
            del changes["data"]
        lengths = [len(part.blocks) for part in self.corpus.parts if isinstance(part.blocks, Sized)]
        if saved["shuffle"] and max(lengths, default=0) > MOST_STORED:
            changes["shuffle"] = f"an epoch of over {MOST_STORED:,} blocks is now shuffled in another order"
        return changes

    def _sentence(self, key: str, saved: Any, notes: Notes) -> str:
        if key == "data":
            causes = self._data_changes(notes)
            return f"the training data differs ({', '.join(causes)})" if causes else "the training data differs"
        if key == "starting_weights":
            return f"the starting weights differ (now {self.arguments['model_name_or_path'] or 'fresh ones'})"
        if key in _CHECKSUMS:
            return f"{_CHECKSUMS[key]} differs"
        return str(_Difference(_TITLES.get(key, f"--{key}"), saved, self.settings.get(key, "unknown")))

    def _data_changes(self, notes: Notes) -> list[str]:
        old, new = notes.get("data_files", self.data_files), self.data_files
        files = [f"{name} has changed" for name in new if name in old and old[name] != new[name]]
        # A file that has only moved counts as unchanged.
        old_contents, new_contents = set(old.values()), set(new.values())
        files += [f"{name} is new" for name in new if name not in old and new[name] not in old_contents]
        files += [f"{name} is gone" for name in old if name not in new and old[name] not in new_contents]
        if len(files) > _MOST_FILES_NAMED:
            files = [*files[:_MOST_FILES_NAMED], f"and {len(files) - _MOST_FILES_NAMED:,} more files"]
        shaping = [name for name in _BY_RESULT if name in _DATA_FLAGS and name not in ("train_file", "block_size")]
        return files + list(map(str, self._differing_flags(notes, shaping)))

    def changed_options(self, options: Options, essence: Callable = lambda config: config) -> Changes:
        """The options of a stored config that differ, if the `essence` of its decoder does."""
        saved = build_config(options)
        if essence(decoder_config(saved)) == essence(decoder_config(self.config)):
            return {}
        old, new = config_options(saved), config_options(self.config)
        names = sorted(old.keys() & new.keys() - {"architectures", "transformers_version", "dtype"})
        if saved.model_type != self.config.model_type:
            names = ["model_type"]
        differences = [str(_Difference(name, old[name], new[name])) for name in names if old[name] != new[name]]
        return {"config": "; ".join(differences) or "the config differs"}

    def options_of(self, checkpoint: Checkpoint) -> Options:
        options = read_options(Location(str(checkpoint.path)))
        if checkpoint.is_predecessors and options.get("model_type") == self.config.model_type:
            # Where its config may not say what was trained, the user's overrides have settled it.
            unsure = [*old_flax.readings(build_config(options)), "tie_word_embeddings"]
            settled = config_options(self.config)
            return config_options(build_config(options, {name: settled[name] for name in unsure}))
        return options

    def changes(self, checkpoint: Checkpoint) -> Changes:
        return self.changed_options(self.options_of(checkpoint)) | self.changed_settings(checkpoint.run)


def describe(changes: Changes) -> str:
    return "; ".join(changes.values())


def identity_of(inputs: LeadersInputs, extensions: Extensions, weights: str | None) -> Identity:
    """`weights` identifies the starting weights."""
    args, flags = inputs.args.training, inputs.args.flags
    model, corpus, lora = inputs.model, inputs.train, inputs.lora
    assert corpus is not None
    devices = model.decoder.hardware.count
    order = BatchOrder.for_run(args, corpus.epoch_blocks, corpus.size, devices, inputs.args.data.shuffle)
    adapters = None
    if lora:
        alpha = float(f"{lora.alpha:g}")  # as precisely as format 1 has it
        adapters = {"rank": lora.rank, "alpha": alpha, "modules": list(lora.modules), "rows": len(lora.tokens)}
    settings = {name: flags[name] for name in _BY_VALUE} | {
        "max_steps": args.max_steps if args.max_steps > 0 else None,
        "num_train_epochs": None if args.max_steps > 0 else args.num_train_epochs,
        "optim": args.optimizer_name,
        "batch_size": order.batch_size,
        "rampup_micro_batches": order.micro_batches if args.batch_size_rampup_steps else None,
        "block_size": corpus.size,
        "dtype": inputs.args.dtype,
        "compute_dtype": np.dtype(model.decoder.dtype).name,
        "lora": adapters,
        "data": corpus.checksum,
        "mixture_shares": [round(share, 12) for share in corpus.token_shares],
        "tokenizer": None if model.tokenizer is None else json_checksum(model.tokenizer.get_vocab()),
        "starting_weights": weights,
    }
    settings |= extensions.settings(model.decoder.config, corpus.size, corpus.is_packed)
    trained_on = [each.train for each in inputs.sources if each.train]
    files = {name: checksum for source in trained_on for name, checksum in source.shard_checksums.items()}
    return Identity(settings, flags, files, model.config, corpus, order)


def weights_identity(inputs: LeadersInputs, output: Path) -> str | None:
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
