"""The one decoder that every family runs on.

Weights are float32, and norms compute in it. Products run in `dtype`, which is also that of the residual stream,
unless it is float16, whose range is too small. Layers are unrolled, which is much quicker on a GPU than a scan.

Shapes: B batch, T tokens, D width.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jax.typing import DTypeLike

from flax_clm.distributed.hardware import CPU, Hardware
from flax_clm.distributed.sharding import by_rows, with_whole_weights
from flax_clm.models.attention import Cursor, Places, self_attention
from flax_clm.models.config import DecoderConfig, LayerConfig
from flax_clm.models.layers import Dense, Kernels, Norm, project
from flax_clm.models.mlp import mlp
from flax_clm.models.positions import sinusoids
from flax_clm.ops import gpu
from flax_clm.ops.attention import Kernel, choose_kernel
from flax_clm.ops.dropout import dropout, row_keys
from flax_clm.ops.loss import Head, head_logits
from flax_clm.ops.norm import Residual

Params = dict[str, Any]


class Layer(nn.Module):
    config: DecoderConfig
    layer: LayerConfig
    dtype: DTypeLike
    kernels: Kernels

    @nn.compact
    def __call__(self, stream: Residual, places: Places, keys: jax.Array | None) -> Residual:
        config, residual, rate = self.config, self.config.residual, self.config.residual_dropout
        attention_key, activation_key, *residual_keys = [None] * 4 if keys is None else keys

        def read(name: str, stream: Residual) -> tuple[jax.Array, jax.Array]:
            """The stream's total, and this part's input."""
            if residual == "post":
                return stream.x, stream.x.astype(self.dtype)
            x, normed = Norm(config, name=f"{name}_norm").after_adding(stream, self.kernels)
            return x, normed.astype(self.dtype)

        def add(name: str, x: jax.Array, update: jax.Array, key: jax.Array | None) -> Residual:
            if residual == "sandwich":
                update = Norm(config, name=f"{name}_out_norm")(update.astype(x.dtype))
            stream = Residual(x, update, row_keys(update, rate, key))
            return Residual(Norm(config, name=f"{name}_norm")(stream.total(rate))) if residual == "post" else stream

        x, attention_input = read("attention", stream)
        x, mlp_input = read("mlp", Residual(x)) if residual == "parallel" else (x, attention_input)
        with jax.named_scope("attention"):
            update = self_attention(config, self.layer, self.kernels, attention_input, places, attention_key)
        stream = add("attention", x, update, residual_keys[0])

        x, mlp_input = (stream.total(rate), mlp_input) if residual.startswith("parallel") else read("mlp", stream)
        with jax.named_scope("mlp"):
            update = mlp(config, self.kernels.hardware, mlp_input, activation_key)
        return add("mlp", x, update, residual_keys[1])


class Decoder(nn.Module):
    """`decoder.apply({"params": params}, input_ids)` gives float32 logits. A `dropout_rng` switches dropout on."""

    config: DecoderConfig
    dtype: DTypeLike = jnp.float32
    gradient_checkpointing: bool = False
    hardware: Hardware = CPU
    switched_off: Mapping[str, str] = FrozenDict()  # the fused kernels that must not be used, each with the reason

    def __call__(
        self, input_ids: jax.Array, dropout_rng: jax.Array | None = None, position_ids: jax.Array | None = None
    ) -> jax.Array:
        hidden = self.hidden_states(input_ids, dropout_rng, None, position_ids)
        return head_logits(hidden, output_head(self.variables["params"]), self.config.logit_softcap, self.hardware)

    @nn.compact
    def hidden_states(
        self,
        input_ids: jax.Array,
        dropout_rng: jax.Array | None = None,
        cursor: Cursor | None = None,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        """What the output head reads: [B,T,D], in `dtype`. A token sees back only to the last `position_ids` of 0."""
        config, depth = self.config, len(self.config.layers)
        keys: Any = [None] * (depth + 1) if dropout_rng is None else jax.random.split(dropout_rng, (depth + 1, 4))
        positions = jnp.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        if cursor is not None:
            last = config.max_positions and config.max_positions - 1
            positions = jnp.clip(positions + cursor.slot - cursor.padding[:, None], 0, last)
        kernel, _ = self.attention_kernel(dropout_rng is not None, position_ids is not None)
        kernels = Kernels(self.hardware, kernel, "norm" in self.triton_kernels and cursor is None)

        x = self._embed(input_ids, positions)
        x = dropout(x, config.embedding_dropout, None if dropout_rng is None else keys[depth][0])
        stream = Residual(by_rows(x if self.dtype == jnp.float16 else x.astype(self.dtype)))
        places = Places(positions, position_ids, cursor)
        layer_class = nn.remat(Layer) if self.gradient_checkpointing else Layer
        for index, layer in enumerate(config.layers):
            if self.gradient_checkpointing:  # so that one array is saved for each layer, and not two
                stream = Residual(by_rows(stream.total(config.residual_dropout)))
            stream = layer_class(config, layer, self.dtype, kernels, name=f"layer_{index}")(stream, places, keys[index])
        if config.final_norm:
            stream = Residual(Norm(config, name="final_norm").after_adding(stream, kernels)[1])
        x = stream.total(config.residual_dropout).astype(self.dtype)
        if config.embedding_width:
            x = self._project("project_out", x, config.embedding_width)
        if self.is_initializing() and not config.tied_head:
            Dense(x.shape[-1], config.vocab_size, config.head_bias, config.init_std, name="head")()
        return x

    def _project(self, name: str, x: jax.Array, width: int) -> jax.Array:
        linear = Dense(x.shape[-1], width, False, self.config.init_std, name=name)()
        return project(x.astype(self.dtype), self.hardware, linear)

    def _embed(self, input_ids: jax.Array, positions: jax.Array) -> jax.Array:
        config = self.config
        normal = nn.initializers.normal(config.init_std)

        def init_table(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            table = normal(key, shape, dtype)
            return table if config.padding_id is None else table.at[config.padding_id].set(0)

        width = config.embedding_width or config.width
        table = nn.Embed(config.vocab_size, width, embedding_init=init_table, name="tokens").embedding
        look_up = functools.partial(with_whole_weights, lambda ids, table: jnp.take(table, ids, axis=0))
        x = look_up(input_ids, table)
        if "lora_rows" in (stored := self.variables["params"]["tokens"]):
            matches = input_ids[..., None] == stored["lora_tokens"]
            x = jnp.where(matches.any(axis=-1, keepdims=True), look_up(matches.argmax(axis=-1), stored["lora_rows"]), x)
        if config.padding_id is not None:
            x = jnp.where(input_ids[..., None] == config.padding_id, jax.lax.stop_gradient(x), x)
        x *= config.embedding_scale
        if config.embedding_width:
            x = self._project("project_in", x, config.width)
        if config.positions == "learned":
            assert config.max_positions is not None
            if input_ids.shape[1] > config.max_positions and not self.is_mutable_collection("cache"):
                raise ValueError(f"{input_ids.shape[1]} tokens exceed the model's {config.max_positions} positions.")
            rows = config.max_positions + config.position_offset
            x += nn.Embed(rows, config.width, embedding_init=normal, name="positions")(
                positions + config.position_offset
            )
        elif config.positions == "sinusoidal":
            x += sinusoids(positions + config.position_offset, config.width)
        return Norm(config, name="embedding_norm")(x) if config.embedding_norm else x

    @property
    def triton_kernels(self) -> frozenset[str]:
        return gpu.usable(self.hardware, self.dtype, self.switched_off)

    @nn.nowrap
    def attention_kernel(self, training: bool, is_packed: bool = False) -> tuple[Kernel, str]:
        """Which attention kernel runs, and why. Layers differ only in ways that every kernel supports."""
        spec = self.config.layers[0].attention
        spec = spec if training else dataclasses.replace(spec, dropout=0.0)
        return choose_kernel(spec, self.dtype, self.config.head_dim, is_packed, self.hardware, self.switched_off)


def output_head(params: Mapping[str, Any]) -> Head:
    module = params.get("head", params["tokens"])
    weight = module["kernel"].T if "head" in params else module["embedding"]
    if "lora_rows" not in module:
        return Head(weight, module.get("bias"))
    tokens = module["lora_tokens"]
    frozen_rows = module["kernel"][:, tokens].T if "head" in params else weight[tokens]
    return Head(weight, module.get("bias"), module["lora_rows"] - frozen_rows, tokens)
