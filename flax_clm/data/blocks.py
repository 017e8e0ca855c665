"""Blocks of tokens for training and for validation: what is held out, and where blocks are cut."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flax_clm.arguments import DataTrainingArguments
from flax_clm.data.sources import Source, TextSource
from flax_clm.data.token_cache import Tokens, cached_tokens, npy_tokens
from flax_clm.errors import ArgumentError, DataError
from flax_clm.formats.files import json_checksum
from flax_clm.ops.loss import IGNORED

logger = logging.getLogger(__name__)

_USUAL_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class Blocks:
    """A run of token ids, cut every `size` tokens. The last block may be short."""

    ids: np.ndarray
    size: int
    checksum: str = ""

    def __len__(self) -> int:
        # A last block of one token has nothing to predict.
        return (len(self.ids) + self.size - 2) // self.size

    def __repr__(self) -> str:
        return f"Blocks({len(self):,} of {self.size} tokens)"

    def tokens_in(self, indices: np.ndarray) -> int:
        return int(np.minimum(len(self.ids) - indices * self.size, self.size).sum())

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """These blocks; an index past the last gives padding, which the labels mark, never a token's value."""
        labels = np.full((indices.size, self.size), IGNORED, np.int32)
        ids = np.asarray(self.ids)  # slicing a memmap object is several times slower
        for row, start in enumerate((indices.ravel() * self.size).tolist()):
            block = ids[start : start + self.size]
            labels[row, : len(block)] = block
        labels = labels.reshape(*indices.shape, self.size)
        return {"input_ids": np.maximum(labels, 0), "labels": labels}


@dataclass(frozen=True)
class BlockMaker:
    """Turns sources into blocks that suit one model."""

    data: DataTrainingArguments
    tokenizer: Any
    vocab_size: int
    max_positions: int | None
    cache_root: Path

    def make(
        self, train: Source | None, validation: Source | None, *, do_train: bool, do_eval: bool, drop_last: bool
    ) -> tuple[Blocks | None, Blocks | None]:
        hold_out = do_eval and validation is None
        train_blocks = eval_blocks = None
        if train is not None and (do_train or hold_out):
            tokens = self._tokens(train)
            split = self._held_out(tokens) if hold_out else 0
            if do_train:
                train_blocks = self._cut(tokens, split, len(tokens.ids), self.data.max_train_samples, drop_last)
            if hold_out:
                eval_blocks = self._cut(tokens, 0, split, self.data.max_eval_samples)
        if validation is not None and do_eval:
            tokens = self._tokens(validation)
            eval_blocks = self._cut(tokens, 0, len(tokens.ids), self.data.max_eval_samples)
        return train_blocks, eval_blocks

    def _tokens(self, source: Source) -> Tokens:
        if not isinstance(source, TextSource):
            tokens = npy_tokens(source)
        elif self.tokenizer is None:
            raise ArgumentError(
                "There is no tokenizer. Name one with --tokenizer_name, or give a new model --tokenizer_vocab_size."
            )
        else:
            tokens = cached_tokens(source, self.tokenizer, self.data, self.cache_root)
        if tokens.largest_id >= self.vocab_size:
            raise DataError(
                f"{tokens.name} holds token id {tokens.largest_id}, but the model's vocab_size is {self.vocab_size}. "
                "Use the tokenizer that belongs to this model."
            )
        return tokens

    def _held_out(self, tokens: Tokens) -> int:
        """How many tokens at the start are for validation."""
        percentage, documents = self.data.validation_split_percentage, len(tokens.document_ends)
        if percentage == 0:
            raise ArgumentError("--do_eval needs --validation_file, or a --validation_split_percentage above 0.")
        if documents > 1:
            count = min(max(round(documents * percentage / 100), 1), documents - 1)
            logger.info("Holding out the first %s of %s documents for validation", f"{count:,}", f"{documents:,}")
            return int(tokens.document_ends[count - 1])
        count = int(len(tokens.ids) * percentage / 100)
        if count < 2 or tokens.row_length:
            raise DataError(f"{tokens.name} is too short to hold out {percentage:g}% of it. Pass --validation_file.")
        logger.info("Holding out the first %s of %s tokens for validation", f"{count:,}", f"{len(tokens.ids):,}")
        return count

    def _cut(self, tokens: Tokens, start: int, stop: int, limit: int | None, drop_last: bool = False) -> Blocks:
        size = self._block_size(tokens)
        if limit:
            stop = min(stop, start + limit * size)
        if drop_last:
            stop -= (stop - start) % size
        if stop - start < 2:
            needed = "one whole block, as --dataloader_drop_last needs" if drop_last else "2 tokens"
            raise DataError(f"{tokens.name} gives fewer than {needed}. Add more text.")
        return Blocks(tokens.ids[start:stop], size, json_checksum([tokens.checksum, start, stop]))

    def _block_size(self, tokens: Tokens) -> int:
        asked, length = self.data.block_size, tokens.row_length
        if length is None:
            return asked or min(_USUAL_BLOCK_SIZE, self.max_positions or _USUAL_BLOCK_SIZE)
        if length < 2 or asked not in (None, length):
            raise DataError(
                f"Each row of {tokens.name} is a block of {length} tokens, not of --block_size {asked or '2 or more'}. "
                "Drop the flag, or save the array as 1-D."
            )
        check_fits(length, self.max_positions, f"A row of {length} tokens in {tokens.name}")
        return length


def check_fits(size: int | None, max_positions: int | None, what: str) -> None:
    if size and max_positions and size > max_positions:
        raise ArgumentError(f"{what} is longer than the model's {max_positions} positions. Use at most that many.")
