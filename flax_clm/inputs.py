"""What the flags name: the model's config, its tokenizer, where its weights are, and the blocks of data."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax_clm import parallel
from flax_clm.arguments import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.checkpoint import Checkpoint
from flax_clm.data.blocks import BlockMaker, Blocks, check_fits
from flax_clm.data.bpe import train_tokenizer
from flax_clm.data.sources import Source, TextSource, open_sources
from flax_clm.errors import ArgumentError
from flax_clm.formats.paths import as_path
from flax_clm.formats.weights import is_weights_file
from flax_clm.models.conversion import grow_vocabulary
from flax_clm.models.decoder import Decoder, Params, param_shapes
from flax_clm.models.families import Config, decoder_config
from flax_clm.pretrained.config import Options, build_config, parse_overrides, read_options
from flax_clm.pretrained.location import Location
from flax_clm.pretrained.model import PretrainedModel, open_params, read_generation_config
from flax_clm.pretrained.tokenizer import (
    as_reloaded,
    check_vocabulary,
    load_tokenizer,
    require_tokenizer,
    vocabulary_size,
)

logger = logging.getLogger(__name__)

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Inputs:
    model: PretrainedModel  # with the weights' shapes in place of the weights
    weights: Location | None
    train: Blocks | None
    validation: Blocks | None
    tokenizer_recipe: list[Any] | None  # the size and text that a new tokenizer was trained with
    reads: list[Path]  # every local file and folder that the flags name
    open_params: Callable[[], Params]  # the weights to start from, not yet read

    def stored_params(self) -> Params | None:
        return self.open_params() if self.weights else None


def load_inputs(
    model_args: ModelArguments,
    data_args: DataTrainingArguments,
    args: TrainingArguments,
    *,
    named: Checkpoint | None,
    newest: Checkpoint | None,
) -> Inputs:
    """Quick checks come before slow work. `named` is --resume_from_checkpoint, `newest` the output folder's own."""

    def locate(name: str | None) -> Location | None:
        revision = model_args.model_revision if name == model_args.model_name_or_path else None
        return Location(name, model_args.token, model_args.cache_dir, revision) if name else None

    _warn_of_idle_flags(data_args, args)
    args.dtype_name(model_args)  # refuses flags that contradict each other
    train, validation = open_sources(data_args, model_args)
    if args.do_train and train is None:
        raise ArgumentError("There is no training data. Pass --train_file, or a --dataset_name with a train split.")
    if train is None and validation is None:
        raise ArgumentError("There is no data to evaluate on. Pass --validation_file, --train_file or --dataset_name.")

    weights, checkpoint = locate(model_args.model_name_or_path), locate(str(named.path) if named else None)
    described = locate(model_args.config_name) or weights or (None if model_args.model_type else checkpoint)
    options, overrides = _options(model_args, described), parse_overrides(model_args.config_overrides)
    untuned = decoder_config(build_config(options, overrides))
    check_fits(data_args.block_size, untuned.max_positions, f"--block_size {data_args.block_size}")

    recipe = None
    if size := model_args.tokenizer_vocab_size:
        recipe = [size, train.checksum() if isinstance(train, TextSource) else None]
        tokenizer = _new_tokenizer(recipe, train, named, newest)
    else:
        tokenizer = _given_tokenizer(
            model_args,
            locate(model_args.tokenizer_name),
            [checkpoint if named and named.run else None, weights, described, checkpoint],
        )
    if tokenizer is not None and (recipe or described is None):
        fitted = {name: getattr(tokenizer, name) for name in _SPECIAL_IDS} | {"vocab_size": vocabulary_size(tokenizer)}
        options |= fitted
    config = stored_config = build_config(options, overrides)
    source = checkpoint or weights
    if tokenizer is not None:
        if model_args.tokenizer_name or recipe:
            tokenizer = as_reloaded(tokenizer, config)
        if model_args.resize_token_embeddings and vocabulary_size(tokenizer) > config.vocab_size:
            config = build_config(options, overrides | {"vocab_size": vocabulary_size(tokenizer)})
            logger.info("Growing the vocabulary from %d to %d tokens", stored_config.vocab_size, config.vocab_size)
        check_vocabulary(tokenizer, config, "Use the model's own tokenizer, or pass --resize_token_embeddings.")

    @functools.cache
    def open_weights() -> Params:
        assert source is not None
        params = open_params(source, config if checkpoint else stored_config, overrides)
        return params if checkpoint or config is stored_config else grow_vocabulary(params, config.vocab_size)

    # Weights that don't fit are refused before the data is tokenised. A resumed run doesn't even download them.
    if source and not args.dry_run and (named.is_predecessors if named else newest is None):
        open_weights()
    model = model_of(config, tokenizer, read_generation_config(source) if source else None, model_args, args)
    blocks = make_blocks((train, validation), model, model_args, data_args, args)
    return Inputs(model, source, *blocks, recipe, _reads(model_args, data_args, args), open_weights)


