"""The supported families: for each, how to read its transformers config and how its files name the weights."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flax_clm.errors import ModelError
from flax_clm.models.config import ACTIVATIONS, DecoderConfig, LayerConfig
from flax_clm.models.layout import Layout
from flax_clm.models.positions import rotary_from_parameters
from flax_clm.ops.attention import AttentionSpec

Config = Any  # a transformers PreTrainedConfig

_SIZE_OPTION = re.compile(
    r"^(n_(embd|head|inner|layer|positions)|num_\w*(heads|layers)|(vocab|hidden|intermediate|window)_size"
    r"|(head|ffn)_dim|d_model|attention_heads|max_position_embeddings)$"
)


@dataclass(frozen=True)
class Family:
    architecture: str  # the PyTorch class
    read: Callable[[Config], DecoderConfig]
    layout: Layout


def family_of(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise ModelError(f"Model type {model_type!r} isn't supported. Choose from: {', '.join(sorted(FAMILIES))}.")
    return FAMILIES[model_type]


def decoder_config(config: Config) -> DecoderConfig:
    """What a transformers config means. An option that would change the maths and isn't implemented is refused."""
    family = family_of(config.model_type)
    _refuse(config, "add_cross_attention", "quantization_config", "pruned_heads", "use_bidirectional_attention")
    _refuse(config, "layerdrop", "is_heterogeneous")
    if getattr(config, "is_causal", True) is False:
        raise ModelError("The config option is_causal=False isn't supported: only causal models are.")
    for name, value in config.to_dict().items():
        is_number = isinstance(value, int | float)
        if is_number and name.endswith(("dropout", "pdrop")) and not 0 <= value < 1:
            raise ModelError(f"The config's {name} must be at least 0 and below 1, not {value}.")
        if is_number and _SIZE_OPTION.search(name) and value < 1:
            raise ModelError(f"The config's {name} must be at least 1, not {value}.")
    result = family.read(config)
    if result.activation not in ACTIVATIONS:
        raise ModelError(f"Activation {result.activation!r} isn't supported. Choose from: {', '.join(ACTIVATIONS)}.")
    if result.heads % result.kv_heads:
        raise ModelError(f"The config's {result.heads} heads aren't a multiple of num_key_value_heads.")
    if result.padding_id is not None and result.padding_id >= result.vocab_size:
        raise ModelError(f"The config's pad_token_id {result.padding_id} lies outside its vocab_size.")
    return result


def _refuse(config: Config, *options: str) -> None:
    for option in options:
        if getattr(config, option, None):
            raise ModelError(
                f"The config option {option} isn't supported. Remove it, or unset it by --config_overrides."
            )


def _head_dim(config: Config) -> int:
    width, heads = config.hidden_size, config.num_attention_heads
    if width % heads:
        raise ModelError(f"The config's width {width} isn't a multiple of its {heads} attention heads.")
    return width // heads


def _decoder(config: Config, **fields: Any) -> DecoderConfig:
    """`fields`, on top of those that every transformers config answers to by the same name."""
    shared = {
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_dim": fields.get("head_dim") or _head_dim(config),
        "max_positions": getattr(config, "max_position_embeddings", None),
        "tied_head": config.tie_word_embeddings,
        "init_std": getattr(config, "initializer_range", None),
    }
    return DecoderConfig(**(shared | fields))


def _padding_id(config: Config) -> int | None:
    # Some early Llama configs say -1, which PyTorch counts from the end.
    pad = config.pad_token_id
    return pad + config.vocab_size if pad is not None and pad < 0 else pad


def _gpt2(config: Config) -> DecoderConfig:
    scale = _head_dim(config) ** -0.5 if config.scale_attn_weights else 1.0
    scales = [scale / (i + 1) if config.scale_attn_by_inverse_layer_idx else scale for i in range(config.n_layer)]
    return _decoder(
        config,
        layers=tuple(LayerConfig(AttentionSpec(scale, dropout=config.attn_pdrop)) for scale in scales),
        mlp_width=config.n_inner or 4 * config.n_embd,
        positions="learned",
        norm_eps=config.layer_norm_epsilon,
        activation=config.activation_function,
        embedding_dropout=config.embd_pdrop,
        residual_dropout=config.resid_pdrop,
        residual_init_std=config.initializer_range / math.sqrt(2 * config.n_layer),
    )


