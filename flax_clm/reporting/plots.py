"""`flax-clm plot`: the loss, the rate and the speed of one run or of several."""

import functools
import io
import os
import time
from pathlib import Path
from typing import Any

from flax_clm.errors import ArgumentError
from flax_clm.formats.paths import as_path, make_folder
from flax_clm.reporting.records import METRICS, Record, read_records

_PANELS = {"train_loss": "Loss", "train_learning_rate": "Learning rate", "train_tokens_per_second": "Tokens a second"}
_MARKED_POINTS = 20


def plot(*runs: Any, path: str | os.PathLike | None = None) -> Any:
    """A figure, which a notebook shows. A run is an output folder, a result of `train`, or a list of records."""
    figure = _new_figure()
    panels = dict(zip(_PANELS, figure.subplots(1, len(_PANELS), width_ratios=[3, 2, 2]), strict=True))
    histories, legend = list(map(_history, runs)), []
    for number, (name, history) in enumerate(zip(_names(runs), histories, strict=True)):
        for key, axes in [*panels.items(), ("eval_loss", panels["train_loss"])]:
            steps, values = ([record[each] for record in history if key in record] for each in ("step", key))
            style = "o--" if key == "eval_loss" else ".-" if len(steps) < _MARKED_POINTS else "-"
            (line,) = axes.plot(steps, values, style, color=f"C{number}", markersize=4, linewidth=1.2)
            if steps and key.endswith("_loss"):
                legend.append((line, f"{name}{'validation' if key == 'eval_loss' else 'training'}"))
    for key, axes in panels.items():
        axes.set(title=_PANELS[key], xlabel="step", xlim=(0, None), ylim=(None if key == "train_loss" else 0, None))
        axes.locator_params(axis="x", integer=True, nbins=5)
        axes.grid(alpha=0.3)
    panels["train_tokens_per_second"].yaxis.set_major_formatter("{x:,.0f}")
    if legend:
        panels["train_loss"].legend(*zip(*legend, strict=True), fontsize="small")
    if path is not None:
        try:
            figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=120)
        except ValueError as error:
            raise ArgumentError(f"Can't draw {path}: {error}.") from error
        make_folder(as_path(path).parent)
        as_path(path).write_bytes(picture.getvalue())
    return figure


def _new_figure() -> Any:
    from matplotlib.figure import Figure

    class Shown(Figure):
        """Without pyplot, whose figures live on until they are closed."""

        def _repr_png_(self) -> bytes:
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    return Shown(figsize=(11, 3.4), layout="constrained")


def _history(run: Any) -> list[Record]:
    if not isinstance(run, str | os.PathLike):
        return list(getattr(run, "history", run))
    folder = as_path(run)
    if not (records := read_records(folder.parent if folder.name == METRICS else folder)):
        raise ArgumentError(f"{run} has no records yet in a {METRICS}. Name the --output_dir of a run.")
    return records


def _names(runs: tuple[Any, ...]) -> list[str]:
    """None for a single run. Dollar signs would start a formula."""
    names = [str(run) if isinstance(run, str | os.PathLike) else f"run {at}" for at, run in enumerate(runs, start=1)]
    short = [Path(name).name for name in names]
    names = short if all(short) and len(set(short)) == len(short) else names
    return [name.replace("$", r"\$") + ": " if len(runs) > 1 else "" for name in names]


class LivePlot:
    """A callback for `train` that keeps a plot up to date in a notebook."""

    def __init__(self, every_seconds: float = 5.0) -> None:
        self._every_seconds, self._drawn_at = every_seconds, -every_seconds
        self._history: list[Record] = []
        self._display: Any = None

    def __call__(self, record: Record) -> None:
        from IPython.display import display

        self._history.append(record)
        is_milestone = not record.get("train_time_left")  # an evaluation, or the last step
        if is_milestone or time.monotonic() - self._drawn_at >= self._every_seconds:
            show = self._display.update if self._display else functools.partial(display, display_id=True)
            self._display = show(plot(self._history)) or self._display
            self._drawn_at = time.monotonic()
