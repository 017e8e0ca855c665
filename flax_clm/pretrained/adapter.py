"""A LoRA adapter in the two files that peft reads. A checkpoint also says which weights it belongs to."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flax_clm.errors import ModelError, one_line
from flax_clm.formats.arrays import LazyArray
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.safetensors_file import read_tensors, write_tensors
from flax_clm.formats.weights import ADAPTER
from flax_clm.models.config import DecoderConfig
from flax_clm.models.decoder import Params
from flax_clm.models.families import family_of
from flax_clm.models.lora import Base, Lora
from flax_clm.pretrained.location import STATE, Location

_SETTINGS = "adapter_config.json"
ADAPTER_FOLDER = "adapter/"
ADAPTER_FILES = (ADAPTER_FOLDER + _SETTINGS, ADAPTER_FOLDER + ADAPTER)
_FACTORS = {"lora_a": "lora_A", "lora_b": "lora_B"}


class Adapter(NamedTuple):
    lora: Lora
    params: Params


def _stored_name(module: str, factor: str) -> str:
    return f"base_model.model.{module}.{_FACTORS[factor]}.weight"


def write_adapter(folder: Path, adapter: Adapter) -> None:
    lora = adapter.lora
    tensors = {
        _stored_name(module, factor): LazyArray(array.shape, array.dtype, array.__array__).transposed()
        for module, factors in sorted(adapter.params.items())
        for factor, array in factors.items()
    }
    write_tensors(folder / ADAPTER, tensors)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha}
    settings |= {"target_modules": lora.modules, "fan_in_fan_out": family_of(lora.config.model_type).layout.conv1d}
    write_json(
        folder / _SETTINGS, settings | {"base_model_name_or_path": lora.base.name, "revision": lora.base.revision}
    )


def read_adapter(location: Location, config: DecoderConfig, folder: str = "") -> Adapter | None:
    """A LoRA run's checkpoint has one, and so has its finished model, in `ADAPTER_FOLDER`. Else None."""
    files = [location.file(f"{folder}{name}") for name in (_SETTINGS, ADAPTER)] if location.path else [None]
    if None in files or not (folder or location.file(STATE)):
        return None
    settings, weights = filter(None, files)
    try:
        described, tensors = read_json(settings), read_tensors(weights)
        base = Base(described["base_model_name_or_path"], described["revision"], "")
        base = Base(**read_json(state)["base"]) if (state := location.file(STATE)) else base
        lora = Lora(config, described["r"], described["lora_alpha"], tuple(described["target_modules"]), base)
        params = {
            module: {factor: np.array(tensors[_stored_name(module, factor)].read().T, order="C") for factor in _FACTORS}
            for module in lora.tensors
        }
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"Can't read the adapter in {location}: {one_line(error)}.") from error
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