def model_of(
    config: Config, tokenizer: Any, generation_config: Any, model_args: ModelArguments, args: TrainingArguments
) -> PretrainedModel:
    hardware = parallel.local_hardware()._replace(deterministic=args.deterministic)
    dtype = parallel.resolve_dtype(args.dtype_name(model_args))
    decoder = Decoder(decoder_config(config), dtype, args.gradient_checkpointing, hardware)
    return PretrainedModel(config, decoder, param_shapes(decoder.config), tokenizer, generation_config)


def make_blocks(
    sources: tuple[Source | None, Source | None],
    model: PretrainedModel,
    model_args: ModelArguments,
    data_args: DataTrainingArguments,
    args: TrainingArguments,
) -> tuple[Blocks | None, Blocks | None]:
    config = model.decoder.config
    maker = BlockMaker(data_args, model.tokenizer, config.vocab_size, config.max_positions, model_args.cache_root)
    return maker.make(*sources, do_train=args.do_train, do_eval=args.do_eval, drop_last=args.dataloader_drop_last)


def _warn_of_idle_flags(data_args: DataTrainingArguments, args: TrainingArguments) -> None:
    """Not refused: old recipes keep such flags, and switch only the one that they depend on."""
    needs = dict.fromkeys(("eval_steps", "validation_file", "max_eval_samples"), "do_eval")
    needs |= dict.fromkeys(("hub_model_id", "hub_revision", "hub_token"), "push_to_hub")
    for name, switch in needs.items():
        if (vars(data_args) | vars(args))[name] and not getattr(args, switch):
            logger.warning("--%s does nothing without --%s.", name, switch)


def _options(model_args: ModelArguments, described: Location | None) -> Options:
    if described is None:
        if not model_args.model_type:
            raise ArgumentError(
                "There is no model. Pass --model_name_or_path, or --model_type or --config_name for a new one."
            )
        return {"model_type": model_args.model_type}
    options = read_options(described)
    if model_args.model_type and options.setdefault("model_type", model_args.model_type) != model_args.model_type:
        raise ArgumentError(
            f"--model_type is {model_args.model_type}, but {described} is {options['model_type']}. Drop one."
        )
    return options


def _new_tokenizer(recipe: list[Any], train: Source | None, named: Checkpoint | None, newest: Checkpoint | None) -> Any:
    """Trained only once in a run. A named checkpoint keeps its own even on other text: its weights know no other."""
    if named and (named.run.get("tokenizer_recipe") or [None])[0] == recipe[0]:
        return load_tokenizer(Location(str(named.path)))
    if (
        not named
        and newest
        and newest.run["tokenizer_recipe"] == recipe
        and not newest.damage(lambda name: "tokenizer" in name)
    ):
        return load_tokenizer(Location(str(newest.path)))
    return train_tokenizer(train, recipe[0])


def _given_tokenizer(model_args: ModelArguments, named: Location | None, fallbacks: list[Location | None]) -> Any:
    """None is fine for data that is token ids already."""
    if named:
        tokenizer = require_tokenizer(named, model_args.trust_remote_code)
    else:
        loaded = (load_tokenizer(each, model_args.trust_remote_code) for each in fallbacks if each)
        tokenizer = next((each for each in loaded if each is not None), None)
    if tokenizer is not None and tokenizer.is_fast and not model_args.use_fast_tokenizer:
        raise ArgumentError(
            "--no_use_fast_tokenizer: transformers 5 has no slow form of this tokenizer. Drop the flag."
        )
    return tokenizer


def _reads(model_args: ModelArguments, data_args: DataTrainingArguments, args: TrainingArguments) -> list[Path]:
    models = [model_args.model_name_or_path, args.resume_from_checkpoint]
    names = [*models, model_args.config_name, model_args.tokenizer_name]
    names += [data_args.train_file, data_args.validation_file, data_args.dataset_name]
    weights = [path for name in models if name for path in as_path(name).glob("*") if is_weights_file(path.name)]
    return [path for name in names if name and (path := as_path(name)).exists()] + weights
