"""Calling a Triton kernel from JAX."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import triton

from flax_clm.distributed.hardware import Hardware


def launch(
    kernel: Any, inputs: Sequence[Any], outputs: Sequence[Any], grid: tuple, hardware: Hardware, **options: Any
) -> list[Any]:
    """The kernel takes a pointer to each input and then to each output, of which only the shape and type are given.

    None stands for an array that the kernel leaves alone. `options` are its constants, and those of `triton_call`.
    """
    assert hardware.generation is not None
    unused = np.zeros(1, np.float32)
    shapes = [unused if each is None else jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs]
    options |= {"out_shape": shapes, "grid": grid, "compute_capability": round(10 * hardware.generation)}

    @jax.custom_batching.sequential_vmap  # jax-triton has no rule for vmap
    def call(*arrays: jax.Array) -> list[jax.Array]:
        with jax.named_scope(kernel.__name__):
            return triton_call(*arrays, kernel=kernel, **options)

    results = call(*(unused if each is None else each for each in inputs))
    return [None if wanted is None else result for wanted, result in zip(outputs, results, strict=True)]


def triton_call(*inputs: Any, kernel: Any, **options: Any) -> list[Any]:
    return _jax_triton().triton_call(*inputs, kernel=kernel, name=kernel.__name__, **options)


@functools.cache
def _jax_triton() -> Any:
    """Importing it blanks the name of Triton's cache folder, which would break Triton for PyTorch."""
    folder = triton.knobs.cache.dir
    import jax_triton

    os.environ["TRITON_CACHE_DIR"] = folder
    return jax_triton
