"""What a rewrite is, and how one that replaces single nodes is applied."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from ..graph import Graph, Node
from ..values import Value


class Tensors(Protocol):
    """The tensors of `graph` on one sample. `constant` ones depend on weights alone, `static` ones also on shapes."""

    graph: Graph

    @property
    def constant(self) -> set[str]: ...
    @property
    def static(self) -> set[str]: ...
    def lookup(self, name: str) -> Value: ...
    def outline(self, name: str) -> tuple[np.dtype, tuple[int, ...] | None]: ...


Apply = Callable[[Graph, list[Node], Tensors], Graph | None]


class Rewrite(NamedTuple):
    """`apply` returns None if it matches none of the nodes. `description` has `{}` for their names."""

    description: str
    apply: Apply


def rewrite(description: str) -> Callable[[Apply], Rewrite]:
    return lambda apply: Rewrite(description, apply)


def replaced(graph: Graph, replacements: dict[Node, list[Node]]) -> Graph | None:
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return dataclasses.replace(graph, nodes=nodes) if replacements else None


def node_rewrite(operators: str, description: str) -> Callable[[Callable[[gs.Node], bool]], Rewrite]:
    """Graphsurgeon sees one node at a time and no weights: a whole import is slow, and would corrupt int4."""

    def decorate(edit: Callable[[gs.Node], bool]) -> Rewrite:
        def apply(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
            replacements = {}
            for node in nodes:
                if node.op_type in operators.split() and not tensors.graph.dynamic:
                    known = {name: gs.Variable(name, *tensors.outline(name)) for name in (*node.inputs, *node.outputs)}
                    imported = OnnxImporter.import_node(node.proto, {}, known, graph.opsets[""], None)
                    if edit(imported):
                        replacements[node] = [Node(OnnxExporter.export_node(imported), node.position, node.path)]
            return replaced(graph, replacements)

        return Rewrite(description, apply)

    return decorate
