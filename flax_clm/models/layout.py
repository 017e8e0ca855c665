"""How a family's files name and arrange the decoder's weights."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Our module names, mapped to PyTorch's. transformers' Flax models used the same ones.

    Several of ours under one of theirs means that the file holds them joined, in the order given.
    """

    base: str  # the prefix of everything but the head; files saved from a model without a head lack it
    layers: str  # what precedes a layer's number
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    head: str = "lm_head"
    joined_by_head: bool = False  # q, k and v alternate head by head, rather than following each other
    conv1d: bool = False  # GPT-2's layers hold their matrices transposed
