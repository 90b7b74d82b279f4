"""How often a case is built when its fault may come and go. One failure is proof, and a pass is not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from ..model.case import Case
from .bench import Bench
from .failure import Failure
from .outcome import Probe

# The builds for a case that has failed before, for one that should have, and for a rate that is reported.
SUSPECT_BUILDS, FLAKY_BUILDS, RATE_BUILDS = 3, 6, 8
_MOST_TRIES = 16
_MISS_CHANCE = 0.005


def tries_for(rate: float) -> int:
    """How many passes make it unlikely that a fault with this rate was only lucky."""
    if rate >= 1:
        return 1
    return min(_MOST_TRIES, math.ceil(math.log(_MISS_CHANCE, 1 - min(max(rate, 0.01), 0.6))))


def builds(bench: Bench, case: Case, count: int, like: Failure | None = None, anew: bool = False) -> Iterator[Probe]:
    """Each is made when it is asked for. The first may be a result that is already known, unless all are `anew`."""
    return (bench.check(case, like, again=anew or number > 0) for number in range(count))


def first_failure(probes: Iterable[Probe], fails: Callable[[Probe], bool], passed: int = 0) -> Probe | None:
    """Its rate counts the builds that it took, and those that had `passed` before."""
    for count, probe in enumerate(probes, passed + 1):
        if fails(probe):
            probe.rate /= count
            return probe
    return None


def sampled_rates(probes: Iterable[Probe], fails: Callable[[Probe], bool], enough: int) -> list[float]:
    """The share of wrong runs in each build. It stops once `enough` builds have failed, unless one has passed."""
    rates: list[float] = []
    for probe in probes:
        rates.append(probe.rate if fails(probe) else 0.0)
        if len(rates) == enough and all(rates):
            break
    return rates
