"""Keep an optimiser from fusing nodes that it then gets wrong."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..model.graph import Graph, Node
from ..model.save import tensor_info
from .builder import Builder, node_rewrite
from .rewrite import Rewrite, Tensors, rewrite


@node_rewrite("Transpose Reshape Flatten Expand Tile Slice Pad Cast Concat", "Removed what does nothing among {}.")
def remove_no_ops(node: gs.Node, b: Builder) -> gs.Variable | None:
    """Optimisers misfold a node that copies its input unchanged, such as a Transpose that moves no axis."""
    x, y = node.inputs[0], node.outputs[0]
    if node.op == "Transpose":
        same = node.attrs.get("perm") == list(range(len(x.shape)))
    elif node.op == "Cast":
        same = x.dtype == y.dtype
    else:
        settings: list[Any] = [b.value(tensor) for tensor in node.inputs[1:] if tensor.name]
        same = x.shape == y.shape and None not in x.shape and all(value is not None for value in settings)
        # A Slice can reverse an axis, and a Pad can shift one.
        if same and node.op == "Slice":
            same = all((steps > 0).all() for steps in settings[3:])
        elif same and node.op == "Pad":
            same = not any(node.attrs.get("pads") or settings[0])
    return x if same else None


@rewrite("Made the result of {} an extra output, which stops the fusion.")
def add_outputs(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    extra = []
    for name in (name for node in nodes for name in node.outputs if name in tensors.graph.producer):
        shape = tensors.shape(name)
        if shape is not None and name in graph.consumers and name not in graph.output_names:
            extra.append(tensor_info(name, tensors.dtype(name), shape))
    return dataclasses.replace(graph, outputs=[*graph.outputs, *extra]) if extra else None


def _barrier(what: str, copy: Callable[[gs.Variable, Builder], gs.Variable]) -> Rewrite:
    """An exact copy of a float result, which the optimiser does not see through."""

    def replace(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
        floats = [tensor.shape is not None and np.dtype(tensor.dtype).kind == "f" for tensor in node.outputs]
        results = zip(b.keep(node), floats, strict=True)
        return [copy(tensor, b) if wanted else tensor for tensor, wanted in results] if any(floats) else None

    def apply(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
        return Builder(graph, tensors).replace(nodes, replace)

    return Rewrite(f"Put {what} after {{}}, which stops the fusion.", apply)


def _pooled(x: gs.Variable, b: Builder) -> gs.Variable:
    """Pooling each value with a copy of itself is a layer of its own, where a pointwise node would be fused too."""
    column = b.Reshape(x, [1, 1, -1, 1])
    return b.Reshape(b.MaxPool(b.Concat(column, column, axis=3), kernel_shape=[1, 2]), b.Shape(x))


negate_twice = _barrier("two negations", lambda x, b: b.Neg(b.Neg(x)))
pool_with_itself = _barrier("a MaxPool that changes nothing", _pooled)
BARRIERS = (negate_twice, pool_with_itself)
