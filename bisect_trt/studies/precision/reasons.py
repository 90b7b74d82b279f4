"""Why each node of a plan stays in fp32, and a few sentences that group the nodes with one reason."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import ml_dtypes

from ...core.text import counted, quoted
from ...model.graph import Node
from ...model.origin import modules_text
from ...reference.ranges import REDUCES, Loss, lost
from .planner import Plan, Planner

_LONG_SUM = 128
_STRONG_CANCELLATION = 16
# What the nodes of each cause do, as a verb and the rest of the sentence.
_WORDS = {
    ("overflow", "square"): "values of up to {}",
    ("overflow", "give"): "values of up to {}",
    ("overflow", "read"): "values of up to {}",
    ("overflow", "sum"): "terms to as much as {}",
    ("constant", "read"): "a constant of {}",
    ("underflow", "square"): "values of about {}",
    ("underflow", "give"): "values of about {}",
    ("underflow", "read"): "values of about {}",
    ("integers", "read"): "whole numbers of up to {}",
    ("long sum", "add"): "up to {} terms",
    ("cancellation", "subtract"): "values that are {} times larger than their difference",
    ("rounding", "add"): "more rounding error than the budget has room for",
}


class Cause(NamedTuple):
    """`node` is where the trouble starts, and `size` the number that describes it."""

    kind: str
    verb: str
    node: str
    size: float = 0.0


class Reasons:
    """`causes` has each node that the budget needs. A node that only handles another's values has that one's cause."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._mixed = planner.mixed
        self._islands = planner.islands
        self._survey = planner.survey
        self._headroom = plan.headroom
        self.kept = [name for name in self._mixed.nodes if name in plan.keep and name not in planner.fixed]
        self.causes: dict[str, Cause] = {}
        for name in self.kept:
            cause = self._of_range(name) or self._of_integers(name) or self._of_sum(name)
            if cause and (name in plan.needed or cause.node != name):
                self.causes[name] = cause
        for name in reversed(self.kept):
            later = (self.causes.get(other) for other in self._islands.after(name))
            cancelled = next((cause for cause in later if cause and cause.kind == "cancellation"), None)
            if cancelled or name in plan.needed:
                self.causes.setdefault(name, cancelled or Cause("rounding", "add", name))

    def of(self, name: str) -> str:
        cause = self.causes.get(name)
        if cause is None:
            return "casts: it lies between values in fp32"
        if cause.node != name:
            return f"{cause.kind}: it handles the values of {quoted(cause.node)}"
        return f"{cause.kind}: it {_predicate(cause, plural=False)}"

    def starts(self) -> dict[str, Loss]:
        """The nodes at which values leave the range, and in which direction."""
        blames: dict[str, Loss] = {"overflow": "overflow", "underflow": "underflow"}
        return {cause.node: blames[cause.kind] for cause in self.causes.values() if cause.kind in blames}

    def sentences(self) -> list[str]:
        groups: dict[tuple[str, str, str], list[Cause]] = defaultdict(list)
        for cause in filter(None, map(self.causes.get, self.kept)):
            groups[cause.kind, cause.verb, self._noun(cause)].append(cause)
        lines = []
        for (kind, _, noun), causes in groups.items():
            origins = list(dict.fromkeys(causes))
            small = kind == "underflow" or (kind == "constant" and origins[0].size < 1)
            worst = (min if small else max)(origins, key=lambda cause: cause.size)
            places = [self._mixed.origins[cause.node] for cause in origins]
            first = f"{'the first is ' if len(origins) > 1 else ''}{quoted(places[0].name)}"
            first = f"in {modules_text(places)}" if all(place.module for place in places) else first
            line = (
                f"{kind.capitalize()}: {counted(len(origins), noun)} {_predicate(worst, len(origins) > 1)} ({first})."
            )
            lines.append(line + (f" That takes {counted(len(causes), 'node')}." if len(causes) > len(origins) else ""))
        if others := len(self.kept) - len(self.causes):
            lines.append(
                f"{counted(others, 'more node')} between these {'stay' if others > 1 else 'stays'} in fp32 too."
            )
        return lines

    def _of_range(self, name: str) -> Cause | None:
        found, ranges, weights = self._mixed.nodes[name], self._survey.ranges, self._mixed.graph.weights
        squares = self._squares(found.node)

        def outside(tensor: str, kind: str) -> bool:
            return ranges[tensor].lost(self._mixed.half, self._headroom) == kind

        def size(tensor: str, kind: str) -> float:
            return ranges[tensor].peak if kind == "overflow" else ranges[tensor].median

        for kind in ("overflow", "underflow"):
            read = [tensor for tensor in found.reads if outside(tensor, kind)]
            written = [tensor for tensor in found.writes if outside(tensor, kind)]
            if written and squares:
                return Cause(kind, "square", name, size(found.reads[0], kind))
            sources = (self.causes.get(self._islands.writer.get(tensor, "")) for tensor in read)
            if inherited := next(filter(None, sources), None):
                return inherited
            if read:
                return Cause("constant" if read[0] in weights else kind, "read", name, size(read[0], kind))
            if written:
                return Cause(kind, "give", name, size(written[0], kind))
        inner = self._survey.usage[name].inner
        overflows = lost(inner, self._mixed.half, self._headroom) == "overflow"
        return Cause("overflow", "sum", name, inner) if overflows else None

    def _of_integers(self, name: str) -> Cause | None:
        found = self._mixed.nodes[name]
        ranges = (self._survey.ranges[tensor] for tensor in (*found.reads, *found.writes))
        peak = max((seen.peak for seen in ranges if seen.whole), default=0)
        inexact = peak > 2 ** (ml_dtypes.finfo(self._mixed.half).nmant + 1)
        return Cause("integers", "read", name, peak) if inexact else None

    def _of_sum(self, name: str) -> Cause | None:
        usage = self._survey.usage[name]
        if self._mixed.nodes[name].node.op_type in (*REDUCES, "CumSum") and usage.terms >= _LONG_SUM:
            return Cause("long sum", "add", name, usage.terms)
        if usage.cancellation >= _STRONG_CANCELLATION:
            return Cause("cancellation", "subtract", name, usage.cancellation)
        return None

    def _squares(self, node: Node) -> bool:
        if node.op_type == "Pow":
            base, result = (self._survey.ranges[name].peak for name in (node.slots[0], node.outputs[0]))
            return math.isclose(base * base, result, rel_tol=1e-3)
        return node.op_type == "Mul" and node.slots[0] == node.slots[1]

    def _noun(self, cause: Cause) -> str:
        """The layer that a square belongs to, where the nodes around it show that, and otherwise the operator."""
        nodes = self._mixed.nodes
        if cause.kind == "rounding":
            return "node"
        if cause.verb == "square":
            before, after = (
                {nodes[other].node.op_type for other in side(cause.node)}
                for side in (self._islands.before, self._islands.after)
            )
            if "ReduceMean" in after and self._reaches_root(cause.node):
                return "layer norm" if "Sub" in before else "RMS norm"
            if "ReduceSum" in after and self._reaches_root(cause.node):
                return "L2 norm"
        return f"{quoted(nodes[cause.node].node.op_type)[1:-1]} node"

    def _reaches_root(self, name: str) -> bool:
        """Whether a square root follows within a sum, an epsilon and a Cast or two."""
        near = {name}
        for _ in range(5):
            near.update([other for node in near for other in self._islands.after(node)])
        return any(self._mixed.nodes[other].node.op_type in ("Sqrt", "Pow") for other in near - {name})


def _predicate(cause: Cause, plural: bool) -> str:
    return f"{cause.verb}{'' if plural else 's'} {_WORDS[cause.kind, cause.verb].format(number_text(cause.size))}"


def number_text(number: float) -> str:
    """Such as 512, 0.25 or 1.4e5."""
    if number >= 10_000 or 0 < number < 0.01:
        digits, exponent = f"{number:.1e}".split("e")
        return f"{digits}e{int(exponent)}"
    return f"{number:,.0f}" if number >= 100 else f"{number:.2g}"
