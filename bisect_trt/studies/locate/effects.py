"""Does a local error account for what the user sees? Plant it in the reference, and follow it to the outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compare.metrics import blocks, carries, classify, difference, distance, relative_error
from ...compare.power import CLOSE
from ...core.results import Blame, Kind
from ...model.graph import Node
from ...model.values import Value, widen
from ...probe.comparison import Comparison, worst
from ...reference.kernels import CannotRun
from ...reference.ranges import Narrowing, leaves_range
from ...reference.recording import Recording
from ...reference.store import Store
from ...reference.walk import Hook
from .scan import Scan

# An effect counts once it is a few times what ordinary rounding gives, which is a tenth of the envelope.
_NOTICEABLE = 0.3
_RUINOUS = 2
_MOST_PREDICTIONS = 8

Outputs = dict[str, np.ndarray]


@dataclass(eq=False)
class Hypothesis:
    """Like nodes that may be at fault, and the hook that makes the reference go wrong as they would."""

    nodes: list[Node]
    hook: Hook
    blame: Blame = "backend"

    @property
    def saturates(self) -> bool:
        """Whether it has large weights clamped, as builders and converters do, and not made infinite."""
        return isinstance(self.hook, Narrowing) and self.hook.saturate


class Replay(Hook):
    """Adds to some tensors the error that the backend made in them."""

    def __init__(self, names: Sequence[str], right: Mapping[str, Value], wrong: Mapping[str, Value]) -> None:
        self._names = set(names)
        self._right = right
        self._wrong = wrong

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        pairs = zip(node.outputs, outputs, strict=True)
        return [self._edited(name, value) if name in self._names else value for name, value in pairs]

    def _edited(self, name: str, value: Value) -> Value:
        right, wrong = self._right[name].data, self._wrong[name].data.astype(value.data.dtype)
        if not right.shape == wrong.shape == value.data.shape:
            return value._replace(data=wrong)
        for block in blocks(right.shape):
            part, now = wrong[block], value.data[block]
            gap = difference(right[block], part).reshape(part.shape)
            if value.is_float:
                with np.errstate(all="ignore"):
                    part = np.where(np.isfinite(gap), part + (now - right[block]), part)
            wrong[block] = np.where(gap > 0, part, now)
        return value._replace(data=wrong)


class _Together(Hook):
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        for hook in self._hooks:
            inputs = hook.before(node, inputs)
        return inputs

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        for hook in self._hooks:
            outputs = hook.after(node, inputs, outputs)
        return outputs


def suspect_hypotheses(scan: Scan, recording: Recording) -> list[Hypothesis]:
    """One for each set of suspects that are the same operator going wrong in the same way."""
    groups: dict[tuple[object, ...], list[Node]] = {}
    blames = {suspect.node: suspect.blame for suspect in scan.suspects}
    for suspect in scan.suspects:
        key = suspect.main.signature, suspect.kind, suspect.blame, recording.outline(suspect.node.outputs[0])[0]
        groups.setdefault(key, []).append(suspect.node)
    return [
        Hypothesis(
            nodes,
            Replay([name for node in nodes for name in node.outputs if name in scan.local], scan.local, scan.marked),
            blames[nodes[0]],
        )
        for nodes in groups.values()
    ]


class Effects:
    def __init__(self, recording: Recording, comparison: Comparison) -> None:
        self.recording = recording
        self._graph = recording.graph
        self.comparison = comparison
        self._judge = comparison.judge
        self._predictions: dict[tuple[Hypothesis, ...], Store | None] = {}

    def predict(self, *hypotheses: Hypothesis) -> Outputs | None:
        """The outputs if these nodes went wrong, or None if the model would not run at all."""
        if not hypotheses:
            return self.comparison.expected
        if hypotheses not in self._predictions:
            if len(self._predictions) > _MOST_PREDICTIONS:
                self._predictions.clear()
            self._predictions[hypotheses] = self._rerun(hypotheses)
        values = self._predictions[hypotheses]
        return None if values is None else {name: value.data for name, value in values.items()}

    def _rerun(self, hypotheses: Sequence[Hypothesis]) -> Store | None:
        nodes = self._graph.descendants(node for hypothesis in hypotheses for node in hypothesis.nodes)
        hook = _Together([hypothesis.hook for hypothesis in hypotheses])
        names = list(self.comparison.expected)
        try:
            values = self._judge.rounding.evaluate(self._graph, nodes, self.recording.lookup, names, hook)
        except CannotRun:
            return None
        store = self.recording.values.another(1 / _MOST_PREDICTIONS)
        for name, value in values.items():
            store.put(name, value)
        return store

    def strength(self, hypothesis: Hypothesis) -> float:
        """How far outside the envelope the outputs would be."""
        outputs = self.predict(hypothesis)
        self.comparison.prepare()
        return np.inf if outputs is None else worst(self.comparison.rate(outputs))

    def matters(self, hypothesis: Hypothesis) -> bool:
        return self.strength(hypothesis) > _NOTICEABLE

    def is_ruinous(self, hypothesis: Hypothesis) -> bool:
        """Whether the outputs would be wrong by enough to blame a node."""
        return self.strength(hypothesis) > _RUINOUS

    def explains(
        self,
        hypothesis: Hypothesis,
        actual: Mapping[str, np.ndarray],
        known: Sequence[Hypothesis] = (),
        share: float = 0.5,
    ) -> bool:
        """Whether less than `share` is left of what the `known` faults do not explain of the backend's outputs."""
        before, after = self.predict(*known), self.predict(*known, hypothesis)
        return before is not None and after is not None and distance(after, actual) < share * distance(before, actual)

    def shows(self, hypothesis: Hypothesis, actual: Mapping[str, np.ndarray]) -> bool:
        """Whether the outputs hold the hypothesis's error, even where rounding is the larger part of theirs."""
        predicted = self.predict(hypothesis)
        return predicted is not None and any(
            carries(expected, predicted[name], widen(actual[name]))
            for name, expected in self.comparison.expected.items()
            if name in actual
        )

    def is_visible(self, hypothesis: Hypothesis) -> bool:
        predicted = self.predict(hypothesis)
        return predicted is None or distance(self.comparison.expected, predicted) > CLOSE or self.matters(hypothesis)

    def avoided_range(self, held: Collection[str] = ()) -> tuple[Blame, Node] | None:
        """Where real fp16 would make the outputs wrong, even with weights clamped as builders and converters do.

        The nodes named in `held` are in fp32 by the user's choice, and not by luck.
        """
        for found in self.range_hypotheses():
            nodes = [node for node in found.nodes if node.name not in held]
            clamped = found.blame == "underflow" or found.saturates
            if nodes and clamped and self.strength(self._narrowed(nodes, found.blame, found.saturates)) > 1:
                return found.blame, nodes[0]
        return None

    def account_for(self, hypotheses: Sequence[Hypothesis], actual: Mapping[str, np.ndarray]) -> bool:
        """Whether only rounding is left of the backend's error, once these faults are taken out of it."""
        predicted = self.predict(*hypotheses)
        if predicted is None:
            return False
        residual = {}
        for name, expected in self.comparison.expected.items():
            if name in actual:
                got = widen(actual[name])
                if got.shape != predicted[name].shape:
                    return False
                same = not distance({name: predicted[name]}, {name: got})
                if not same and (got.shape != expected.shape or expected.dtype.kind != "f"):
                    return False
                residual[name] = expected if same else _residual(got, predicted[name], expected)
        return worst(self.comparison.rate(residual)) <= 1

    def of_cut(self, wrong: Mapping[str, np.ndarray]) -> Hypothesis:
        """The hypothesis that the model computes these tensors as a cut of it did."""
        values = {name: Value.of(array) for name, array in wrong.items() if name in self._graph.producer}
        nodes = [self._graph.producer[name] for name in values]
        return Hypothesis(nodes, Replay(list(values), self.recording.values, values))

    def of_all_range(self) -> Hypothesis:
        """The hypothesis that every node is held to fp16's range."""
        return self._narrowed(self._graph.nodes, "overflow", saturate=True)

    def range_hypotheses(self) -> Iterator[Hypothesis]:
        """The nodes where values first leave fp16's range, like ones together, overflow before underflow."""
        precision, recording = self._judge.precision, self.recording
        found: dict[str, Blame | None] = {}

        def problem(name: str) -> Blame | None:
            if name not in found:
                found[name] = leaves_range(recording.lookup(name), precision)
            return found[name]

        groups: dict[tuple[Blame, tuple[object, ...]], list[Node]] = {}
        for node in self._graph.nodes:
            if node.op_type == "Constant":
                continue
            sources = {name: self._graph.producer.get(name) for name in node.inputs}
            handed = {problem(name) for name, source in sources.items() if source and source.op_type != "Constant"}
            own = {problem(name) for name in (*node.inputs, *node.outputs)} - (handed & {"overflow"})
            for blame in filter(None, own):
                groups.setdefault((blame, node.signature), []).append(node)
        for wanted in ("overflow", "underflow"):
            chosen = [nodes for (blame, _), nodes in groups.items() if blame == wanted]
            everything = [node for nodes in chosen for node in nodes]
            for saturate in (False, True)[: 1 + (wanted == "overflow")]:
                if chosen and self.matters(self._narrowed(everything, wanted, saturate)):
                    yield from (
                        self._narrowed(self._from_first(nodes, wanted, saturate), wanted, saturate) for nodes in chosen
                    )

    def symptom(self, hypothesis: Hypothesis) -> tuple[Node, Kind] | None:
        """The first node that turns to zero or to NaN because of the hypothesis's first node."""
        nodes = self._graph.descendants(hypothesis.nodes[:1])
        try:
            for node, outputs in self._judge.rounding.walk(self._graph, nodes, self.recording.lookup, hypothesis.hook):
                for name, value in outputs.items():
                    recorded = self.recording.lookup(name).data
                    if not value.is_float or recorded.shape != value.data.shape:
                        continue
                    if (np.isnan(value.data) & ~np.isnan(recorded)).any():
                        return node, "nonfinite"
                    if node is nodes[0] or not relative_error(recorded, value.data) > CLOSE:
                        continue
                    # A few rows are enough, as where one token of a sentence overflows.
                    moved = ~np.isclose(value.data, recorded, rtol=0.1, atol=0)
                    if classify(recorded[moved], value.data[moved]) == "zero":
                        return node, "zero"
        except CannotRun:
            return None
        return None

    def _narrowed(self, nodes: list[Node], blame: Blame, saturate: bool) -> Hypothesis:
        return Hypothesis(nodes, Narrowing(self._judge.precision, set(nodes), saturate), blame)

    def _from_first(self, nodes: list[Node], blame: Blame, saturate: bool) -> list[Node]:
        """Drop the leading nodes whose loss of range does no harm."""
        if len(nodes) == 1 or not self.matters(self._narrowed(nodes, blame, saturate)):
            return nodes
        harmless, harmful = 0, len(nodes)
        while harmful - harmless > 1:
            middle = (harmless + harmful) // 2
            if self.matters(self._narrowed(nodes[:middle], blame, saturate)):
                harmful = middle
            else:
                harmless = middle
        return nodes[harmless:]


def _residual(got: np.ndarray, predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The expected values, plus what the prediction leaves of the backend's."""
    result = np.array(expected)
    for block in blocks(result.shape):
        with np.errstate(all="ignore"):
            both_odd = ~np.isfinite(got[block]) & ~np.isfinite(predicted[block])
            result[block] += np.where(both_odd, 0, got[block] - predicted[block])
    return result
