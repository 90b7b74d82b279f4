"""Write nodes again in their older forms, for the model's own opset or for an older one, inside bodies too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

import onnx

from ...model.graph import Graph, Node
from ...model.inline import inlined, with_opsets
from ...model.rename import rename_in_node
from ...model.values import element_type
from ..bodies import in_bodies, scope_of
from ..builder import Builder, Replace
from ..inference import InferredTensors
from ..rewrite import Tensors, replaced, rewrite
from .definitions import DEFINITIONS
from .fold_constants import folded
from .forms import FORMS_BY_OPSET, OLDER_FORMS, REDUCTIONS
from .opsets import SAFE_OPSET, function_body, moved, with_opset
from .take_branch import take_constant_branch

# Parsers have long known the operators from before this opset, so those are expanded only when blamed themselves.
_RECENT_OPSET = 12
# One quantises by a scale that it computes and the other loops to an unknown length, which TensorRT refuses too.
_USELESS_BODIES = ("DynamicQuantizeLinear", "Range")


class _NoForm(Exception):
    """A node cannot be written in the opset that is wanted."""


@rewrite("Wrote {} in an older form, which gives the same result.")
def older_forms(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _respelt(graph, nodes, tensors, graph.opsets.get("", SAFE_OPSET), lambda node: False)


@rewrite(f"Converted the model to opset {SAFE_OPSET}, which has an older form of {{}}.")
def older_opset(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    if graph.opsets.get("", SAFE_OPSET) <= SAFE_OPSET or not _lowered(graph, nodes, tensors):
        return None
    return _lowered(graph, graph.nodes, tensors)


def _expanded(before: Graph, after: Graph) -> str:
    converted = (
        f", and converted the model to opset {SAFE_OPSET}" if before.opsets.get("", 0) > after.opsets[""] else ""
    )
    return f"Expanded {{}} into the operators that define it{converted}."


@rewrite(_expanded)
def expand_bodies(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    def expands(node: Node) -> bool:
        return (node in graph.index or _is_recent(node)) and _has_body(node, graph)

    nodes = [
        node
        for node in nodes
        if node.op_type not in OLDER_FORMS and any(map(expands, (node, *map(Node, graph.reached([node.proto])))))
    ]
    opset = graph.opsets.get("", SAFE_OPSET)
    result = _respelt(graph, nodes, tensors, opset, expands)
    if result is None or opset <= SAFE_OPSET:
        return result
    # A parser that lacks the operator is likely to misread a reduction whose axes are an input, too.
    added = result.reached(node.proto for node in result.nodes if node not in graph.index)
    reduces = any(proto.op_type in REDUCTIONS for proto in added)
    return (reduces and _lowered(result, result.nodes, tensors)) or result


def _lowered(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _respelt(graph, nodes, tensors, SAFE_OPSET, lambda node: False)


def _has_body(node: Node, graph: Graph) -> bool:
    schema = graph.schema(node)
    if schema is None or node.op_type in _USELESS_BODIES:
        return False
    return node.op_type in DEFINITIONS or schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


def _is_recent(node: Node) -> bool:
    return not node.domain and onnx.defs.has(node.op_type) and not onnx.defs.has(node.op_type, _RECENT_OPSET - 1)


def _respelt(
    graph: Graph, nodes: list[Node], tensors: Tensors, opset: int, expands: Callable[[Node], bool]
) -> Graph | None:
    try:
        return _Speller(graph, InferredTensors.of_rewritten(graph, tensors), opset, expands).respell(nodes)
    except _NoForm:
        return None


class _Speller:
    """Writes the nodes of one scope for `opset`. It expands those that `expands` picks, and those that it must."""

    def __init__(self, graph: Graph, tensors: Tensors, opset: int, expands: Callable[[Node], bool]) -> None:
        self.source = graph
        self.target = with_opset(graph, opset)
        self.tensors = tensors
        self.opset = opset
        self.expands = expands
        self.builder = Builder(self.target, tensors, scope_of(graph.nodes[0]) if graph.nodes else "")

    def respell(self, nodes: list[Node]) -> Graph | None:
        """None if all of them stay as they are."""
        changed = {node: new for node in nodes if (new := self._nodes_for(node)) != [node]}
        return replaced(self.target, changed, self.builder.weights)

    def _nodes_for(self, node: Node) -> list[Node]:
        if (function := self.source.function(node.proto)) is not None:
            return self._called(node, function)
        if node.domain:
            return (self.expands(node) and self._expansion(node)) or [node]
        if node.bodies:
            node = in_bodies(node, self.source, self.tensors, self._in_body) or node
        elif (new := self._written(node, self._form(node))) is not None:
            return new
        kept = moved(node, self.source, self.target, self.tensors)
        if (kept is None or self.expands(node)) and (new := self._expansion(node)) is not None:
            return new
        if kept is None:
            raise _NoForm
        return [kept]

    def _form(self, node: Node) -> Replace | None:
        if node.op_type in FORMS_BY_OPSET:
            change, form = FORMS_BY_OPSET[node.op_type]
            return form if (self.source.opsets[""] < change) != (self.opset < change) else None
        return OLDER_FORMS.get(node.op_type)

    def _written(self, node: Node, form: Replace | None) -> list[Node] | None:
        return form and self.builder.replacement(node, form)

    def _in_body(self, body: Graph, tensors: Tensors) -> Graph | None:
        return _Speller(body, tensors, self.opset, self.expands).respell(body.nodes)

    def _called(self, node: Node, function: onnx.FunctionProto) -> list[Node]:
        """A local function is inlined if anything in it changes, as the opset that it imports may."""
        body = inlined(node, function, self.source)
        new = self._in_body(body, InferredTensors.of_body(body, node, self.tensors))
        return (
            [node]
            if new is None and self.source.opsets.get("", self.opset) == self.opset
            else self._adopted(new or body)
        )

    def _expansion(self, node: Node) -> list[Node] | None:
        if (new := self._written(node, None if node.domain else DEFINITIONS.get(node.op_type))) is not None:
            return new
        if (function := function_body(node, self.source, self.tensors)) is None:
            return None
        opset = next((item.version for item in function.opset_import if not item.domain), self.opset)
        body = with_opset(inlined(node, function, self.source), opset)
        tensors = InferredTensors.of_body(body, node, self.tensors)
        while (taken := take_constant_branch.apply(body, body.nodes, tensors)) is not None:
            body, tensors = taken, InferredTensors.of_body(taken, node, self.tensors)
        body = _Speller(body, tensors, self.opset, _is_recent).respell(body.nodes) or with_opset(body, self.opset)
        tensors = InferredTensors.of_body(body, node, self.tensors)
        return self._adopted(_without_copies(folded(body, body.nodes, tensors) or body, tensors))

    def _adopted(self, body: Graph) -> list[Node]:
        self.builder.weights.update(body.weights)
        self.target = dataclasses.replace(self.target, header=with_opsets(self.target.header, body.header))
        return body.nodes


def _without_copies(body: Graph, tensors: Tensors) -> Graph:
    """The expansion without the nodes that only pass a tensor on. Its outputs keep their names."""
    names: dict[str, str] = {}

    def final(name: str) -> str:
        return final(names[name]) if name in names else name

    nodes = []
    for node in body.nodes:
        dtype = tensors.dtype(node.slots[0]) if node.op_type == "Cast" else None
        copies = node.op_type == "Identity" or (dtype is not None and element_type(dtype) == node.attribute("to"))
        if copies and node.outputs[0] not in body.output_names:
            names[node.outputs[0]] = node.slots[0]
        elif copies and (source := final(node.slots[0])) in body.producer and source not in body.output_names:
            names[source] = node.outputs[0]
        else:
            nodes.append(node)
    return dataclasses.replace(body, nodes=[node.edited(partial(rename_in_node, rename=final)) for node in nodes])
