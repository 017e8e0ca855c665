"""The two modules that hold a layer's weights, and how a projection is applied."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax

from flax_clm.distributed.hardware import Hardware
from flax_clm.distributed.sharding import on_own_rows, with_whole_weights
from flax_clm.models.config import DecoderConfig
from flax_clm.ops.attention import Kernel
from flax_clm.ops.matmul import Linear, project_together
from flax_clm.ops.norm import Residual, add_and_norm, norm


class Kernels(NamedTuple):
    """Those that one pass through the decoder takes."""

    hardware: Hardware
    attention: Kernel
    norm_in_triton: bool


class Dense(nn.Module):
    inputs: int
    features: int
    use_bias: bool
    init_std: float

    @nn.compact
    def __call__(self) -> Linear:
        kernel = self.param("kernel", nn.initializers.normal(self.init_std), (self.inputs, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        return Linear(kernel, bias, self.get_variable("params", "lora_a"), self.get_variable("params", "lora_b"))


def project(x: jax.Array, hardware: Hardware, *linears: Linear) -> jax.Array:
    """The results of all the `linears`, side by side and in the type of `x`."""
    narrow = jax.tree.map(lambda weight: weight.astype(x.dtype), linears)
    return with_whole_weights(functools.partial(project_together, hardware=hardware), x, narrow)


class Norm(nn.Module):
    config: DecoderConfig

    def __call__(self, x: jax.Array) -> jax.Array:
        return norm(x, *self._weights(x.shape[-1]), self.config.norm_eps).astype(x.dtype)

    def after_adding(self, residual: Residual, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
        """The residual stream with its latest update, and the norm of that."""
        options = {"epsilon": self.config.norm_eps, "rate": self.config.residual_dropout, "hardware": kernels.hardware}
        form = functools.partial(add_and_norm, **options, in_triton=kernels.norm_in_triton)
        return on_own_rows(form, residual, whole=self._weights(residual.x.shape[-1]))

    @nn.compact
    def _weights(self, width: int) -> tuple[jax.Array, jax.Array | None]:
        if self.config.norm == "rms_plus_one":
            return 1 + self.param("scale", nn.initializers.zeros, (width,)), None
        scale = self.param("scale", nn.initializers.ones, (width,))
        return scale, self.param("bias", nn.initializers.zeros, (width,)) if self.config.norm == "layer" else None
