"""Choose the nodes to keep in fp32, from simulated runs alone."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ...model.graph import Graph
from ...model.precision import MixedPrecision
from ...reference.ranges import lost
from .islands import Islands
from .search import Items, Search
from .simulation import Margin, Simulation


@dataclass(frozen=True)
class Plan:
    """The budget needs the nodes in `needed`. The others in `keep` only carry their values, or save Casts."""

    keep: Items
    needed: Items
    headroom: float
    minimal: bool


class Planner:
    """`fixed` nodes are in fp32 in any plan."""

    def __init__(self, mixed: MixedPrecision, simulation: Simulation, fixed: Collection[str] = ()) -> None:
        self.mixed = mixed
        self.simulation = simulation
        self.survey = simulation.survey
        ranges = self.survey.ranges.items()
        large = {name for name, seen in ranges if seen.lost(mixed.half, Margin().headroom) == "overflow"}
        self.islands = Islands(mixed, large)
        self.fixed = frozenset(fixed)
        left_out = {*self.islands.moves, *fixed}
        self._candidates = [name for name in mixed.nodes if name not in left_out]
        self._harms: dict[Items, float] = {}
        self._search: Search | None = None

    def plan(self, margin: Margin) -> Plan | None:
        """None if even fp32 throughout misses the budget."""
        simulation, islands = self.simulation, self.islands

        def passes(needed: Items) -> bool:
            return simulation.meets(self.graph_with(needed), margin)

        def harm(halved: Items) -> float:
            return simulation.error(self.graph_with(set(self._candidates) - halved), like=self._exact)

        search = Search(passes, harm, self.cost, simulation.most_trials(), simulation.progress, harms=self._harms)
        self._search = search
        needed = self.out_of_range(margin.headroom)
        if search.meets([]):
            needed = []
        elif not search.meets(needed):
            # Rounding alone misses the budget. Heavy nodes come into question only if the others are not enough.
            light = [name for name in self._candidates if name not in islands.heavy]
            pool = next((pool for pool in (light, self._candidates) if search.meets([*needed, *pool])), None)
            if pool is None:
                return None
            taken = set(needed)
            needed += search.extend(needed, search.rank([name for name in pool if name not in taken]))

        # What costs most is offered first, while the budget has most to spare.
        kept = search.prune(needed, ([name] for name in reversed(needed) if name in islands.heavy))
        kept = search.prune(kept, islands.split(self._kept(kept)))
        kept = search.prune(kept, ([name] for name in reversed(needed) if name not in islands.heavy))
        keep = self._kept(kept)
        joined = islands.joined(keep)
        if joined != keep and simulation.meets(self.mixed.convert(joined), margin):
            keep = joined
        return Plan(keep, kept, margin.headroom, search.minimal)

    def so_far(self, margin: Margin) -> Plan | None:
        """The best plan that a stopped search had found."""
        best = self._search.best if self._search else None
        return None if best is None else Plan(self._kept(best), best, margin.headroom, minimal=False)

    @cached_property
    def _exact(self) -> Graph:
        return self.graph_with(self._candidates)

    def out_of_range(self, headroom: float) -> list[str]:
        """The nodes that touch a value which is too large for the format, or a tensor which is too small."""
        return [name for name in self._candidates if self._leaves_range(name, headroom)]

    def graph_with(self, needed: Collection[str]) -> Graph:
        return self.mixed.convert(self._kept(needed))

    def cost(self, name: str) -> float:
        return self.survey.usage[name].cost

    def _kept(self, needed: Collection[str]) -> Items:
        return self.islands.with_moves({*needed, *self.fixed}) | self.fixed

    def _leaves_range(self, name: str, headroom: float) -> bool:
        typed, survey, half = self.mixed.nodes[name], self.survey, self.mixed.half
        inside = lost(survey.usage[name].inner, half, headroom) == "overflow"
        return inside or any(survey.ranges[tensor].lost(half, headroom) for tensor in (*typed.reads, *typed.writes))
