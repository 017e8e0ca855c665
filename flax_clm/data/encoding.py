"""Documents to token ids, on all cores, in bounded memory, and from any saved bookmark.

A long document is encoded in pieces, which must not change its tokens. So a cut is made only where the text before it
encodes the same with and without what follows, and the next piece is encoded with that text in front, whose tokens
are then dropped. That also suits tokenizers that mark the start of their input.
"""

import copy
import functools
import itertools
import re
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flax_clm.data.chats import Rendered, Template
from flax_clm.data.reading import rows as limits
from flax_clm.data.reading.rows import Chat, Chunk
from flax_clm.errors import DataError, ModelError
from flax_clm.formats.files import json_checksum

_PIECE_CHARACTERS = 2**14
_BATCH_CHARACTERS = 2**20
_BATCH_PIECES = 2**13
_BATCHES_AHEAD = 2  # so that the tokenizer's threads have work while Python reads the next and stores the last
_CONTEXT_CHARACTERS = 256
_CUTS_TO_TRY = 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")


class Bookmark(NamedTuple):
    position: Any = None  # in the source
    characters: int = 0  # to skip from there, when inside a document
    context_tokens: int | None = None  # at the start of what is left; None at the start of a document


class Encoded(NamedTuple):
    ids: np.ndarray
    document_ends: np.ndarray
    trained: np.ndarray | None  # for chats: whether each token is
    empty_rows: int
    has_text: bool
    end: Bookmark


@dataclass
class _Batch:
    texts: list[str] = field(default_factory=list)
    joints: list[tuple[int | None, bool]] = field(default_factory=list)  # context tokens; whether a document ends
    chats: list[Rendered] = field(default_factory=list)
    characters: int = 0
    empty_rows: int = 0
    end: Bookmark = field(default_factory=Bookmark)

    def add(self, text: str, context_tokens: int | None = None, ends_document: bool = True) -> None:
        self.texts.append(text)
        self.joints.append((context_tokens, ends_document))
        self.characters += len(text)


