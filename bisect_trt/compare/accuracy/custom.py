"""The user's own measure, from --metric."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

from ...core.errors import InputError
from ...core.text import printable
from ...core.user_code import UserFunction
from .distances import L2
from .measure import Group, Measure, Outputs, Reading


class Custom(Measure):
    """The mean of a function's score for each sample, where higher is better."""

    range = "that is the least mean score"
    best, worst = math.inf, -math.inf

    def __init__(self, function: UserFunction) -> None:
        self.function = function

    def allows(self, limit: float) -> bool:
        return math.isfinite(limit)

    def groups(self, expected: Outputs, names: Sequence[str], named: bool) -> list[Group]:
        return [tuple(names)]

    def can_read(self, expected: Outputs, actual: Outputs) -> bool:
        return True

    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        # It gets copies, since the reference's outputs serve every later comparison.
        result = self.function(*({name: array.copy() for name, array in side.items()} for side in (expected, actual)))
        score = _unwrapped(result)
        if not isinstance(score, numbers.Real) or math.isnan(score):
            raise InputError(
                f"{self.function} returned {printable(reprlib.repr(result))}. "
                "A --metric function has to return one number, where higher is better."
            )
        return Reading(float(score))

    def error(self, expected: Outputs, actual: Outputs) -> float:
        alike = [name for name in expected if expected[name].shape == actual[name].shape]
        return max((L2().error({name: expected[name]}, {name: actual[name]}) for name in alike), default=0.0)

    def spent(self, value: float, limit: float) -> float:
        """The scale is unknown. A limit between 0 and 1 is taken for a share."""
        if 0 < limit < 1:
            return super().spent(value, limit)
        return max(1 + (limit - value) / (abs(limit) or 1), 0.0)


def _unwrapped(result: Any) -> Any:
    """The number in a NumPy or PyTorch value of one element."""
    return result.item() if hasattr(result, "item") and math.prod(result.shape) == 1 else result
