"""Every setting of a run. The command line's flags are these classes' fields, and each is checked once, here."""

from flax_clm.arguments.data import DataTrainingArguments
from flax_clm.arguments.fields import as_list, as_names, flag_fields
from flax_clm.arguments.model import DTYPES, ModelArguments
from flax_clm.arguments.training import TrainingArguments

__all__ = ["DTYPES", "FLAGS", "DataTrainingArguments", "ModelArguments", "TrainingArguments", "as_list", "as_names"]

_CLASSES = (ModelArguments, DataTrainingArguments, TrainingArguments)
FLAGS = {field.name: field for each in _CLASSES for field in flag_fields(each)}
