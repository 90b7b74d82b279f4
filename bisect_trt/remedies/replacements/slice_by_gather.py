"""Matches a Slice with constant bounds on axes of fixed size. TensorRT 8.6 misplaces one after a Reduce."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("Slice", "Replaced the slicing in {} with a Gather.")
def slice_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    result, *given = b.inputs(node, 5)
    starts, ends, axes, steps = values = [b.value(tensor) for tensor in given]
    if (
        starts is None
        or ends is None
        or any(tensor and value is None for tensor, value in zip(given, values, strict=True))
    ):
        return None
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        size, step = node.inputs[0].shape[axis], 1 if steps is None else steps[index]
        if size is None:
            return None
        # ONNX clamps a start before the first element to that element, even going backwards.
        result = b.Gather(result, np.arange(size)[max(starts[index], -size) : ends[index] : step], axis=axis)
    return result
