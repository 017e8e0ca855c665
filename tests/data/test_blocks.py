import json

import numpy as np
import pytest

from flax_clm import DataError, DataTrainingArguments, ModelArguments
from flax_clm.data import token_cache
from flax_clm.data.blocks import BlockMaker
from flax_clm.data.bpe import train_tokenizer
from flax_clm.data.sources import open_sources
from flax_clm.ops.loss import IGNORED
from tests.helpers import sample_text


@pytest.fixture
def make(tmp_path, tokenizer):
    def blocks(path, do_eval=False, drop_last=False, tokenizer=tokenizer, **options):
        data = DataTrainingArguments(train_file=path, **options)
        maker = BlockMaker(data, tokenizer, 512, 16, tmp_path / "cache")
        return maker.make(*open_sources(data, ModelArguments()), do_train=True, do_eval=do_eval, drop_last=drop_last)

    return blocks


def test_no_token_is_dropped_and_the_end_token_is_a_target(make, text_file, tokenizer):
    wanted = [*tokenizer(text_file.read_text())["input_ids"], 0]
    blocks, _ = make(text_file)
    assert blocks.size == 16
    assert len(wanted) % 16 > 1
    labels = blocks.batch(np.arange(len(blocks) + 1))["labels"]
    assert labels[labels != IGNORED].tolist() == wanted
    assert make(text_file, append_eos=False)[0].ids.tolist() == wanted[:-1]
    assert make(text_file, drop_last=True)[0].ids.tolist() == wanted[: len(wanted) // 16 * 16]
    assert make(text_file, max_train_samples=3)[0].ids.tolist() == wanted[:48]


def test_the_start_is_held_out_by_tokens_or_by_documents(make, text_file, tokenizer, tmp_path):
    whole = make(text_file)[0].ids.tolist()
    train, validation = make(text_file, do_eval=True, validation_split_percentage=10)
    assert (validation.ids.tolist(), train.ids.tolist()) == (whole[: len(whole) // 10], whole[len(whole) // 10 :])

    texts = [sample_text(seed, 3 + seed) for seed in range(40)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    train, validation = make(tmp_path / "rows.jsonl", do_eval=True)
    assert tokenizer.decode(validation.ids.tolist()).split(tokenizer.eos_token)[:-1] == texts[:2]
    assert tokenizer.decode(train.ids.tolist()).split(tokenizer.eos_token)[:-1] == texts[2:]


def test_npy_is_a_stream_or_rows(make, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(40, dtype=np.uint16))
    assert len(make(tmp_path / "ids.npy", block_size=12)[0]) == 4
    np.save(tmp_path / "ids.npy", np.asfortranarray(np.arange(40).reshape(8, 5)))
    blocks, _ = make(tmp_path / "ids.npy")
    assert blocks.batch(np.array([7, 0]))["input_ids"].tolist() == [[35, 36, 37, 38, 39], [0, 1, 2, 3, 4]]
    with pytest.raises(DataError, match="block of 5 tokens"):
        make(tmp_path / "ids.npy", block_size=4)


@pytest.mark.parametrize(
    ("array", "message"),
    [([1, 512], "token id 512"), ([1, -1], "negative"), ([1.0, 2.0], "integers"), ([None, 1], "isn't a NumPy array")],
)
def test_bad_ids_are_refused(make, tmp_path, array, message):
    np.save(tmp_path / "ids.npy", np.array(array))
    with pytest.raises(DataError, match=message):
        make(tmp_path / "ids.npy")


def test_the_cache_is_reused_but_never_stale(make, text_file, tmp_path, monkeypatch):
    builds, build = [], token_cache._build
    monkeypatch.setattr(token_cache, "_build", lambda *args: builds.append(build(*args)))
    first = make(text_file)[0].ids.tolist()
    assert make(text_file, block_size=8)[0].ids.tolist() == first
    assert len(builds) == 1
    make(text_file, overwrite_cache=True)
    assert len(builds) == 2

    next((tmp_path / "cache").rglob("tokens.bin")).write_bytes(b"cut")
    assert make(text_file)[0].ids.tolist() == first
    source, _ = open_sources(DataTrainingArguments(train_file=text_file), ModelArguments())
    other = train_tokenizer(source, 280)
    assert len(other) == 280
    assert other.decode(make(text_file, tokenizer=other)[0].ids[:-1].tolist()) == text_file.read_text()
    text_file.write_text(text_file.read_text().replace("king", "kong"))
    assert make(text_file)[0].ids.tolist() != first
