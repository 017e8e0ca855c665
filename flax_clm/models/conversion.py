"""Between the decoder's tree of weights and the tensors in a family's files, in both directions.

One table serves PyTorch's names (safetensors) and old Flax's (msgpack), for weights and for anything shaped like
them, such as Adam's moments.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import DTypeLike

from flax_clm import parallel
from flax_clm.errors import ModelError
from flax_clm.formats.arrays import LazyArray, contiguous
from flax_clm.formats.weights import Style
from flax_clm.models.config import DecoderConfig
from flax_clm.models.decoder import Params, param_shapes
from flax_clm.models.families import family_of

_EMBEDDING = {"torch": "weight", "flax": "embedding"}
# Constants that some PyTorch files carry beside the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias)$|\.inv_freq$|\.embed_positions(\.weights)?$")


@dataclass(frozen=True)
class Tensor:
    """One array in a file."""

    sources: tuple[tuple[str, ...], ...]  # the paths of the leaves of ours that it holds
    shape: tuple[int, ...]
    transposed: bool
    groups: int  # joined leaves alternate in this many slices

    def join(self, leaves: Mapping[tuple[str, ...], Any]) -> np.ndarray:
        parts = [np.asarray(leaves[source]) for source in self.sources]
        whole, lead = parts[0], parts[0].shape[:-1]
        if len(parts) > 1:
            whole = np.stack([part.reshape(*lead, self.groups, -1) for part in parts], axis=-2).reshape(*lead, -1)
        return whole.T if self.transposed else whole

    def split(self, stored: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
        whole = stored.T if self.transposed else stored
        lead = whole.shape[:-1]
        parts = whole.reshape(*lead, self.groups, len(self.sources), -1)
        return {source: parts[..., index, :].reshape(*lead, -1) for index, source in enumerate(self.sources)}


@functools.lru_cache(maxsize=8)
def tensor_table(config: DecoderConfig, style: Style) -> dict[str, Tensor]:
    """Every tensor in this model's files, by its dotted name."""
    layout = family_of(config.model_type).layout
    modules: dict[tuple[str, ...], str] = {("head",): layout.head}
    modules |= {(ours,): f"{layout.base}.{theirs}" for ours, theirs in layout.outer.items()}
    for index in range(len(config.layers)):
        prefix = f"{layout.base}.{layout.layers}.{index}"
        modules |= {(f"layer_{index}", ours): f"{prefix}.{theirs}" for ours, theirs in layout.inner.items()}
    order = {module: rank for rank, module in enumerate(modules)}

    shapes = flatten_dict(param_shapes(config))
    sources: dict[str, list[tuple[str, ...]]] = {}
    for path in sorted(shapes, key=lambda path: order[path[:-1]]):
        leaf = path[-1]
        if leaf != "bias" and (style == "torch" or (leaf == "scale" and config.norm != "layer")):
            leaf = "weight"
        sources.setdefault(f"{modules[path[:-1]]}.{leaf}", []).append(path)

    table = {}
    for name, paths in sources.items():
        *lead, last = shapes[paths[0]].shape
        shape = (*lead, last * len(paths))
        # Ours are (in, out), as Flax's were. PyTorch's are (out, in). GPT-2's layers have both the other way round.
        conv1d = layout.conv1d and paths[0][0] != "head"
        transposed = paths[0][-1] == "kernel" and (style == "torch") != conv1d
        groups = config.heads if len(paths) > 1 and layout.joined_by_head else 1
        table[name] = Tensor(tuple(paths), shape[::-1] if transposed else shape, transposed, groups)
    return table


def to_tensors(
    params: Params, config: DecoderConfig, style: Style, dtype: DTypeLike = np.float32
) -> dict[str, LazyArray]:
    """The file's tensors by name, each made only when a writer gets to it."""
    leaves = flatten_dict(params)
    return {
        name: LazyArray(tensor.shape, np.dtype(dtype), functools.partial(tensor.join, leaves))
        for name, tensor in tensor_table(config, style).items()
    }


def from_tensors(tensors: Mapping[str, LazyArray], config: DecoderConfig, style: Style, origin: object) -> Params:
    """The decoder's tree, in float32 on the devices. A missing, extra or misshapen tensor is an error."""
    layout, table = family_of(config.model_type).layout, tensor_table(config, style)
    found = {}
    for name, array in tensors.items():
        if not _BUFFER.search(name):
            found[f"{layout.base}.{name}" if f"{layout.base}.{name}" in table else name] = array

    head = found.pop(f"{layout.head}.{'weight' if style == 'torch' else 'kernel'}", None) if config.tied_head else None
    if head is not None:
        head = head if style == "torch" else head.transposed()
        embeddings = found.setdefault(f"{layout.base}.{layout.outer['tokens']}.{_EMBEDDING[style]}", head)
        if embeddings is not head and not np.array_equal(embeddings.read(), head.read()):
            raise ModelError(
                f"The config ties {layout.head} to the embeddings, but in {origin} they differ. "
                "To use both, pass --config_overrides tie_word_embeddings=false."
            )

    problems = [f"{name} is missing" for name in table if name not in found]
    problems += [f"{name} is unexpected" for name in found if name not in table]
    problems += [
        f"{name} has shape {found[name].shape}, not {tensor.shape}"
        for name, tensor in table.items()
        if name in found and found[name].shape != tensor.shape
    ]
    problems += [
        f"{name} holds {array.dtype}, not floats" for name, array in found.items() if array.dtype.kind in "iub"
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise ModelError(f"The weights in {origin} don't fit the config: {'; '.join(problems[:3])}{more}.")
    leaves = {}
    for name, tensor in table.items():
        for path, leaf in tensor.split(found[name].read()).items():
            leaves[path] = parallel.replicate(contiguous(leaf, np.float32))
    return unflatten_dict(leaves)