class Encoder:
    def __init__(self, tokenizer: Any, append_eos: bool) -> None:
        self._tokenizer = tokenizer
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        if self._backend:
            # Some tokenizer files come with these switched on.
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = tokenizer.split_special_tokens
        self.prefix, self.suffix = self._special_tokens()
        if self._backend:
            self._backend.post_processor = None  # it would trim the spaces off the offsets
        if append_eos and tokenizer.eos_token_id is None:
            raise ModelError("The tokenizer has no end token to put after each document. Pass --no_append_eos.")
        if append_eos and self.suffix[-1:] != [tokenizer.eos_token_id]:
            self.suffix.append(tokenizer.eos_token_id)
        self.dtype = "uint16" if max(tokenizer.get_vocab().values()) < 2**16 else "uint32"

    @functools.cached_property
    def template(self) -> Template:
        if not self._backend:
            raise ModelError("Chats need a tokenizer that gives offsets, which this slow one doesn't.")
        return Template(self._tokenizer)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a text, such as Llama's start token."""
        bare = self._encode_one("a")
        whole = self._backend.encode("a").ids if self._backend else self._tokenizer("a")["input_ids"]
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def options(self) -> list[Any]:
        """What decides the tokens, beside the tokenizer's own rules."""
        tokenizer = self._tokenizer
        template = tokenizer.chat_template and [tokenizer.chat_template, tokenizer.special_tokens_map]
        return [tokenizer.split_special_tokens, self.prefix, self.suffix, template]

    def checksum(self) -> str:
        """Changes whenever the tokens would."""
        tokenizer = self._tokenizer
        rules = self._backend.to_str() if self._backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
        return json_checksum([rules, self.options()])

    def _encode_one(self, text: str) -> list[int]:
        if self._backend:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, read: Callable[[Any], Iterator[Chunk]], start: Any = None) -> Generator[Encoded, None, None]:
        """The tokens of the chunks that `read` gives from a position, a batch at a time. Empty rows are left out."""
        with ThreadPoolExecutor(_BATCHES_AHEAD, "flax_clm-tokenizer") as threads:
            pending: deque[Future] = deque()
            for batch in self._batches(read, Bookmark(*start or ())):
                pending.append(threads.submit(self._encode_chats if batch.chats else self._encode_texts, batch))
                if len(pending) == _BATCHES_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _batches(self, read: Callable[[Any], Iterator[Chunk]], start: Bookmark) -> Iterator[_Batch]:
        position, skip, context_tokens = start
        batch, rest = _Batch(end=start), ""  # the rest of an unfinished document, with its context in front
        for chunk in read(position):
            for row in chunk.rows:
                if isinstance(row, Chat):
                    batch.chats.append(self.template.render(row))
                    batch.add(batch.chats[-1].text)
                elif row and len(row) < 2 * _PIECE_CHARACTERS and not (rest or skip or chunk.is_unfinished):
                    batch.add(row, context_tokens)
                    context_tokens = None
                else:
                    text, searched = rest + (row or "")[skip:], len(rest) - 2 * _PIECE_CHARACTERS
                    skip = max(skip - len(row or ""), 0)
                    rest, context_tokens = self._cut(text, searched, context_tokens, batch)
                    if not chunk.is_unfinished:
                        if rest:
                            batch.add(rest, context_tokens)
                        batch.empty_rows += not rest
                        rest, context_tokens = "", None
            # A document can be taken up again from the start of the chunk that its rest lies in.
            done = len(str(chunk.rows[0])) - len(rest) if chunk.is_unfinished else 0
            batch.end = Bookmark(position, done, context_tokens) if chunk.is_unfinished else Bookmark(chunk.end)
            position = chunk.end
            if done >= 0 and (batch.characters >= _BATCH_CHARACTERS or len(batch.texts) >= _BATCH_PIECES):
                yield batch
                batch = _Batch(end=batch.end)
        if batch.texts or batch.empty_rows:
            yield batch

    def _cut(self, text: str, searched: int, context_tokens: int | None, batch: _Batch) -> tuple[str, int | None]:
        """Add all but the last piece of `text` to the batch. Returns that piece, and the tokens of its context."""
        start, search_from = 0, max(searched, _PIECE_CHARACTERS)
        while len(text) >= search_from + _PIECE_CHARACTERS:
            if found := self._safe_cut(text, search_from):
                batch.add(text[start : found[0]], context_tokens, ends_document=False)
                start, context_tokens = found[0] - _CONTEXT_CHARACTERS, found[1]
            search_from = (start if found else search_from) + _PIECE_CHARACTERS
        if len(text) - start > limits.MAX_ROW_CHARACTERS:
            raise DataError(
                f"The text from {text[start : start + 20]!r} on has no break between words in over "
                f"{limits.MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it into lines."
            )
        return text[start:], context_tokens

    def _safe_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place after `start` that no token spans, and the number of tokens in the context before it."""
        candidates = _WORD_END.finditer(text, start, start + _PIECE_CHARACTERS - _CONTEXT_CHARACTERS)
        for match in itertools.islice(candidates, _CUTS_TO_TRY):
            cut = match.start()
            before, after = text[cut - _CONTEXT_CHARACTERS : cut], text[cut : cut + _CONTEXT_CHARACTERS]
            alone = self._encode_one(before)
            if self._encode_one(before + after)[: len(alone)] == alone:
                return cut, len(alone)
        return None

    def _encode_texts(self, batch: _Batch) -> Encoded:
        if self._backend:
            pieces = (each.ids for each in self._backend.encode_batch_fast(batch.texts, add_special_tokens=False))
        else:
            pieces = (self._encode_one(text) for text in batch.texts)
        ids, ends = array("I"), []
        for piece, (context_tokens, ends_document) in zip(pieces, batch.joints, strict=True):
            ids.fromlist(self.prefix + piece if context_tokens is None else piece[context_tokens:])
            if ends_document:
                ids.fromlist(self.suffix)
                ends.append(len(ids))
        return self._encoded(batch, ids, ends, None)

    def _encode_chats(self, batch: _Batch) -> Encoded:
        assert self._backend is not None
        ids, ends, trained = array("I"), [], []
        prefix = self.prefix if self.template.is_missing else []  # a template writes its own
        encodings = self._backend.encode_batch(batch.texts, add_special_tokens=False)
        for chat, encoding in zip(batch.chats, encodings, strict=True):
            own, suffix = encoding.ids, self.suffix if chat.needs_end_token else []
            suffix = [] if own[-1:] == suffix else suffix
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
            is_trained = np.zeros(len(prefix) + len(own) + len(suffix), bool)
            is_trained[len(prefix) + len(own) :] = True
            for start, end in chat.spans:
                first, last = offsets[:, 1].searchsorted(start, "right"), offsets[:, 0].searchsorted(end)
                is_trained[len(prefix) + first : len(prefix) + last] = True
            ids.fromlist(prefix + own + suffix)
            ends.append(len(ids))
            trained.append(is_trained)
        return self._encoded(batch, ids, ends, np.concatenate(trained))

    def _encoded(self, batch: _Batch, ids: array, ends: list[int], trained: np.ndarray | None) -> Encoded:
        has_text = any(text and not text.isspace() for text in batch.texts)
        narrow = np.asarray(ids).astype(self.dtype)
        return Encoded(narrow, np.array(ends, np.int64), trained, batch.empty_rows, has_text, batch.end)
