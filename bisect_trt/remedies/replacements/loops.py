"""A Loop, guarded against one more trip, trimmed or unrolled."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from ...model.graph import Graph, Node
from ...model.rename import rename_in_node
from ..builder import Builder, node_rewrite
from ..rewrite import Tensors, is_breakdown, replaced, rewrite

_MOST_UNROLLED_NODES = 4096


@node_rewrite(
    "Loop", "Made {} keep its state once its condition is false.", suits=lambda fault: not is_breakdown(fault)
)
def guard_loop(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    """For a Loop that its condition ends, and that stacks nothing. TensorRT 8.6 runs its body once too often."""
    body, (_, condition) = node.attrs["body"], b.inputs(node, 2)
    numbers = all(tensor.shape is not None and tensor.dtype != bool for tensor in node.inputs[2:])
    if not condition or not numbers or len(node.outputs) != len(node.inputs) - 2:
        return None
    going = b.variable(np.dtype(bool), condition.shape)
    with b.inside(body.nodes):
        states = [b.Where(going, new, old) for new, old in zip(body.outputs[1:], body.inputs[2:], strict=True)]
        still = b.And(going, body.outputs[0])
        body.outputs = [still, *states, b.Identity(still)]
    body.inputs.append(going)
    node.inputs.append(condition)
    node.outputs.append(b.variable(np.dtype(bool)))
    return b.keep(node)[:-1]


@node_rewrite("Loop", "Removed the stacked outputs of {} that nothing reads.", suits=is_breakdown)
def trim_loop(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    return b.keep(node) if drop_unread_stacks(node, b) else None


def drop_unread_stacks(node: gs.Node, b: Builder) -> bool:
    """Whether the Loop had any. TensorRT-RTX fails on them when the number of trips is an input."""
    body, carried, names = node.attrs["body"], len(node.inputs) - 2, {*b.graph.consumers, *b.graph.output_names}
    unread = [slot for slot, tensor in enumerate(node.outputs) if slot >= carried and tensor.name not in names]
    if len(unread) == len(node.outputs):
        return False
    for slot in reversed(unread):
        del node.outputs[slot], body.outputs[slot + 1]
    return bool(unread)


@rewrite("Unrolled {}, whose number of trips is fixed.")
def unroll_loop(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    """Each trip then has shapes of its own, which TensorRT does not allow in a Loop, and each index is a constant."""
    counts = {node: _trips(graph, node, tensors) for node in nodes if node.op_type == "Loop" and not node.domain}
    copies = {node: _unrolled(graph, node, count) for node, count in counts.items() if count}
    weights = {name: array for copy in copies.values() for name, array in copy.weights.items()}
    return replaced(graph, {node: copy.nodes for node, copy in copies.items()}, weights)


def _trips(graph: Graph, node: Node, tensors: Tensors) -> int:
    """0 unless the count is a small constant, and no condition can end the loop sooner."""
    (limit, start), body = node.slots[:2], Graph.of(node.bodies["body"], graph.header)
    count = tensors.constant(limit) if limit else None
    if count is None or (start and not tensors.constant(start)):
        return 0
    needed = body.ancestors(going := [body.outputs[0].name])
    read = {*going, *(name for item in needed for name in item.inputs)} - {*body.producer, *body.weights}
    given = {name: tensors.constant(name) for name in read if name in node.inputs and name not in node.slots[2:]}
    known = {name: value for name, value in given.items() if value is not None} | {body.inputs[1].name: np.array(True)}
    stays = tensors.evaluate(body, going, known) if read <= known.keys() else None
    small = 0 < count.item() * len(body.nodes) <= _MOST_UNROLLED_NODES
    return count.item() if stays and stays[0].all() and small else 0


def _unrolled(graph: Graph, node: Node, count: int) -> Graph:
    body, prefix = node.bodies["body"], node.outputs[0]
    shared = {tensor.name: f"{prefix}/{tensor.name}" for tensor in body.initializer}
    weights = {shared[tensor.name]: numpy_helper.to_array(tensor) for tensor in body.initializer}
    weights |= {f"{prefix}/going": np.array(True), f"{prefix}/axis": np.zeros(1, np.int64)}
    state, protos = list(node.slots[2:]), list[onnx.NodeProto]()
    stacks: list[list[str]] = [[] for _ in body.output[1 + len(state) :]]
    axis, attributes = ([f"{prefix}/axis"], {}) if graph.opsets[""] >= 13 else ([], {"axes": [0]})
    for trip in range(count):
        weights[f"{prefix}/{trip}"] = np.array(trip)
        arguments = [f"{prefix}/{trip}", f"{prefix}/going", *state]
        names = {name: f"{prefix}/{trip}/{name}" for proto in body.node for name in proto.output if name} | shared
        names |= {info.name: name for info, name in zip(body.input, arguments, strict=True)}
        for proto in onnx.GraphProto(node=body.node).node:
            rename_in_node(proto, lambda name, names=names: names.get(name, name))  # type: ignore[misc]
            proto.name = f"{node.name}/{trip}/{proto.name or proto.output[0]}"
            protos.append(proto)
        results = [names.get(info.name, info.name) for info in body.output[1:]]
        state = results[: len(state)]
        for slot, (stack, name) in enumerate(zip(stacks, results[len(state) :], strict=True)):
            stack.append(item := f"{prefix}/{trip}/stacked/{slot}")
            protos.append(helper.make_node("Unsqueeze", [name, *axis], [item], item, None, None, None, **attributes))
    for slot, output in enumerate(node.proto.output):
        title = f"{node.name}/result/{slot}"
        if output and slot < len(state):
            protos.append(helper.make_node("Identity", [state[slot]], [output], title))
        elif output:
            protos.append(helper.make_node("Concat", stacks[slot - len(state)], [output], title, axis=0))
    return Graph([Node(proto, node.position, node.path) for proto in protos], [], [], weights, graph.header)
