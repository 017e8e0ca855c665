"""Training a tokenizer for a model from scratch."""

import json
import logging
from typing import Any

from flax_clm.data.sources import Source, TextSource
from flax_clm.errors import ArgumentError

logger = logging.getLogger(__name__)

_END_TOKEN = "<|endoftext|>"


def train_tokenizer(source: Source | None, vocab_size: int) -> Any:
    """A byte-level BPE tokenizer of GPT-2's kind, which can encode any text."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import GPT2Tokenizer

    if not isinstance(source, TextSource):
        raise ArgumentError("--tokenizer_vocab_size needs text to train on, from --train_file or --dataset_name.")
    logger.info("Training a tokenizer of %s tokens on %s", f"{vocab_size:,}", source.name)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_END_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((part for document in source.documents() for part in document), trainer)
    learnt = json.loads(tokenizer.to_str())["model"]
    if len(learnt["vocab"]) < vocab_size:
        logger.warning("The text gives only %d of the %d tokens asked for.", len(learnt["vocab"]), vocab_size)
    return GPT2Tokenizer(vocab=learnt["vocab"], merges=[tuple(pair) for pair in learnt["merges"]])
