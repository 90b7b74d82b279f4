"""The time limit of a run."""

import math
import time


class OutOfTime(Exception):
    """The time limit passed. The search keeps what it has found so far."""


class Clock:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.limit = math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def check(self) -> None:
        if self.elapsed > self.limit:
            raise OutOfTime
