import itertools
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from flax_clm.data import encoding
from flax_clm.data.encoding import Encoder

WORDS = [
    "a",
    "the",
    "king",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".\n",
    "\r\n",
    "'s",
    "12345",
    "é",
    "日本語",
    "。",
    "</s>",
    "\t",
]


def text_of(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


def trained(kind):
    """The three ways in which today's tokenizers split text."""
    backend = Tokenizer(models.BPE())
    if kind == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "llama3":
        pattern = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([text_of(seed, 200) for seed in range(20)], trainer)
    if kind != "gpt2":
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "sentencepiece"])
def test_cutting_long_documents_never_changes_their_tokens(monkeypatch, kind):
    monkeypatch.setattr(encoding, "_PIECE_CHARACTERS", 400)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 3000)
    tokenizer = trained(kind)
    texts = [text_of(seed, words) for seed, words in enumerate([1, 30_000, 50, 3000])] + ["a" * 5000, " " * 3000 + "a"]
    documents = [[text[at : at + 777] for at in range(0, len(text), 777)] for text in texts]
    tokens, ends = [], []
    for run, run_ends in Encoder(tokenizer, append_eos=True).encode(documents):
        ends += [len(tokens) + end for end in run_ends]
        tokens += run
    wanted = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
    assert tokens == list(itertools.chain(*wanted))
    assert ends == list(itertools.accumulate(map(len, wanted)))


def test_a_tokenizer_that_truncates_loses_nothing():
    tokenizer, text = trained("gpt2"), text_of(0, 100)
    wanted = tokenizer(text)["input_ids"]
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert next(Encoder(tokenizer, append_eos=False).encode([[text]]))[0] == wanted
