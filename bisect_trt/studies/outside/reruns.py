"""Rerun the reference on wrong inputs, a bounded number of times, and keep the mistakes that fit."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from ...core.text import quoted
from .arrays import CLOSER, Arrays, Mistake, OutputMatcher, Run, bytes_of, distance, is_numeric, kind_of
from .input_mistakes import wrong_inputs

MOST_RUNS = 120
_FITTED_INPUTS = 3
_FITTING_STEPS = 6
# One free number fits a handful of values by chance.
_FEWEST_FITTED_VALUES = 8
# With about a hundred tries, one of them gets two digits right by luck.
_CONVINCING_DIGITS = 4.5


@dataclass
class Reruns:
    """`found` gives, for each mistake, the observed outputs that it reproduces. Those in `weak` may do so by chance."""

    inputs: Arrays
    observed: Arrays
    wrong: list[str]
    matcher: OutputMatcher
    run: Run
    count: int = 0
    complete: bool = True
    found: dict[Mistake, set[str]] = field(default_factory=dict)
    weak: set[Mistake] = field(default_factory=set)

    def try_mistakes(self) -> None:
        floats = [name for name, array in self.inputs.items() if kind_of(array) == "f" and array.size]
        for name in sorted(floats, key=lambda name: -self.inputs[name].size)[:_FITTED_INPUTS]:
            self._fit_offset(name)

        # Different mistakes can give the same bytes. Those of one kind are one mistake; the others are rivals.
        results: dict[bytes, tuple[set[str], bool]] = {}
        seen = set()
        for mistake, changed in wrong_inputs(self.inputs):
            key = _fingerprint(changed)
            if (key, mistake.kind) in seen:
                continue
            seen.add((key, mistake.kind))
            if key not in results:
                if self.count >= MOST_RUNS:
                    self.complete = False
                    return
                results[key] = self._assess(self._rerun(changed))
            self._record(mistake, *results[key])

    def _rerun(self, changed: Arrays) -> Arrays:
        self.count += 1
        return self.run(self.inputs | changed) or {}

    def _record(self, mistake: Mistake, reproduced: set[str], convincing: bool) -> None:
        if reproduced.intersection(self.wrong) and mistake not in self.found:
            self.found[mistake] = reproduced
            if not convincing:
                self.weak.add(mistake)

    def _assess(self, outputs: Arrays) -> tuple[set[str], bool]:
        """Which observed outputs these reproduce, and whether that is more than chance."""
        reproduced = self._reproduced(outputs)
        digits = sum(
            _digits_explained(self.matcher.expected[name], outputs[name], self.observed[name])
            for name in reproduced.intersection(self.wrong)
        )
        return reproduced, digits >= _CONVINCING_DIGITS

    def _reproduced(self, outputs: Arrays) -> set[str]:
        return {
            name
            for name, got in self.observed.items()
            if name in outputs
            and self.matcher.agree(name, outputs[name], got)
            and (
                name not in self.wrong
                or distance(outputs[name], got) * CLOSER <= distance(self.matcher.expected[name], got)
            )
        }

    def _fit_offset(self, name: str) -> None:
        """Find a constant added to one input, such as a mean that was not subtracted, by the secant method."""
        expected, array = self.matcher.expected, self.inputs[name]
        usable = [
            key
            for key in self.wrong
            if kind_of(expected[key]) == "f" and expected[key].shape == self.observed[key].shape
        ]
        if sum(expected[key].size for key in usable) < _FEWEST_FITTED_VALUES:
            return

        def residual(outputs: Arrays) -> np.ndarray | None:
            if any(key not in outputs or outputs[key].shape != expected[key].shape for key in usable):
                return None
            return np.concatenate([(outputs[key].astype(np.float64) - self.observed[key]).ravel() for key in usable])

        values = array.astype(np.float64)
        previous, offset, before = 0.0, float(np.abs(values).max() or 1) / 10, residual(expected)
        best: tuple[float, float, Arrays] = (np.inf, 0.0, {})
        for _ in range(_FITTING_STEPS):
            if before is None or not np.isfinite(offset):
                break
            outputs = self._rerun({name: np.asarray(values + offset).astype(array.dtype)})
            after = residual(outputs)
            if after is None:
                break
            if (error := float(after @ after)) < best[0]:
                best = (error, offset, outputs)
            slope = (after - before) / (offset - previous)
            step = float((slope @ after) / (slope @ slope))
            if abs(step) <= abs(offset) * 1e-7:
                break
            previous, offset, before = offset, offset - step, after

        clause = f"the input {quoted(name)} arrived with the constant {best[1]:+.4g} added to it"
        fix = "Look for a constant, such as a mean, that your preprocessing subtracts twice or not at all."
        self._record(Mistake("shifted", clause, fix), *self._assess(best[2]))


def _digits_explained(wanted: np.ndarray, predicted: np.ndarray, got: np.ndarray) -> float:
    """Over all values, by how many decimal digits `predicted` is nearer to `got` than `wanted` is."""
    if wanted.shape != got.shape or not is_numeric(got):
        return got.size
    if kind_of(wanted) != "f":
        return float(np.count_nonzero(wanted != got))
    right, guess, seen = (array.astype(np.float64).ravel() for array in (wanted, predicted, got))
    # Saturation ends at whole numbers whatever caused it, and a value near zero only counts by its own digits.
    scale = np.minimum(np.abs(seen - right), np.where(np.abs(seen) < 2, np.abs(seen - np.rint(seen)), np.abs(seen)))
    digits = np.log10(scale / np.maximum(np.abs(seen - guess), np.abs(seen) * 1e-7))
    # Any guess gets the first half digit of some values.
    return float(np.maximum(digits[np.isfinite(digits)] - 0.5, 0).sum())


def _fingerprint(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(repr((name, arrays[name].shape)).encode())
        digest.update(bytes_of(arrays[name]).data)
    return digest.digest()
