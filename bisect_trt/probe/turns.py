"""A program runs one sample after another in the same context, where a stale buffer or shape shows.

Each request gets a new context, so the sample before has to be a part of it.
"""

from __future__ import annotations

import numpy as np

from ..backends.result import Result
from ..model.case import Case


class Turns:
    """Remembers the last sample that ran."""

    def __init__(self) -> None:
        self._last: dict[str, np.ndarray] | None = None
        self._shape_inputs: list[str] = []

    def next(self, case: Case) -> Case:
        """The case after the last sample, if one engine serves both. One that has its own history keeps that."""
        last = self._last
        if last is None or case.before:
            return case
        same_engine = all(np.array_equal(last[name], case.feeds[name]) for name in self._shape_inputs)
        return case.after(last) if same_engine else case

    def note(self, case: Case, result: Result) -> None:
        if result.status == "ran":
            self._last = case.feeds
            self._shape_inputs = [case.graph.inputs[index].name for index in result.shape_inputs]
