import itertools
import json
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from flax_clm.data import cuts, encoding
from flax_clm.data.encoding import Encoder
from flax_clm.data.reading.rows import Chunk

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
    "\x1c",
    "\xa0",
]


def text_of(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


def reader_of(texts):
    parts = [(text[at : at + 777], at + 777 < len(text)) for text in texts for at in range(0, len(text), 777)]
    chunks = [Chunk([part], end, is_unfinished) for end, (part, is_unfinished) in enumerate(parts, start=1)]
    return lambda start: iter(chunks[start:])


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
    monkeypatch.setattr(cuts, "_PIECE_CHARACTERS", 3200 if kind == "gpt2" else 400)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 3000)
    tokenizer = trained(kind)
    texts = [text_of(seed, words) for seed, words in enumerate([1, 30_000, 50, 3000])] + ["a" * 5000, " " * 3000 + "a"]
    texts.append(text_of(9, 3000).replace(" ", "").replace("\n", ""))
    encoder = Encoder(tokenizer, append_eos=True)
    batches = list(encoder.encode(reader_of(texts)))
    tokens, ends = [], []
    for batch in batches:
        ends += (len(tokens) + batch.document_ends).tolist()
        tokens += batch.ids.tolist()
    wanted = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
    assert tokens == list(itertools.chain(*wanted))
    assert ends == list(itertools.accumulate(map(len, wanted)))
    for count in range(1, len(batches), 3):
        rest = encoder.encode(reader_of(texts), json.loads(json.dumps(batches[count - 1].end)))
        assert [id for batch in [*batches[:count], *rest] for id in batch.ids.tolist()] == tokens


def test_a_tokenizer_that_truncates_loses_nothing():
    tokenizer, text = trained("gpt2"), text_of(0, 100)
    wanted = tokenizer(text)["input_ids"]
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert next(Encoder(tokenizer, append_eos=False).encode(reader_of([text]))).ids.tolist() == wanted
