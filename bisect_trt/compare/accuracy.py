"""Accuracy budgets: how far a model's outputs may be from the reference's, in the user's own metrics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..core.errors import InputError
from ..core.text import budget_text, quoted
from .metrics import as_numbers, difference, magnitudes, norm, relative_error

Outputs = Mapping[str, np.ndarray]
Scores = dict[str, float]

# For each metric: an example, and the limits that make sense.
_METRICS = {
    "l2": ("1e-2", "above 0", lambda limit: 0 < limit < math.inf),
    "cosine": ("0.999", "above 0 and below 1", lambda limit: 0 < limit < 1),
    "psnr": ("40", "above 0, in dB", lambda limit: 0 < limit < 1000),
    "top1": ("0.99", "above 0 and at most 1", lambda limit: 0 < limit <= 1),
}


@dataclass(frozen=True)
class Budget:
    """Each limit holds for each output: on its worst sample or, for top1, over the rows of all samples."""

    limits: Mapping[str, float]

    @classmethod
    def parse(cls, texts: Iterable[str]) -> Budget:
        limits: dict[str, float] = {}
        for text in (part for flag in texts for part in flag.split(",")):
            metric, _, number = (word.strip() for word in text.lower().partition("="))
            if metric not in _METRICS:
                examples = ", ".join(f"{name}={example}" for name, (example, _, _) in _METRICS.items())
                raise InputError(f"--accuracy has no metric {quoted(metric)}. Give one of these: {examples}.")
            example, wanted, is_valid = _METRICS[metric]
            try:
                limit = float(number)
            except ValueError:
                limit = math.nan
            if not is_valid(limit):
                raise InputError(
                    f"--accuracy cannot be {quoted(text)}. Give a number {wanted}, such as {metric}={example}."
                )
            if limits.setdefault(metric, limit) != limit:
                raise InputError(f"--accuracy has two limits for {metric}. Give one.")
        return cls(limits or {"l2": 1e-2})

    def __str__(self) -> str:
        return budget_text(self.limits)

    def score(self, samples: Iterable[tuple[Outputs, Outputs]], give_up: float = math.inf) -> Scores:
        """The worst value of each metric and then of l2, over pairs of expected and actual outputs.

        No more samples are read once one of them spends more than `give_up`.
        """
        scores = {"l2": 0.0, "cosine": 1.0, "psnr": math.inf, "top1": 1.0}
        rows: dict[str, list[np.ndarray]] = {}
        for expected, actual in samples:
            for name, wanted in expected.items():
                got = actual.get(name)
                if got is None or got.shape != wanted.shape or np.isinf(difference(wanted, got)).any():
                    return self._chosen({"l2": math.inf, "cosine": -1.0, "psnr": -math.inf, "top1": 0.0})
                scores["l2"] = max(scores["l2"], relative_error(wanted, got))
                if wanted.size and self.limits.keys() != {"l2"}:
                    scores["cosine"] = min(scores["cosine"], _cosine(wanted, got))
                    scores["psnr"] = min(scores["psnr"], _psnr(wanted, got))
                    rows.setdefault(name, []).append(_labels(wanted) == _labels(got))
            if self.spent(scores) > give_up:
                break
        scores["top1"] = min((float(np.concatenate(same).mean()) for same in rows.values()), default=1.0)
        return self._chosen(scores)

    def spent(self, scores: Scores) -> float:
        """The share of the budget that is used up, on a scale that grows with the error. Over 1 misses it."""
        return max(_spent(metric, scores[metric], limit) for metric, limit in self.limits.items())

    def _chosen(self, scores: Scores) -> Scores:
        return {metric: scores[metric] for metric in (*self.limits, "l2")}


def magnified(expected: Outputs, actual: Outputs, gain: float) -> Outputs:
    """The actual outputs, with the error of each float one multiplied by `gain`."""
    result = dict(actual)
    for name, wanted in expected.items():
        if gain != 1 and wanted.dtype.kind == "f" and name in actual and actual[name].shape == wanted.shape:
            with np.errstate(all="ignore"):
                result[name] = np.where(np.isfinite(wanted), wanted + gain * (actual[name] - wanted), actual[name])
    return result


def _spent(metric: str, value: float, limit: float) -> float:
    if metric == "l2":
        return value / limit
    if metric == "psnr":
        return float(10 ** ((limit - value) / 20))
    if value >= 1 or limit == 1:
        return 0.0 if value >= 1 else math.inf
    share = (1 - value) / (1 - limit)
    return math.sqrt(share) if metric == "cosine" else share


def _cosine(expected: np.ndarray, actual: np.ndarray) -> float:
    if not difference(expected, actual).any():
        return 1.0
    scale = norm(magnitudes(expected)) * norm(magnitudes(actual))
    if expected.dtype == object or not scale:
        return 0.0
    first, second = (np.nan_to_num(as_numbers(array), posinf=0, neginf=0) for array in (expected, actual))
    return float(first @ second / scale)


def _psnr(expected: np.ndarray, actual: np.ndarray) -> float:
    """The peak is the reference's largest magnitude."""
    noise = norm(difference(expected, actual)) / math.sqrt(expected.size)
    return 20 * math.log10((magnitudes(expected).max() or 1) / noise) if noise else math.inf


def _labels(array: np.ndarray) -> np.ndarray:
    """Each row's best class, along the last axis. Integers are labels already."""
    if array.dtype.kind in "biuO" or not array.ndim:
        return array.reshape(-1)
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return np.asarray(array.argmax(-1)).reshape(-1)
