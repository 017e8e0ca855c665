"""From any checkpoint or model to a folder that transformers 4 and 5 load. No weight touches a device."""

import dataclasses
import logging
import os

from flax_clm.checkpoint import Checkpoint
from flax_clm.errors import ArgumentError, CheckpointError
from flax_clm.formats.paths import as_path
from flax_clm.formats.weights import MAX_SHARD_BYTES, is_weights_file
from flax_clm.pretrained import old_flax
from flax_clm.pretrained.adapter import ADAPTER_FILES, ADAPTER_FOLDER, read_adapter
from flax_clm.pretrained.config import CONFIG
from flax_clm.pretrained.location import STATE, Location
from flax_clm.pretrained.model import PretrainedModel, open_pretrained, refuse_checkpoint, save_pretrained
from flax_clm.pretrained.tokenizer import TokenizerFiles, is_tokenizer_file, tokenizer_for
from flax_clm.reporting.card import copy_card, users_card
from flax_clm.reporting.records import is_report_file

logger = logging.getLogger(__name__)


def open_source(
    source: Location, config_overrides: str | None, tokenizer_name: str | None, trust_remote_code: bool
) -> tuple[PretrainedModel, Checkpoint | None]:
    """The model, not yet read, and its checkpoint if it is one. Damage to any file but the optimizer's is an error."""
    checkpoint = None
    if source.path and (source.path / STATE).is_file():
        checkpoint = Checkpoint.read(source.path)
        checkpoint.verify(optimizer=False)
    model = open_pretrained(source, config_overrides)
    is_saved_by_us = not tokenizer_name and old_flax.is_ours(source)
    tokenizer = TokenizerFiles.find(source.path) if source.path and is_saved_by_us else None
    tokenizer = tokenizer or tokenizer_for(model.config, source, tokenizer_name, trust_remote_code)
    if tokenizer is None:
        logger.warning("%s has no tokenizer, so the result has none. Name one with --tokenizer_name.", source)
    has_adapter = checkpoint or old_flax.is_ours(source)
    adapter = read_adapter(source, model.decoder.config, "" if checkpoint else ADAPTER_FOLDER) if has_adapter else None
    return dataclasses.replace(model, tokenizer=tokenizer, adapter=adapter), checkpoint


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
    location, folder = Location(str(source), token, cache_dir, revision), as_path(directory)
    refuse_checkpoint(folder)
    if location.path and location.path.resolve() == folder.resolve():
        raise ArgumentError(f"{folder} is the model being exported. Name another folder to write to.")
    if not overwrite and any(is_weights_file(path.name) or path.name == CONFIG for path in folder.glob("*")):
        raise CheckpointError(f"{folder} holds a model already. Pass --overwrite_output_dir, or name another folder.")
    if any(is_report_file(path.name) for path in folder.glob("*")):
        raise CheckpointError(
            f"{folder} holds a training run, whose records would then describe another model. Use another folder."
        )
    model, _ = open_source(location, config_overrides, tokenizer_name, trust_remote_code)
    replaces_a_model = (folder / CONFIG).exists()
    written = save_pretrained(model, folder, dtype=dtype, max_shard_bytes=max_shard_bytes, with_msgpack=False)
    for path in list(folder.glob("*")) if replaces_a_model else []:
        if (is_weights_file(path.name) or is_tokenizer_file(path.name)) and path.name not in written:
            path.unlink()
    for name in set(ADAPTER_FILES) - set(written) if replaces_a_model else []:
        (folder / name).unlink(missing_ok=True)
    if not users_card(folder):
        copy_card(location.path, folder)
    logger.info("Exported %s to %s", source, folder)
