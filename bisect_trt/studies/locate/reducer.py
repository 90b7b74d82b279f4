"""Keeps the smallest case that still fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ...model.case import Case
from ...probe.bench import Bench
from ...probe.failure import Failure
from ...probe.outcome import Probe
from ...probe.retries import RATE_BUILDS, builds, sampled_rates, tries_for

Item = TypeVar("Item")

# A failure that needs more separate pieces than this is no single node's doing, and would cost hundreds of builds.
_MOST_STRETCHES = 32


class Reducer:
    """`admits` can refuse a case that fails, such as one whose error never reaches the model's outputs."""

    def __init__(self, bench: Bench, start: Probe, admits: Callable[[Probe], bool] = lambda probe: True) -> None:
        assert start.failure is not None
        self.bench = bench
        self.target: Failure = start.failure
        self.best = start
        self.admits = admits
        self.tries = 1
        self._round: set[object] | None = None
        self._rates: list[float] = []

    @property
    def dynamic(self) -> bool:
        return self.best.case.dynamic

    def failing(self, case: Case | None, lifted: bool = False) -> Probe | None:
        """The case's probe, if it fails in the same way. A pass and a doubt both leave the case alone."""
        if case is None:
            return None
        for probe in self._builds(case):
            if self.matches(probe, lifted) or self._follows_faint(probe):
                return probe
            if not probe.passed:
                break
        return None

    def in_rounds(self, reduce: Callable[[], bool], rounds: int) -> bool:
        """Repeat `reduce` with one new build of each case, until so many `rounds` in a row change nothing.

        Where a fault comes and goes, one failure is proof and a pass is not. So only the last cases need many builds.
        """
        quiet, finished = 0, True
        while quiet < rounds:
            before, self._round = self.best, set()
            finished = reduce()
            quiet = 0 if self.best is not before else quiet + 1 if finished else rounds
        self._round = None
        return finished

    def _builds(self, case: Case) -> Iterable[Probe]:
        if self._round is None:
            return builds(self.bench, case, self.tries, self.target)
        key = (*(node.position for node in case.graph.nodes), *case.graph.output_names, case.dynamic)
        count = int(key not in self._round)
        self._round.add(key)
        return builds(self.bench, case, count, self.target, anew=True)

    def matches(self, probe: Probe, lifted: bool = False) -> bool:
        if probe.failure is None or not self.target.same(probe.failure, lifted):
            return False
        return self.target.gave_no_output or self.bench.is_wrong(probe)

    def _follows_faint(self, probe: Probe) -> bool:
        """An error too faint to blame is still followed, since it can grow clear in a smaller case."""
        return probe.failure is not None and self.target.same(probe.failure) and not self.matches(self.best)

    def attempt(self, case: Case | None) -> bool:
        probe = self.failing(case)
        if probe is None or not self.admits(probe):
            return False
        self.best = probe
        return True

    def failure_rate(self, enough: int) -> float:
        """Build the best case again a few times, and more if it ever passes.

        The first failure is why we are here, so it would only flatter the rate, and is not counted.
        """
        probes = builds(self.bench, self.best.case, RATE_BUILDS, self.target, anew=True)
        rates = self._rates = [*self._rates, *sampled_rates(probes, self.matches, enough)]
        if not all(rates):
            self.tries = tries_for(sum(map(bool, rates)) / len(rates))
        return sum(rates) / len(rates)


def delta_debug(
    items: Sequence[Item], keep_only: Callable[[list[Item]], Sequence[Item] | None], least: int = 1
) -> bool:
    """Drop ever smaller stretches, later ones first, until no single item can go. Say whether that was reached.

    `keep_only` tries a shorter list, and returns what is left if the failure holds. A fault of k items among n
    takes O(k log n) tries, of geometrically falling size.
    """
    current = list(items)

    def drop(stretch: list[Item]) -> bool:
        nonlocal current
        gone = set(stretch)
        rest = [item for item in current if item not in gone]
        kept = keep_only(rest) if least <= len(rest) < len(current) else None
        current = current if kept is None else list(kept)
        return kept is not None

    if least == 0 and drop(current):
        return True
    # Each stretch holds something needed, so when one half of it can go, the other need not be tried.
    stretches = [current]
    while any(len(stretch) > 1 for stretch in stretches):
        if len(stretches) > _MOST_STRETCHES:
            return False
        needed: list[list[Item]] = []
        for stretch in reversed(stretches):
            first, second = stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]
            needed += (
                [second] if not first else [first] if drop(second) else [second] if drop(first) else [second, first]
            )
        stretches = needed[::-1]
    # Dropping one item can free another that was needed before.
    while sum(drop([item]) for item in current[::-1]):
        pass
    return True
