"""Ctrl-C, SIGTERM and SIGHUP. People and programs repeat them, and a repeat must not cut the cleanup short."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
PATIENCE_SECONDS = 10


class StopHandler:
    """The first signal calls `on_stop`, or raises KeyboardInterrupt if there is none.

    Repeats do nothing for `PATIENCE_SECONDS`. After that the run may be stuck, so they raise KeyboardInterrupt.
    """

    def __init__(self) -> None:
        self.on_stop: Callable[[], None] | None = None
        self._first = math.inf

    @property
    def stopping(self) -> bool:
        return self._first != math.inf

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._first > PATIENCE_SECONDS

    def __call__(self, *_: object) -> None:
        if self.overdue:
            raise KeyboardInterrupt
        if not self.stopping:
            self._first = time.monotonic()
            if self.on_stop is None:
                raise KeyboardInterrupt
            self.on_stop()


@contextlib.contextmanager
def stop_handler(afterwards: Any = signal.default_int_handler) -> Iterator[StopHandler]:
    """Take over the signals that would raise KeyboardInterrupt in this thread. The caller's own handlers stand.

    Nested uses share the outermost one's handler, so that no signal falls between two of them.
    """
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if in_main}
    handler = next((each for each in handlers.values() if isinstance(each, StopHandler)), StopHandler())
    numbers = [number for number, each in handlers.items() if each is signal.default_int_handler]
    try:
        for number in numbers:
            signal.signal(number, handler)
        yield handler
    finally:
        for number in numbers:
            signal.signal(number, afterwards)
