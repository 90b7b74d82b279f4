"""Get inside If, Loop, Scan and local functions: lift a body out, or trim it in place."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper

from ....model.case import Case
from ....model.graph import Graph, Node, nested_nodes, reads, subgraphs
from ....model.inline import inline_calls
from ....model.save import tensor_info
from ....model.values import Value
from ....probe.bench import Bench
from ....reference.kernels import CannotRun
from ....reference.recording import Recording
from ....reference.walk import Hook, Lookup
from ..reducer import Reducer, delta_debug

_MOST_TRIPS_TRIED = 6


def lifted_cases(bench: Bench, case: Case) -> Iterator[Case]:
    """The case with its function calls expanded, and each body on its own with the values it ran on."""
    graph, reference = case.graph, bench.reference
    if (flat := inline_calls(graph, graph.nodes)) is not None:
        yield from filter(None, [bench.recut(Case(flat, case.feeds, case.profile, before=case.before))])
    containers = [node for node in graph.nodes if node.bodies]
    recording = bench.record(case) if containers else None
    for node in containers:
        assert recording is not None
        trips = _Trips(node, recording)
        with contextlib.suppress(CannotRun):
            reference.evaluate(graph, [node], recording.lookup, (), trips)
        if node.op_type == "If":
            # The parser also reads the branch that was not taken.
            for attribute in node.bodies:
                trips.entering(node, reference.body(graph, node, attribute), recording.lookup)
        yield from filter(None, map(bench.recut, trips.sample()))


class _Trips(Hook):
    """Collects a body's inputs on trips 1, 2, 4 and so on, and on the last."""

    def __init__(self, node: Node, recording: Recording) -> None:
        self._node = node
        self._recording = recording
        self._count = 0
        self._cases: list[Case] = []
        self._last: list[Case] = []

    def entering(self, node: Node, body: Graph, lookup: Lookup) -> None:
        if node is not self._node or not body.nodes:
            return
        values = {name: lookup(name) for name in body.consumers if name not in (*body.producer, *body.weights)}
        if not all(value.is_tensor for value in values.values()):
            return
        arrays = {name: value.narrow() for name, value in values.items()}
        weights = body.weights | {name: arrays.pop(name) for name in values if name in self._recording.static}
        inputs = [tensor_info(name, array.dtype, array.shape) for name, array in arrays.items()]
        outputs = [info for info in body.outputs if info.name in body.producer]
        self._count += 1
        self._last = [Case(Graph(body.nodes, inputs, outputs, weights, body.header, body.declared), arrays)]
        if self._count & (self._count - 1) == 0 or node.op_type == "If":
            self._cases += self._last

    def sample(self) -> list[Case]:
        return list(dict.fromkeys([*self._cases[:1], *self._last, *self._cases[1:]]))[:_MOST_TRIPS_TRIED]


class _LastValues(Hook):
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        pairs = (*zip(node.slots, inputs, strict=True), *zip(node.outputs, outputs, strict=True))
        self.values.update((name, value) for name, value in pairs if value and value.is_tensor)
        return outputs


def trim_bodies(reducer: Reducer) -> None:
    """Replace nodes inside bodies with one of their inputs or with a constant, while the failure holds."""
    start = reducer.best.case
    if not any(node.bodies for node in start.graph.nodes):
        return
    seen = _LastValues()
    with contextlib.suppress(CannotRun):
        reducer.bench.reference.outputs(start, seen)
    inner = [
        proto
        for node in start.graph.nodes
        for body in node.bodies.values()
        for proto in nested_nodes(body.node)
        if proto.op_type not in ("Constant", "Identity")
        # The node by which one branch differs in rank from the other is what the user has to change.
        and not (node.op_type == "If" and reducer.target.gave_no_output and _changes_rank(proto, seen.values))
    ]
    placeholders = {proto.output[0]: found for proto in inner if (found := _placeholder(proto, seen.values))}

    def keep_only(kept: list[str]) -> list[str] | None:
        chosen = {name: proto for name, proto in placeholders.items() if name not in set(kept)}
        nodes = [
            node.edited(lambda proto: _replace(proto, chosen)) if node.bodies else node for node in start.graph.nodes
        ]
        case = Case(dataclasses.replace(start.graph, nodes=nodes), start.feeds, start.profile, before=start.before)
        return kept if reducer.attempt(reducer.bench.recut(case, reducer.dynamic)) else None

    delta_debug(list(placeholders), keep_only, least=0)


def culprit_in_loop(bench: Bench, loop: Node, whole: Case, trimmed: Case) -> Node | None:
    """Of the nodes that a loop's failure needs, the first whose shape changes from trip to trip, or the only one."""
    left = next((node for node in trimmed.graph.nodes if node.position == loop.position), None)
    if left is None or "body" not in left.bodies:
        return None
    needed = {proto.output[0] for proto in left.bodies["body"].node if proto.op_type not in ("Constant", "Identity")}
    nodes = [node for node in bench.reference.body(whole.graph, loop, "body").nodes if needed & {*node.outputs}]
    seen = _Shapes()
    with contextlib.suppress(CannotRun):
        bench.reference.outputs(whole, seen)
    varying = [node for node in nodes if any(len(seen.shapes[name]) > 1 for name in node.outputs)]
    return varying[0] if varying else nodes[0] if len(nodes) == 1 else None


class _Shapes(Hook):
    def __init__(self) -> None:
        self.shapes: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        for name, value in zip(node.outputs, outputs, strict=True):
            self.shapes[name].update([value.data.shape] if value.is_tensor else [])
        return outputs


def _changes_rank(proto: onnx.NodeProto, values: dict[str, Value]) -> bool:
    return len({values[name].data.ndim for name in (*proto.input[:1], *proto.output[:1]) if name in values}) > 1


def _placeholder(proto: onnx.NodeProto, values: dict[str, Value]) -> onnx.NodeProto | None:
    value = values.get(proto.output[0]) if len(proto.output) == 1 else None
    # A loop's condition has to stay, or the loop may never end.
    if value is None or value.dtype == bool or not value.data.ndim:
        return None
    for name in proto.input:
        if name in values and (values[name].dtype, values[name].data.shape) == (value.dtype, value.data.shape):
            return helper.make_node("Identity", [name], proto.output, proto.name)
    return helper.make_node("Constant", [], proto.output, proto.name, value=numpy_helper.from_array(value.narrow()))


def _replace(proto: onnx.NodeProto, placeholders: dict[str, onnx.NodeProto]) -> None:
    for body in subgraphs(proto):
        results = {info.name for info in body.output}
        alias: dict[str, str] = {}
        nodes = []
        for inner in body.node:
            inner = placeholders.get(inner.output[0], inner)
            copy = onnx.NodeProto()
            copy.CopyFrom(inner)
            copy.input[:] = [alias.get(name, name) for name in copy.input]
            _replace(copy, placeholders)
            if copy.op_type == "Identity" and copy.output[0] not in results:
                alias[copy.output[0]] = copy.input[0]
            nodes.append(copy)
        needed, live = set(results), []
        for inner in reversed(nodes):
            if needed.intersection(inner.output):
                needed.update(reads(inner))
                live.append(inner)
        weights = [tensor for tensor in body.initializer if tensor.name in needed]
        trimmed = helper.make_graph(live[::-1], body.name, body.input, body.output, weights)
        body.CopyFrom(trimmed)
