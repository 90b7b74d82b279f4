"""Match the tensors of one model to those of a good one.

The other model is run node by node. Whenever a result is one of the good side's tensors but for rounding, the good
values take its place. So no error is inherited past a match: each stretch between matches is judged on the good
side's own inputs, and a match deep in a 16-bit or quantised model is as tight as one at its start.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ...compare.metrics import relative_error
from ...core.formats import TF32
from ...model import operators
from ...model.graph import Node
from ...model.values import FLOAT32, HALF_TYPES, Value, is_packed
from ...probe.comparison import Judge
from ...probe.outcome import Outcome
from ...reference.recording import Recording
from ...reference.rounding import HalfRounding, rounded
from .lookalikes import Layout, Lookalikes, image_layouts, is_varied
from .sides import RealRecording
from .stretch import PLAINLY_WRONG, Stretch, is_close, is_quantized

# A tensor further than this many units of rounding from another is not worth the runs that an envelope takes.
_MOST_UNITS = 100
# Nor is one that has inherited a difference which the envelope refused, until that has shrunk by this much.
_SHRINKAGE = 4
_SELECTS = ("Abs", "Clip", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Where")


@dataclass(frozen=True)
class Match:
    """`partner` is the good side's tensor. A `pinned` tensor has the partner's role, but not its values."""

    partner: str
    layout: Layout
    error: float = 0.0
    pinned: bool = False


class Alignment:
    """`matches` has the other model's tensors. `ends` are those that must equal their namesakes."""

    def __init__(self, judge: Judge, good: Recording, other: RealRecording) -> None:
        self.judge = judge
        self.good = good
        self.other = other
        self.graph = other.graph
        self.ends = dict.fromkeys(name for name in good.graph.output_names if name in self.graph.producer)
        self.lookalikes = Lookalikes(good)
        self.matches: dict[str, Match] = {}
        self.claims: Counter[str] = Counter()
        self._reach = _reach(judge, good, other)
        for name, array in other.case.feeds.items():
            self.put(name, Match(name, Layout(array.shape)))

    def copy(self) -> Alignment:
        twin = copy.copy(self)
        twin.matches, twin.claims = self.matches.copy(), self.claims.copy()
        return twin

    def put(self, name: str, match: Match | None) -> None:
        if old := self.matches.pop(name, None):
            self.claims[old.partner] -= 1
        if match:
            self.matches[name] = match
            self.claims[match.partner] += 1

    def steps(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """Match the results of these nodes afresh, one node at a time."""
        fresh = set(nodes)
        unmatched = [name for node in fresh for name in node.inputs if name not in self.matches]
        needed = self.graph.ordered({*fresh, *self.graph.ancestors(unmatched, self.matches.__contains__)})
        walk = self.judge.rounding.walk(self.graph, needed, self.lookup, _Matching(self, fresh))
        return (node for node, _ in walk if node in fresh)

    def lookup(self, name: str) -> Value:
        """The good side's values for a matched tensor, in the other model's type and layout."""
        if name not in self.matches:
            return self.other.lookup(name)
        dtype, data = self.other.outline(name)[0], self.expected(name)
        if dtype not in HALF_TYPES:
            return Value(data.astype(dtype, copy=False), dtype)
        # The trouble at a pin may be that 16 bits cannot hold these values.
        data = data.astype(FLOAT32, copy=False)
        return Value(data if self.matches[name].pinned else rounded(data, dtype), dtype)

    def expected(self, name: str) -> np.ndarray:
        match = self.matches[name]
        return match.layout.from_good(self.good.lookup(match.partner).data)

    def stretch(self, name: str) -> Stretch:
        """The nodes that compute a tensor of the other model from matched ones."""
        return Stretch(
            self.judge, self.graph, self.graph.ancestors([name], self.matches.__contains__), self.lookup, name
        )

    def good_stretch(self, partner: str) -> Stretch:
        nodes = self.good.graph.ancestors([partner], lambda name: self.claims[name] > 0)
        return Stretch(self.judge, self.good.graph, nodes, self.good.lookup, partner)

    def explains(self, name: str, match: Match, actual: np.ndarray) -> Outcome:
        """Whether rounding on either side accounts for the difference between a tensor and its partner."""
        expected = self.good.lookup(match.partner).data
        if actual.shape != match.layout.shape:
            return self.stretch(name).admits(expected)  # Rounding can change how many rows pass a threshold.
        outcome = self.stretch(name).admits(match.layout.from_good(expected), actual)
        if outcome is Outcome.WRONG and (theirs := self.good_stretch(match.partner)).nodes:
            return theirs.admits(match.layout.to_good(actual).reshape(expected.shape))
        return outcome

    def wrong_outputs(self) -> list[str]:
        """One that a file of tensors lacks is worth a search too, while the file has tensors that nothing matches."""
        good = self.good.graph
        spare = not good.nodes and not all(self.claims[name] for name in good.weights)
        names = [*self.ends, *(self.graph.output_names if spare else ())]
        return [name for name in names if name not in self.matches and self.other.outline(name)[1] is not None]

    def is_weight(self, node: Node) -> bool:
        """A wrong constant is blamed on the node that reads it, unless it is an output."""
        return node.op_type == "Constant" and node.outputs[0] not in self.ends

    def is_evidence(self, name: str) -> bool:
        """Whether a tensor has a match that took a computation, and can be no accident."""
        match = self.matches.get(name)
        if match is None or match.pinned or not computes(self.graph.producer[name]):
            return False
        return is_varied(self.good.lookup(match.partner).data)

    def after(self, name: str) -> Iterator[Node]:
        """The nodes that depend on a tensor, in order."""
        reached = {name}
        for node in itertools.islice(self.graph.nodes, self.graph.index[self.graph.producer[name]], None):
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
                yield node

    def sources(self, nodes: Iterable[Node]) -> list[str]:
        """The partners of what these nodes read."""
        return [self.matches[name].partner for node in nodes for name in node.inputs if name in self.matches]

    def followers(self, node: Node) -> list[str]:
        """What the good model computes from the partners of a node's inputs, its own operator first."""
        partners = self.sources([node])
        users = [self.good.graph.consumers.get(partner, ()) for partner in partners]
        # A size or a mask may have hundreds of readers, so the input with the fewest speaks for all.
        found = min(filter(None, users), key=len, default=())
        ranked = sorted(found, key=lambda user: (user.op_type != node.op_type, not set(partners) <= set(user.inputs)))
        return [name for user in ranked for name in user.outputs]

    def layouts(self, node: Node, array: np.ndarray) -> Iterator[Layout]:
        yield Layout(array.shape)
        sources = (self.matches.get(name) for name in node.inputs)
        if (
            "Conv" in node.op_type
            or "nchwc" in node.domain
            or any(match and not match.layout.plain for match in sources)
        ):
            yield from image_layouts(array)

    def find(self, node: Node, name: str, value: Value, refused: float) -> Match | float:
        """A tensor's match or, if it has none, the error that its readers inherit as `refused`."""
        actual, known = value.data, self.matches.get(name)
        if known and known.pinned:
            candidates = [known]
        elif name in self.ends:
            candidates = [Match(name, Layout(self.good.outline(name)[1] or ()))]
        else:
            hinted = [item for item in (name, *self.followers(node)) if item in self.lookalikes.position]
            for partner in sorted(hinted, key=lambda item: self.claims[item] > 0):
                if _same(self.good.lookup(partner), value):
                    return Match(partner, Layout(actual.shape))
            candidates = self._alike(node, actual, hinted)
        best = None
        for candidate in candidates:
            good = self.good.lookup(candidate.partner)
            if candidate.layout.shape != actual.shape or not good.is_tensor:
                continue
            expected = candidate.layout.from_good(good.data)
            match = Match(candidate.partner, candidate.layout, relative_error(expected, actual))
            floats = value.is_float and good.is_float
            if not match.error or (floats and is_close(expected, actual, self._unit(node, value, good))):
                return match
            if floats and (best is None or match.error < best.error):
                best = match
        if best is None or best.error > min(self._reach, refused / _SHRINKAGE):
            return refused
        return best if self.explains(name, best, actual) is Outcome.RIGHT else best.error

    def _alike(self, node: Node, actual: np.ndarray, hinted: Collection[str]) -> list[Match]:
        """The closest first. Among equals, names and wiring decide, and then whether a tensor is still free."""
        within = 2 * self._reach if actual.dtype.kind == "f" else 1e-5
        found = [
            (distance, partner not in hinted, self.claims[partner] > 0, Match(partner, layout))
            for layout in self.layouts(node, actual)
            for partner, distance in self.lookalikes.nearest(layout.to_good(actual), within).items()
        ]
        return [item[-1] for item in sorted(found, key=lambda item: item[:-1])[:3]]

    def _unit(self, node: Node, *values: Value) -> float:
        dtypes = [*(value.dtype for value in values), *(self.other.outline(name)[0] for name in node.inputs)]
        return max(self.judge.precision.storage(dtype).unit for dtype in dtypes)


class _Matching(HalfRounding):
    """Puts the good side's values in place of each result of the `fresh` nodes that matches."""

    def __init__(self, alignment: Alignment, fresh: Collection[Node]) -> None:
        super().__init__()
        self._alignment = alignment
        self._fresh = fresh
        self._refused: dict[str, float] = {}

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        return self._settled(node, super().after(node, inputs, outputs))

    def failed(self, node: Node, inputs: list[Value | None], error: Exception) -> list[Value]:
        if node not in self._alignment.graph.index:
            raise error
        # The recorded values will do to go on with, but they are no result that could match.
        return self._settled(node, list(map(self._alignment.other.lookup, node.outputs)), ran=False)

    def _settled(self, node: Node, outputs: list[Value], ran: bool = True) -> list[Value]:
        alignment = self._alignment
        if node not in alignment.graph.index or alignment.is_weight(node):
            return outputs
        inherited = min((self._refused.get(name, math.inf) for name in node.inputs), default=math.inf)
        for name, value in zip(node.outputs, outputs, strict=True) if node in self._fresh else ():
            known = alignment.matches.get(name)
            pin = known if known and known.pinned else None
            alignment.put(name, pin)
            comparable = ran and value.is_tensor and not is_packed(value.dtype)
            found = alignment.find(node, name, value, inherited) if comparable else inherited
            if isinstance(found, Match):
                alignment.put(name, found)
            elif pin is None:
                self._refused[name] = found
        return [
            alignment.lookup(name) if name in alignment.matches else value
            for name, value in zip(node.outputs, outputs, strict=True)
        ]


def computes(node: Node) -> bool:
    """Whether a node makes new values, rather than copy, rearrange or convert those that it gets."""
    copies = node.op_type in operators.MOVES and node.op_type not in _SELECTS
    return not (copies or node.op_type in ("Cast", "CastLike") or operators.is_quantizing(node))


def _same(good: Value, value: Value) -> bool:
    alike = good.is_tensor and good.data.shape == value.data.shape and good.is_float == value.is_float
    return alike and bool((good.data == value.data).all())


def _reach(judge: Judge, *sides: Recording) -> float:
    """How far apart two tensors can be, and still be one."""
    if any(is_quantized(node) for side in sides for node in side.graph.nodes):
        return PLAINLY_WRONG
    dtypes = {dtype for side in sides for dtype in side.values.dtypes.values()}
    dtypes |= {array.dtype for side in sides for array in side.graph.weights.values()}
    units = [judge.precision.storage(dtype).unit for dtype in dtypes]
    return min(PLAINLY_WRONG, _MOST_UNITS * max([*units, TF32.unit * judge.precision.tf32]))
