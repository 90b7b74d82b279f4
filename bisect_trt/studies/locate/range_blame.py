"""Is a wrong result the backend's fault, or the model's for leaving fp16's range?"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...compare.metrics import difference, magnitudes
from ...core.formats import FP16, FP16_MAX
from ...core.results import Blame
from ...model.graph import Node
from ...model.values import widen
from ...probe.comparison import Comparison, worst
from ...reference.kernels import CannotRun
from ...reference.ranges import Narrowing


def range_problem(comparison: Comparison, actual: Mapping[str, np.ndarray] | None = None) -> tuple[Blame, Node] | None:
    """The node that takes these nodes out of fp16's range, if that alone is enough to make their results wrong.

    It is no explanation if the backend's `actual` results are also wrong where the range makes no difference.
    """
    for saturate in (False, True):
        narrowing = Narrowing(comparison.judge.precision, saturate=saturate)
        try:
            narrowed = comparison.rerun(narrowing)
            if (
                actual
                and not saturate
                and "overflow" in narrowing.first
                and _has_nan(narrowed)
                and not _has_nan(actual)
            ):
                continue  # The backend has clamped a large weight, such as a mask's, rather than made it infinite.
            wrong = bool(narrowing.first) and worst(comparison.rate(narrowed)) > 1
            if wrong and actual and not narrowing.inside and _wrong_elsewhere(comparison, narrowed, actual):
                return None
        except CannotRun:
            wrong = bool(narrowing.first)
        if wrong:
            blame: Blame = "overflow" if "overflow" in narrowing.first else "underflow"
            return blame, narrowing.first[blame]
        if "overflow" not in narrowing.first:
            break
    return ("overflow", narrowing.inside) if narrowing.inside else None


def _has_nan(arrays: Mapping[str, np.ndarray]) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in map(widen, arrays.values()))


def _wrong_elsewhere(
    comparison: Comparison, narrowed: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> bool:
    rest = {}
    for name, expected in comparison.expected.items():
        if (
            name in actual
            and expected.dtype.kind == "f"
            and expected.shape == narrowed[name].shape == actual[name].shape
        ):
            moved = difference(expected, narrowed[name]) > FP16.unit * magnitudes(expected)
            rest[name] = np.where(moved.reshape(expected.shape), expected, widen(actual[name]))
            if _loses_large_values(comparison, name, widen(actual[name])):
                return True
    return worst(comparison.rate(rest)) > comparison.judge.blame_ratio


def _loses_large_values(comparison: Comparison, name: str, actual: np.ndarray) -> bool:
    """Overflow makes a mask's -1e9 infinite, or clamps it. It does not make it small, or turn its sign."""
    expected = comparison.expected[name]
    lost = (np.abs(expected) > FP16_MAX) & ~np.isnan(actual)
    for saturate in (False, True):
        if not lost.any():
            return False
        narrowed = comparison.rerun(Narrowing(comparison.judge.precision, saturate=saturate))[name]
        if narrowed.shape != expected.shape:
            return False
        with np.errstate(all="ignore"):
            least = np.minimum(narrowed * np.sign(expected), FP16_MAX)
            lost &= (least > 0) & (actual * np.sign(expected) < least / 2)
    # A sum that overflows can do so to either side. A value that was only clamped cannot.
    return bool((lost & (np.isfinite(actual) | np.isfinite(narrowed))).any())
