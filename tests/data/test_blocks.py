import json

import numpy as np
import pytest

from flax_clm import DataError
from flax_clm.data import preparation
from flax_clm.data.blocks import as_batch
from flax_clm.ops.loss import IGNORED
from tests.helpers import ids_of, sample_text, write_rows


def batch_of(blocks, *indices):
    return as_batch([(blocks, index) for index in indices or range(len(blocks))], blocks.size, blocks.is_packed)


def test_no_token_is_dropped_and_the_end_token_is_a_target(make, text_file, tokenizer):
    wanted = [*tokenizer(text_file.read_text())["input_ids"], 0]
    blocks, _ = make(text_file)
    assert blocks.size == 16
    assert len(wanted) % 16 > 1
    labels = batch_of(blocks)["labels"]
    assert labels[labels != IGNORED].tolist() == wanted
    assert ids_of(make(text_file, append_eos=False)[0]) == wanted[:-1]
    assert ids_of(make(text_file, drop_last=True)[0]) == wanted[: len(wanted) // 16 * 16]
    assert ids_of(make(text_file, max_train_samples=3)[0]) == wanted[:48]


def test_the_start_is_held_out_by_tokens_or_by_documents(make, text_file, tokenizer, tmp_path):
    whole = ids_of(make(text_file)[0])
    train, validation = make(text_file, do_eval=True, validation_split_percentage=10)
    assert (ids_of(validation), ids_of(train)) == (whole[: len(whole) // 10], whole[len(whole) // 10 :])

    texts = [sample_text(seed, 3 + seed) for seed in range(40)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    train, validation = make(tmp_path / "rows.jsonl", do_eval=True)
    assert tokenizer.decode(ids_of(validation)).split(tokenizer.eos_token)[:-1] == texts[:2]
    assert tokenizer.decode(ids_of(train)).split(tokenizer.eos_token)[:-1] == texts[2:]


def test_npy_is_a_stream_or_rows(make, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(40, dtype=np.uint16))
    assert len(make(tmp_path / "ids.npy", block_size=12)[0]) == 4
    np.save(tmp_path / "ids.npy", np.asfortranarray(np.arange(40).reshape(8, 5)))
    blocks, _ = make(tmp_path / "ids.npy")
    assert batch_of(blocks, 7, 0)["input_ids"].tolist() == [[35, 36, 37, 38, 39], [0, 1, 2, 3, 4]]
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


def test_shards_of_token_ids_are_joined(make, tmp_path):
    (tmp_path / "ids").mkdir()
    np.save(tmp_path / "ids" / "a.npy", np.arange(100, 121, dtype=np.int64))
    np.arange(121, 200, dtype=np.uint16).tofile(tmp_path / "ids" / "b.BIN")
    header = np.array([20240520, 1, 100] + [0] * 253, np.int32)
    (tmp_path / "ids" / "c.bin").write_bytes(header.tobytes() + np.arange(200, 300, dtype=np.uint16).tobytes())
    train, validation = make(tmp_path / "ids", do_eval=True)
    assert (ids_of(validation), ids_of(train)) == (list(range(100, 110)), list(range(110, 300)))

    np.array([3, 600], np.uint16).tofile(tmp_path / "ids" / "d.bin")
    with pytest.raises(DataError, match=r"d.bin holds token id 600"):
        make(tmp_path / "ids")
    np.arange(100, dtype=np.uint32).tofile(tmp_path / "ids" / "d.bin")
    with pytest.raises(DataError, match=r"d.bin isn't 16-bit"):
        make(tmp_path / "ids")


def test_one_of_a_few_files_is_not_held_out_whole(make, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(sample_text(0, 400))
    train, validation = make(tmp_path / "*.txt", do_eval=True)
    assert validation.token_count == (train.token_count + validation.token_count) // 20


@pytest.mark.parametrize("as_ids", [False, True])
def test_isolated_documents_have_their_own_positions(make, tmp_path, tokenizer, as_ids):
    texts = [sample_text(seed, 1 + seed % 19) for seed in range(30)]
    documents = [[*tokenizer(text)["input_ids"], 0] for text in texts]
    np.save(tmp_path / "a.npy", np.concatenate(documents))
    blocks, _ = make(tmp_path / "a.npy" if as_ids else write_rows(tmp_path / "a.jsonl", texts), isolate_documents=True)
    within = np.concatenate([np.arange(len(document)) for document in documents])[: len(blocks) * 16]
    wanted = np.minimum(within, np.arange(len(within)) % 16)
    assert batch_of(blocks)["position_ids"].ravel()[: len(wanted)].tolist() == wanted.tolist()


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_limit_tokenises_little_and_holds_out_the_same(make, tmp_path, small_chunks, monkeypatch, as_rows):
    monkeypatch.setattr(preparation, "_ESTIMATED_FROM", 1000)
    monkeypatch.setattr(preparation, "_ESTIMATE_SAMPLE", 1000)
    texts = [sample_text(seed, 50) for seed in range(500)]
    (path := tmp_path / "a.txt").write_text("".join(texts))
    path = write_rows(tmp_path / "a.jsonl", texts) if as_rows else path
    train, validation = make(path, do_eval=True, max_train_samples=5)
    cached = next((tmp_path / "cache").rglob("tokens.bin")).stat().st_size // 2
    whole_train, whole_validation = make(path, do_eval=True)
    assert cached < whole_train.token_count / 5
    assert validation.token_count == pytest.approx(whole_validation.token_count, rel=0 if as_rows else 0.05)
    assert ids_of(train) == train.tokens.ids[validation.token_count :][:80].tolist()
    assert make(path, do_eval=True, max_train_samples=5)[0].checksum == train.checksum
    assert make(path, max_train_samples=10**6)[0].checksum == make(path)[0].checksum
