"""Plots of training records, for `flax-clm plot`, notebooks and the model card.

Nothing here uses pyplot or changes matplotlib's settings, so any thread may draw.
"""

import io
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

from flax_clm.errors import ArgumentError, explain, one_line
from flax_clm.formats.paths import as_path, make_folder
from flax_clm.reporting.records import METRICS, Record, read_records

logger = logging.getLogger(__name__)

_MARKED_POINTS = 20


def plot(*runs: Any, path: str | os.PathLike | None = None) -> Any:
    """Returns a figure, which a notebook shows. A run is an output folder, a result of `train` or a list of records."""
    histories = list(map(_history, runs))
    figure = _new_figure(width=11)
    loss, rate, speed = figure.subplots(1, 3, width_ratios=[3, 2, 2])
    _draw_losses(loss, histories, _label_prefixes(runs))
    for number, history in enumerate(histories):
        _draw_line(rate, history, "train_learning_rate", number)
        _draw_line(speed, history, "train_tokens_per_second", number)
    _label(rate, "Learning rate", lowest=0)
    _label(speed, "Tokens per second", lowest=0)
    speed.yaxis.set_major_formatter("{x:,.0f}")
    if path is not None:
        with explain(ValueError, ArgumentError, f"Can't draw {path}"):
            figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=120)
        make_folder(as_path(path).parent)
        as_path(path).write_bytes(picture.getvalue())
    return figure


def loss_curve_svg(history: list[Record]) -> str | None:
    """The model card's picture, or None if there is none. The same records always give the same text."""
    if not any("train_loss" in record or "eval_loss" in record for record in history):
        return None
    try:
        figure = _new_figure(width=6.4)
        _draw_losses(figure.subplots(), [history], [""])
        figure.savefig(picture := io.StringIO(), format="svg", metadata={"Date": None})
    except Exception as error:  # the user's MPLBACKEND or matplotlibrc must not fail a finished run
        logger.warning("The model card has no loss curve, since matplotlib failed: %s", one_line(error))
        return None
    # matplotlib's element ids are random unless a global setting is changed, so number them instead.
    ids: dict[str, int] = {}
    return re.sub(r'(?<=[#"])[mp][0-9a-f]{10}\b', lambda id: f"id{ids.setdefault(id[0], len(ids))}", picture.getvalue())


def _draw_losses(axes: Any, histories: list[list[Record]], prefixes: list[str]) -> None:
    legend = []
    for number, (history, prefix) in enumerate(zip(histories, prefixes, strict=True)):
        for key, label in {"train_loss": "training", "eval_loss": "validation"}.items():
            line = _draw_line(axes, history, key, number)
            if len(line.get_xdata()):
                legend.append((line, prefix + label))
    if legend:
        axes.legend(*zip(*legend, strict=True), fontsize="small")
    _label(axes, "Loss")


def _draw_line(axes: Any, history: list[Record], key: str, number: int) -> Any:
    steps, values = ([record[each] for record in history if key in record] for each in ("step", key))
    training_style = ".-" if len(steps) < _MARKED_POINTS else "-"
    style = "o--" if key == "eval_loss" else training_style
    return axes.plot(steps, values, style, color=f"C{number}", markersize=4, linewidth=1.2)[0]


def _label(axes: Any, title: str, lowest: float | None = None) -> None:
    axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(lowest, None))
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.grid(alpha=0.3)


def _new_figure(width: float) -> Any:
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:  # without pyplot, a notebook shows a figure only through this
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    return NotebookFigure(figsize=(width, 3.4), layout="constrained")


def _history(run: Any) -> list[Record]:
    if not isinstance(run, str | os.PathLike):
        return list(getattr(run, "history", run))
    folder = as_path(run)
    if not (records := read_records(folder.parent if folder.name == METRICS else folder)):
        raise ArgumentError(f"{run} has no records yet in a {METRICS}. Name the --output_dir of a run.")
    return records


def _label_prefixes(runs: tuple[Any, ...]) -> list[str]:
    """The runs' names for the legend, if there are several. Unescaped, a dollar sign would start a formula."""
    names = [str(run) if isinstance(run, str | os.PathLike) else f"run {at}" for at, run in enumerate(runs, start=1)]
    short = [Path(name).name for name in names]
    names = short if all(short) and len(set(short)) == len(short) else names
    return [name.replace("$", r"\$") + ": " if len(runs) > 1 else "" for name in names]


class LivePlot:
    """A callback for `train` that keeps a plot up to date in a notebook."""

    def __init__(self, every_seconds: float = 5.0) -> None:
        self._every_seconds = every_seconds
        self._drawn_at = -every_seconds
        self._history: list[Record] = []
        self._display: Any = None

    def __call__(self, record: Record) -> None:
        from IPython.display import display

        self._history.append(record)
        is_milestone = not record.get("train_time_left")  # an evaluation, or the last step
        if is_milestone or time.monotonic() - self._drawn_at >= self._every_seconds:
            if self._display:
                self._display.update(plot(self._history))
            else:
                self._display = display(plot(self._history), display_id=True)
            self._drawn_at = time.monotonic()
