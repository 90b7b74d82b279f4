"""A token that differs from the reference's, and whether the two were so close that rounding explains it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...compare.accuracy import Outputs
from ...compare.metrics import magnitudes, norm
from ...probe.outcome import Probe
from .language import Language

# Two logits err, each by its own step's rounding and by that in the cache, and some steps by more than is typical.
_TYPICAL_ERRORS = 8
# However far rounding reaches, a token whose logit is this far behind is plainly the less likely one.
_WIDEST_TIE = 0.5


@dataclass(frozen=True)
class Flip:
    """Of the batch's texts, the one with the worst change.

    In the reference's logits, `gap` lies between the two tokens, `margin` between its best two, and `size` is their
    root mean square. A model that gives no logits has none of these.
    """

    language: Language
    wanted: int
    got: int
    gap: float = 0.0
    size: float = 0.0
    margin: float | None = None

    def __str__(self) -> str:
        margin = "" if self.margin is None else f", where the best two logits are {self.margin:.2g} apart"
        return f"from token {self.wanted} to {self.got}{margin}"

    def is_tie(self, probe: Probe) -> bool:
        """`probe` is the step's, with the noise of its rounding measured."""
        if self.language.logits is None:
            return probe.passed
        found = probe.judgements.get(self.language.logits)
        if found is None:
            return False
        # Under the user's own tolerance, no noise is measured.
        reach = _TYPICAL_ERRORS * found.typical * self.size or found.atol + found.rtol * self.size
        return self.gap <= min(reach, _WIDEST_TIE)


def find_flip(language: Language, expected: Outputs, actual: Outputs) -> Flip | None:
    wanted, got = language.picks(expected), language.picks(actual)
    flips = [
        _flip(language, expected, row, int(wanted[row]), int(got[row]))
        for row in np.flatnonzero(wanted != got).tolist()
    ]
    return max(flips, key=lambda flip: flip.gap, default=None)


def excused(tie: Flip, expected: Outputs, actual: Outputs) -> Outputs:
    """The actual outputs with the tie decided as on the reference, so that a budget of tokens does not count it."""
    language, result = tie.language, dict(actual)
    if language.picked is not None:
        result[language.picked] = expected[language.picked]
    if language.logits is not None:
        result[language.logits] = actual[language.logits].copy()
        rows = language.last_logits(result)
        rows[np.arange(len(rows)), language.last_logits(expected).argmax(1)] = np.nextafter(rows.max(1), np.inf)
    return result


def _flip(language: Language, expected: Outputs, row: int, wanted: int, got: int) -> Flip:
    if language.logits is None:
        return Flip(language, wanted, got)
    logits = language.last_logits(expected)[row]
    second, best = np.sort(logits)[-2:].tolist()
    gap = best - float(logits[got]) if 0 <= got < len(logits) else np.inf
    return Flip(language, wanted, got, gap, norm(magnitudes(logits)) / len(logits) ** 0.5, best - second)
