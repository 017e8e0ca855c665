"""The flags of a run, apart from its model and its data."""

import dataclasses
import re
from dataclasses import dataclass

from flax_clm.arguments.fields import BY_RESULT, BY_VALUE, NEVER, Arguments, as_list, as_names, flag
from flax_clm.distributed.hardware import hardware_named
from flax_clm.errors import ArgumentError

SCHEDULES = ("linear", "cosine", "constant", "inverse_sqrt", "warmup_stable_decay")
TRACKERS = ("tensorboard", "wandb")
TASKS = ("hellaswag", "lambada")


@dataclass(kw_only=True, repr=False)
class TrainingArguments(Arguments):
    """How a run trains, evaluates, saves and reports."""

    output_dir: str = flag(
        dataclasses.MISSING, NEVER, "Folder for checkpoints, metrics and the finished model.", heading="The run"
    )
    do_train: bool = flag(False, NEVER, "Train the model.")
    do_eval: bool = flag(False, BY_RESULT, "Evaluate on the validation data.")
    overwrite_output_dir: bool = flag(
        False, NEVER, "Start afresh if the folder has another command's run, which moves to replaced/."
    )
    resume_from_checkpoint: str | None = flag(None, NEVER, "Continue from this checkpoint, even with changed settings.")
    num_train_epochs: float = flag(3.0, BY_RESULT, "Passes over the data; may be a fraction.", at_least=0, below=10**6)
    max_steps: int = flag(
        -1, BY_RESULT, "Updates to make. If positive, it overrides --num_train_epochs.", at_least=-1, below=2**31
    )
    stop_steps: int | None = flag(
        None, NEVER, "Save a checkpoint and stop at this step, without changing the schedule.", at_least=1
    )
    seed: int = flag(
        42, BY_VALUE, "Seed of the fresh weights, the order of the data and dropout.", at_least=0, below=2**32
    )
    dry_run: bool = flag(False, NEVER, "Compile the step, print its memory and the run's size, and stop.")
    hardware: str | None = flag(None, NEVER, "The devices that --dry_run compiles for, such as h100, 8xa100 or v5e-8.")

    per_device_train_batch_size: int = flag(
        8, BY_RESULT, "Rows that a device takes at once in training.", at_least=1, heading="The batch"
    )
    gradient_accumulation_steps: int = flag(1, BY_RESULT, "Micro-batches in one update.", at_least=1)
    total_train_batch_size: int | None = flag(
        None, BY_RESULT, "Rows in one update on any number of devices; sets the accumulation.", at_least=1
    )
    total_train_batch_tokens: int | None = flag(None, BY_RESULT, "Tokens in one update, padding included.", at_least=1)
    batch_size_rampup_steps: int = flag(
        0, BY_VALUE, "Updates over which the number of micro-batches rises to the full one.", at_least=0, below=10**6
    )
    dataloader_drop_last: bool = flag(
        False, BY_VALUE, "Drop an incomplete last training block and batch, which are otherwise padded."
    )
    reduce_loss: str = flag("mean", BY_VALUE, "How an update's token losses are combined.", choices=("mean", "sum"))

    optim: str = flag(
        "adamw",
        BY_RESULT,
        "The optimizer. Muon trains the layers' matrices, and leaves the other weights to AdamW.",
        choices=("adamw", "adafactor", "muon"),
        heading="Optimizer and schedule",
    )
    adafactor: bool = flag(False, BY_RESULT, "The same as --optim adafactor.")
    learning_rate: float = flag(5e-5, BY_VALUE, "The peak learning rate.", at_least=0)
    lr_scheduler_type: str = flag("linear", BY_VALUE, "The schedule after the warm-up.", choices=SCHEDULES)
    warmup_steps: int = flag(0, BY_VALUE, "Updates over which the rate rises from 0.", at_least=0, below=2**31)
    warmup_ratio: float = flag(0.0, BY_VALUE, "The warm-up as a fraction of the run.", at_least=0, at_most=1)
    final_lr_ratio: float = flag(0.0, BY_VALUE, "The last rate as a fraction of the peak.", at_least=0, at_most=1)
    lr_decay_steps: int | None = flag(
        None, BY_VALUE, "Updates over which warmup_stable_decay decays. By default a tenth of the run.", at_least=1
    )
    weight_decay: float = flag(
        0.0, BY_VALUE, "Decoupled weight decay, for all weights but biases and norms.", at_least=0
    )
    adam_beta1: float = flag(0.9, BY_VALUE, "Decay of AdamW's first moment.", at_least=0, below=1)
    adam_beta2: float = flag(0.999, BY_VALUE, "Decay of AdamW's second moment.", at_least=0, below=1)
    adam_epsilon: float = flag(1e-8, BY_VALUE, "Added to AdamW's denominator.", at_least=1e-37)
    muon_learning_rate: float | None = flag(
        None, BY_VALUE, "The peak rate of the matrices that Muon trains. By default --learning_rate.", at_least=0
    )
    muon_weight_decay: float | None = flag(
        None, BY_VALUE, "The weight decay of the matrices that Muon trains. By default --weight_decay.", at_least=0
    )
    max_grad_norm: float = flag(1.0, BY_VALUE, "Clip the gradient to this norm; 0 for no clipping.", at_least=0)

    per_device_eval_batch_size: int = flag(
        8, NEVER, "Rows that a device takes at once in evaluation.", at_least=1, heading="Evaluation"
    )
    eval_steps: int | None = flag(
        None, NEVER, "Updates between evaluations; by default an epoch. There is always one at the end.", at_least=1
    )
    eval_on_start: bool = flag(False, NEVER, "Evaluate before the first step too.")
    eval_tasks: str | list[str] | None = flag(None, NEVER, "Tasks to run: hellaswag or lambada, or NAME=FILE.")
    sample_prompts: str | list[str] | None = flag(None, NEVER, "Prompts to continue, greedily, at each evaluation.")
    sample_max_new_tokens: int = flag(64, NEVER, "The most new tokens for each prompt.", at_least=1, below=10**6)
    load_best_model_at_end: bool = flag(False, NEVER, "Finish with the weights that had the lowest eval_loss.")
    early_stopping_patience: int | None = flag(
        None, NEVER, "Finish after this many evaluations in a row without a lower eval_loss.", at_least=1
    )

    save_strategy: str = flag(
        "steps", NEVER, "When to save checkpoints.", choices=("steps", "epoch", "no"), heading="Checkpoints"
    )
    save_steps: int = flag(500, NEVER, "Updates between checkpoints. There is always one at the end.", at_least=1)
    save_minutes: float = flag(30.0, NEVER, "Also save after this long without a checkpoint; 0 for never.", at_least=0)
    save_total_limit: int | None = flag(None, NEVER, "Keep only this many of the newest checkpoints.", at_least=0)
    save_optimizer: bool = flag(True, NEVER, "Put the optimizer's state in checkpoints, which exact resuming needs.")
    clean_checkpoints_at_end: bool = flag(False, NEVER, "Delete the checkpoints once the finished model is written.")

    logging_steps: int | None = flag(
        None,
        NEVER,
        "Updates between records of the training loss. By default a fiftieth of the run, and at most 500.",
        at_least=1,
        heading="Reports",
    )
    report_to: str | list[str] = flag(
        "tensorboard", NEVER, "The trackers: tensorboard, wandb, both or none. metrics.jsonl is always written."
    )
    run_name: str | None = flag(None, NEVER, "The run's name in the trackers. By default the output folder's.")
    add_seed_and_date_to_run_name: bool = flag(False, NEVER, "Add the seed and the starting time to that name.")
    peak_tflops: float | None = flag(
        None,
        NEVER,
        "The peak TFLOP/s of one device, for MFU. It is known for the devices that --hardware names.",
        at_least=1e-9,
    )
    profile_steps: int | list[int] | None = flag(None, NEVER, "The first and the last step of a JAX profile.")

    fsdp: bool = flag(
        False, NEVER, "Shard the weights, gradients and optimizer state over the devices.", heading="Devices and hosts"
    )
    gradient_checkpointing: bool = flag(False, NEVER, "Recompute each layer in the backward pass, to save memory.")
    bf16: bool = flag(False, BY_RESULT, "The same as --dtype bfloat16.")
    fp16: bool = flag(False, BY_RESULT, "The same as --dtype float16.")
    deterministic: bool = flag(False, NEVER, "Make runs on a GPU bit-identical, as those on a CPU are. It costs speed.")
    kernels: str = flag(
        "auto",
        NEVER,
        "Whether to use the fused kernels that pass their check, or only plain XLA.",
        choices=("auto", "plain"),
    )
    coordinator_address: str | None = flag(
        None, NEVER, "HOST:PORT of process 0, for several hosts outside TPU pods and Slurm."
    )
    num_processes: int | None = flag(None, NEVER, "How many processes join that address.", at_least=1)
    process_id: int | None = flag(None, NEVER, "This process's index, from 0.", at_least=0)

    push_to_hub: bool = flag(
        False, NEVER, "Push the model to the Hub, during the run and at its end.", heading="The Hub"
    )
    hub_strategy: str | None = flag(
        None,
        NEVER,
        "When to push: end, or every_save. By default every save, or fewer if that would upload over 20 GB.",
    )
    hub_model_id: str | None = flag(None, NEVER, "The repository to push to. By default the output folder's name.")
    hub_revision: str | None = flag(None, NEVER, "The branch to push to.")
    hub_token: str | None = flag(
        None, NEVER, "Token with write access. By default --token, HF_TOKEN or your login.", secret=True
    )
    hub_private_repo: bool = flag(True, NEVER, "Make a new repository private.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output_dir:
            raise ArgumentError("--output_dir is empty. Name a folder.")
        self._check_optimization()
        self._check_reporting()
        self._check_hub_strategy()
        if len({value is None for value in (self.coordinator_address, self.num_processes, self.process_id)}) > 1:
            raise ArgumentError("Pass --coordinator_address, --num_processes and --process_id together.")
        if self.coordinator_address is not None and not re.fullmatch(r".+:\d{1,5}", self.coordinator_address):
            raise ArgumentError("--coordinator_address must be HOST:PORT.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise ArgumentError("--process_id counts from 0, so it must be below --num_processes.")
        if self.hardware is not None:
            hardware_named(self.hardware)
        if self.bf16 and self.fp16:
            raise ArgumentError("Pass --bf16 or --fp16, not both.")
        if self.max_steps <= 0 and self.num_train_epochs == 0:
            raise ArgumentError("--num_train_epochs must be above 0, unless --max_steps is.")

    def _changed(self, *names: str) -> list[str]:
        return [f"--{name}" for name in names if name in self.changed()]

    def _check_optimization(self) -> None:
        batch = ("total_train_batch_tokens", "total_train_batch_size", "gradient_accumulation_steps")
        for alternatives in (batch, ("warmup_ratio", "warmup_steps")):
            if len(given := self._changed(*alternatives)) > 1:
                raise ArgumentError(f"{given[0]} sets {given[1]}. Pass only one of them.")
        if self.adafactor and self.optim == "muon":
            raise ArgumentError("--adafactor contradicts --optim muon. Drop one.")
        if (given := self._changed("muon_learning_rate", "muon_weight_decay")) and self.optim != "muon":
            raise ArgumentError(f"{given[0]} needs --optim muon.")
        if self.muon_learning_rate is not None and not self.learning_rate:
            raise ArgumentError("--muon_learning_rate follows the schedule of --learning_rate, which must be above 0.")
        if self.lr_decay_steps and self.lr_scheduler_type != "warmup_stable_decay":
            raise ArgumentError("--lr_decay_steps needs --lr_scheduler_type warmup_stable_decay.")
        if self.final_lr_ratio and self.lr_scheduler_type == "constant":
            raise ArgumentError("--final_lr_ratio needs a schedule that decays, which constant doesn't.")

    def _check_reporting(self) -> None:
        if unknown := [name for name in as_names(self.report_to) if name.lower() not in (*TRACKERS, "none")]:
            raise ArgumentError(f"--report_to takes {', '.join(TRACKERS)} or none, not {unknown[0]!r}.")
        if unknown := [name for name in self.tasks if name not in TASKS]:
            raise ArgumentError(f"--eval_tasks takes {' or '.join(TASKS)}, or NAME=FILE, not {unknown[0]!r}.")
        if len(self.tasks) < len(as_list(self.eval_tasks)):
            raise ArgumentError("--eval_tasks names a task twice.")
        steps = self.profile_steps
        if steps is not None and not (isinstance(steps, list) and len(steps) == 2 and 1 <= steps[0] <= steps[1]):
            raise ArgumentError("--profile_steps takes a first and a last step, counted from 1, as in 10 12.")
        if (given := self._changed("load_best_model_at_end", "early_stopping_patience")) and not self.do_eval:
            raise ArgumentError(f"{given[0]} goes by eval_loss, so it needs --do_eval.")
        if self.load_best_model_at_end and self.save_strategy == "no":
            raise ArgumentError("--load_best_model_at_end needs checkpoints. Drop --save_strategy no.")

    def _check_hub_strategy(self) -> None:
        if self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ArgumentError(
                f"--hub_strategy {self.hub_strategy} isn't supported, since a run can't resume from the Hub. "
                "Use every_save, and put --output_dir in a bucket to keep checkpoints off this machine."
            )
        if self.hub_strategy not in (None, "end", "every_save"):
            raise ArgumentError(f"--hub_strategy must be end or every_save, not {self.hub_strategy!r}.")

    @property
    def optimizer_name(self) -> str:
        return "adafactor" if self.adafactor else self.optim

    @property
    def trackers(self) -> set[str]:
        return {name.lower() for name in as_names(self.report_to)} - {"none"}

    @property
    def tasks(self) -> dict[str, str]:
        """Each task's file, or "" for the Hub."""
        return {each.partition("=")[0].lower(): each.partition("=")[2] for each in as_list(self.eval_tasks)}

    @property
    def evaluates(self) -> bool:
        return bool(self.do_eval or self.eval_tasks or self.sample_prompts)
