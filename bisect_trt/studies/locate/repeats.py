"""Find a faulty group of nodes again in the model's other layers."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.case import Case
from ...model.graph import Graph, Node


def occurrences(graph: Graph, group: list[Node], anchor: Node) -> Iterator[dict[Node, Node]]:
    """Each other place where the group's operators are wired alike. Members not joined to `anchor` stay as they are."""
    members = set(group)
    for candidate in graph.nodes:
        if candidate not in members and candidate.signature == anchor.signature:
            mapping = _matched(graph, members, anchor, candidate)
            if mapping is not None:
                yield {node: mapping.get(node, node) for node in group}


def _matched(graph: Graph, members: set[Node], anchor: Node, candidate: Node) -> dict[Node, Node] | None:
    mapping = {anchor: candidate}
    pending = [anchor]
    while pending:
        node = pending.pop()
        place = mapping[node]
        for mine, theirs in zip((*node.slots, *node.outputs), (*place.slots, *place.outputs), strict=True):
            for member in _touching(graph, mine):
                if member in members and member not in mapping:
                    options = [other for other in _touching(graph, theirs) if other.signature == member.signature]
                    match = next((other for other in options if other not in mapping.values()), None)
                    if match is None:
                        return None
                    mapping[member] = match
                    pending.append(member)
    return mapping


def _touching(graph: Graph, name: str) -> list[Node]:
    if name in graph.weights:
        return []
    return [*filter(None, [graph.producer.get(name)]), *graph.consumers.get(name, ())]


def fingerprint(case: Case) -> tuple[object, ...]:
    """Equal for cases that a parser or builder cannot tell apart: they differ only in names and large values."""
    graph = case.graph
    return (
        tuple(node.signature for node in graph.nodes),
        tuple((array.dtype, array.shape) for array in case.feeds.values()),
        tuple(
            (array.dtype, array.shape, array.tobytes() if array.size <= 8 else b"") for array in graph.weights.values()
        ),
    )
