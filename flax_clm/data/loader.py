"""Batches, prefetched and sharded over the devices.

The next batch is a pure function of the seed, the rows consumed so far and the global batch size. So resuming reads
nothing twice, and the order is the same on any number of devices.
"""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import jax
import numpy as np

from flax_clm.data.blocks import Blocks
from flax_clm.errors import DataError
from flax_clm.parallel import Parallelism

_PREFETCH = 2


@dataclass(frozen=True)
class BatchOrder:
    """Which blocks each update takes. No batch spans two epochs."""

    blocks: int
    batch_size: int
    seed: int | None = None  # None keeps file order
    drop_last: bool = False

    def __post_init__(self) -> None:
        if self.drop_last and self.blocks < self.batch_size:
            raise DataError(
                f"The data has {self.blocks} blocks, fewer than one batch of {self.batch_size}. "
                "Drop --dataloader_drop_last, or lower the batch size."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_in(self.blocks)

    def _steps_in(self, rows: int) -> int:
        return rows // self.batch_size if self.drop_last else math.ceil(rows / self.batch_size)

    def steps_left(self, rows_consumed: int, epochs: float) -> int:
        epoch, offset = divmod(rows_consumed, self.blocks)
        done = (epoch + 1) * self.steps_per_epoch - self._steps_in(self.blocks - offset)
        # Rounded first, since 1.1 * 10 is a little over 11.
        return max(math.ceil(round(epochs * self.steps_per_epoch, 6)) - done, 0)

    def position_after(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.blocks + rest * self.batch_size

    def take(self, rows_consumed: int) -> tuple[np.ndarray, int]:
        """The next batch's blocks, and the rows consumed after it. Dropped rows count as consumed."""
        epoch, start = divmod(rows_consumed, self.blocks)
        if not self._steps_in(self.blocks - start):
            epoch, start = epoch + 1, 0
        stop = min(start + self.batch_size, self.blocks)
        indices = np.arange(start, stop) if self.seed is None else _shuffled(self.blocks, self.seed, epoch)[start:stop]
        return indices, epoch * self.blocks + (stop if self._steps_in(self.blocks - stop) else self.blocks)


@lru_cache(maxsize=1)
def _shuffled(blocks: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    return np.random.RandomState([seed, epoch]).permutation(blocks)


class DataLoader:
    """Iterates over this host's rows of each batch, as the layout's step takes them. Close it to end its thread."""

    def __init__(
        self,
        blocks: Blocks,
        order: BatchOrder,
        micro_batches: int,
        layout: Parallelism,
        rows_consumed: int = 0,
        repeat: bool = False,
    ) -> None:
        self.rows_consumed = rows_consumed  # by the batches handed out, not by those prefetched
        self.last_tokens = 0  # in the batch handed out last, on all hosts, padding aside
        self._blocks, self._order, self._layout = blocks, order, layout
        rows = math.ceil(order.batch_size / (micro_batches * jax.device_count()))
        self._shape = (micro_batches, jax.process_count(), jax.local_device_count(), rows)
        self._planned = rows_consumed
        self._end = math.inf if repeat else (rows_consumed // len(blocks) + 1) * len(blocks)
        self._thread = ThreadPoolExecutor(1, "flax_clm-loader")
        self._queue: deque[tuple[Future, int]] = deque()

    def _load(self, indices: np.ndarray) -> tuple[dict[str, Any], int]:
        padded = np.pad(indices, (0, math.prod(self._shape) - len(indices)), constant_values=len(self._blocks))
        batch = self._blocks.batch(padded.reshape(self._shape)[:, jax.process_index()])
        return {name: self._layout.shard(array) for name, array in batch.items()}, self._blocks.tokens_in(indices)

    def __next__(self) -> dict[str, jax.Array]:
        while len(self._queue) <= _PREFETCH and self._planned < self._end:
            indices, self._planned = self._order.take(self._planned)
            self._queue.append((self._thread.submit(self._load, indices), self._planned))
        if not self._queue:
            self.close()
            raise StopIteration
        loading, self.rows_consumed = self._queue.popleft()
        batch, self.last_tokens = loading.result()
        return batch

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def data_loader(
    blocks: Blocks | np.ndarray,
    per_device_batch_size: int,
    *,
    gradient_accumulation_steps: int = 1,
    seed: int | None = None,
    drop_last: bool = False,
    rows_consumed: int = 0,
    repeat: bool = False,
) -> DataLoader:
    """Batches of `blocks` (or of a 2-D array's rows) to the end of the epoch, or without end. A `seed` shuffles."""
    if not isinstance(blocks, Blocks):
        rows = np.asarray(blocks)
        if rows.ndim != 2 or rows.dtype.kind not in "iu" or rows.shape[1] < 2 or not len(rows):
            raise DataError(f"Blocks must be a 2-D array of token ids, not {rows.dtype} of shape {rows.shape}.")
        blocks = Blocks(rows.reshape(-1), rows.shape[1])
    batch_size = per_device_batch_size * gradient_accumulation_steps * jax.device_count()
    order = BatchOrder(len(blocks), batch_size, seed, drop_last)
    return DataLoader(blocks, order, gradient_accumulation_steps, Parallelism(), rows_consumed, repeat)
