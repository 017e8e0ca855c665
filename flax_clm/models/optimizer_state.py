"""Between optax's state, as a tree of dicts, and what `opt_state.msgpack` holds.

Whatever an optimizer keeps for each weight goes under that weight's name in `flax_model.msgpack`, so the decoder's
own tree is free to change. LoRA's adapters have their names on disk already.
"""

import functools
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_clm.formats.arrays import LazyArray
from flax_clm.formats.weights import nested
from flax_clm.models.config import DecoderConfig
from flax_clm.models.conversion import Tensor, from_tensors, tensor_table, to_tensors
from flax_clm.models.fresh import param_shapes

Leaves = dict[tuple[str, ...], Any]


def _by_weight(node: Any, config: DecoderConfig) -> Leaves | None:
    """The leaves of a node that has one for each weight. That of a weight with no state is empty, or None."""
    leaves = flatten_dict(node, keep_empty_nodes=True) if isinstance(node, dict) else {}
    return leaves if leaves.keys() == flatten_dict(param_shapes(config)).keys() else None


def _shaped_like_weights(leaves: Leaves, config: DecoderConfig) -> set[tuple[str, ...]]:
    weights = flatten_dict(param_shapes(config))
    return {path for path, leaf in leaves.items() if getattr(leaf, "shape", None) == weights[path].shape}


def _part_names(name: str, tensor: Tensor) -> dict[tuple[str, ...], str]:
    """Adafactor's factors can't be joined as q, k and v are, so each part's stand under its number."""
    if len(tensor.sources) == 1:
        return {tensor.sources[0]: name}
    return {path: f"{name}.{number}" for number, path in enumerate(tensor.sources)}


def as_stored(node: Any, config: DecoderConfig) -> Any:
    if (leaves := _by_weight(node, config)) is None:
        if isinstance(node, dict):
            return {key: as_stored(child, config) for key, child in node.items()}
        return _as_array(node)
    whole = _shaped_like_weights(leaves, config)
    if whole == leaves.keys():
        return nested(to_tensors(node, config, "flax", next(iter(leaves.values())).dtype))
    tensors = {}
    for name, tensor in tensor_table(config, "flax").items():
        if whole.issuperset(tensor.sources):
            dtype = leaves[tensor.sources[0]].dtype
            tensors[name] = LazyArray(tensor.shape, dtype, functools.partial(tensor.join, leaves))
        else:
            parts = _part_names(name, tensor).items()
            tensors |= {part: _as_array(leaves[path]) for path, part in parts if hasattr(leaves[path], "shape")}
    return nested(tensors)


def _as_array(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, LazyArray) else np.asarray(leaf, order="C")


def from_stored(stored: Any, wanted: Any, config: DecoderConfig, origin: object) -> Any:
    """The tree `wanted`, with lazy arrays in it. Raises KeyError or ModelError if `stored` has another form."""
    if (leaves := _by_weight(wanted, config)) is not None and isinstance(stored, dict):
        return _from_stored_by_weight(flatten_dict(stored, sep="."), leaves, config, origin)
    if isinstance(wanted, dict) and isinstance(stored, dict) and wanted.keys() == stored.keys():
        return {key: from_stored(stored[key], wanted[key], config, origin) for key in wanted}
    if isinstance(stored, LazyArray) and stored.shape == getattr(wanted, "shape", None):
        return stored
    if wanted is None and stored is None:
        return None
    raise KeyError(origin)


def _from_stored_by_weight(tensors: dict[str, LazyArray], wanted: Leaves, config: DecoderConfig, origin: object) -> Any:
    whole = _shaped_like_weights(wanted, config)
    if whole == wanted.keys():
        return from_tensors(tensors, config, "flax", origin)
    leaves = dict(wanted)
    for name, tensor in tensor_table(config, "flax").items():
        if whole.issuperset(tensor.sources):
            leaves |= tensor.split(from_stored(tensors.pop(name), tensor, config, origin).make)
            continue
        for path, part in _part_names(name, tensor).items():
            if hasattr(wanted[path], "shape"):
                leaves[path] = from_stored(tensors.pop(part), wanted[path], config, origin)
    if tensors:
        raise KeyError(origin)
    return unflatten_dict(leaves)
