"""Choose the Q/DQ pairs to take out of a quantised model, from runs on the reference alone."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.errors import InputError
from ...core.text import counted, error_text, listing, quoted
from ...model.flatten import flatten
from ...model.graph import Graph
from ...reference.kernels import CannotRun
from .quantizers import Pair, Quantizers
from .reasons import number_text
from .search import Items, Search
from .simulation import Margin, Simulation

# With every pair taken out, the model is the float model but for the order of its sums.
_MOST_MISMATCH = 1e-2
_MOST_NAMED = 5


@dataclass(frozen=True)
class Removal:
    """`errors` has each pair that goes, worst first, with the outputs' L2 error when it alone is quantised."""

    graph: Graph
    errors: dict[str, float]
    minimal: bool


class Dequantizer:
    """The truth is the float model or, without one, the model with its activations' pairs taken out."""

    def __init__(self, simulation: Simulation, graph: Graph, float_model: Graph | None) -> None:
        self.graph, self.origins = flatten(graph)
        original = flatten(float_model)[0] if float_model else None
        self.quantizers = Quantizers(self.graph, original.weights if original else {})
        self.pairs = self.quantizers.pairs
        if original is not None:
            _check_ends(graph, original)
        self.simulation = simulation
        for index in range(len(simulation.cases)):
            simulation.outputs(self.graph, index, self.quantizers)
        self.removable = [
            name for name, pair in self.pairs.items() if pair.source is not None and (original or not pair.is_weight)
        ]
        self._harms: dict[Items, float] = {}
        self.truth = original or self.quantizers.without(self.removable)
        if original is None:
            simulation.take_truth(self.truth)
        else:
            self._take_float_model(original)

    def plan(self, margin: Margin) -> Removal | None:
        """The fewest pairs to take out, or None if the budget is missed even without them all."""
        simulation, without = self.simulation, self.quantizers.without

        def harm(quantized: Items) -> float:
            return simulation.error(without(set(self.removable) - quantized))

        search = Search(
            lambda removed: simulation.meets(without(removed), margin),
            harm,
            lambda name: 1.0,
            simulation.most_trials,
            harms=self._harms,
        )
        if not search.meets(self.removable):
            return None
        needed = search.extend([], search.rank(self.removable))
        removed = search.prune(needed, ([name] for name in reversed(needed)))
        errors = {name: search.harm_of([name]) for name in needed if name in removed}
        return Removal(without(removed), dict(sorted(errors.items(), key=lambda item: -item[1])), search.minimal)

    def reason(self, name: str, removal: Removal) -> str:
        pair = self.pairs[name]
        reach = f"the {'weight' if pair.is_weight else 'tensor'} reaches {number_text(pair.peak)}"
        how = f"clipping: {reach}, but the range ends at {number_text(pair.top)}"
        if not _clips(pair):
            how = f"coarse step: {reach}, in steps of {number_text(pair.step)}"
        return f"{how}; alone it gives l2={error_text(removal.errors[name])}"

    def sentences(self, removal: Removal) -> list[str]:
        clipping = sum(_clips(self.pairs[name]) for name in removal.errors)
        lines = [
            f"Of {counted(len(self.pairs), 'quantiser')}, {clipping:,} must go for clipping, and "
            f"{len(removal.errors) - clipping:,} for a coarse step."
        ]
        worst = list(removal.errors)[:_MOST_NAMED]
        lines += [f"{quoted(self.origins[name].name)}, {self.reason(name, removal)}." for name in worst]
        if folded := sum(self.pairs[name].activation is not None for name in removal.errors):
            lines.append(f"{folded:,} of them cut values off at zero as a Relu does, so one takes their place.")
        return lines

    def _take_float_model(self, original: Graph) -> None:
        simulation = self.simulation
        try:
            simulation.take_truth(original)
        except CannotRun as error:
            raise InputError(f"The float model does not run on this data ({error}). {_ADVICE}") from error
        gap = simulation.error(self.quantizers.without(self.removable))
        if gap > _MOST_MISMATCH:
            # Perhaps a range that starts at zero stood for no Relu, but was set wrongly.
            for pair in self.pairs.values():
                pair.activation = None
            if simulation.error(self.quantizers.without(self.removable)) > _MOST_MISMATCH:
                unmatched = len(self.pairs) - len(self.removable)
                lacks = f", and it lacks {counted(unmatched, 'weight')} of the quantised one" if unmatched else ""
                raise InputError(
                    f"The float model does not match: with no quantisation left, the two still differ by "
                    f"{error_text(gap)}{lacks}. {_ADVICE}"
                )


_ADVICE = "Give --float-model the very file that was quantised, after any folding or preprocessing."


def _clips(pair: Pair) -> bool:
    return pair.clipped > pair.stepped


def _check_ends(graph: Graph, original: Graph) -> None:
    for side, ours, theirs in (("inputs", graph.inputs, original.inputs), ("outputs", graph.outputs, original.outputs)):
        wanted, found = (sorted({info.name for info in infos}) for infos in (ours, theirs))
        if wanted != found:
            raise InputError(
                f"The float model does not match: its {side} are {listing(found)}, not {listing(wanted)}. {_ADVICE}"
            )
