"""Matches a Resize or Upsample of any mode, antialiased too, whose resized axes have fixed sizes."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from ...model.graph import Graph, Node
from ..builder import Builder, node_rewrite

_LONGEST_AXIS = 2**13


@node_rewrite("Resize Upsample", "Replaced {} with a Gather of the pixels that it reads, and their weighted sum.")
def resize_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    result, after = node.inputs[0], node.outputs[0].shape
    if node.attrs.get("extrapolation_value"):
        return None
    for axis, size in enumerate(node.inputs[0].shape):
        arguments = _arguments(node, b, axis)
        if arguments is None:
            continue
        matrix = _weights(node, b, size, arguments) if size and size <= _LONGEST_AXIS else None
        if matrix is None or len(matrix) != after[axis]:
            return None
        taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
        weights = np.take_along_axis(matrix, taps, 1)
        if taps.shape[1] == 1 and (weights == 1).all():
            result = b.Gather(result, taps[:, 0], axis=axis)
        elif result.dtype.kind in "iub":
            return None
        else:
            weights = weights.reshape(weights.shape + (1,) * (len(after) - axis - 1))
            result = b.ReduceSum(b.Mul(b.Gather(result, taps, axis=axis), weights), axes=[axis + 1], keepdims=0)
    return result


def _arguments(node: gs.Node, b: Builder, axis: int) -> dict[str, np.ndarray] | None:
    """The inputs that resize the columns of a matrix as the node resizes this axis. None if it leaves it alone."""
    size, rank = node.inputs[0].shape[axis], len(node.inputs[0].shape)
    axes = [item % rank for item in node.attrs.get("axes", range(rank))]
    if axis not in axes:
        return None
    at = axes.index(axis)
    named = zip(("roi", "scales", "sizes") if b.opset > 10 else ("scales",), node.inputs[1:], strict=False)
    given = {name: tensor for name, tensor in named if tensor.name and tensor.shape != (0,)}
    if node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        given.pop("roi", None)
    values = {name: b.tensors.sample(tensor.name) for name, tensor in given.items()}
    start, end = values["roi"][at :: len(axes)] if "roi" in values else (0, 1)
    if "sizes" in values:
        before = b.tensors.sample(node.inputs[0].name).shape
        name, pair = "sizes", np.array([before[axis], values["sizes"][at]])
    else:
        name, pair = "scales", np.array([1, values.get("scales", node.attrs.get("scales"))[at]], np.float32)
    if not all(b.tensors.follows_shapes(tensor.name) for tensor in given.values()):
        return {}
    if pair[0] == pair[1] and (start, end) == (0, 1) and size == node.outputs[0].shape[axis]:
        return None
    return {"roi": np.array([0, start, 1, end], np.float32), name: pair}


def _weights(node: gs.Node, b: Builder, size: int, arguments: dict[str, np.ndarray]) -> np.ndarray | None:
    """Resizing is linear, so the reference's result for an identity matrix is the weights, whatever the mode."""
    if not arguments:
        return None
    attrs = {name: value for name, value in node.attrs.items() if name not in ("axes", "keep_aspect_ratio_policy")}
    slots = ["roi", "scales", "sizes"] if b.opset > 10 else ["scales"]
    if "scales" in attrs:
        attrs["scales"], slots = arguments["scales"].tolist(), []
    probe = Node(helper.make_node(node.op, ["x", *slots[: 2 + ("sizes" in arguments)]], ["y"], **attrs))
    given = {"x": np.eye(size, dtype=np.float32), "scales": np.zeros(0, np.float32), **arguments}
    result = b.tensors.evaluate(Graph([probe], [], [], {}, b.graph.header), ["y"], given)
    return result[0].T if result else None
