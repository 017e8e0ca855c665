"""A LoRA adapter in the two files that peft reads, and the frozen model that it belongs to."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

from flax_clm.errors import ModelError, explain, one_line
from flax_clm.formats.arrays import LazyArray
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.paths import as_path
from flax_clm.formats.safetensors_file import read_tensors, write_tensors
from flax_clm.formats.weights import ADAPTER, MSGPACK
from flax_clm.models.config import DecoderConfig
from flax_clm.models.decoder import Params
from flax_clm.models.families import Config, decoder_config, family_of
from flax_clm.models.lora import Base, Lora
from flax_clm.pretrained.config import (
    GENERATION_CONFIG,
    build_config,
    config_options,
    read_options,
    without_training_options,
)
from flax_clm.pretrained.location import ADAPTER_SETTINGS, STATE, Location
from flax_clm.pretrained.tokenizer import TOKENIZER_FILES

ADAPTER_FOLDER = "adapter/"
_FILES = (ADAPTER_SETTINGS, ADAPTER, GENERATION_CONFIG, *TOKENIZER_FILES)
ADAPTER_FILES = tuple(ADAPTER_FOLDER + name for name in _FILES if "*" not in name)
# Despite its name, peft's tensor of rows holds the rows themselves.
_PEFT_NAMES = {
    "lora_a": "lora_A.weight",
    "lora_b": "lora_B.weight",
    "lora_rows": "token_adapter.trainable_tokens_delta",
}


class Adapter(NamedTuple):
    lora: Lora
    params: Params


def _stored_name(module: str, part: str) -> str:
    return f"base_model.model.{module}.{_PEFT_NAMES[part]}"


def _transposed_if_factor(array: LazyArray, part: str) -> LazyArray:
    return array if part == "lora_rows" else array.transposed()


def write_adapter(folder: Path, adapter: Adapter) -> None:
    lora = adapter.lora
    tensors = {
        _stored_name(module, part): _transposed_if_factor(LazyArray(array.shape, array.dtype, array.__array__), part)
        for module, parts in sorted(adapter.params.items())
        for part, array in parts.items()
    }
    write_tensors(folder / ADAPTER, tensors)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha}
    settings |= {"target_modules": lora.modules, "fan_in_fan_out": family_of(lora.config.model_type).layout.conv1d}
    settings |= {"base_model_name_or_path": lora.base.name, "revision": lora.base.revision}
    if lora.tokens:
        settings["trainable_token_indices"] = dict.fromkeys(lora.tables, lora.tokens)
    write_json(folder / ADAPTER_SETTINGS, settings)


def read_adapter(location: Location, config: DecoderConfig, folder: str = "") -> Adapter | None:
    """The adapter of a LoRA run's checkpoint, or with `ADAPTER_FOLDER` of its finished model. None if there is none."""
    if not location.path:
        return None
    settings, weights, state = map(location.file, (folder + ADAPTER_SETTINGS, folder + ADAPTER, STATE))
    if not (settings and weights and (folder or state)):
        return None
    with explain((ValueError, KeyError, TypeError, AttributeError), ModelError, f"Can't read {location}'s adapter"):
        described, tensors = read_json(settings), read_tensors(weights)
        base = Base(described["base_model_name_or_path"], described["revision"], "")
        if state:  # only a checkpoint records the checksum
            base = Base(**read_json(state)["base"])
        modules = tuple(described["target_modules"])
        tokens = tuple(next(iter((described.get("trainable_token_indices") or {}).values()), ()))
        lora = Lora(config, described["r"], described["lora_alpha"], modules, base, tokens)

        def read(module: str, *parts: str) -> Params:
            return {part: _transposed_if_factor(tensors[_stored_name(module, part)], part).read() for part in parts}

        params = {module: read(module, "lora_a", "lora_b") for module in lora.tensors}
        params |= {module: read(module, "lora_rows") for module in lora.tables}
    return Adapter(lora, params)


def base_of(location: Location) -> Base:
    name = str(location.path.resolve()) if location.path else location.name
    return Base(name, location.revision, location.weights_checksum())


def base_location(lora: Lora, checkpoint: Location) -> Location:
    location = dataclasses.replace(checkpoint, name=lora.base.name, revision=lora.base.revision)
    try:
        checksum = location.weights_checksum()
    except ModelError as error:
        raise ModelError(f"{checkpoint} holds only adapters, and needs the model that they adapt. {error}") from error
    if checksum != lora.base.checksum:
        raise ModelError(f"{checkpoint} holds adapters for {location}, whose weights have changed since. Restore them.")
    return location


def local_base(location: Location) -> Path | None:
    """The frozen model's folder, if `location` is a checkpoint or the finished model of a LoRA run that needs one."""
    if not location.path:
        return None
    for settings in filter(None, map(location.file, (ADAPTER_SETTINGS, ADAPTER_FOLDER + ADAPTER_SETTINGS))):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # `read_adapter` reports a damaged file
            if (base := as_path(read_json(settings)["base_model_name_or_path"])).is_dir():
                return base
    return None


def peft_obstacle(config: Config, base: Location) -> str | None:
    """The reason, if any, why peft would misread an adapter trained under `config`. It loads `base` as it is."""
    if base.weights().format == MSGPACK:
        return f"peft can't read the {MSGPACK} of {base}"
    try:
        own = build_config(read_options(base))
        own_decoder = decoder_config(own)
    except ModelError as error:
        return f"peft would use the config of {base}, not the run's ({one_line(error)})"
    decoder = decoder_config(config)
    # peft grows the vocabulary to fit the adapter's tokenizer, and doesn't limit rotary positions.
    own_decoder = dataclasses.replace(own_decoder, vocab_size=decoder.vocab_size, max_positions=decoder.max_positions)
    if without_training_options(own_decoder) == without_training_options(decoder):
        return None
    theirs, ours = config_options(own), config_options(config)
    names = [name for name in ours if theirs.get(name) != ours[name] and not name.endswith("_token_id")]
    return f"peft would use the config of {base}, which differs from the run's in {', '.join(names)}"
