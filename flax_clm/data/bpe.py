"""Training a tokenizer for a model from scratch."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from flax_clm.data.sources import Source
from flax_clm.errors import ArgumentError

logger = logging.getLogger(__name__)

_STREAMED_CHARACTERS = 10**8
_LONG_WORD = 2**11
_ONE_WORD = re.compile(r"\w+|\s+|[^\w\s]+")


def train_tokenizer(sources: list[Source], vocab_size: int) -> Any:
    """Trains a byte-level BPE tokenizer like GPT-2's, which can encode any text."""
    from transformers import GPT2Tokenizer

    if not sources:
        raise ArgumentError("--tokenizer_vocab_size needs text to train on, from --train_file or --dataset_name.")
    names = ", ".join(source.name for source in sources)
    logger.info("Training a tokenizer of %s tokens on %s", f"{vocab_size:,}", names)
    texts = (text for source in sources for text in _texts(source))
    tokenizer = GPT2Tokenizer().train_new_from_iterator(texts, vocab_size, show_progress=False)
    if len(tokenizer) < vocab_size:
        logger.warning("The text gives only %d of the %d tokens asked for.", len(tokenizer), vocab_size)
    return tokenizer


def _texts(source: Source) -> Iterator[str]:
    characters = 0
    for chunk in source.chunks():
        for row in filter(None, chunk.rows):
            texts = [row] if isinstance(row, str) else [message["content"] for message in row.messages]
            characters += sum(map(len, texts))
            for text in texts:
                yield from _with_long_words_cut(text)
        if source.options.streaming and characters >= _STREAMED_CHARACTERS:
            return


def _with_long_words_cut(text: str) -> Iterator[str]:
    """The trainer's time grows with the square of a word's length."""
    start = 0
    for stop in range(_LONG_WORD, len(text), _LONG_WORD):
        if _ONE_WORD.fullmatch(text, stop - _LONG_WORD, stop):
            yield text[start:stop]
            start = stop
    yield text[start:]
