import jax
import ml_dtypes
import numpy as np
import pytest
from flax import serialization

from flax_clm.formats import flax_msgpack
from flax_clm.formats.arrays import contiguous


def random_tree(rng, depth=0):
    if depth and (depth == 3 or rng.random() < 0.5):
        shape = rng.choice([0, 1, 2, 3, 17, 64, 128], rng.integers(0, 3))
        return np.asarray(rng.standard_normal(shape)).astype(rng.choice([np.float32, ml_dtypes.bfloat16, np.int32]))
    return {f"key{index:02}": random_tree(rng, depth + 1) for index in range(rng.choice([0, 2, 17]) if depth else 3)}


@pytest.mark.parametrize("chunk_bytes", [2**30, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_the_bytes_are_flaxs_and_read_back(tmp_path, monkeypatch, seed, chunk_bytes):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    monkeypatch.setattr(flax_msgpack, "_MAX_CHUNK_BYTES", chunk_bytes)
    tree, path = random_tree(np.random.default_rng(seed)), tmp_path / "tree.msgpack"
    flax_msgpack.write_tree(path, tree)
    assert path.read_bytes() == serialization.msgpack_serialize(tree)
    jax.tree.map(
        lambda lazy, x: np.testing.assert_array_equal(lazy.read(), x, strict=True), flax_msgpack.read_tree(path), tree
    )


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = serialization.msgpack_serialize({"a": {"b": np.ones((3, 4), np.float32)}, "count": np.array(3)})
    for content in [whole[:size] for size in range(len(whole))] + [b"version https://git-lfs.github.com/spec/v1\n"]:
        (tmp_path / "cut").write_bytes(content)
        with pytest.raises(ValueError, match="cut short"):
            flax_msgpack.read_tree(tmp_path / "cut")


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (33, 100), (700, 300)])
def test_contiguous_transposes(shape):
    view = np.random.default_rng(0).standard_normal(shape).astype(np.float16).T
    result = contiguous(view, np.float32)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, view.astype(np.float32), strict=True)
