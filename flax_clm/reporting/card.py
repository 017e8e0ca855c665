"""The model card: a README with metadata, and the loss curve that it shows."""

import re
from pathlib import Path
from typing import Any

import yaml

from flax_clm.formats.files import json_checksum, write_text
from flax_clm.pretrained.model import PretrainedModel
from flax_clm.reporting.plots import loss_curve_svg
from flax_clm.reporting.records import Record

CARD, CURVE = "README.md", "training_loss.svg"

_SEAL = "<!-- Written by flax_clm, which leaves this card alone once you edit it. {} -->\n"
_SUMMARY = "A causal language model, saved with flax_clm. It loads with transformers' `AutoModelForCausalLM`."
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_SHOWN_ARGUMENTS = (
    *("learning_rate", "warmup_steps", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("lr_scheduler_type", "reduce_loss", "seed"),
)
_SHOWN_IF_SET = ("warmup_ratio", "final_lr_ratio", "batch_size_rampup_steps", "lora_rank", "lora_alpha")
_SHOWN_SETTINGS = {"batch_size": "batch size", "block_size": "block size", "compute_dtype": "dtype"}
_OPTIMIZERS = {"adamw": "AdamW", "adafactor": "Adafactor", "muon": "Muon and AdamW"}


def is_generated(text: str) -> bool:
    """True if we wrote this card and nobody has edited it."""
    body = text[: text.rfind("<!--")]
    return text == body + _SEAL.format(json_checksum(body))


def users_card(folder: Path) -> Path | None:
    path = folder / CARD
    return path if path.is_file() and not is_generated(path.read_text("utf-8", "replace")) else None


def has_generated_card(folder: Path) -> bool:
    return (folder / CARD).is_file() and not users_card(folder)


def copy_card(source: Path | None, folder: Path) -> None:
    """Replace the card in `folder` with the generated one in `source`, or remove it if `source` has none."""
    files = [source / name for name in (CARD, CURVE)] if source and has_generated_card(source) else []
    if files or (folder / CARD).exists():
        for name in (CARD, CURVE):
            (folder / name).unlink(missing_ok=True)
    for path in files:
        if path.is_file():
            (folder / path.name).write_bytes(path.read_bytes())


def write_card(
    folder: Path, name: str, model: PretrainedModel, run: dict[str, Any], history: list[Record]
) -> list[str]:
    """Returns the files written: none if the user has a card there. `run` is a checkpoint's notes, and may be empty."""
    if users_card(folder):
        return []
    about = run.get("provenance", {})
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["flax_clm", "jax"]}
    if _HUB_ID.fullmatch(about.get("base_model") or ""):
        metadata["base_model"] = about["base_model"]
    if _HUB_ID.fullmatch(about.get("dataset") or ""):
        metadata["datasets"] = [about["dataset"]]

    facts = {"Architecture": model.config.model_type, "Parameters": f"{model.parameter_count:,}"}
    if about:
        facts |= {"Base model": about["start"], "Training data": about["data"]}
    sections = [f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", f"# {_as_text(name)}", _SUMMARY, _table(facts)]
    if about:
        sections += ["## Hyperparameters", _table(_hyperparameters(run))]
    if history:
        sections += ["## Results", _table(_results(history))]
    if curve := loss_curve_svg(history):
        sections += [f"![Loss by step]({CURVE})"]
        write_text(folder / CURVE, curve)
    body = "\n\n".join(sections) + "\n\n"
    write_text(folder / CARD, body + _SEAL.format(json_checksum(body)))
    return [CARD, CURVE] if curve else [CARD]


def _hyperparameters(run: dict[str, Any]) -> dict[str, Any]:
    given, optimizer = run["arguments"], _OPTIMIZERS[run["settings"]["optim"]]
    names = [name for name in _SHOWN_ARGUMENTS if name in given and ("Adam" in optimizer or "adam" not in name)]
    flags = {name: given[name] for name in [*names, *filter(given.get, _SHOWN_IF_SET)]}
    settings = {title: run["settings"][key] for key, title in _SHOWN_SETTINGS.items()}
    return {"optimizer": optimizer} | flags | {"steps": run["total_steps"]} | settings


def _results(history: list[Record]) -> dict[str, Any]:
    latest = {key: value for record in history for key, value in record.items()}
    shown = [key for key in ("step", "train_loss", "eval_loss", "eval_perplexity") if key in latest]
    tasks = [key for key in latest if key.startswith(("eval_hellaswag_", "eval_lambada_"))]
    results = {key: round(latest[key], 4) for key in [*shown, *tasks]}
    evaluated = next((record["step"] for record in reversed(history) if "eval_loss" in record), latest["step"])
    return results if evaluated == latest["step"] else results | {"evaluated at step": evaluated}


def _as_text(value: object) -> str:
    """Put the value on one line, and escape every character that Markdown or HTML could interpret."""
    line = " ".join(str(value).split())
    # Dots, dashes and underscores inside a word are harmless, but Markdown makes a link of "www.".
    return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", lambda match: f"&#{ord(match[0])};", line)


def _table(rows: dict[str, Any]) -> str:
    return "| | |\n|---|---|\n" + "\n".join(f"| {name} | {_as_text(value)} |" for name, value in rows.items())