def _gpt_neo(config: Config) -> DecoderConfig:
    if unknown := set(config.attention_layers) - {"global", "local"}:
        raise ModelError(f"The config's attention_types may hold only 'global' and 'local', not {unknown}.")
    windows = [config.window_size if kind == "local" else None for kind in config.attention_layers]
    return _decoder(
        config,
        # GPT-Neo doesn't scale its scores.
        layers=tuple(LayerConfig(AttentionSpec(1.0, window, dropout=config.attention_dropout)) for window in windows),
        mlp_width=config.intermediate_size or 4 * config.hidden_size,
        positions="learned",
        norm_eps=config.layer_norm_epsilon,
        activation=config.activation_function,
        qkv_bias=False,
        embedding_dropout=config.embed_dropout,
        residual_dropout=config.resid_dropout,
    )


def _llama_like(
    config: Config,
    windows: list[int | None] | None = None,
    ropes: list[dict[str, Any]] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    **fields: Any,
) -> DecoderConfig:
    """Rotary positions, RMS norms, grouped keys and a gated MLP. `windows` and `ropes` have an entry per layer."""
    head_dim, depth = getattr(config, "head_dim", None) or _head_dim(config), config.num_hidden_layers
    layers = []
    for window, rope in zip(windows or [None] * depth, ropes or [config.rope_parameters] * depth, strict=True):
        if rope.get("partial_rotary_factor", 1) != 1:
            raise ModelError(f"The config option partial_rotary_factor isn't supported for {config.model_type}.")
        attention = AttentionSpec(scale or head_dim**-0.5, window, softcap, dropout=config.attention_dropout or 0.0)
        layers.append(LayerConfig(attention, rotary_from_parameters(rope, head_dim, config.max_position_embeddings)))
    shared = {
        "layers": tuple(layers),
        "mlp_width": config.intermediate_size,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "padding_id": _padding_id(config),
        "norm": "rms",
        "norm_eps": config.rms_norm_eps,
        "activation": fields.get("activation") or config.hidden_act,
        "gated_mlp": True,
        "qkv_bias": False,
        "out_bias": False,
        "mlp_bias": False,
    }
    return _decoder(config, **(shared | fields))


def _attention_bias(config: Config) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _llama(config: Config) -> DecoderConfig:
    return _llama_like(config, mlp_bias=config.mlp_bias, **_attention_bias(config))


def _projections(scope: str, out: str) -> dict[str, str]:
    return {"q": f"{scope}.q_proj", "k": f"{scope}.k_proj", "v": f"{scope}.v_proj", "out": f"{scope}.{out}"}


def _joined(scope: str, qkv: str, out: str) -> dict[str, str]:
    return dict.fromkeys("qkv", f"{scope}.{qkv}") | {"out": f"{scope}.{out}"}


def _with_inner(layout: Layout, **inner: str) -> Layout:
    return dataclasses.replace(layout, inner={**layout.inner, **inner})


_GPT = Layout(
    base="transformer",
    layers="h",
    outer={"tokens": "wte", "positions": "wpe", "final_norm": "ln_f"},
    inner={"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
)
_GPT2 = dataclasses.replace(_with_inner(_GPT, **_joined("attn", "c_attn", "c_proj")), conv1d=True)
_LLAMA = Layout(
    base="model",
    layers="layers",
    outer={"tokens": "embed_tokens", "final_norm": "norm"},
    inner={
        "attention_norm": "input_layernorm",
        **_projections("self_attn", "o_proj"),
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
)

FAMILIES = {
    "gpt2": Family("GPT2LMHeadModel", _gpt2, _GPT2),
    "gpt_neo": Family("GPTNeoForCausalLM", _gpt_neo, _with_inner(_GPT, **_projections("attn.attention", "out_proj"))),
    "llama": Family("LlamaForCausalLM", _llama, _LLAMA),
}
