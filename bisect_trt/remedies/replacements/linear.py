"""Matches any operator that only moves or linearly combines one input, such as Col2Im, DFT or AffineGrid.

Its other inputs must be constants. What it computes is not written here: the reference is probed.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ...model.values import widen
from ..bodies import in_bodies, scope_of
from ..builder import Builder
from ..rewrite import Tensors, replaced, rewrite
from .probing import AffineMap, Dense, NoResult, affine_map

_LARGEST_INPUT = 2**26
_ANY_BATCH = 2
# What this rewrite writes, or is no better than.
_BASIC = {"Add", "Conv", "Flatten", "Gather", "Gemm", "MatMul", "Mul", "ReduceSum", "Reshape", "Squeeze", "Unsqueeze"}
# Probing shows that an axis is a batch at the sizes tried. Only these operators' definitions make it one at any size.
_BATCHED = {"AveragePool", "Col2Im", "ConvTranspose", "CumSum", "DepthToSpace", "DFT", "SpaceToDepth"}
# A rewrite is not told which node of a body is blamed, and most of its linear ones are better left as they are.
_IN_BODIES = {"AffineGrid", "CenterCropPad", "Col2Im", "DFT"}


@rewrite("Wrote the linear map of {} as a Gather or a product with constants.")
def linear_by_constants(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _rewritten(graph, nodes, tensors) if "" in graph.opsets else None


def _rewritten(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    builder, changed = Builder(graph, tensors, scope_of(nodes[0]) if nodes else ""), {}
    for node in nodes:
        if node.bodies and (container := in_bodies(node, graph, tensors, _in_body)):
            changed[node] = [container]
        elif not node.bodies and (match := _match(graph, node, tensors)):
            changed[node] = builder.replacement(node, partial(_write, *match)) or [node]
    return replaced(graph, changed, builder.weights)


def _in_body(body: Graph, tensors: Tensors) -> Graph | None:
    return _rewritten(body, [node for node in body.nodes if node.bodies or node.op_type in _IN_BODIES], tensors)


def _match(graph: Graph, node: Node, tensors: Tensors) -> tuple[str, AffineMap] | None:
    """The input that varies, and what the node does to it."""
    if node.op_type in _BASIC or graph.function(node.proto) or len(node.proto.output) != 1:
        return None
    values = {name: tensors.constant(name) for name in node.inputs}
    constants = {name: widen(value) for name, value in values.items() if value is not None}
    if len(varying := [name for name in values if name not in constants]) != 1:
        return None
    (name,), (output,) = varying, node.outputs
    shape, dtype = tensors.shape(name), tensors.dtype(name)
    same_type = dtype is not None and dtype == tensors.dtype(output) and dtype.kind not in "OSUc"
    if not shape or not tensors.shape(output) or not same_type:
        return None
    probed = tuple(_ANY_BATCH if size is None else size for size in shape)
    if (None in shape and node.op_type not in _BATCHED) or not 0 < math.prod(probed) <= _LARGEST_INPUT:
        return None
    alone = Graph([node], [], [], {}, graph.header)

    def function(x: np.ndarray) -> np.ndarray:
        given = np.ascontiguousarray(x, np.float64 if dtype == np.float64 else np.float32)
        results = tensors.evaluate(alone, [output], {**constants, name: given})
        if results is None:
            raise NoResult
        return results[0]

    affine = affine_map(function, probed)
    if affine is None or any(size is None and axis not in affine.layout.free for axis, size in enumerate(shape)):
        return None
    exact = not isinstance(affine.linear, Dense) and affine.linear.only_moves and not affine.offset.any()
    return (name, affine) if exact or dtype.kind not in "iub" else None


def _write(name: str, affine: AffineMap, node: gs.Node, b: Builder) -> gs.Variable:
    x, layout, linear = b.tensor(name), affine.layout, affine.linear
    size = layout.core(layout.before)
    rows = b.Reshape(_transposed(b, x, layout.order(layout.before)), [-1, size])
    if isinstance(linear, Dense):
        rows = b.MatMul(rows if len(linear.used) == size else b.Gather(rows, linear.used, axis=1), linear.matrix)
    else:
        rows = linear.write(b, rows, axis=1, rank=2)
    if affine.offset.any():
        rows = b.Add(rows, affine.offset)
    order = layout.order(layout.after)
    shape = [layout.after[axis] for axis in order]
    if None in x.shape:
        groups = [layout.before[axis] // layout.after[axis] for axis in layout.free]
        shape = b.Concat(b.Div(b.size(x, list(layout.free)), groups), shape[len(groups) :], axis=0)
    return _transposed(b, b.Reshape(rows, shape), np.argsort(order).tolist())


def _transposed(b: Builder, x: gs.Variable, order: list[int]) -> gs.Variable:
    return x if order == sorted(order) else b.Transpose(x, perm=order)
