"""Documents to token ids, on all cores and in bounded memory.

A long document is encoded in pieces, which must not change its tokens. So a cut is made only where the text before it
encodes the same with and without what follows, and the next piece is encoded with that text in front, whose tokens
are then dropped. That also suits tokenizers that mark the start of their input.
"""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flax_clm.data.sources import Document
from flax_clm.errors import ModelError
from flax_clm.formats.files import json_checksum

_PIECE_CHARACTERS = 2**14
_BATCH_CHARACTERS = 2**20
_BATCH_PIECES = 2**12
_CONTEXT_CHARACTERS = 256
_CUTS_TO_TRY = 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")


class _Piece(NamedTuple):
    text: str
    context_tokens: int
    starts_document: bool
    ends_document: bool


class Encoder:
    def __init__(self, tokenizer: Any, append_eos: bool) -> None:
        self._tokenizer = tokenizer
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        if self._backend:
            # Some tokenizer files come with these switched on.
            self._backend.no_truncation()
            self._backend.no_padding()
        self.prefix, self.suffix = self._special_tokens()
        if append_eos and tokenizer.eos_token_id is None:
            raise ModelError("The tokenizer has no end token to put after each document. Pass --no_append_eos.")
        if append_eos and self.suffix[-1:] != [tokenizer.eos_token_id]:
            self.suffix.append(tokenizer.eos_token_id)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a text, such as Llama's start token."""
        (bare,) = self._encode(["a"])
        whole = self._backend.encode("a").ids if self._backend else self._tokenizer("a")["input_ids"]
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def checksum(self) -> str:
        """Changes whenever the tokens would."""
        tokenizer = self._tokenizer
        rules = self._backend.to_str() if self._backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
        return json_checksum([rules, tokenizer.split_special_tokens, self.prefix, self.suffix])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            self._backend.encode_special_tokens = self._tokenizer.split_special_tokens
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, documents: Iterable[Document]) -> Iterator[tuple[list[int], list[int]]]:
        """Runs of tokens, each with the offsets in it at which documents end. Empty documents are left out."""
        pieces = itertools.chain.from_iterable(map(self._pieces, documents))
        while batch := _take_batch(pieces):
            tokens: list[int] = []
            ends = []
            for piece, ids in zip(batch, self._encode([piece.text for piece in batch]), strict=True):
                if piece.starts_document:
                    tokens += self.prefix
                tokens += ids[piece.context_tokens :]
                if piece.ends_document:
                    tokens += self.suffix
                    ends.append(len(tokens))
            yield tokens, ends

    def _pieces(self, document: Document) -> Iterator[_Piece]:
        text, context_tokens, first = "", 0, True
        search_from = _PIECE_CHARACTERS
        for part in document:
            text += part
            while len(text) >= search_from + _PIECE_CHARACTERS:
                found = self._safe_cut(text, search_from)
                if found is None:
                    search_from += _PIECE_CHARACTERS
                    continue
                cut, next_context_tokens = found
                yield _Piece(text[:cut], context_tokens, first, False)
                text, context_tokens, first = text[cut - _CONTEXT_CHARACTERS :], next_context_tokens, False
                search_from = _PIECE_CHARACTERS
        if text:
            yield _Piece(text, context_tokens, first, True)

    def _safe_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """A place after `start` that no token spans, and the number of tokens in the context before it."""
        candidates = _WORD_END.finditer(text, start, start + _PIECE_CHARACTERS - _CONTEXT_CHARACTERS)
        for match in itertools.islice(candidates, _CUTS_TO_TRY):
            cut = match.start()
            before, after = text[cut - _CONTEXT_CHARACTERS : cut], text[cut : cut + _CONTEXT_CHARACTERS]
            alone, followed = self._encode([before, before + after])
            if followed[: len(alone)] == alone:
                return cut, len(alone)
        return None


def _take_batch(pieces: Iterator[_Piece]) -> list[_Piece]:
    batch, characters = [], 0
    for piece in itertools.islice(pieces, _BATCH_PIECES):
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            break
    return batch
