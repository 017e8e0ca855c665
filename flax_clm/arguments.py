"""Every setting of a run. The command line's flags are these fields, and each is checked once, here."""

import contextlib
import dataclasses
import json
import math
import os
import re
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax_clm.errors import ArgumentError

DTYPES = ("auto", "float32", "bfloat16", "float16")


def flag(default: Any, help: str, **rules: Any) -> Any:
    """A field. `rules` may hold `at_least`, `below`, `choices`, and `secret` for what is never shown or saved."""
    return dataclasses.field(default=default, repr=not rules.get("secret"), metadata={"help": help, **rules})


def value_type(field: dataclasses.Field) -> Any:
    return (typing.get_args(field.type) or [field.type])[0]


def _typed(field: dataclasses.Field, value: Any) -> Any:
    """`value` as the field's own type, from a path, a NumPy scalar or 2.0 for 2."""
    kind = value_type(field)
    if field.name == "config_overrides" and isinstance(value, dict):
        return overrides_text(value)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if kind is not str and not isinstance(value, str) and (kind is float or kind(value) == value):
            return kind(value)
    raise ArgumentError(f"--{field.name} must be of type {kind.__name__}, not {type(value).__name__}.")


def overrides_text(overrides: dict[str, Any]) -> str:
    return ",".join(f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in overrides.items())


