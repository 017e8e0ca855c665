"""transformers configs: reading them, overriding their options, and writing them so that versions 4 and 5 agree."""

import difflib
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax_clm.errors import ArgumentError, ModelError, explain
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.paths import last_folder_with
from flax_clm.models.config import DecoderConfig
from flax_clm.models.families import Config, family_of
from flax_clm.pretrained.location import ADAPTER_SETTINGS, Location

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WRITTEN_BY_US = "written_by_flax_clm"  # marks a config that describes its weights exactly
RUN_ID = "flax_clm_run_id"  # names the run that pushed a model to the Hub
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# These options don't describe our model: we run no code from a repository, and hold the weights in float32.
_DROPPED = ("auto_map", "dtype", "torch_dtype", "_name_or_path", "transformers_version", WRITTEN_BY_US, RUN_ID)
# A generation config shares these options with every model's config.
_SHARED = (*SPECIAL_IDS, "use_cache", "output_attentions", "output_hidden_states", "transformers_version")
_ORIGINAL_LENGTH = "original_max_position_embeddings"

Options = dict[str, Any]


def read_options(location: Location) -> Options:
    path = location.path if location.path and location.path.is_file() else location.file(CONFIG)
    if path and path.suffix != ".json":
        raise ModelError(f"{path} is a file. Name the model's folder.")
    if path:
        return _read_object(path)
    if location.file(ADAPTER_SETTINGS):
        raise ModelError(f"{location} holds only an adapter. Name the merged model; peft's merge_and_unload makes one.")
    if location.path is None:
        raise ModelError(
            f"There is no folder {location}, and the Hub is offline or has no {CONFIG} for it. Check the name."
        )
    newest = last_folder_with(location.path, CONFIG)
    raise ModelError(f"{location} has no {CONFIG}." + (f" Did you mean {newest}?" if newest else ""))


def read_generation_config(location: Location, options: Options, config: Config) -> Options | None:
    """Older models have no such file, and keep the settings among their config's `options`."""
    if path := location.file(GENERATION_CONFIG):
        return _read_object(path)
    from transformers import GenerationConfig

    names = [name for name in GenerationConfig().to_dict() if name not in _SHARED]
    settings = {name: options[name] for name in names if options.get(name) is not None}
    return special_ids(config) | settings if settings else None


def _read_object(path: Path) -> Options:
    with explain((ValueError, TypeError), ModelError, f"{path} isn't a JSON object", "Fix or replace the file."):
        return dict(read_json(path))


def special_ids(config: Config) -> Options:
    return {name: getattr(config, name) for name in SPECIAL_IDS if getattr(config, name, None) is not None}


