"""From any checkpoint or model to a folder that transformers 4 and 5 load. No weight touches a device."""

import dataclasses
import logging
import os
from pathlib import Path

from flax_clm.checkpoint import Checkpoint
from flax_clm.errors import ArgumentError, CheckpointError
from flax_clm.formats.weights import MAX_SHARD_BYTES, is_weights_file
from flax_clm.pretrained import old_flax
from flax_clm.pretrained.config import CONFIG
from flax_clm.pretrained.location import STATE, Location
from flax_clm.pretrained.model import PretrainedModel, open_pretrained, refuse_checkpoint, save_pretrained
from flax_clm.pretrained.tokenizer import TokenizerFiles, tokenizer_for

logger = logging.getLogger(__name__)


def open_source(
    source: Location, config_overrides: str | None, tokenizer_name: str | None, trust_remote_code: bool
) -> tuple[PretrainedModel, Checkpoint | None]:
    """The model, not yet read, and its checkpoint if it is one. Damage to any file but the optimizer's is an error."""
    checkpoint = None
    if source.local_path and (source.local_path / STATE).is_file():
        checkpoint = Checkpoint.read(source.local_path)
        checkpoint.verify(optimizer=False)
    model = open_pretrained(source, config_overrides)
    is_saved_by_us = not tokenizer_name and old_flax.is_ours(source)
    tokenizer = TokenizerFiles.find(source.local_path) if source.local_path and is_saved_by_us else None
    tokenizer = tokenizer or tokenizer_for(model.config, source, tokenizer_name, trust_remote_code)
    if tokenizer is None:
        logger.warning("%s has no tokenizer, so the result has none. Name one with --tokenizer_name.", source)
    return dataclasses.replace(model, tokenizer=tokenizer), checkpoint


def export_model(
    source: str | os.PathLike,
    directory: str | os.PathLike,
    *,
    dtype: str = "float32",
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
    config_overrides: str | None = None,
    tokenizer_name: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    cache_dir: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write safetensors in `dtype`, the config, the generation config and the tokenizer."""
    location, folder = Location(os.fspath(source), token, cache_dir, revision), Path(directory).expanduser()
    refuse_checkpoint(folder)
    if location.local_path and location.local_path.resolve() == folder.resolve():
        raise ArgumentError(f"{folder} is the model being exported. Name another folder to write to.")
    if not overwrite and any(is_weights_file(path.name) or path.name == CONFIG for path in folder.glob("*")):
        raise CheckpointError(f"{folder} holds a model already. Pass --overwrite_output_dir, or name another folder.")
    model, _ = open_source(location, config_overrides, tokenizer_name, trust_remote_code)
    save_pretrained(model, folder, dtype=dtype, max_shard_bytes=max_shard_bytes, with_msgpack=False)
    logger.info("Exported %s to %s", model, folder)
