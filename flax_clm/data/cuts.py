"""Where a long text can be cut, to be encoded in pieces, without changing its tokens.

A cut is made only where the text before it encodes the same with and without what follows. The next piece is encoded
with that text in front, whose tokens are then dropped, which also suits tokenizers that mark the start of their input.
Tokenizers of GPT-2's kind need neither the trial nor the context: their pattern ends a token wherever a space starts.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_PIECE_CHARACTERS = 2**14
_CONTEXT_CHARACTERS = 256
_CUTS_TO_TRY = 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")
_SPACE_START = re.compile(r"(?<=\S)[ \n]")


class Cut(NamedTuple):
    end: int  # of the piece before it
    next_start: int
    context_tokens: int  # at the start of the next piece


class Cutter:
    def __init__(self, backend: Any, encode: Callable[[str], list[int]]) -> None:
        self._encode, self._cuts_at_spaces = encode, backend is not None and _ends_tokens_at_spaces(backend)
        # Short pieces encode more quickly, if the cuts cost nothing.
        self.piece_characters = _PIECE_CHARACTERS // 8 if self._cuts_at_spaces else _PIECE_CHARACTERS

    def find(self, text: str, start: int) -> Cut | None:
        """Within a piece's length after `start`."""
        stop = start + self.piece_characters - _CONTEXT_CHARACTERS
        if self._cuts_at_spaces and (space := _SPACE_START.search(text, start, stop)):
            return Cut(space.start(), space.start(), 0)
        for match in itertools.islice(_WORD_END.finditer(text, start, stop), _CUTS_TO_TRY):
            cut = match.start()
            before, after = text[cut - _CONTEXT_CHARACTERS : cut], text[cut : cut + _CONTEXT_CHARACTERS]
            alone = self._encode(before)
            if self._encode(before + after)[: len(alone)] == alone:
                return Cut(cut, cut - _CONTEXT_CHARACTERS, len(alone))
        return None


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    state = json.loads(stage.__getstate__()) if stage else {key: []}
    return state.get(key, [state])


def splitting_steps(backend: Any) -> list[str]:
    """The kinds of step that split text into words. ByteLevel stands for GPT-2's very own."""
    return [
        step["type"] if step.get("use_regex", True) and not step.get("add_prefix_space") else "another"
        for step in _steps(backend.pre_tokenizer, "pretokenizers")
    ]


def _ends_tokens_at_spaces(backend: Any) -> bool:
    added = backend.get_added_tokens_decoder().values()
    return (
        all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and splitting_steps(backend) in (["ByteLevel"], ["Digits", "ByteLevel"])
        and not any(token.rstrip or token.single_word or _SPACE_START.search(token.content) for token in added)
    )
