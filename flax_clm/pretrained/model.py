"""A whole model: loading one from a folder or the Hub, and saving one that transformers can load."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_clm import parallel
from flax_clm.formats.files import make_durable, read_json, write_json
from flax_clm.formats.weights import WeightFiles, is_weights_file, write_msgpack, write_safetensors
from flax_clm.models.config import DecoderConfig
from flax_clm.models.conversion import from_tensors, to_tensors
from flax_clm.models.decoder import Decoder, Params
from flax_clm.models.families import Config, decoder_config
from flax_clm.pretrained.config import build_config, parse_overrides, read_options, write_config
from flax_clm.pretrained.location import Location
from flax_clm.pretrained.tokenizer import load_tokenizer, write_tokenizer

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, repr=False)
class PretrainedModel:
    """Calling it on [rows, tokens] ids gives logits."""

    config: Config
    decoder: Decoder
    params: Params
    tokenizer: Any | None = None
    generation_config: dict[str, Any] | None = None

    def __call__(self, input_ids: Any) -> jax.Array:
        ids = np.asarray(input_ids)
        if ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise ValueError(f"Token ids must lie between 0 and {self.config.vocab_size - 1}.")
        return _logits(self.decoder, self.params, ids)

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def __repr__(self) -> str:
        return f"PretrainedModel({self.config.model_type}, {self.parameter_count:,} parameters)"


_logits = jax.jit(lambda decoder, params, ids: decoder.apply({"params": params}, ids), static_argnums=0)


def load_pretrained(
    name_or_path: str | os.PathLike,
    *,
    dtype: str = "auto",
    config_overrides: str | None = None,
    token: str | None = None,
    cache_dir: str | None = None,
    trust_remote_code: bool = False,
) -> PretrainedModel:
    """The model in a Hub repository, a folder or a checkpoint. Its weights are float32; it computes in `dtype`."""
    location = Location(os.fspath(name_or_path), token, cache_dir)
    config = build_config(read_options(location), parse_overrides(config_overrides))
    decoder = Decoder(decoder_config(config), parallel.resolve_dtype(dtype))
    params = load_params(location.weights(), decoder.config, location)
    tokenizer = load_tokenizer(location, trust_remote_code)
    return PretrainedModel(config, decoder, params, tokenizer, read_generation_config(location))


def load_params(files: WeightFiles, config: DecoderConfig, origin: object) -> Params:
    return from_tensors(files.open(), config, files.style, origin)


def read_generation_config(location: Location) -> dict[str, Any] | None:
    path = location.file(GENERATION_CONFIG)
    return read_json(path) if path else None


def save_pretrained(model: PretrainedModel, directory: str | os.PathLike) -> list[str]:
    """Write the weights as safetensors and as Flax msgpack, with the config and tokenizer. Returns the files' names."""
    folder = Path(directory)
    with _staging(folder) as draft:
        write_safetensors(draft, to_tensors(model.params, model.decoder.config, "torch"))
        write_flax_model(draft, model)
        return sorted(path.name for path in draft.iterdir())


def write_flax_model(folder: Path, model: PretrainedModel) -> None:
    write_msgpack(folder, to_tensors(model.params, model.decoder.config, "flax"))
    write_config(folder, model.config)
    ids = {name: getattr(model.config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write_json(folder / GENERATION_CONFIG, model.generation_config or {k: v for k, v in ids.items() if v is not None})
    if model.tokenizer is not None:
        write_tokenizer(folder, model.tokenizer)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A folder to write in, whose files replace those in `folder` only once all of them are whole."""
    draft = folder / ".flax_clm-draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        written = sorted(draft.iterdir())
        for path in written:
            if path.is_file():
                path.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
                make_durable(path)
        for path in written:
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
        # Older weights, sharded another way, would be loaded in place of these.
        for path in list(folder.iterdir()):
            if is_weights_file(path.name) and draft / path.name not in written:
                path.unlink()
        make_durable(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
