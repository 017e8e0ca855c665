"""The settings that a checkpoint stores, and how each flag is compared with them."""

import dataclasses
import json

import pytest

from flax_clm import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.command_line import parse_training_flags
from flax_clm.arguments.fields import Compared
from flax_clm.arguments.resolved import Job, resolve
from flax_clm.run.extensions import Extensions
from flax_clm.run.inputs import load_inputs
from flax_clm.run.model_choice import Earlier
from flax_clm.run.settings import identity_of

# Part of format 2. A key may be added, for a flag whose default is what earlier runs did. None may be renamed.
KEYS = {
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "optim"),
    *("muon_learning_rate", "muon_weight_decay"),
    *("warmup_steps", "warmup_ratio", "lr_scheduler_type", "final_lr_ratio", "lr_decay_steps", "reduce_loss"),
    *("batch_size", "batch_size_rampup_steps", "rampup_micro_batches", "max_steps", "num_train_epochs"),
    *("seed", "shuffle", "dataloader_drop_last", "block_size", "dtype", "compute_dtype", "lora"),
    *("data", "mixture_shares", "tokenizer", "starting_weights"),
}


@pytest.fixture
def identity(flags):
    args = resolve(Job.TRAIN, *parse_training_flags(list(map(str, flags))))
    return identity_of(load_inputs(args, Earlier.named_by(args)), Extensions(), None)


def test_every_flag_is_classed():
    fields = [
        field
        for each in (ModelArguments, DataTrainingArguments, TrainingArguments)
        for field in dataclasses.fields(each)
    ]
    unclassed = [field.name for field in fields if not isinstance(field.metadata.get("compared"), Compared)]
    assert unclassed == ["train_dataset", "eval_dataset"]  # these are no flags, and count through the data


def test_the_keys_are_those_of_the_format(identity):
    assert identity.notes()["settings"].keys() == KEYS


def test_a_missing_or_unknown_key_is_a_difference(identity):
    notes = json.loads(json.dumps(identity.notes()))
    assert identity.changed_settings(notes) == {}
    for key in ("batch_size", "learning_rate", "data"):
        renamed = {("other" if name == key else name): value for name, value in notes["settings"].items()}
        assert identity.changed_settings(notes | {"settings": renamed}).keys() == {key, "other"}
