"""Matches any float result. An exact copy that the optimiser does not see through stops a fusion there."""

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs

from ..model.graph import Graph, Node
from .builder import Builder
from .rewrite import Rewrite, Tensors


def _barrier(what: str, copy: Callable[[gs.Variable, Builder], gs.Variable]) -> Rewrite:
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
