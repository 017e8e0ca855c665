"""HellaSwag and LAMBADA, as lm-evaluation-harness defines its `hellaswag` and `lambada_openai`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flax_clm.arguments import DataTrainingArguments, ModelArguments
from flax_clm.data.reading.files import DataFile
from flax_clm.data.reading.rows import numbered
from flax_clm.data.special_tokens import SpecialTokens, bare_ids
from flax_clm.errors import ArgumentError, DataError, explain, one_line
from flax_clm.evaluation.batches import Batches, check_finite_loss, perplexity
from flax_clm.evaluation.likelihood import Continuation, PackedContinuations
from flax_clm.formats.paths import as_path
from flax_clm.pretrained.model import PretrainedModel


class Question(NamedTuple):
    context: str
    endings: list[str]  # each follows the context after a space
    answer: int


def _hellaswag_question(row: Any) -> Question:
    def tidy(text: str) -> str:
        """Its WikiHow part has headings in brackets."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    if not (isinstance(row["endings"], list) and str(row["label"]) in map(str, range(len(row["endings"])))):
        raise ValueError(f"its label {row['label']!r} isn't the number of one of its endings")
    return Question(context, list(map(tidy, row["endings"])), int(row["label"]))


def _hellaswag_scores(questions: list[Question], losses: np.ndarray, _is_greedy: np.ndarray) -> dict[str, float]:
    by_question = np.split(losses, np.cumsum([len(question.endings) for question in questions])[:-1])
    right, right_by_character = [], []
    for question, own in zip(questions, by_question, strict=True):
        right.append(own.argmin() == question.answer)
        characters = np.maximum(list(map(len, question.endings)), 1e-9)
        right_by_character.append((own / characters).argmin() == question.answer)
    return {"acc": float(np.mean(right)), "acc_norm": float(np.mean(right_by_character))}


def _lambada_question(row: Any) -> Question:
    context, _, last_word = row["text"].rpartition(" ")
    return Question(context, [last_word], 0)


def _lambada_scores(_questions: list[Question], losses: np.ndarray, is_greedy: np.ndarray) -> dict[str, float]:
    return {"acc": float(is_greedy.mean()), "perplexity": perplexity(float(losses.mean()))}


class _Definition(NamedTuple):
    dataset: str
    config: str | None
    split: str
    question: Callable[[Any], Question]
    scores: Callable[[list[Question], np.ndarray, np.ndarray], dict[str, float]]


_DEFINITIONS = {
    "hellaswag": _Definition("Rowan/hellaswag", None, "validation", _hellaswag_question, _hellaswag_scores),
    "lambada": _Definition("EleutherAI/lambada_openai", "default", "test", _lambada_question, _lambada_scores),
}


@dataclass(frozen=True, repr=False)
class Task:
    name: str
    questions: list[Question]
    packed: PackedContinuations  # one for each ending

    def collective_results(self, batches: Batches) -> dict[str, float]:
        losses, is_greedy = self.packed.collective_scores(batches)
        check_finite_loss(float(losses.sum()))
        scores = _DEFINITIONS[self.name].scores(self.questions, losses, is_greedy)
        return {f"eval_{self.name}_{key}": value for key, value in scores.items()}


def load_task(name: str, file: str, model: PretrainedModel, model_args: ModelArguments) -> Task:
    if model.tokenizer is None:
        raise ArgumentError("--eval_tasks needs a tokenizer. Name one with --tokenizer_name.")
    questions = []
    for place, row in _rows(name, file, model_args):
        try:
            questions.append(_DEFINITIONS[name].question(row))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
            raise DataError(f"{place} isn't a row of {name}: {cause}.") from error
    if not questions:
        raise DataError(f"{file} holds no rows of {name}.")
    return Task(
        name, questions, PackedContinuations(_continuations(questions, model), model.decoder.config.longest_row)
    )


def _rows(name: str, file: str, model_args: ModelArguments) -> list[tuple[str, Any]]:
    if file:
        if not as_path(file).is_file():
            raise DataError(f"--eval_tasks {name}: {file} doesn't exist.")
        return DataFile(as_path(file), DataTrainingArguments()).records()
    import datasets

    dataset, config, split, *_ = _DEFINITIONS[name]
    remedy, token = f"Pass --eval_tasks {name}=FILE.", model_args.token
    # It raises many kinds, for the network, the Hub and each format.
    with explain(Exception, DataError, f"Can't load {dataset} from the Hub", remedy, secret=token):
        rows = datasets.load_dataset(dataset, config, split=split, cache_dir=model_args.cache_dir, token=token)
    return numbered(rows, dataset)


def _continuations(questions: list[Question], model: PretrainedModel) -> list[Continuation]:
    """Context and ending are tokenised together, and parted after as many tokens as the context has alone."""
    special, longest = SpecialTokens(model.tokenizer), model.decoder.config.longest_row + 1
    contexts = bare_ids(model.tokenizer, [question.context.rstrip() for question in questions])
    texts = [f"{question.context} {ending}" for question in questions for ending in question.endings]
    wholes = iter(bare_ids(model.tokenizer, texts))
    continuations = []
    for question, context in zip(questions, contexts, strict=True):
        for _ in question.endings:
            ending = next(wholes)[len(context) :]
            ids = (special.as_prompt(context) + ending)[-longest:]
            if len(ending) >= longest:
                raise DataError(
                    f"An ending of {len(ending)} tokens is too long for the model's {longest - 1} positions."
                )
            continuations.append(Continuation(ids, len(ending)))
    return continuations
