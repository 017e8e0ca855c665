"""The training's progress bar. In a log file, where a bar can't be redrawn, it is a line every half minute."""

import io
import logging
import sys
from typing import Any

from tqdm.auto import tqdm

from flax_clm import hosts

logger = logging.getLogger(__name__)


class ProgressBar:
    def __init__(self, step: int, total_steps: int) -> None:
        self._step, self._total_steps = step, total_steps
        self._is_live = hosts.is_leader() and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: Any = None

    def advance(self, status: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            if self._bar.update() and not self._is_live:
                logger.info("%s", self._bar)
            return
        # Started after the first step, so that compiling doesn't count towards the time left.
        self._bar = tqdm(
            desc="Training",
            initial=self._step + 1,
            total=self._total_steps,
            postfix=status,
            smoothing=0,  # finished steps are seen in bursts
            miniters=1,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            **({"dynamic_ncols": True} if self._is_live else {"file": io.StringIO(), "mininterval": 30}),
        )
        if not self._is_live:
            logger.info("%s", self._bar)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
