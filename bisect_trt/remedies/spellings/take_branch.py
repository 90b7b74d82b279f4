"""Matches an If that is constant, or whose branches differ in rank, as those of an exported `squeeze` do."""

import contextlib
import dataclasses

import numpy as np
import onnx
from onnx import helper

from ...core.text import listing
from ...model.graph import Graph, Node
from ...model.operators import ACTIVATIONS
from ...model.rename import rename_in_node
from ...model.save import INVALID_MODEL, to_model
from ...model.spec import TensorSpec
from ..bodies import in_bodies
from ..rewrite import Tensors, is_breakdown, replaced, rewrite

_ELEMENTWISE = (ACTIVATIONS - {"PRelu"}) | {"Abs", "Add", "Cast", "Div", "Exp", "Identity", "Log", "Mul", "Neg", "Sub"}


@rewrite("Replaced {} with the branch that it always takes.")
def take_constant_branch(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    conditions = {node: tensors.constant(node.slots[0]) for node in nodes if node.op_type == "If"}
    return take_branches(graph, {node: value.item() for node, value in conditions.items() if value is not None})


@rewrite("Replaced {} with the branch that does not squeeze, since nothing that follows depends on that axis.")
def force_branch(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    result = take_branches(
        graph, {n: then for n, then in _unsqueezed(nodes).items() if _shape_reaches(n, tensors) == set()}
    )
    return result and _with_inferred_outputs(result)


def _kept_axes(before: Graph, after: Graph) -> str:
    names = listing(new.name for old, new in zip(before.outputs, after.outputs, strict=True) if old != new)
    return (
        f"The model's outputs change: {names or 'an output'} now keeps an axis of size 1 that the original drops, "
        "since an engine's output has one rank. Replaced {} with the branch that does not squeeze."
    )


@rewrite(_kept_axes, suits=is_breakdown, costly=True)
def keep_squeezed_axis(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    """The values are the original's at every shape, but the rank of an output is not."""
    result = take_branches(
        graph, {node: then for node, then in _unsqueezed(nodes).items() if _shape_reaches(node, tensors)}
    )
    return result and _with_inferred_outputs(result)


@rewrite("Made both branches of {} give a flat tensor, since it is reshaped afterwards.", suits=is_breakdown)
def flatten_branches(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    def flatten(body: Graph, inner: Tensors) -> Graph:
        (old,) = body.outputs
        flat, sizes = f"{old.name}/flat", f"{old.name}/flat/shape"
        last = Node(helper.make_node("Reshape", [old.name, sizes], [flat], flat))
        outputs = [helper.make_tensor_value_info(flat, old.type.tensor_type.elem_type, [None])]
        weights = body.weights | {sizes: np.array([-1], np.int64)}
        return dataclasses.replace(body, nodes=[*body.nodes, last], outputs=outputs, weights=weights)

    uneven = [node for node in nodes if _ranks_differ(node) and _shape_reaches(node, tensors) == set()]
    result = replaced(graph, {node: [in_bodies(node, graph, tensors, flatten) or node] for node in uneven})
    return result and _with_inferred_outputs(result)


def _ranks_differ(node: Node) -> bool:
    shapes = [TensorSpec.of(body.output[0]).shape for body in node.bodies.values()]
    return node.op_type == "If" and len({None if shape is None else len(shape) for shape in shapes}) > 1


def _unsqueezed(nodes: list[Node]) -> dict[Node, bool]:
    """Each If that only chooses whether to squeeze a tensor, and whether its `then` branch leaves it as it is."""
    found = {}
    for node in nodes:
        steps = {name: [p for p in body.node if p.op_type != "Constant"] for name, body in node.bodies.items()}
        if node.op_type != "If" or any(len(protos) != 1 for protos in steps.values()):
            continue
        (then,), (other,) = steps["then_branch"], steps["else_branch"]
        if {then.op_type, other.op_type} == {"Identity", "Squeeze"} and then.input[0] == other.input[0]:
            found[node] = then.op_type == "Identity"
    return found


def _shape_reaches(node: Node, tensors: Tensors) -> set[str] | None:
    """The model's outputs that take their shape from the node's result. None if any values depend on that shape."""
    graph, pending, reached = tensors.graph, list(node.outputs), set()
    if len(pending) != 1 or pending[0] not in graph.producer:
        return None
    while pending:
        name = pending.pop()
        reached.update({name} & set(graph.output_names))
        for user in graph.consumers.get(name, ()):
            others = [item for item in user.inputs if item != name]
            if user.op_type in _ELEMENTWISE and not user.domain and all(tensors.shape(item) == () for item in others):
                pending += user.outputs
            elif user.op_type != "Reshape" or (sizes := tensors.constant(user.slots[-1])) is None or not sizes.all():
                return None
    return reached


def take_branches(graph: Graph, choices: dict[Node, bool]) -> Graph | None:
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
    """The ranks that were declared may be those of the other branch."""
    graph = dataclasses.replace(graph, declared={})
    model = to_model(graph, large_weights=False)
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    with contextlib.suppress(*INVALID_MODEL):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    outputs = []
    for new, old in zip(model.graph.output, graph.outputs, strict=True):
        shape = TensorSpec.of(new).shape
        outputs.append(old if shape is None or len(shape) == len(TensorSpec.of(old).shape or ()) else new)
    return dataclasses.replace(graph, outputs=outputs)
