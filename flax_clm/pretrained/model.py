"""A whole model: loading one from a folder or the Hub, and saving one that transformers can load."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_clm.arguments import DTYPES
from flax_clm.distributed import sharding
from flax_clm.errors import ArgumentError, ModelError
from flax_clm.formats.files import draft_folder, files_in, move_in, write_json
from flax_clm.formats.paths import as_path
from flax_clm.formats.weights import MAX_SHARD_BYTES, write_msgpack, write_safetensors
from flax_clm.models.conversion import from_tensors, grow_vocabulary, has_own_head, stored_vocab_size, to_tensors
from flax_clm.models.decoder import Decoder, Params
from flax_clm.models.families import Config, decoder_config
from flax_clm.models.lora import merged
from flax_clm.pretrained import old_flax
from flax_clm.pretrained.adapter import ADAPTER_FOLDER, Adapter, base_location, local_base, read_adapter, write_adapter
from flax_clm.pretrained.config import (
    GENERATION_CONFIG,
    Options,
    build_config,
    config_options,
    parse_overrides,
    read_generation_config,
    read_options,
    special_ids,
    write_config,
)
from flax_clm.pretrained.files import clear_leftovers, refuse_checkpoint, refuse_overwriting
from flax_clm.pretrained.location import ADAPTER_SETTINGS, Location
from flax_clm.pretrained.tokenizer import tokenizer_for, write_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class PretrainedModel:
    """Calling it on token ids of shape [rows, tokens] gives logits."""

    config: Config
    decoder: Decoder
    params: Params
    tokenizer: Any | None = None
    generation_config: dict[str, Any] | None = None
    adapter: Adapter | None = None  # included in `params` already, and also saved on its own for peft
    lora_base: Path | None = None  # the frozen model of the LoRA run that made this one, never to be overwritten

    def __call__(self, input_ids: Any) -> jax.Array:
        ids, config = np.asarray(input_ids), self.decoder.config
        if ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0 or ids.max() >= config.vocab_size:
            raise ArgumentError(f"input_ids must be integers from 0 to {config.vocab_size - 1}.")
        if config.max_positions and ids.shape[-1] > config.max_positions:
            raise ArgumentError(f"{ids.shape[-1]} tokens exceed the model's {config.max_positions} positions.")
        return _logits(self.decoder, self.params, ids.reshape(-1, ids.shape[-1])).reshape(*ids.shape, -1)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(merged(self.params)))

    def __repr__(self) -> str:
        return f"PretrainedModel({self.config.model_type}, {self.parameter_count:,} parameters)"


_logits = jax.jit(lambda decoder, params, ids: decoder.apply({"params": params}, ids), static_argnums=0)


def load_pretrained(
    name_or_path: str | os.PathLike,
    *,
    dtype: str = "auto",
    config_overrides: str | None = None,
    tokenizer_name: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    cache_dir: str | None = None,
    trust_remote_code: bool = False,
) -> PretrainedModel:
    """The model in a Hub repository, a folder or a checkpoint. Its weights are float32; it computes in `dtype`."""
    location = Location(str(name_or_path), token, cache_dir, revision)
    model = open_pretrained(location, config_overrides)
    tokenizer = tokenizer_for(model.config, location, tokenizer_name, trust_remote_code)
    hardware = sharding.local_hardware()
    decoder = Decoder(model.decoder.config, np.dtype(hardware.compute_dtype(dtype)), hardware=hardware)
    params = sharding.Parallelism().place(model.params)
    # The adapter is merged in, and would no longer match weights that the caller goes on to train.
    return dataclasses.replace(model, decoder=decoder, params=params, tokenizer=tokenizer, adapter=None)


def open_pretrained(location: Location, config_overrides: str | None) -> PretrainedModel:
    """A model without its tokenizer, whose weights are checked against its config but not yet read."""
    options, overrides = read_options(location), parse_overrides(config_overrides)
    config = build_config(options, overrides)
    decoder = Decoder(decoder_config(config))
    adapter = read_adapter(location, decoder.config)
    params = open_params(location, config, overrides)
    generation_config = read_generation_config(location, options, config)
    return PretrainedModel(config, decoder, params, None, generation_config, adapter, local_base(location))


def open_params(location: Location, config: Config, overrides: Options) -> Params:
    """The weights, not yet read. If they may not have been trained as `config` says, `overrides` must settle that."""
    decoder = decoder_config(config)
    if adapter := read_adapter(location, decoder):
        location = base_location(adapter.lora, location)
        overrides = config_options(config)  # the LoRA run has settled every ambiguous option
    files = location.weights()
    if location.file(ADAPTER_SETTINGS):
        raise ModelError(
            f"{location} has an adapter beside its weights, and the files don't say if it is merged into them.\n"
            f"If it is, use a copy without {ADAPTER_SETTINGS}. If not, merge it with peft's merge_and_unload."
        )
    tensors = files.open()
    if files.style == "torch" or not old_flax.is_ours(location):
        readings = old_flax.readings(config) if files.style == "flax" else {}
        if decoder.tied_head and "tie_word_embeddings" not in overrides and has_own_head(tensors, decoder, files.style):
            readings["tie_word_embeddings"] = (False, True)
        old_flax.check_settled(readings, overrides, location)
    # A LoRA run may have added tokens that its frozen model lacks.
    size = stored_vocab_size(tensors, decoder, files.style) if adapter and adapter.lora.tokens else decoder.vocab_size
    if size < decoder.vocab_size:
        stored = from_tensors(tensors, dataclasses.replace(decoder, vocab_size=size), files.style, location)
        params = grow_vocabulary(stored, decoder.vocab_size)
    else:
        params = from_tensors(tensors, decoder, files.style, location)
    return merged(adapter.lora.attach(params, adapter.params)) if adapter else params


def save_pretrained(
    model: PretrainedModel,
    directory: str | os.PathLike,
    *,
    dtype: str = "float32",
    max_shard_bytes: int = MAX_SHARD_BYTES,
    with_msgpack: bool = True,
) -> list[str]:
    """Write the weights as safetensors and Flax msgpack, with the config and tokenizer. Returns the files' names."""
    folder = as_path(directory)
    config, params = model.decoder.config, merged(model.params)
    if dtype not in DTYPES[1:]:
        raise ArgumentError(f"dtype must be one of {', '.join(DTYPES[1:])}, not {dtype!r}.")
    refuse_checkpoint(folder)
    base = as_path(model.adapter.lora.base.name) if model.adapter else model.lora_base
    refuse_overwriting(folder, base, "the frozen model of the LoRA run that this model comes from")
    with draft_folder(folder) as draft:
        write_safetensors(draft, to_tensors(params, config, "torch", dtype), max_shard_bytes)
        if with_msgpack:
            write_msgpack(draft, to_tensors(params, config, "flax", dtype))
        write_description(draft, model, dtype)
        if model.adapter and (obstacle := model.adapter.lora.peft_obstacle):
            logger.warning("Only the merged model is saved, without %s: %s.", ADAPTER_FOLDER, obstacle)
        elif model.adapter:
            (draft / ADAPTER_FOLDER).mkdir()
            write_adapter(draft / ADAPTER_FOLDER, model.adapter)
            _write_text_settings(draft / ADAPTER_FOLDER, model)
        written = files_in(draft)
        move_in(draft, folder, written)
    clear_leftovers(folder, written, model.tokenizer)
    return written


def generation_settings(model: PretrainedModel) -> dict[str, Any]:
    return model.generation_config or special_ids(model.config)


def write_description(folder: Path, model: PretrainedModel, dtype: str = "float32") -> None:
    """Write the model's files other than its weights."""
    write_config(folder, model.config, dtype)
    _write_text_settings(folder, model)


def _write_text_settings(folder: Path, model: PretrainedModel) -> None:
    write_json(folder / GENERATION_CONFIG, generation_settings(model))
    if model.tokenizer is not None:
        write_tokenizer(folder, model.tokenizer)
