"""One run of a graph, kept so that a variant of it has to run only from where it differs."""

from __future__ import annotations

from ...model.graph import Graph, Node
from ...model.values import Value
from ...reference.walk import Hook, Lookup, Reference

_MOST_BYTES = 2**30
# A network's first maps would take all the room, and spare the least work.
_LARGEST_TENSOR = 2**23


class Baseline:
    def __init__(self, reference: Reference, graph: Graph, lookup: Lookup, hook: Hook) -> None:
        self.graph = graph
        self._reference = reference
        self._nodes = {node.name: node for node in graph.nodes}
        self._values: dict[str, Value] = {}
        room = _MOST_BYTES
        for _, outputs in reference.walk(graph, graph.nodes, lookup, hook):
            for name, value in outputs.items():
                if value.is_tensor and value.data.nbytes <= min(room, _LARGEST_TENSOR):
                    room -= value.data.nbytes
                    self._values[name] = value

    def outputs(self, variant: Graph, lookup: Lookup, hook: Hook) -> dict[str, Value]:
        """The variant's, on the same sample and through the same kind of hook."""
        changed = variant.descendants(node for node in variant.nodes if self._differs(node, variant))
        known = (self._values.keys() & variant.producer.keys()) - {name for node in changed for name in node.outputs}
        nodes = variant.ancestors(set(variant.output_names) - known, stop=known.__contains__)

        def given(name: str) -> Value:
            return self._values[name] if name in known else lookup(name)

        return self._reference.evaluate(variant, nodes, given, variant.output_names, hook)

    def _differs(self, node: Node, variant: Graph) -> bool:
        own = self._nodes.get(node.name)
        if own is None or (own is not node and own.proto != node.proto):
            return True
        return any(variant.weights.get(name) is not self.graph.weights.get(name) for name in node.inputs)
