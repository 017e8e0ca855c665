import json
import math

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from flax_clm.evaluation.validation import token_bytes

TEXT = "the café 日本 a"


def test_bits_per_byte(cli, flags, tmp_path, out):
    (tmp_path / "v.txt").write_text("t" + TEXT[3:], encoding="utf-8")
    cli(*flags, "--do_eval", "--validation_file", tmp_path / "v.txt", "--block_size", 32, "--max_steps", 1).ok()
    results = json.loads((out / "eval_results.json").read_text())
    bits = results["eval_loss"] * results["eval_tokens"] / math.log(2)
    assert results["eval_bits_per_byte"] == pytest.approx(bits / len(TEXT[3:].encode()))


def test_sentencepiece_tokens_have_the_bytes_of_their_text():
    tokens = ["</s>", "▁", "é", *"thecafa", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({token: id for id, token in enumerate(dict.fromkeys(tokens))}, [], byte_fallback=True)
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="never"), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert token_bytes(tokenizer)[tokenizer(TEXT + "</s>")["input_ids"]].sum() == len(TEXT.encode())