class _Arguments:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if getattr(self, field.name) is None and field.default is None:
                continue
            value, rules = _typed(field, getattr(self, field.name)), field.metadata
            setattr(self, field.name, value)
            if isinstance(value, float) and not math.isfinite(value):
                raise ArgumentError(f"--{field.name} must be a finite number, not {value}.")
            if "at_least" in rules and value < rules["at_least"]:
                raise ArgumentError(f"--{field.name} must be at least {rules['at_least']}, not {value}.")
            if "below" in rules and value >= rules["below"]:
                raise ArgumentError(f"--{field.name} must be below {rules['below']}, not {value}.")
            if "choices" in rules and value not in rules["choices"]:
                raise ArgumentError(f"--{field.name} must be one of {', '.join(rules['choices'])}, not {value!r}.")

    def public(self) -> dict[str, Any]:
        """The values that may be written to a file."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if not field.metadata.get("secret")}


@dataclass(kw_only=True)
class ModelArguments(_Arguments):
    """Model and tokenizer"""

    model_name_or_path: str | None = flag(None, "Hub name or folder of the weights to start from.")
    model_revision: str | None = flag(None, "Branch, tag or commit of that Hub repository.")
    model_type: str | None = flag(None, "Family of a model to train from scratch, such as gpt2, gpt_neo or llama.")
    config_name: str | None = flag(None, "Hub name, folder or file of the config, if not the model's own.")
    config_overrides: str | None = flag(None, "Changes to the config, as in n_layer=4,attn_pdrop=0.")
    tokenizer_name: str | None = flag(None, "Hub name or folder of the tokenizer, if not the model's own.")
    tokenizer_vocab_size: int | None = flag(
        None, "Train a byte-level BPE tokenizer of this size on the training text.", at_least=257
    )
    resize_token_embeddings: bool = flag(False, "Grow the model's vocabulary to fit a tokenizer with added tokens.")
    use_fast_tokenizer: bool = flag(True, "Use the tokenizer's Rust form. Few have another in transformers 5.")
    cache_dir: str | None = flag(None, "Where downloads, tokenised text and compiled programs are kept.")
    dtype: str = flag(
        "auto",
        "Type of the matrix products; weights stay float32. auto is bfloat16 on a TPU or recent GPU, else float32.",
        choices=DTYPES,
    )
    token: str | None = flag(None, "Hugging Face token for private models and datasets.", secret=True)
    trust_remote_code: bool = flag(False, "Run tokenizer code that comes with a Hub repository.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if "://" in (self.cache_dir or ""):
            raise ArgumentError("--cache_dir must be on this machine's disk.")
        if self.model_revision and not self.model_name_or_path:
            raise ArgumentError("--model_revision needs --model_name_or_path.")
        if self.tokenizer_vocab_size and (self.tokenizer_name or self.model_name_or_path):
            other = "--tokenizer_name" if self.tokenizer_name else "--model_name_or_path"
            raise ArgumentError(f"--tokenizer_vocab_size trains a new tokenizer, but {other} brings one. Drop one.")

    @property
    def cache_root(self) -> Path:
        from huggingface_hub.constants import HF_HOME

        return Path(self.cache_dir or HF_HOME).expanduser() / "flax_clm"


@dataclass(kw_only=True)
class DataTrainingArguments(_Arguments):
    """Data"""

    dataset_name: str | None = flag(None, "Hub name or folder of a dataset.")
    dataset_config_name: str | None = flag(None, "Which of the dataset's configurations to use.")
    train_file: str | None = flag(None, "Training data: .txt, .json, .jsonl, .csv, .tsv, or token ids in .npy.")
    validation_file: str | None = flag(None, "Validation data, in any of the same formats.")
    text_column_name: str | None = flag(None, "Column with the text. By default text, content, or the only one.")
    validation_split_percentage: float = flag(
        5,
        "Share of the training data that --do_eval holds out when there is no validation data.",
        at_least=0,
        below=100,
    )
    block_size: int | None = flag(
        None, "Tokens in a row. By default 1024, or the model's positions if it has fewer.", at_least=2
    )
    max_train_samples: int | None = flag(None, "Train on only the first this many blocks.", at_least=1)
    max_eval_samples: int | None = flag(None, "Evaluate on only the first this many blocks.", at_least=1)
    append_eos: bool = flag(True, "End each document with the tokenizer's end token.")
    keep_linebreaks: bool = flag(True, "Keep the line ends of text files.")
    shuffle: bool = flag(True, "Take the blocks in a new random order each epoch, rather than in file order.")
    overwrite_cache: bool = flag(False, "Tokenise again even if the cache has this data.")
    preprocessing_num_workers: int | None = flag(None, "Threads that tokenise. By default one a core.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_name and self.train_file:
            raise ArgumentError("Pass --dataset_name or --train_file, not both.")
        if self.dataset_config_name and not self.dataset_name:
            raise ArgumentError("--dataset_config_name needs --dataset_name.")


@dataclass(kw_only=True)
class TrainingArguments(_Arguments):
    """Training"""

    output_dir: str = flag(dataclasses.MISSING, "Folder for checkpoints, metrics and the finished model.")
    overwrite_output_dir: bool = flag(False, "Start afresh, unless an unfinished run there has the same settings.")
    resume_from_checkpoint: str | None = flag(None, "Continue from this checkpoint, even with changed settings.")
    do_train: bool = flag(False, "Train.")
    do_eval: bool = flag(False, "Evaluate on the validation data.")
    per_device_train_batch_size: int = flag(8, "Rows that a device takes at once in training.", at_least=1)
    per_device_eval_batch_size: int = flag(8, "Rows that a device takes at once in evaluation.", at_least=1)
    gradient_accumulation_steps: int = flag(1, "Micro-batches in one update.", at_least=1)
    total_train_batch_size: int | None = flag(
        None, "Rows in one update on any number of devices; sets the accumulation.", at_least=1
    )
    fsdp: bool = flag(False, "Shard the weights, gradients and optimizer state over the devices.")
    gradient_checkpointing: bool = flag(False, "Recompute each layer in the backward pass, to save memory.")
    dataloader_drop_last: bool = flag(False, "Drop an incomplete last training block and batch; don't pad them.")
    learning_rate: float = flag(5e-5, "AdamW's rate at the end of the warm-up.", at_least=0)
    weight_decay: float = flag(0.0, "AdamW's decay, which spares biases and norms.", at_least=0)
    adam_beta1: float = flag(0.9, "Decay of AdamW's first moment.", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay of AdamW's second moment.", at_least=0, below=1)
    adam_epsilon: float = flag(1e-8, "Added to AdamW's denominator.", at_least=1e-37)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 for no clipping.", at_least=0)
    num_train_epochs: float = flag(3.0, "Passes over the data; may be a fraction.", at_least=0, below=10**6)
    max_steps: int = flag(
        -1, "Updates to make. If positive, it overrides --num_train_epochs.", at_least=-1, below=2**31
    )
    warmup_steps: int = flag(0, "Updates over which the rate rises from 0.", at_least=0, below=2**31)
    stop_steps: int | None = flag(None, "Save a checkpoint and stop at this step; the schedule stays.", at_least=1)
    logging_steps: int = flag(500, "Updates between records of the training loss.", at_least=1)
    eval_steps: int | None = flag(None, "Updates between evaluations. There is always one at the end.", at_least=1)
    save_steps: int = flag(500, "Updates between checkpoints. There is always one at the end.", at_least=1)
    save_minutes: float = flag(30.0, "Also save after this long without a checkpoint; 0 for never.", at_least=0)
    save_total_limit: int | None = flag(None, "Keep only this many of the newest checkpoints.", at_least=0)
    save_optimizer: bool = flag(True, "Put the optimizer's state in checkpoints, which exact resuming needs.")
    seed: int = flag(42, "Seed of the fresh weights, the order of the data and dropout.", at_least=0, below=2**32)
    bf16: bool = flag(False, "The same as --dtype bfloat16.")
    fp16: bool = flag(False, "The same as --dtype float16.")
    deterministic: bool = flag(False, "Make runs on a GPU bit-identical, as those on a CPU are. It costs speed.")
    dry_run: bool = flag(False, "Compile the step, print its memory and the run's size, and stop.")
    coordinator_address: str | None = flag(
        None, "HOST:PORT of process 0, for several hosts outside TPU pods and Slurm."
    )
    num_processes: int | None = flag(None, "How many processes join that address.", at_least=1)
    process_id: int | None = flag(None, "Which of them this is, from 0.", at_least=0)
    push_to_hub: bool = flag(False, "Push the model to the Hub at each save and at the end.")
    hub_model_id: str | None = flag(None, "The repository to push to. By default the output folder's name.")
    hub_revision: str | None = flag(None, "The branch to push to.")
    hub_token: str | None = flag(
        None, "Token with write access. By default --token, HF_TOKEN or your login.", secret=True
    )
    hub_private_repo: bool = flag(True, "Make a new repository private.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output_dir:
            raise ArgumentError("--output_dir is empty. Name a folder.")
        if self.total_train_batch_size and self.gradient_accumulation_steps > 1:
            raise ArgumentError("--total_train_batch_size sets --gradient_accumulation_steps. Pass only one of them.")
        if len({value is None for value in (self.coordinator_address, self.num_processes, self.process_id)}) > 1:
            raise ArgumentError("Pass --coordinator_address, --num_processes and --process_id together.")
        if self.coordinator_address is not None and not re.fullmatch(r".+:\d{1,5}", self.coordinator_address):
            raise ArgumentError("--coordinator_address must be HOST:PORT.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise ArgumentError("--process_id counts from 0, so it must be below --num_processes.")
        if self.bf16 and self.fp16:
            raise ArgumentError("Pass --bf16 or --fp16, not both.")
        if self.max_steps <= 0 and self.num_train_epochs == 0:
            raise ArgumentError("--num_train_epochs must be above 0, unless --max_steps is.")

    def dtype_name(self, model_args: ModelArguments) -> str:
        """What --dtype, --bf16 and --fp16 ask for together."""
        shorthand = "bfloat16" if self.bf16 else "float16" if self.fp16 else None
        if shorthand and model_args.dtype not in ("auto", shorthand):
            raise ArgumentError(
                f"--{'bf16' if self.bf16 else 'fp16'} contradicts --dtype {model_args.dtype}. Drop one."
            )
        return shorthand or model_args.dtype
