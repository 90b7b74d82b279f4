"""Operators that read or write at given places, as plain Gathers and Scatters."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("OneHot", "Replaced {} with a Gather of its two values.")
def one_hot_by_gather(node: gs.Node, b: Builder) -> gs.Variable:
    """PyTorch's `repeat_interleave` works out Tile's repeats with one, and TensorRT allows none in a shape."""
    indices, depth, values = node.inputs
    rank, fixed, count = len(indices.shape) + 1, b.value(indices), b.value(depth)
    axis, wraps = node.attrs.get("axis", -1) % rank, b.opset >= 11
    along = [-1] + [1] * (rank - axis - 1)
    if fixed is not None and count is not None:
        classes = np.arange(int(count.item())).reshape(along)
        places = np.expand_dims(fixed.astype(np.int64), axis)
        hot = np.where((places < 0) & wraps, places + classes.size, places) == classes
        return b.Reshape(b.Gather(values, hot.ravel().astype(np.int64)), list(hot.shape))
    size = b.Gather(b.Reshape(b.cast(depth, np.int64), [1]), 0) if count is None else int(count.item())
    classes = b.Reshape(b.Range(0, size, 1), along) if count is None else np.arange(size).reshape(along)
    places = b.Unsqueeze(b.cast(indices, np.int64), axes=[axis])
    places = b.Where(b.Less(places, 0), b.Add(places, size), places) if wraps else places
    return b.Gather(values, b.cast(b.Equal(places, classes), np.int32))


@node_rewrite("GatherND", "Replaced {} with a Gather from the flattened axes.")
def gather_nd_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    data, indices = node.inputs
    depth = indices.shape[-1]
    if not depth or node.attrs.get("batch_dims"):
        return None
    flat = None
    for axis in range(depth):
        place, size = b.Gather(indices, axis, axis=len(indices.shape) - 1), b.size(data, axis)
        place = b.Where(b.Less(place, 0), b.Add(place, size), place)
        flat = place if flat is None else b.Add(b.Mul(flat, size), place)
    return b.Gather(_merged(b, data, depth), flat)


@node_rewrite("GatherND", "Replaced {} and the NonZero before it with a Gather of the rows that the flat mask picks.")
def mask_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    """PyTorch's `x[mask]`. Nothing but a Gather is left to work on a size that depends on the data."""
    data, indices = node.inputs
    transpose = b.graph.producer.get(indices.name)
    swaps = transpose and transpose.op_type == "Transpose" and transpose.attribute("perm", [1, 0]) == [1, 0]
    source = b.graph.producer.get(transpose.slots[0]) if transpose and swaps else None
    if source is None or source.op_type != "NonZero" or node.attrs.get("batch_dims"):
        return None
    mask = b.tensor(source.slots[0])
    if not (depth := len(mask.shape)):
        return None
    if None in mask.shape or mask.shape != data.shape[:depth]:
        # ONNX lets the mask be smaller than the data.
        data = b.Slice(data, [0] * depth, b.Shape(mask), list(range(depth)))
        data.shape = node.inputs[0].shape
    return b.Gather(_merged(b, data, depth), _picked(b, mask))


@node_rewrite("Compress", "Replaced {} with a Gather of the places that its condition picks.")
def compress_by_gather(node: gs.Node, b: Builder) -> gs.Variable:
    data, condition = node.inputs
    fixed = b.value(condition)
    places = _picked(b, condition) if fixed is None else np.flatnonzero(fixed)
    return b.Gather(data if "axis" in node.attrs else b.Reshape(data, [-1]), places, axis=node.attrs.get("axis", 0))


@node_rewrite("MaxUnpool", "Replaced {} with a ScatterElements into zeros.")
def unpool_by_scatter(node: gs.Node, b: Builder) -> gs.Variable:
    x, indices, shape = b.inputs(node, 3)
    if shape is None:
        kernel = np.array(node.attrs["kernel_shape"])
        strides = np.array(node.attrs.get("strides", np.ones_like(kernel)))
        pads = np.reshape(node.attrs.get("pads", [0, 0] * len(kernel)), (2, -1)).sum(0)
        shape = b.Add(b.Mul(b.Shape(x), [1, 1, *strides]), [0, 0, *(kernel - strides - pads)])
    zeros = b.Reshape(b.Expand(b.constant(0, x.dtype), shape), [-1])
    scatter = "ScatterElements" if b.opset >= 11 else "Scatter"
    return b.Reshape(b.add(scatter, zeros, b.Reshape(indices, [-1]), b.Reshape(x, [-1])), shape)


@node_rewrite("TensorScatter", "Replaced {} with a ScatterElements.")
def cache_update_by_scatter(node: gs.Node, b: Builder) -> gs.Variable:
    cache, update, starts = b.inputs(node, 3)
    rank = len(cache.shape)
    axis = node.attrs.get("axis", -2) % rank
    places = b.Reshape(b.Range(0, b.size(update, axis), 1), [-1] + [1] * (rank - axis - 1))
    if starts:
        places = b.Add(places, b.Reshape(starts, [-1] + [1] * (rank - 1)))
    if node.attrs.get("mode") == "circular":
        places = b.Mod(places, b.size(cache, axis))
    return b.ScatterElements(cache, b.Expand(places, b.Shape(update)), update, axis=axis)


def _merged(b: Builder, data: gs.Variable, count: int) -> gs.Variable:
    """With its first axes made one."""
    rest = list(range(count, len(data.shape)))
    return b.Reshape(data, b.Concat([-1], b.size(data, rest), axis=0) if rest else [-1])


def _picked(b: Builder, mask: gs.Variable) -> gs.Variable:
    return b.Squeeze(b.NonZero(b.Reshape(mask, [-1])), axes=[0])
