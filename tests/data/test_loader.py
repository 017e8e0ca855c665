import math
import random
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from flax_clm import data_loader
from flax_clm.data.blocks import TextBlocks
from flax_clm.data.corpus import Corpus, Mixer
from flax_clm.data.loader import BatchOrder, DataLoader
from flax_clm.ops.loss import IGNORED


@pytest.mark.parametrize("seed", range(100))
def test_each_epoch_takes_every_block_once(seed):
    rng = random.Random(seed)
    size, drop_last = rng.randint(1, 9), rng.random() < 0.5
    blocks = rng.randint(size if drop_last else 1, 40)
    order, position = BatchOrder(blocks, size, seed, drop_last, 3, seed % 2 * rng.randint(1, 30)), 0
    mixer = Mixer(Corpus.of(TextBlocks.of_ids(np.zeros(2 * blocks, int), 2)), seed, None)
    step, last_step, ends = 0, order.last_step(0, 0, 3), order.epoch_ends(0, 0)
    for epoch in range(3):
        seen = []
        while position < (epoch + 1) * blocks:
            assert order.last_step(position, step, 3) == last_step
            ends_from_here = order.epoch_ends(position, step)
            rows, position = order.take(position, step := step + 1)
            seen += [index for _, index in mixer.take(rows)]
            assert any(step in each for each in ends) == any(step in each for each in ends_from_here)
            assert any(step in each for each in ends) == (position == (epoch + 1) * blocks)
        assert len(set(seen)) == len(seen) > (blocks - size if drop_last else blocks - 1)
    assert step == last_step


@pytest.mark.parametrize("seed", range(20))
def test_the_hosts_together_take_every_block_once(seed, monkeypatch):
    rng = random.Random(seed)
    hosts, devices, micro_batches, size, blocks = (rng.randint(1, most) for most in (4, 3, 3, 30, 70))
    for name, value in {"process_count": hosts, "local_device_count": devices, "device_count": hosts * devices}.items():
        monkeypatch.setattr(jax, name, lambda value=value: value)
    corpus, on_the_host = Corpus.of(TextBlocks.of_ids(np.arange(blocks).repeat(2), 2)), SimpleNamespace(shard=np.array)
    seen = []
    for host in range(hosts):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        batches = list(DataLoader(corpus, BatchOrder(blocks, size, seed, False, micro_batches), on_the_host))
        assert len(batches) == math.ceil(blocks / size)
        seen += [label for batch in batches for label in batch["labels"][..., 0].ravel() if label != IGNORED]
    assert sorted(seen) == list(range(blocks))


def test_fractional_epochs_round_up():
    assert [BatchOrder(100, 10).last_step(0, 0, epochs) for epochs in (0.01, 0.25, 1.1)] == [1, 3, 11]


def test_a_loader_continues_from_any_position_whatever_was_prefetched():
    def batches(count, **options):
        loader = data_loader(np.arange(20).repeat(2).reshape(20, 2), 4, seed=1, repeat=True, **options)
        taken = [
            (np.asarray(next(loader)["input_ids"])[..., 0].ravel().tolist(), loader.rows_consumed) for _ in range(count)
        ]
        loader.close()
        return taken

    unbroken = batches(15)
    assert [rows for rows, _ in unbroken[:5]] != [rows for rows, _ in unbroken[5:10]]
    for stop in (3, 5, 12):
        assert batches(15 - stop, rows_consumed=unbroken[stop - 1][1]) == unbroken[stop:]


def test_one_epoch_in_file_order_pads_the_last_batch_and_ends_its_thread():
    rows = np.arange(15).reshape(5, 3)
    labels = np.concatenate([np.asarray(batch["labels"]).reshape(-1, 3) for batch in data_loader(rows, 2)])
    assert labels.tolist() == [*rows.tolist(), [IGNORED] * 3]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("flax_clm")]
