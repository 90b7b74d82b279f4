"""Drop nodes, outputs and dynamic shapes."""

from __future__ import annotations

import dataclasses

from ....model.case import Case
from ....model.graph import Graph, Node
from ....model.operators import is_quantizing
from ....model.rename import rename_in_node
from ....probe.cutter import Cutter
from ..reducer import Reducer, delta_debug


def cut_down(reducer: Reducer, cutter: Cutter) -> bool:
    """Reduce by cutting alone, to a fixed point. Say whether that was reached."""
    hidden: set[str] = set()
    while True:
        before = reducer.best
        finished = _drop_nodes(reducer, cutter, hidden)
        if not finished:
            return False
        _drop_outputs(reducer, cutter, hidden)
        if reducer.dynamic:
            reducer.attempt(cutter.cut(reducer.best.case.graph.nodes, hidden=hidden))
        if reducer.best is before:
            return True


def _drop_nodes(reducer: Reducer, cutter: Cutter, hidden: set[str]) -> bool:
    def keep_only(nodes: list[Node]) -> list[Node] | None:
        case = cutter.cut(nodes, dynamic=reducer.dynamic, hidden=hidden)
        smaller = len(case.graph.nodes) < len(reducer.best.case.graph.nodes)
        return case.graph.nodes if smaller and reducer.attempt(case) else None

    graph = reducer.best.case.graph
    # The parser reads dead nodes too, but they cannot make a result wrong.
    nodes = graph.nodes if reducer.target.gave_no_output else graph.ancestors(graph.output_names)
    computing = [node for node in _weights_beside_readers(nodes, graph, cutter) if node.op_type != "Constant"]
    if not delta_debug(computing, keep_only):
        return False
    left = reducer.best.case.graph.nodes
    return all(node.op_type != "Constant" for node in left) or delta_debug(left, keep_only)


def _weights_beside_readers(nodes: list[Node], graph: Graph, cutter: Cutter) -> list[Node]:
    """Quantisers put all the weights' nodes first. A stretch of those would be a cut with every weight as an output."""
    place = dict(graph.index)
    for node in reversed(graph.nodes):
        if cutter.recording.constant.issuperset(node.outputs):
            readers = [place[reader] for name in node.outputs for reader in graph.consumers.get(name, ())]
            place[node] = min(readers, default=place[node])
    return sorted(nodes, key=place.__getitem__)


def _drop_outputs(reducer: Reducer, cutter: Cutter, hidden: set[str]) -> None:
    for name in reversed(reducer.best.case.graph.output_names):
        graph = reducer.best.case.graph
        case = cutter.cut(graph.nodes, dynamic=reducer.dynamic, hidden={*hidden, name})
        if len(case.graph.outputs) < len(graph.outputs) and reducer.attempt(case):
            hidden.add(name)


def bypass_nodes(reducer: Reducer, keep: set[tuple[int, ...]]) -> None:
    """Take out nodes that only carry a fault along, and join their neighbours. `keep` has positions to spare."""
    recording = reducer.bench.record(reducer.best.case)
    for position in [node.position for node in reducer.best.case.graph.nodes if node.position not in keep][::-1]:
        case = reducer.best.case
        node = next((node for node in case.graph.nodes if node.position == position), None)
        if node is None or len(node.outputs) != 1 or node.outputs[0] in case.graph.output_names:
            continue
        outline = recording.outline(node.outputs[0])
        sources = [name for name in node.inputs if name in case.graph.producer and recording.outline(name) == outline]
        if sources and not is_quantizing(node):
            reducer.attempt(reducer.bench.recut(_rewired(case, node, sources[0]), reducer.dynamic))


def _rewired(case: Case, dropped: Node, source: str) -> Case:
    def rename(name: str) -> str:
        return source if name == dropped.outputs[0] else name

    nodes = [
        node.edited(lambda proto: rename_in_node(proto, rename)) if dropped.outputs[0] in node.inputs else node
        for node in case.graph.nodes
        if node is not dropped
    ]
    graph: Graph = dataclasses.replace(case.graph, nodes=nodes)
    return Case(graph, case.feeds, case.profile, before=case.before)
