"""Triton kernels for NVIDIA GPUs. Each has a plain form with the same signature, one folder up.

Triton takes a while to import and may be absent, so this module imports none of them.
"""

import importlib.util
from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_clm.distributed.hardware import Hardware


def unsupported(hardware: Hardware, dtype: DTypeLike) -> str | None:
    """Why no fused kernel of a GPU's can run on this hardware and type, or None."""
    if hardware.platform != "gpu" or (hardware.generation or 0) < 8:
        return "the fused kernels need an Ampere GPU or newer"
    return "the GPU's fused kernels have no float32" if dtype == jnp.float32 else None


def not_installed() -> str | None:
    return None if importlib.util.find_spec("jax_triton") else "jax-triton isn't installed (the cuda extra has it)"


def usable(hardware: Hardware, dtype: DTypeLike, switched_off: Mapping[str, str]) -> frozenset[str]:
    """Which of the kernels other than attention may be used."""
    if unsupported(hardware, dtype) or not_installed():
        return frozenset()
    return frozenset({"norm", "softmax"}).difference(switched_off)
