"""All that a run reads: the model, where its weights are, LoRA's plan, the blocks of data and the tasks."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flax_clm.arguments import as_list, as_names
from flax_clm.arguments.resolved import Job, RunArguments
from flax_clm.data.corpus import Corpus
from flax_clm.data.preparation import prepare
from flax_clm.data.sources import Splits, open_sources
from flax_clm.distributed import sharding
from flax_clm.distributed.hardware import hardware_named
from flax_clm.errors import ArgumentError
from flax_clm.evaluation.evaluator import Evaluator
from flax_clm.evaluation.tasks import Task, load_task
from flax_clm.formats.paths import as_path, holds, is_url
from flax_clm.formats.weights import ADAPTER, is_weights_file
from flax_clm.models.conversion import grow_vocabulary
from flax_clm.models.decoder import Decoder, Params
from flax_clm.models.families import Config, decoder_config
from flax_clm.models.fresh import param_shapes
from flax_clm.models.lora import Base, Lora
from flax_clm.pretrained.adapter import ADAPTER_FOLDER, Adapter, base_of, local_base, peft_obstacle, read_adapter
from flax_clm.pretrained.config import config_options, parse_overrides, read_generation_config
from flax_clm.pretrained.files import refuse_overwriting
from flax_clm.pretrained.generation import data_target, stopping_as_taught
from flax_clm.pretrained.location import Location
from flax_clm.pretrained.model import PretrainedModel, open_params
from flax_clm.pretrained.trained_rows import needed_tokens, with_trained_rows
from flax_clm.run.kernels import switched_off_by
from flax_clm.run.model_choice import Earlier, choose_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """What every host has."""

    args: RunArguments
    model: PretrainedModel  # with the weights' shapes in place of the weights
    train: Corpus | None
    validation: Corpus | None
    tasks: list[Task]
    lora: Lora | None

    def evaluator(self, parallelism: sharding.Parallelism) -> Evaluator:
        has_chats = any(corpus.has_chats for corpus in (self.train, self.validation) if corpus)
        return Evaluator(self.model, self.validation, self.tasks, has_chats, self.args.training, parallelism)

    def model_with(self, params: Params, frozen: Params | None) -> PretrainedModel:
        """The model with these trained weights. Adapters aren't merged, since that would copy the `frozen` ones."""
        if self.lora is None or frozen is None:
            return dataclasses.replace(self.model, params=params)
        return dataclasses.replace(
            self.model, params=self.lora.attach(frozen, params), adapter=Adapter(self.lora, params)
        )


@dataclass(frozen=True)
class LeadersInputs(Inputs):
    """Only the leader reads weights and writes files, so only it has the rest."""

    weights: Location | None
    open_params: Callable[[], Params | None]  # the weights to start from, not yet read; None for fresh ones
    tokenizer_recipe: list[Any] | None
    sources: list[Splits]
    reads: list[Path]  # every local file and folder that the flags name, or that a LoRA run behind them needs

    def with_finished_model(self, folder: Location) -> "LeadersInputs":
        """The inputs of a run that is over, whose weights are its finished model's, with any adapters merged."""
        config = self.model.config
        model = dataclasses.replace(self.model, adapter=read_adapter(folder, self.model.decoder.config, ADAPTER_FOLDER))
        open_weights = functools.partial(open_params, folder, config, config_options(config))
        return dataclasses.replace(self, model=model, weights=folder, lora=None, open_params=open_weights)


def load_inputs(args: RunArguments, earlier: Earlier) -> LeadersInputs:
    """Quick checks come before slow work."""
    args.warn_of_idle_flags()
    sources = open_sources(args.data, args.model)
    _check_sources(args, sources)
    choice = choose_model(args, sources, earlier)
    config, overrides = choice.config, parse_overrides(args.model.config_overrides)
    is_adapted = bool(args.model.lora_rank and args.training.do_train)
    weights = choice.weights if is_adapted else choice.checkpoint or choice.weights

    @functools.cache
    def open_weights() -> Any:
        if weights is None or args.job is Job.DRY_RUN:
            return None
        if weights is choice.checkpoint or config is choice.stored_config:
            return open_params(weights, config, overrides)
        return grow_vocabulary(open_params(weights, choice.stored_config, overrides), config.vocab_size)

    # Weights that don't fit are refused before the data is tokenised. A resumed run doesn't even download them.
    checkpoint = earlier.named or earlier.newest
    if is_adapted or checkpoint is None or checkpoint.is_predecessors:
        open_weights()
    generation_config = read_generation_config(weights, choice.options, config) if weights else None
    model = model_of(args, config, choice.tokenizer, generation_config)
    bases = list(filter(None, map(local_base, filter(None, (choice.weights, choice.checkpoint)))))
    if args.job is Job.TRAIN:
        role = "the frozen model of the LoRA run that this one starts from"
        for base in bases:
            refuse_overwriting(as_path(args.training.output_dir), base, role)
    lora = lora_of(args, model, weights if args.job is Job.TRAIN else None) if is_adapted else None
    tasks = [load_task(name, file, model, args.model) for name, file in args.training.tasks.items()]

    train, validation = make_blocks(args, sources, model)
    if lora and train:
        added = range(choice.stored_config.vocab_size, config.vocab_size)
        had_no_rows = not added and (earlier.setting("lora") or {}).get("rows") == 0
        lora = with_trained_rows(
            lora, needed_tokens(model.tokenizer, train).union(added), choice.checkpoint, had_no_rows
        )
        if open_weights():
            lora = lora.starting_from(open_weights())
    if train:
        model = stopping_as_taught(model, train)
    for_all = (args, model, train, validation, tasks, lora)
    return LeadersInputs(
        *for_all, weights, open_weights, choice.tokenizer_recipe, sources, _reads(args, sources, bases)
    )


