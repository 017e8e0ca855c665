"""LoRA: a product of two thin matrices, trained beside each frozen one.

Adapters go by the names and shapes of PyTorch's modules, so one that joins q, k and v has one adapter, as in peft.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_clm.errors import ArgumentError
from flax_clm.formats.arrays import LazyArray
from flax_clm.models.config import DecoderConfig
from flax_clm.models.conversion import Tensor, tensor_table
from flax_clm.models.decoder import Params


class Base(NamedTuple):
    """The frozen model."""

    name: str
    revision: str | None
    checksum: str  # of its weights' files


@dataclass(frozen=True)
class Lora:
    config: DecoderConfig = field(repr=False)
    rank: int
    alpha: float
    modules: tuple[str, ...]  # as named within a layer
    base: Base

    @classmethod
    def create(cls, config: DecoderConfig, rank: int, alpha: float | None, targets: list[str], base: Base) -> "Lora":
        """A target is the end of a module's name, as in peft."""
        available = list(dict.fromkeys(map(_within_layer, _layer_matrices(config))))
        targets = [] if targets == ["all-linear"] else targets
        matches = {target: [name for name in available if f".{name}".endswith(f".{target}")] for target in targets}
        if unknown := [target for target, names in matches.items() if not names]:
            raise ArgumentError(f"--lora_target_modules: the layers have no {unknown[0]}, only {', '.join(available)}.")
        chosen = [name for name in available if not targets or any(name in names for names in matches.values())]
        return cls(config, rank, alpha or 2.0 * rank, tuple(chosen), base)

    def __str__(self) -> str:
        return f"LoRA of rank {self.rank} and alpha {self.alpha:g} on {', '.join(self.modules)}"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            name: each for name, each in _layer_matrices(self.config).items() if _within_layer(name) in self.modules
        }

    @property
    def parameter_count(self) -> int:
        return self.rank * sum(sum(tensor.shape) for tensor in self.tensors.values())

    def init(self, key: jax.Array) -> Params:
        """As peft draws them. The second factor is zero, so training starts from the frozen model itself."""
        adapters = {}
        for number, (name, tensor) in enumerate(self.tensors.items()):
            inputs, outputs = tensor.shape[::-1] if tensor.transposed else tensor.shape
            down = jax.random.uniform(jax.random.fold_in(key, number), (inputs, self.rank), minval=-1, maxval=1)
            adapters[name] = {"lora_a": down / math.sqrt(inputs), "lora_b": jnp.zeros((self.rank, outputs))}
        return adapters

    def _factors(self, adapters: Params) -> dict[tuple[str, ...], tuple[Any, Any]]:
        """By the path of each of our kernels, and scaled."""
        factors = {}
        for name, tensor in self.tensors.items():
            up = adapters[name]["lora_b"].reshape(self.rank, tensor.groups, len(tensor.sources), -1)
            for part, path in enumerate(tensor.sources):
                factors[path] = (
                    adapters[name]["lora_a"],
                    up[:, :, part].reshape(self.rank, -1) * (self.alpha / self.rank),
                )
        return factors

    def attach(self, frozen: Params, adapters: Params) -> Params:
        """The decoder's tree, with the factors beside their kernels. No product of them is ever formed."""
        leaves = flatten_dict(frozen)
        for path, (down, up) in self._factors(adapters).items():
            leaves[*path[:-1], "lora_a"], leaves[*path[:-1], "lora_b"] = down, up
        return unflatten_dict(leaves)


def merged(params: Params) -> Params:
    """Plain weights that compute the same as these, if adapters are attached. Each is made on demand."""
    leaves = flatten_dict(params)
    for module in [path[:-1] for path in leaves if path[-1] == "lora_a"]:
        parts = [leaves.pop((*module, name)) for name in ("kernel", "lora_a", "lora_b")]
        leaves[*module, "kernel"] = LazyArray(parts[0].shape, np.dtype(np.float32), functools.partial(_sum, *parts))
    return unflatten_dict(leaves)


def _sum(kernel: Any, down: Any, up: Any) -> np.ndarray:
    return (kernel.read() if isinstance(kernel, LazyArray) else np.asarray(kernel)) + np.asarray(down) @ np.asarray(up)


def _layer_matrices(config: DecoderConfig) -> dict[str, Tensor]:
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensor_table(config, "torch").items()
        if tensor.sources[0][-1] == "kernel" and tensor.sources[0][0].startswith("layer_")
    }


def _within_layer(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[next(at for at, part in enumerate(parts) if part.isdigit()) + 1 :])
