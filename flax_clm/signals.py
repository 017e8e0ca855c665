"""Handling SIGINT and SIGTERM for a while."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handled_by(handler: Any) -> Iterator[None]:
    """Only the main thread may set handlers. In another, this does nothing."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    former = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, each in former.items():
            signal.signal(number, signal.SIG_DFL if each is None else each)  # None: it wasn't set from Python
