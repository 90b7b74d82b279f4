"""Matches a call of a local function."""

from ...model.graph import Graph, Node
from ...model.inline import inline_calls
from ..rewrite import Tensors, rewrite


@rewrite("Inlined the local functions around {}.")
def inline_functions(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return inline_calls(graph, nodes)
