"""A model that came quantised. Its items are its Q/DQ pairs, and its truth has to be worked out."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...core.count import counting
from ...core.errors import InputError
from ...core.text import counted, error_text, listing
from ...model.flatten import flatten
from ...model.graph import Graph
from ...reference.kernels import CannotRun
from . import folded
from .dequantize import Dequantizer, Removal
from .quantizers import Bounds, Pair, Quantizers
from .simulation import Simulation

# With every pair taken out, the model is the float model but for the order of its sums.
_MOST_MISMATCH = 1e-2
_NO_MISMATCH = 1e-4
_ADVICE = "Give --float-model the very file that was quantised, after any folding or preprocessing."


class GivenPairs(Dequantizer):
    """The truth is the float model or, without one, the model with its activations' pairs taken out.

    Then the `doubtful` pairs may or may not stand for a Clip, and the two readings are more than the budget apart.
    """

    def __init__(self, simulation: Simulation, graph: Graph, float_model: Graph | None) -> None:
        super().__init__(simulation)
        self.model = graph
        self.doubtful: list[str] = []
        flat, self.origins = flatten(graph)
        original = flatten(float_model)[0] if float_model else None
        if original is not None:
            _check_ends(graph, original)
        self._quantizers = Quantizers(flat, original.weights if original else {})
        self._pairs = pairs = self._quantizers.pairs
        for index in counting(simulation.progress, "Measuring the quantisers", range(len(simulation.given))):
            simulation.outputs(flat, index, self._quantizers)
        self.removable = [
            name for name, pair in pairs.items() if pair.source is not None and (original or not pair.is_weight)
        ]
        certain, possible = folded.from_ranges(flat, pairs)
        if original is None:
            self._take_own_truth(certain, possible)
        else:
            self._take_float_model(original, [folded.from_original(flat, pairs, original), certain, certain | possible])

    def without(self, removed: Collection[str]) -> Graph:
        return self._quantizers.without(removed)

    def pair_of(self, name: str) -> Pair:
        return self._pairs[name]

    def summary(self, removal: Removal) -> list[str]:
        pairs = [self._pairs[name] for name in removal.names]
        clipping = sum(pair.clips for pair in pairs)
        lines = [
            f"Of {counted(len(self._pairs), 'quantiser')}, {clipping:,} must go for clipping, and "
            f"{len(pairs) - clipping:,} for a coarse step.",
            *self.worst_lines(removal.names),
        ]
        if count := sum(pair.bounds is not None for pair in pairs):
            lines.append(f"{count:,} of them did the work of a Relu or a Clip, so one takes their place.")
        return lines

    def changes(self, removal: Removal) -> list[str]:
        names = [self.origins[name].name for name in removal.names]
        return [f"Took out the Q/DQ pairs of {listing(names)}."] if names else []

    def _reading(self, bounds: Mapping[str, Bounds]) -> Graph:
        """The model with no pairs, if these stood for a Relu or a Clip."""
        for name, pair in self._pairs.items():
            pair.bounds = bounds.get(name)
        return self.without(self.removable)

    def _take_own_truth(self, certain: dict[str, Bounds], possible: dict[str, Bounds]) -> None:
        simulation, other = self.simulation, self._reading(certain | possible)
        self.truth = self._reading(certain)
        simulation.take_truth(self.truth)
        if possible and simulation.misses(simulation.score(simulation.results(other))):
            self.doubtful = [self.origins[name].name for name in possible]

    def _take_float_model(self, original: Graph, readings: list[dict[str, Bounds]]) -> None:
        self.truth = original
        try:
            self.simulation.take_truth(original)
        except CannotRun as error:
            raise InputError(f"The float model does not run on this data ({error}). {_ADVICE}") from error
        gaps: list[float] = []
        for bounds in readings:
            if min(gaps, default=1) > _NO_MISMATCH:
                gaps.append(self.simulation.error(self._reading(bounds)))
        self._reading(readings[gaps.index(min(gaps))])
        if min(gaps) > _MOST_MISMATCH:
            unmatched = len(self._pairs) - len(self.removable)
            lacks = f", and it lacks {counted(unmatched, 'weight')} of the quantised one" if unmatched else ""
            raise InputError(
                f"The float model does not match: with no quantisation left, the two still differ by "
                f"{error_text(min(gaps))}{lacks}. {_ADVICE}"
            )


def _check_ends(graph: Graph, original: Graph) -> None:
    for side, ours, theirs in (("inputs", graph.inputs, original.inputs), ("outputs", graph.outputs, original.outputs)):
        wanted, found = (sorted({info.name for info in infos}) for infos in (ours, theirs))
        if wanted != found:
            raise InputError(
                f"The float model does not match: its {side} are {listing(found)}, not {listing(wanted)}. {_ADVICE}"
            )
