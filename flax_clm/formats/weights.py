"""A folder's weights as named tensors: safetensors, Flax msgpack or PyTorch, in one file or in shards with an index."""

import functools
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_clm.errors import ModelError, explain
from flax_clm.formats import flax_msgpack, safetensors_file
from flax_clm.formats.arrays import LazyArray
from flax_clm.formats.files import read_json, write_json

Style = Literal["torch", "flax"]

SAFETENSORS, MSGPACK, PICKLE = "model.safetensors", "flax_model.msgpack", "pytorch_model.bin"
FORMATS = (SAFETENSORS, MSGPACK, PICKLE)  # in order of preference
ADAPTER = "adapter_model.safetensors"
OPTIMIZER = "opt_state.msgpack"
INDEX = ".index.json"
MAX_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class WeightFiles:
    format: str
    paths: tuple[Path, ...]

    @property
    def style(self) -> Style:
        return "flax" if self.format == MSGPACK else "torch"

    def open(self) -> dict[str, LazyArray]:
        """Each tensor is checked for NaNs and infinities as it is read, so the files are read only once."""
        tensors = {}
        opener = {SAFETENSORS: safetensors_file.read_tensors, MSGPACK: _open_msgpack, PICKLE: _open_pickle}[self.format]
        for path in self.paths:
            with explain((OSError, ValueError), ModelError, f"Can't read the weights in {path}"):
                for name, tensor in opener(path).items():
                    tensors[name] = replace(tensor, make=functools.partial(_read_finite, tensor, name, path))
        return tensors


def _read_finite(tensor: LazyArray, name: str, path: Path) -> np.ndarray:
    array = tensor.make()
    if not is_finite(array):
        raise ModelError(
            f"The weight {name} in {path} isn't finite: it holds a NaN or an infinity. "
            "Download the model again, or use a copy that was saved before it diverged."
        )
    return array


def is_finite(array: np.ndarray) -> bool:
    """NumPy is slow with 16-bit floats, so compare bits. For each sign, infinity and NaNs have the largest."""
    if array.dtype.name not in ("float32", "float16", "bfloat16"):
        return bool(np.isfinite(array).all())
    signed, unsigned = f"i{array.itemsize}", f"u{array.itemsize}"
    positives_are_finite = array.view(signed).max(initial=0) < np.array(np.inf, array.dtype).view(signed)
    negatives_are_finite = array.view(unsigned).max(initial=0) < np.array(-np.inf, array.dtype).view(unsigned)
    return bool(positives_are_finite and negatives_are_finite)


def shard_names(index: Path) -> list[str]:
    with explain((ValueError, KeyError, TypeError, AttributeError), ModelError, f"{index} isn't an index of weights"):
        return sorted(set(read_json(index)["weight_map"].values()))


def is_weights_file(name: str, formats: tuple[str, ...] = FORMATS) -> bool:
    """True if `name` is the single file, the index or a shard of one of `formats`."""
    return re.sub(r"-\d{5}-of-\d{5}", "", name.removesuffix(INDEX)) in formats


def _open_msgpack(path: Path) -> dict[str, LazyArray]:
    tensors = flatten_dict(flax_msgpack.read_tree(path), sep=".")
    if not all(isinstance(tensor, LazyArray) for tensor in tensors.values()):
        raise ValueError("it holds something other than arrays")
    # A shard's keys may be whole paths.
    return {name.replace("/", "."): tensor for name, tensor in tensors.items()}


def _open_pickle(path: Path) -> dict[str, LazyArray]:
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"This model's only weights are in {path.name}, which takes PyTorch to read. "
            "Install torch, or use a copy of the model with safetensors."
        ) from None
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling raises anything, and PyTorch's text suggests trusting the file
        raise ValueError("it is damaged, or holds more than weights, which won't be unpickled") from error
    if not isinstance(stored, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in stored.values()):
        raise ValueError("it holds something other than named tensors")

    def lazy(tensor: Any) -> LazyArray:
        dtype = np.dtype(np.float32 if tensor.is_floating_point() else np.uint8)
        return LazyArray(tuple(tensor.shape), dtype, lambda: tensor.detach().float().numpy())

    return {name: lazy(tensor) for name, tensor in stored.items()}


def write_msgpack(folder: Path, tensors: Mapping[str, LazyArray]) -> None:
    flax_msgpack.write_tree(folder / MSGPACK, nested(tensors))


def nested(tensors: Mapping[str, LazyArray]) -> dict:
    """Turn dotted names into a Flax tree, with its keys sorted as JAX sorts them."""
    return unflatten_dict(dict(sorted((tuple(name.split(".")), tensor) for name, tensor in tensors.items())))


def write_safetensors(folder: Path, tensors: Mapping[str, LazyArray], max_shard_bytes: int = MAX_SHARD_BYTES) -> None:
    shards = huggingface_hub.split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    for file, names in shards.filename_to_tensors.items():
        safetensors_file.write_tensors(folder / file, {name: tensors[name] for name in names})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / (SAFETENSORS + INDEX), index)