def _check_sources(args: RunArguments, sources: list[Splits]) -> None:
    training = args.training
    for name, _, train, validation in sources:
        if args.job is Job.TRAIN and train is None:
            where = f" in the mixture's {name}" if name else ""
            raise ArgumentError(
                f"There is no training data{where}. Pass --train_file, or a --dataset_name with a train split."
            )
        if args.job is Job.EVALUATE and not (train or validation or training.eval_tasks or training.sample_prompts):
            raise ArgumentError(
                "There is no data to evaluate on. Pass --validation_file, --train_file or --dataset_name."
            )
    if args.is_streamed and training.do_train and training.max_steps <= 0:
        raise ArgumentError("--streaming needs --max_steps, since a stream's length isn't known beforehand.")


def model_of(
    args: RunArguments, config: Config, tokenizer: Any = None, generation_config: Any = None
) -> PretrainedModel:
    training = args.training
    hardware = hardware_named(training.hardware) if training.hardware else sharding.local_hardware()
    dtype = np.dtype(hardware.compute_dtype(args.dtype))
    decoder = Decoder(
        decoder_config(config), dtype, training.gradient_checkpointing, hardware, switched_off_by(training)
    )
    return PretrainedModel(config, decoder, param_shapes(decoder.config), tokenizer, generation_config)


def lora_of(args: RunArguments, model: PretrainedModel, frozen: Location | None) -> Lora:
    """A dry run has no `frozen` weights, and needs only the adapters' shapes."""
    targets = as_names(args.model.lora_target_modules)
    lora = Lora.create(
        model.decoder.config, args.model.lora_rank or 0, args.model.lora_alpha, targets, Base("", None, "")
    )
    if frozen is None:
        return lora
    if frozen.path and holds(as_path(args.training.output_dir), frozen.path):
        raise ArgumentError(
            "A LoRA run's checkpoints need the frozen model as it is. Use an --output_dir apart from it."
        )
    if frozen.path and (frozen.path / ADAPTER).exists():
        raise ArgumentError(
            f"{frozen} holds only adapters. Merge them with flax-clm export, and start from the result."
        )
    if obstacle := peft_obstacle(model.config, frozen):
        logger.info("The finished model will have no %s, since %s", ADAPTER_FOLDER, obstacle)
    return dataclasses.replace(lora, base=base_of(frozen), peft_obstacle=obstacle)


def make_blocks(
    args: RunArguments, sources: list[Splits], model: PretrainedModel
) -> tuple[Corpus | None, Corpus | None]:
    """The training and the validation data."""
    training, target = args.training, data_target(model.config, model.tokenizer, args.model.cache_root)
    return prepare(
        sources, target, do_train=training.do_train, do_eval=training.do_eval, drop_last=training.dataloader_drop_last
    )


def _reads(args: RunArguments, sources: list[Splits], bases: list[Path]) -> list[Path]:
    model, training = args.model, args.training
    models = [model.model_name_or_path, training.resume_from_checkpoint, *map(str, bases)]
    names = [*models, model.config_name, model.tokenizer_name, model.chat_template, *training.tasks.values()]
    for _, _, options in args.data.sources():
        names += [*as_list(options.train_file), *as_list(options.validation_file), options.dataset_name]

    # Of all that a folder or a glob stands for, only what lies in the output folder could come to harm.
    def absolute(name: object) -> str:
        return str(name) if is_url(name) else os.path.abspath(as_path(name))

    output = absolute(training.output_dir)
    for each in sources:
        for source in filter(None, (each.train, each.validation)):
            names += [file.name for file in source.files if absolute(file.name).startswith(output)]
    weights = [path for name in filter(None, models) for path in as_path(name).glob("*") if is_weights_file(path.name)]
    return [path for path in map(as_path, filter(None, names)) if path.exists()] + weights
