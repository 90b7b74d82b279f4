"""Choose what to take out of INT8, from runs on the reference alone."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ...core.results import NodeRef
from ...core.text import error_text, quoted
from ...model.graph import Graph
from .quantizers import Pair
from .reasons import number_text
from .search import Items, Search
from .simulation import Margin, Simulation

_MOST_NAMED = 5


@dataclass(frozen=True)
class Removal:
    """`names` are the items that go, worst first."""

    graph: Graph
    names: list[str]
    minimal: bool


class Dequantizer(abc.ABC):
    """The search over a quantised `model`, whose `removable` items each stand for one or more Q/DQ pairs.

    `truth` is the float model, or the nearest to it that is known. `origins` has the user's node for each item.
    """

    model: Graph
    truth: Graph
    removable: list[str]
    origins: Mapping[str, NodeRef]

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._harms: dict[Items, float] = {}
        self._search: Search | None = None

    @abc.abstractmethod
    def without(self, removed: Collection[str]) -> Graph: ...

    @abc.abstractmethod
    def pair_of(self, name: str) -> Pair:
        """The item's pair that loses most."""

    @abc.abstractmethod
    def summary(self, removal: Removal) -> list[str]: ...

    @abc.abstractmethod
    def changes(self, removal: Removal) -> list[str]:
        """How the result differs from the user's file."""

    @cached_property
    def unquantized(self) -> Graph:
        return self.without(self.removable)

    def plan(self, margin: Margin) -> Removal | None:
        """The fewest items to take out, or None if the budget is missed even without them all."""
        simulation, items = self.simulation, self.removable
        self._search = search = Search(
            lambda removed: simulation.meets(self.without(removed), margin),
            lambda quantized: simulation.error(self.without(set(items) - quantized), like=self.unquantized),
            lambda name: 1.0,
            simulation.most_trials(fewest=3 * len(items)),
            simulation.progress,
            harms=self._harms,
        )
        if search.meets([]):
            return self._removal([], minimal=True)
        if not search.meets(items):
            return None
        if not self._harms:
            search.guess(sorted(items, key=lambda name: -self.pair_of(name).error))
        ranked = search.rank(items)
        search.extend([], ranked)
        best = search.best or frozenset()
        if simulation.is_estimate:
            # Each trial draws such a score anew, so pruning would keep whichever set was lucky on these samples.
            removed, minimal = best, len(best) < 2
        else:
            removed = search.prune(best, ([name] for name in reversed(ranked) if name in best))
            minimal = search.minimal
        for name in removed:
            search.harm_of([name])
        return self._removal(removed, minimal)

    def so_far(self) -> Removal | None:
        """The best that a stopped search had found."""
        best = self._search.best if self._search else None
        return None if best is None else self._removal(best, minimal=False)

    def ranking(self) -> list[str]:
        """The items that have been measured alone, worst first."""
        measured = [name for name in self.removable if self._harm(name) is not None]
        return sorted(measured, key=lambda name: -(self._harm(name) or 0))

    def reason(self, name: str) -> str:
        pair, harm = self.pair_of(name), self._harm(name)
        reach = f"the {'weight' if pair.is_weight else 'tensor'} reaches {number_text(pair.peak)}"
        how = f"clipping: {reach}, but the range ends at {number_text(pair.top)}"
        if not pair.clips:
            how = f"coarse step: {reach}, in steps of {number_text(pair.step)}"
        return how if harm is None else f"{how}; alone it gives an error of {error_text(harm)}"

    def worst_lines(self, names: Iterable[str]) -> list[str]:
        return [f"{quoted(self.origins[name].name)}, {self.reason(name)}." for name in list(names)[:_MOST_NAMED]]

    def _harm(self, name: str) -> float | None:
        return self._harms.get(frozenset([name]))

    def _removal(self, removed: Collection[str], minimal: bool) -> Removal:
        names = sorted((name for name in self.removable if name in removed), key=lambda name: -(self._harm(name) or 0))
        return Removal(self.without(removed), names, minimal)
