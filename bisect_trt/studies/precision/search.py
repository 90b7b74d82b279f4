"""Find a cheap set of items that must stay exact, where each trial is a run of the model.

The items are nodes for fp16, and quantisers for INT8.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ...core.count import counting, report_count

Items = frozenset[str]

_BRANCHES = 4
# Ranking this many items takes long enough to be stopped.
_MANY_ITEMS = 32


@dataclass
class Search:
    """`passes` says whether the budget is met with these items exact. `harm` is the error when only these are not.

    After `most_trials`, ranking gets coarser and pruning stops, so the result still passes but may not be minimal.
    A search that is stopped still has its `best` set, and the `harms` that it has measured.
    """

    passes: Callable[[Items], bool]
    harm: Callable[[Items], float]
    cost: Callable[[str], float]
    most_trials: int
    progress: Callable[[str], None] = lambda phase: None
    trials: int = 0
    minimal: bool = True
    harms: dict[Items, float] = field(default_factory=dict)
    _verdicts: dict[Items, bool] = field(default_factory=dict)

    @property
    def best(self) -> Items | None:
        """The cheapest set that has passed."""
        passed = (items for items, verdict in self._verdicts.items() if verdict)
        return min(passed, key=lambda items: sum(map(self.cost, items)), default=None)

    def meets(self, items: Iterable[str]) -> bool:
        key = frozenset(items)
        if key not in self._verdicts:
            self.trials += 1
            self._verdicts[key] = self.passes(key)
        return self._verdicts[key]

    def guess(self, likely: Sequence[str]) -> None:
        """Before a long ranking, try a few starts of this order, so that there is a `best` set early."""
        if len(likely) > _MANY_ITEMS:
            self.progress("Trying a first plan")
            any(self.meets(likely[: len(likely) // share]) for share in (8, 4, 2))

    def rank(self, items: Sequence[str]) -> list[str]:
        """The most harm for its cost first. Runs of items are measured together, and only harmful runs are split.

        Independent errors add up as squares, so it is the square that an item takes out of the total.
        """
        first, stop = self.trials, self.trials + (self.most_trials - self.trials) // 2
        total = min(stop - first, len(items) * _BRANCHES // (_BRANCHES - 1))
        singles: list[tuple[float, Sequence[str]]] = []
        runs = [(-math.inf, items)] if items else []
        while runs and (self.trials < stop or runs[0][1] is items):
            # The runs that are left hardly matter beside the single items that were found.
            if sum(-square for square, _ in runs) < 0.01 * _finite_total(singles):
                break
            run = heapq.heappop(runs)[1]
            size = math.ceil(len(run) / _BRANCHES)
            for part in (run[start : start + size] for start in range(0, len(run), size)):
                report_count(self.progress, "Ranking by the error that each causes", self.trials - first, total)
                square = self.harm_of(part) ** 2
                if len(part) > 1 and square:
                    heapq.heappush(runs, (-square, part))
                else:
                    singles.append((-square, part))
        ranked = sorted((*singles, *runs), key=lambda entry: entry[0] / (sum(map(self.cost, entry[1])) or 1))
        return [item for _, run in ranked for item in run]

    def extend(self, exact: Collection[str], ranked: Sequence[str]) -> list[str]:
        """The shortest start of `ranked` that meets the budget beside `exact`, given that all of it does."""
        first = self.trials

        def enough(size: int) -> bool:
            report_count(self.progress, "Finding how many are enough", self.trials - first, len(ranked).bit_length())
            return self.meets([*exact, *ranked[:size]])

        return list(ranked[: bisect.bisect_left(range(len(ranked)), True, key=enough)])

    def prune(self, exact: Iterable[str], groups: Iterable[Collection[str]]) -> Items:
        """Drop each group in turn, unless the budget needs it."""
        kept = frozenset(exact)
        for group in counting(self.progress, "Dropping those that are not needed", list(groups)):
            if self.trials >= self.most_trials:
                self.minimal = False
                break
            if self.meets(kept.difference(group)):
                kept = kept.difference(group)
        return kept

    def harm_of(self, items: Sequence[str]) -> float:
        key = frozenset(items)
        if key not in self.harms:
            self.trials += 1
            self.harms[key] = self.harm(key)
        return self.harms[key]


def _finite_total(entries: Iterable[tuple[float, object]]) -> float:
    return sum(-square for square, _ in entries if math.isfinite(square))
