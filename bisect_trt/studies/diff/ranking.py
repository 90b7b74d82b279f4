"""What each place where precision is lost costs the outputs: its error alone is added to the good model's run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compare.accuracy import Budget, Outputs
from ...core.formats import FP32
from ...model.graph import Node
from ...model.values import Value
from ...reference.kernels import CannotRun
from ...reference.walk import Hook
from .alignment import Alignment
from .places import Place, place_at

# Each measure is a run. Past this many places, they are first measured in groups, and only the costliest are kept.
_MOST_MEASURED = 96
_GROUPS, _KEPT_GROUPS = 16, 4


@dataclass(frozen=True)
class Cost:
    place: Place
    outputs: Outputs


def costliest(alignment: Alignment, budget: Budget, most: int) -> list[Cost]:
    """The places that lose the most by the budget's measures, worst first."""
    good, errors = alignment.good, alignment.good.values.another(1)
    expected = {name: good.lookup(name).data for name in alignment.ends if good.lookup(name).is_tensor}
    for name, match in alignment.matches.items():
        if match.error > FP32.unit and good.lookup(match.partner).is_float:
            place, wanted = place_at(alignment, name), good.lookup(match.partner).data
            if place.actual is not None and place.actual.shape == match.layout.shape:
                error = match.layout.to_good(place.actual).reshape(wanted.shape) - wanted
                errors.put(name, Value.of(np.nan_to_num(error, posinf=0, neginf=0)))

    def outputs(names: Sequence[str]) -> Outputs:
        added = _Added(alignment, names, errors)
        readers = [node for partner in added.sources for node in good.graph.consumers.get(partner, ())]
        nodes = good.graph.descendants(readers)
        try:
            values = alignment.judge.rounding.evaluate(good.graph, nodes, added.lookup, list(expected), added)
        except CannotRun:
            return {}
        return {name: value.data for name, value in values.items()}

    def cost(names: Sequence[str]) -> float:
        return budget.error([(expected, outputs(names))])

    names = [name for name in alignment.graph.producer if name in errors]
    while len(names) > _MOST_MEASURED:
        size = -(-len(names) // _GROUPS)
        groups = sorted((names[start : start + size] for start in range(0, len(names), size)), key=cost)
        names = [name for group in groups[-_KEPT_GROUPS:] for name in group]
    names.sort(key=lambda name: cost([name]), reverse=True)
    return [Cost(place_at(alignment, name), outputs([name])) for name in names[:most]]


class _Added(Hook):
    """Adds the errors of some of the other model's tensors to their partners, whether computed or looked up."""

    def __init__(self, alignment: Alignment, names: Sequence[str], errors: Mapping[str, Value]) -> None:
        self.sources = defaultdict(list)
        self._good = alignment.good
        self._errors = errors
        for name in names:
            self.sources[alignment.matches[name].partner].append(name)

    def lookup(self, name: str) -> Value:
        return self._moved(name, self._good.lookup(name))

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        if node not in self._good.graph.index:
            return outputs
        return [self._moved(name, value) for name, value in zip(node.outputs, outputs, strict=True)]

    def _moved(self, name: str, value: Value) -> Value:
        for source in self.sources.get(name, ()):
            if (error := self._errors[source].data).shape == value.data.shape:
                value = value._replace(data=np.asarray(value.data + error, value.data.dtype))
        return value
