"""How a run trains, evaluates, saves and reports."""

import dataclasses
import re
from dataclasses import dataclass

from flax_clm.arguments.fields import Arguments, flag
from flax_clm.arguments.model import ModelArguments
from flax_clm.errors import ArgumentError


@dataclass(kw_only=True)
class TrainingArguments(Arguments):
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
