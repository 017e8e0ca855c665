"""Documents to token ids, on all cores, in bounded memory, and from any saved bookmark."""

import copy
import functools
import itertools
import os
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flax_clm.data.chats import Rendered, Template
from flax_clm.data.cuts import Cutter
from flax_clm.data.quick_bpe import QuickBpe
from flax_clm.data.reading import rows as limits
from flax_clm.data.reading.rows import Chat, Chunk
from flax_clm.errors import DataError, ModelError
from flax_clm.formats.files import json_checksum

_BATCH_CHARACTERS = 2**20
_BATCH_PIECES = 2**13
_MOST_THREADS = 16  # by then, reading the rows takes longer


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
    def __init__(self, tokenizer: Any, append_eos: bool, workers: int | None = None) -> None:
        if workers:
            os.environ["RAYON_NUM_THREADS"] = str(workers)
        self._tokenizer, self._workers = tokenizer, workers
        self._backend = backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        if backend and (backend.truncation or backend.padding or tokenizer.split_special_tokens):
            # Some tokenizer files come with these switched on.
            self._backend = backend = copy.deepcopy(backend)
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = tokenizer.split_special_tokens
        self._cutter = Cutter(backend, self._encode_one)
        self.prefix, self.suffix = self._special_tokens()
        if append_eos and tokenizer.eos_token_id is None:
            raise ModelError("The tokenizer has no end token to put after each document. Pass --no_append_eos.")
        if append_eos and self.suffix[-1:] != [tokenizer.eos_token_id]:
            self.suffix.append(tokenizer.eos_token_id)
        self.end_token: int | None = tokenizer.eos_token_id
        self.dtype = "uint16" if max(tokenizer.get_vocab().values()) < 2**16 else "uint32"

    @functools.cached_property
    def template(self) -> Template:
        if not self._backend:
            raise ModelError("Chats need a tokenizer that gives offsets, which this slow one doesn't.")
        return Template(self._tokenizer)

    @functools.cached_property
    def _quick(self) -> QuickBpe | None:
        return QuickBpe.of(self._backend)

    @functools.cached_property
    def _backend_for_offsets(self) -> Any:
        backend: Any = copy.deepcopy(self._backend)
        backend.post_processor = None  # it would trim the spaces off them
        return backend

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
        # `tokenizers` spreads a batch over the cores itself, and needs only to have the next one ready.
        count = min(self._workers or os.cpu_count() or 1, _MOST_THREADS) if self._quick else 2
        with ThreadPoolExecutor(count, "flax_clm-tokenizer") as threads:
            pending: deque[Future] = deque()
            try:
                for batch in self._batches(read, Bookmark(*start or ())):
                    pending.append(threads.submit(self._encode_chats if batch.chats else self._encode_texts, batch))
                    if len(pending) > count:
                        yield pending.popleft().result()
            except DataError:
                # A bad row must matter at the same point, however far ahead a host's threads have read.
                yield from (each.result() for each in pending)
                raise
            yield from (each.result() for each in pending)

    def _batches(self, read: Callable[[Any], Iterator[Chunk]], start: Bookmark) -> Iterator[_Batch]:
        position, skip, context_tokens = start
        batch, rest = _Batch(end=start), ""  # the rest of an unfinished document, with its context in front
        longest_whole = 2 * self._cutter.piece_characters
        for chunk in read(position):
            for row in chunk.rows:
                if isinstance(row, Chat):
                    batch.chats.append(self.template.render(row))
                    batch.add(batch.chats[-1].text)
                elif row and len(row) < longest_whole and not (rest or skip or chunk.is_unfinished):
                    batch.add(row, context_tokens)
                    context_tokens = None
                else:
                    text = rest + (row or "")[skip:]
                    skip = max(skip - len(row or ""), 0)
                    rest, context_tokens = self._cut(text, len(rest), context_tokens, batch)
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

    def _cut(self, text: str, known: int, context_tokens: int | None, batch: _Batch) -> tuple[str, int | None]:
        """Add all but the last piece of `text` to the batch. Returns that piece, and the tokens of its context.

        The first `known` characters have been searched for a cut before.
        """
        piece = self._cutter.piece_characters
        start, search_from = 0, max(known - 2 * piece, piece)
        while len(text) >= search_from + piece:
            if cut := self._cutter.find(text, search_from):
                batch.add(text[start : cut.end], context_tokens, ends_document=False)
                _, start, context_tokens = cut
            search_from = (start if cut else search_from) + piece
        if len(text) - start > limits.MAX_ROW_CHARACTERS:
            raise DataError(
                f"The text from {text[start : start + 20]!r} on has no break between words in over "
                f"{limits.MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it into lines."
            )
        return text[start:], context_tokens

    def _encode_many(self, texts: list[str]) -> list[array]:
        if not self._backend:
            return [array("I", self._encode_one(text)) for text in texts]
        quick = self._quick
        is_quick = list(map(quick.takes, texts)) if quick else [False] * len(texts)
        others = [text for text, is_taken in zip(texts, is_quick, strict=True) if not is_taken]
        encodings = iter(self._backend.encode_batch_fast(others, add_special_tokens=False))
        taken = iter(quick.encode(list(itertools.compress(texts, is_quick))) if quick else [])
        return [next(taken) if is_taken else array("I", next(encodings).ids) for is_taken in is_quick]

    def _encode_texts(self, batch: _Batch) -> Encoded:
        ids, ends, prefix, suffix = array("I"), [], array("I", self.prefix), array("I", self.suffix)
        for piece, (context_tokens, ends_document) in zip(self._encode_many(batch.texts), batch.joints, strict=True):
            if context_tokens is None:
                ids += prefix
            ids += piece[context_tokens:]
            if ends_document:
                ids += suffix
                ends.append(len(ids))
        return self._encoded(batch, ids, ends, None)

    def _encode_chats(self, batch: _Batch) -> Encoded:
        ids, ends, trained = array("I"), [], []
        prefix = self.prefix if self.template.is_missing else []  # a template writes its own
        encodings = self._backend_for_offsets.encode_batch(batch.texts, add_special_tokens=False)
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
