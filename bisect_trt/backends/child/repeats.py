"""How often an engine is run. Some faults show only in some runs, or only in later ones. Also a part of repro.py."""

from __future__ import annotations

from collections.abc import Sequence

LEAST_RUNS, MOST_RUNS = 4, 256
_SECONDS = 1.0


def runs_again(seconds: Sequence[float], least: int = LEAST_RUNS, most: int = MOST_RUNS) -> bool:
    """Whether to go on after runs that took so long. The first may compile kernels, so its time does not count."""
    return len(seconds) < least or (len(seconds) < most and sum(seconds[1:]) < _SECONDS)