def parse_overrides(text: str | Options | None) -> Options:
    """Parse `a=1,b=relu,c=[1,2]`. A value is JSON if it can be, and otherwise a string."""
    if not text or isinstance(text, dict):
        return text or {}
    overrides = {}
    for item in re.split(r",(?=\s*\w+\s*=)", text.strip().rstrip(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals):
            raise ArgumentError(f"--config_overrides takes name=value,name=value. {item!r} isn't of that form.")
        spelt = {"true": "true", "false": "false", "none": "null"}.get(value.lower(), re.sub(r"^\.", "0.", value))
        try:
            overrides[name] = json.loads(spelt)
        except ValueError:
            overrides[name] = value
    return overrides


def build_config(options: Options, overrides: Options | None = None) -> Config:
    """Overrides are applied before the config is built, so that the values derived from them follow."""
    from transformers import CONFIG_MAPPING

    family_of(options.get("model_type"))
    config_class = CONFIG_MAPPING[options["model_type"]]
    options = _with_version_4_rope(options, options["model_type"])
    if overrides:
        options = _override(options, overrides, config_class)
    options = _with_original_length_in_rope(options)
    del options["model_type"]
    with explain(Exception, ModelError, "The config is invalid"):  # its validators raise several kinds
        return config_class(**{name: value for name, value in options.items() if name not in _DROPPED})


def _override(options: Options, overrides: Options, config_class: Any) -> Options:
    def canonical(some: Options) -> Options:
        return {config_class.attribute_map.get(name, name): value for name, value in some.items()}

    options, overrides = canonical(options), canonical(_with_version_4_rope(overrides, options["model_type"]))
    known = config_options(config_class()) | options
    settable = known.keys() - {*_DROPPED, "model_type", "attention_layers"}
    for name in overrides.keys() - settable:
        close = difflib.get_close_matches(name, settable, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(sorted(settable))}."
        raise ArgumentError(f"--config_overrides: a {options['model_type']} config has no option {name} to set. {hint}")

    changed = {name for name, value in overrides.items() if known[name] != value}
    # A saved config spells out values that were only derived from others. Those follow the overrides.
    width, heads = known.get("hidden_size", 0), known.get("num_attention_heads")
    derives_head_dim = heads and getattr(config_class, "head_dim", 0) is None and known["head_dim"] == width // heads
    if derives_head_dim and changed & {"hidden_size", "num_attention_heads"}:
        options.pop("head_dim", None)
    if "num_attention_heads" in changed and known.get("num_key_value_heads") == heads:
        options["num_key_value_heads"] = overrides["num_attention_heads"]
    if "hidden_size" in changed and known.get("word_embed_proj_dim") == width:
        options.pop("word_embed_proj_dim", None)
    if changed & {"num_hidden_layers", "use_sliding_window", "max_window_layers", "sliding_window_pattern"}:
        options.pop("layer_types", None)
    if "attention_layers" in known:
        options.pop("attention_layers", None)
        if "num_layers" in changed and isinstance(overrides["num_layers"], int):
            kinds = itertools.islice(itertools.cycle(known["attention_layers"]), max(overrides["num_layers"], 0))
            options["attention_types"] = [[list(kinds), 1]]
    # A length that an override gives inside `rope_scaling` must not lose to the config's top-level one.
    if isinstance(overrides.get("rope_scaling"), dict) and _ORIGINAL_LENGTH in overrides["rope_scaling"]:
        options.pop(_ORIGINAL_LENGTH, None)
    return options | overrides


def _with_version_4_rope(options: Options, model_type: str) -> Options:
    """Both versions read version 4's names. Version 4 ignores `rope_parameters`, and silently uses theta 10,000."""
    options = json.loads(json.dumps(options))
    rope = options.pop("rope_parameters", None)
    if isinstance(rope, dict):
        if local := rope.get("sliding_attention"):
            if local.get("rope_type", "default") != "default":
                raise ModelError("The config's rope_parameters scale the sliding layers, which isn't supported.")
            if "rope_theta" in local:
                options["rope_local_base_freq"] = local["rope_theta"]
        rope = rope.get("full_attention", rope)
        options |= _pop_unscaled_options(rope)
        is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        options["rope_scaling"] = options.get("rope_scaling") or (rope if is_scaled else None)
    if isinstance(options.get("rope_scaling"), dict):
        options |= _pop_unscaled_options(options["rope_scaling"])
    if model_type == "gpt_neox":
        for usual, own in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
            if usual in options:
                options[own] = options.pop(usual)
    return options


def _pop_unscaled_options(rope: Options) -> Options:
    """Inside `rope`, these would take precedence over the top-level options, and so over an override."""
    return {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}


def _with_original_length_in_rope(options: Options) -> Options:
    """PyTorch's models prefer a top-level length to the one in `rope_scaling`, except for those of Gemma 3."""
    length, rope = options.get(_ORIGINAL_LENGTH), options.get("rope_scaling")
    if length is None or not isinstance(rope, dict) or options["model_type"] == "gemma3_text":
        return options
    if rope.get("rope_type", rope.get("type")) not in ("llama3", "yarn"):
        return options
    return options | {"rope_scaling": rope | {_ORIGINAL_LENGTH: length}}


def config_options(config: Config) -> Options:
    """The contents of `config.json`."""
    return _with_version_4_rope(json.loads(config.to_json_string()), config.model_type)


def without_training_options(config: DecoderConfig) -> DecoderConfig:
    """Two configs that are equal after this give the same logits from the same weights."""
    layers = tuple(replace(layer, attention=replace(layer.attention, dropout=0)) for layer in config.layers)
    without_dropout = replace(config, layers=layers, embedding_dropout=0, residual_dropout=0, activation_dropout=0)
    return replace(without_dropout, padding_id=None, init_std=0, residual_init_std=None)


def write_config(folder: Path, config: Config, dtype: str = "float32") -> None:
    ours = {"architectures": [family_of(config.model_type).architecture], "dtype": dtype, WRITTEN_BY_US: True}
    write_json(folder / CONFIG, dict(sorted((config_options(config) | ours).items())))
