"""Between the decoder's tree of weights and the tensors in a family's files, in both directions.

One table serves PyTorch's names (safetensors) and old Flax's (msgpack), for weights and for anything shaped like
them, such as Adam's moments.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import DTypeLike

from flax_clm.errors import ModelError
from flax_clm.formats.arrays import LazyArray, contiguous
from flax_clm.formats.weights import Style
from flax_clm.models.config import DecoderConfig
from flax_clm.models.decoder import Params
from flax_clm.models.families import family_of
from flax_clm.models.fresh import param_shapes
from flax_clm.models.weights import map_with_paths, spec_of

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
        found = [leaves[source] for source in self.sources]
        parts = [leaf.make() if isinstance(leaf, LazyArray) else np.asarray(leaf) for leaf in found]
        whole, lead = parts[0], parts[0].shape[:-1]
        if len(parts) > 1:
            grouped = [contiguous(part, part.dtype).reshape(*lead, self.groups, -1) for part in parts]
            whole = np.stack(grouped, axis=-2).reshape(*lead, -1)
        return whole.T if self.transposed else whole

    def split(self, read: Callable[[], np.ndarray]) -> dict[tuple[str, ...], LazyArray]:
        *lead, last = self.shape[::-1] if self.transposed else self.shape

        def part(index: int) -> np.ndarray:
            whole = read().T if self.transposed else read()
            return whole.reshape(*lead, self.groups, len(self.sources), -1)[..., index, :].reshape(*lead, -1)

        shape, dtype = (*lead, last // len(self.sources)), np.dtype(np.float32)
        return {source: LazyArray(shape, dtype, functools.partial(part, i)) for i, source in enumerate(self.sources)}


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
    leaves, table = flatten_dict(params), tensor_table(config, style)
    tensors = {
        name: LazyArray(tensor.shape, np.dtype(dtype), functools.partial(tensor.join, leaves))
        for name, tensor in table.items()
    }
    if style == "flax" and config.tied_head and family_of(config.model_type).layout.flax_never_ties:
        embeddings, head = _tied_names(config, style)
        tensors[head] = tensors[embeddings].transposed()
    return tensors


def _tied_names(config: DecoderConfig, style: Style) -> tuple[str, str]:
    layout = family_of(config.model_type).layout
    embedding, kernel = ("weight", "weight") if style == "torch" else ("embedding", "kernel")
    return f"{layout.base}.{layout.outer['tokens']}.{embedding}", f"{layout.head}.{kernel}"


def embeddings_name(config: DecoderConfig, style: Style) -> str:
    return _tied_names(config, style)[0]


def stored_vocab_size(tensors: Mapping[str, LazyArray], config: DecoderConfig, style: Style) -> int:
    """The rows of the file's embeddings, which a run may since have grown to those of `config`."""
    embeddings = _by_full_name(tensors, config, style).get(embeddings_name(config, style))
    return embeddings.shape[0] if embeddings else config.vocab_size


def _by_full_name(tensors: Mapping[str, LazyArray], config: DecoderConfig, style: Style) -> dict[str, LazyArray]:
    base, table = family_of(config.model_type).layout.base, tensor_table(config, style)
    weights = {name: array for name, array in tensors.items() if not _BUFFER.search(name)}
    return {f"{base}.{name}" if f"{base}.{name}" in table else name: array for name, array in weights.items()}


def has_own_head(tensors: Mapping[str, LazyArray], config: DecoderConfig, style: Style) -> bool:
    """Whether the file holds a head that is more than a copy of the embeddings."""
    embeddings, head = map(_by_full_name(tensors, config, style).get, _tied_names(config, style))
    if embeddings is None or head is None:
        return False
    return not np.array_equal(embeddings.read(), (head if style == "torch" else head.transposed()).read())


def from_tensors(tensors: Mapping[str, LazyArray], config: DecoderConfig, style: Style, origin: object) -> Params:
    """The decoder's tree, with leaves not yet read. A missing, extra or misshapen tensor is an error.

    Under a tied config, a head in the file is passed over: ask `has_own_head` first.
    """
    table, found = tensor_table(config, style), _by_full_name(tensors, config, style)
    embeddings_name, head_name = _tied_names(config, style)
    if config.tied_head and (head := found.pop(head_name, None)):
        found.setdefault(embeddings_name, head if style == "torch" else head.transposed())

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
    # The parts of a joined tensor are neighbours, so keeping the last one read spares most second reads.
    read = functools.lru_cache(maxsize=1)(lambda name: found[name].make())
    parts = (tensor.split(functools.partial(read, name)) for name, tensor in table.items())
    return unflatten_dict({path: leaf for each in parts for path, leaf in each.items()})


def grow_vocabulary(params: Params, size: int) -> Params:
    """Lazy leaves with more tokens. Each new one starts as the mean of the old, which barely moves any prediction."""

    def grown(path: tuple[str, ...], lazy: LazyArray) -> LazyArray:
        axes = spec_of(path).axes
        if "vocabulary" not in axes:
            return lazy
        shape = tuple(size if axis == "vocabulary" else length for axis, length in zip(axes, lazy.shape, strict=True))
        widths = [(0, new - old) for new, old in zip(shape, lazy.shape, strict=True)]
        return LazyArray(shape, lazy.dtype, lambda: np.pad(lazy.read(), widths, mode="mean"))

    return map_with_paths(grown, params)
