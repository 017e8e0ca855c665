"""Blocks: plain text cut at even intervals, or chats packed whole; and the arrays of a batch of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flax_clm.data import packing
from flax_clm.data.tokens import Tokens
from flax_clm.ops.loss import IGNORED


class Block(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray | None = None  # if not every token is
    starts: Sequence[int] | np.ndarray = ()  # of the examples after the first, which see nothing before them


@dataclass(frozen=True)
class TextBlocks:
    """The tokens from `start` to `stop`, cut every `size`. The last block may be short."""

    tokens: Tokens = field(repr=False)
    start: int
    stop: int
    size: int
    is_packed: bool = False  # each document is on its own
    end_token: int | None = None  # which ends a document too, where the data has it
    checksum: str = ""
    has_chats = False

    @classmethod
    def of_ids(cls, ids: np.ndarray, size: int) -> "TextBlocks":
        return cls(
            Tokens("the token ids", ids, range(len(ids), len(ids) + 1, len(ids)), is_from_text=False), 0, len(ids), size
        )

    def __len__(self) -> int:
        # A last block of one token has nothing to predict.
        return (self.token_count + self.size - 2) // self.size

    @property
    def token_count(self) -> int:
        return self.stop - self.start

    @property
    def document_count(self) -> int:
        """Those that have a token here."""
        first, last = (documents_before(self.tokens, at) for at in (self.start, self.stop - 1))
        return last - first + 1

    def length(self, index: int) -> int:
        return min(self.token_count - index * self.size, self.size)

    def block(self, index: int) -> Block:
        start = self.start + index * self.size
        stop = start + self.length(index)
        ids = self.tokens.ids[start:stop]
        if not self.is_packed:
            return Block(ids)
        ends = self.tokens.document_ends[documents_before(self.tokens, start) : documents_before(self.tokens, stop - 1)]
        return Block(
            ids, None, np.append(np.asarray(ends, int) - start, np.flatnonzero(ids[:-1] == self.end_token) + 1)
        )


def documents_before(tokens: Tokens, at: int) -> int:
    ends = tokens.document_ends
    return min(at // ends.step, len(ends)) if isinstance(ends, range) else int(ends.searchsorted(at, "right"))


@dataclass(frozen=True)
class ChatBlocks:
    tokens: Tokens = field(repr=False)
    size: int
    starts: np.ndarray = field(repr=False)  # of each example in the tokens, block after block
    lengths: np.ndarray = field(repr=False)
    bounds: np.ndarray = field(repr=False)  # block n has the examples from bounds[n] to bounds[n + 1]
    truncated: int  # examples that were longer than a block
    left_out: int  # those with nothing to train on, at least within a block
    checksum: str = ""
    is_packed = has_chats = True

    @classmethod
    def pack(cls, tokens: Tokens, start: int, stop: int, size: int, limit: int | None = None) -> "ChatBlocks":
        """The examples between these tokens, in at most `limit` blocks."""
        assert tokens.trained is not None
        ends = np.asarray(tokens.document_ends[documents_before(tokens, start) : documents_before(tokens, stop)])
        starts = np.concatenate([[start], ends])[:-1]
        lengths, blocks, seen = np.minimum(ends - starts, size), [np.zeros(0, np.int64)], 0
        sizes: list[int] = []
        while seen < len(ends) and len(sizes) < (limit or len(ends)):
            for example in range(seen, min(seen + packing.GROUP, len(ends))):
                # The first token is never predicted.
                lengths[example] *= tokens.trained[starts[example] + 1 : starts[example] + lengths[example]].any()
            packed = packing.pack(lengths[seen : seen + packing.GROUP], size)[: limit and limit - len(sizes)]
            blocks.append(seen + np.fromiter(itertools.chain.from_iterable(packed), np.int64))
            sizes += map(len, packed)
            seen += packing.GROUP
        order, bounds = np.concatenate(blocks), np.cumsum([0, *sizes])
        truncated, left_out = int(((ends - starts)[order] > size).sum()), int((lengths[:seen] == 0).sum())
        return cls(tokens, size, starts[order], lengths[order], bounds, truncated, left_out)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def token_count(self) -> int:
        return int(self.lengths.sum())

    @property
    def document_count(self) -> int:
        return len(self.starts)

    def length(self, index: int) -> int:
        return int(self.lengths[self.bounds[index] : self.bounds[index + 1]].sum())

    def block(self, index: int) -> Block:
        assert self.tokens.trained is not None
        examples = slice(self.bounds[index], self.bounds[index + 1])
        starts, lengths = self.starts[examples].tolist(), self.lengths[examples].tolist()
        ids, trained = (
            np.concatenate([array[start : start + length] for start, length in zip(starts, lengths, strict=True)])
            for array in (self.tokens.ids, self.tokens.trained)
        )
        return Block(ids, trained, list(itertools.accumulate(lengths[:-1])))


Blocks = TextBlocks | ChatBlocks
Pick = tuple[Blocks, int]


def as_batch(picks: Sequence[Pick | None], size: int, is_packed: bool) -> dict[str, np.ndarray]:
    """[rows, size] arrays. None gives a row of padding, which the labels mark, never a token's value."""
    ids, labels = np.zeros((len(picks), size), np.int32), np.full((len(picks), size), IGNORED, np.int32)
    first_of_example = np.zeros_like(ids)
    for row, pick in enumerate(picks):
        if pick is not None:
            block = pick[0].block(pick[1])
            length = len(block.ids)
            ids[row, :length] = block.ids
            np.copyto(labels[row, :length], ids[row, :length], where=True if block.trained is None else block.trained)
            if len(block.starts):
                first_of_example[row, block.starts], labels[row, block.starts] = block.starts, IGNORED
    if not is_packed:
        return {"input_ids": ids, "labels": labels}
    positions = np.arange(size, dtype=np.int32) - np.maximum.accumulate(first_of_example, axis=1)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}
