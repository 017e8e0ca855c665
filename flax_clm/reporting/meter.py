"""Follows the steps that the devices have finished, a little behind those that the host has dispatched."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from flax_clm.errors import TrainingError
from flax_clm.reporting.progress import ProgressBar

# The devices always have this many steps queued, so they never wait for the host. More would delay the answer to an
# interrupt. It is fixed so that all hosts learn of a step's loss and requests at the same point.
_STEPS_AHEAD = 2
_SMALLEST_LOSS_SCALE = 2.0**-8


@dataclass
class Counters:
    """Saved in each checkpoint, so that a resumed run's records are those of an unbroken one."""

    loss_sum: float = 0.0
    targets: int = 0
    tokens: int = 0
    seconds: float = 0.0  # in steps: without compiling, evaluating or saving

    def add(self, other: "Counters") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def loss(self) -> float:
        return self.loss_sum / max(self.targets, 1)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class Meter:
    def __init__(self, step: int, total_steps: int, saved: dict[str, Any] | None) -> None:
        self.run = Counters(**saved["run"]) if saved else Counters()
        self.period = Counters(**saved["period"]) if saved else Counters()  # since the last record
        self.requests = 0  # the most urgent that any host has sent along with a step
        self._step = step
        self._pending: deque[tuple[dict[str, Any], int]] = deque()
        self._latest: dict[str, float] = {}
        self._clock = time.perf_counter()
        self._bar = ProgressBar(step, total_steps)

    def counters(self) -> dict[str, Any]:
        return {"run": dict(vars(self.run)), "period": dict(vars(self.period))}

    def add(self, metrics: dict[str, jax.Array], tokens: int) -> None:
        """Note a step that has been dispatched, and take in an earlier one."""
        for value in metrics.values():
            value.copy_to_host_async()
        self._pending.append((metrics, tokens))
        if len(self._pending) > _STEPS_AHEAD:
            self._take_in()

    def wait(self) -> None:
        while self._pending:
            self._take_in()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that isn't training. It starts once every step so far is known to be finite."""
        self.wait()
        yield
        self._clock = time.perf_counter()

    def _take_in(self) -> None:
        metrics, tokens = self._pending.popleft()
        self._latest = latest = {name: value.item() for name, value in metrics.items()}
        self._step += 1
        self.requests = max(self.requests, int(latest["request"]))
        self._check_finite()
        now = time.perf_counter()
        step = Counters(latest["loss"] * latest["targets"], int(latest["targets"]), tokens, now - self._clock)
        self._clock = now
        self.run.add(step)
        self.period.add(step)
        self._bar.advance(f"loss {latest['loss']:.3f}, {self.period.tokens_per_second:,.0f} tokens/s")

    def _check_finite(self) -> None:
        loss, norm, scale = self._latest["loss"], self._latest["grad_norm"], self._latest.get("loss_scale")
        # In float16, overflowing gradients are how the loss scale finds its level.
        if math.isfinite(loss) and (math.isfinite(norm) or (scale or 0) > _SMALLEST_LOSS_SCALE):
            return
        what = f"gradient norm is {norm}" if math.isfinite(loss) else f"loss is {loss}"
        remedy = "Lower --learning_rate" + (", or use --dtype bfloat16" if scale else " or raise --warmup_steps")
        raise TrainingError(
            f"Stopped: the {what} at step {self._step}, not finite. Those weights weren't saved. {remedy}."
        )

    def record(self, learning_rate: float, epoch: float) -> dict[str, Any]:
        """The training record for the steps since the last one."""
        self.wait()
        period, self.period = self.period, Counters()
        norm = self._latest["grad_norm"]
        record = {
            "step": self._step,
            "train_loss": period.loss,
            "train_learning_rate": learning_rate,
            "train_grad_norm": norm if math.isfinite(norm) else None,
            "train_tokens_per_second": period.tokens_per_second,
            "train_time": self.run.seconds,
            "train_epoch": epoch,
        }
        return record | ({"train_loss_scale": self._latest["loss_scale"]} if "loss_scale" in self._latest else {})

    def results(self) -> dict[str, Any]:
        """For the whole run."""
        return {
            "train_loss": self.run.loss,
            "train_steps": self._step,
            "train_tokens": self.run.tokens,
            "train_time": self.run.seconds,
            "train_tokens_per_second": self.run.tokens_per_second,
        }

    def close(self) -> None:
        self._bar.close()
