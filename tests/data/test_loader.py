import random
import threading

import numpy as np
import pytest

from flax_clm import data_loader
from flax_clm.data.loader import BatchOrder
from flax_clm.ops.loss import IGNORED


@pytest.mark.parametrize("seed", range(30))
def test_each_epoch_takes_every_block_once(seed):
    rng = random.Random(seed)
    size, drop_last = rng.randint(1, 9), rng.random() < 0.5
    blocks = rng.randint(size if drop_last else 1, 40)
    order, position = BatchOrder(blocks, size, seed, drop_last), 0
    left = order.steps_left(0, 3)
    for epoch in range(3):
        seen = []
        for _ in range(order.steps_per_epoch):
            assert order.steps_left(position, 3) == left
            indices, position = order.take(position)
            seen, left = [*seen, *indices], left - 1
        assert len(set(seen)) == len(seen) == (blocks // size * size if drop_last else blocks)
        assert position == (epoch + 1) * blocks
    assert left == 0


def test_fractional_epochs_round_up():
    assert [BatchOrder(100, 10).steps_left(0, epochs) for epochs in (0.01, 0.25, 1.1)] == [1, 3, 11]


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
