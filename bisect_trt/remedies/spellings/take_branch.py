"""Matches an If whose condition follows from shapes alone, such as the one that an exported `squeeze` leaves."""

import contextlib
import dataclasses

import onnx
from onnx import helper

from ...model.graph import Graph, Node
from ...model.rename import rename_in_node
from ...model.save import INVALID_MODEL, to_model
from ..rewrite import Rewrite, Tensors, replaced, rewrite


@rewrite("Replaced {} with the branch that it always takes.")
def take_constant_branch(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    conditions = {node: tensors.constant(node.slots[0]) for node in nodes if node.op_type == "If"}
    return _take(graph, {node: value.item() for node, value in conditions.items() if value is not None})


def force_branch(then: bool) -> Rewrite:
    """For an If that takes both. Only one branch may run for every shape, and an output's rank can then change."""

    @rewrite(f"Replaced {{}} with its {'then' if then else 'else'} branch, whatever the shapes.")
    def apply(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
        by_shape = [node for node in nodes if node.op_type == "If" and tensors.follows_shapes(node.slots[0])]
        result = _take(graph, {node: then for node in by_shape if tensors.constant(node.slots[0]) is None})
        return result and _with_inferred_outputs(result)

    return apply


def _take(graph: Graph, choices: dict[Node, bool]) -> Graph | None:
    branches = {node: _branch(graph, node, "then_branch" if then else "else_branch") for node, then in choices.items()}
    weights = {name: array for branch in branches.values() for name, array in branch.weights.items()}
    return replaced(graph, {node: branch.nodes for node, branch in branches.items()}, weights)


def _branch(graph: Graph, node: Node, attribute: str) -> Graph:
    body = node.bodies[attribute]
    inner = {*(tensor.name for tensor in body.initializer), *(name for item in body.node for name in item.output)}
    renamed = node.edited(lambda proto: rename_in_node(proto, lambda n: f"{node.name}/{n}" if n in inner else n))
    body = renamed.bodies[attribute]
    for proto in body.node:
        proto.name = f"{node.name}/{proto.name or proto.op_type}"
    for info, name in zip(body.output, node.proto.output, strict=True):
        body.node.append(helper.make_node("Identity", [info.name], [name], f"{node.name}/{name}/result"))
    return Graph.of(body, graph.header, parent=node)


def _with_inferred_outputs(graph: Graph) -> Graph:
    """The shapes that the exporter declared are those of the other branch."""
    graph = dataclasses.replace(graph, declared={})
    model = to_model(graph, large_weights=False)
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    with contextlib.suppress(*INVALID_MODEL):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    pairs = zip(model.graph.output, graph.outputs, strict=True)
    return dataclasses.replace(
        graph, outputs=[new if new.type.tensor_type.HasField("shape") else old for new, old in pairs]
    )
