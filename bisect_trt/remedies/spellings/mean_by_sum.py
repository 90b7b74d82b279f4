"""Matches a ReduceMean whose axes are an input, in a model that other nodes keep from an older opset.

ReduceSum has taken its axes in that way since opset 13, so an old parser reads them.
"""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("ReduceMean", "Replaced {} with a sum and a division.")
def mean_by_sum(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, given = b.inputs(node, 2)
    if (axes := b.value(given)) is None or not axes.size or x.dtype.kind in "iu":
        return None
    count = b.cast(b.size(x, int(axes[0])), np.float32)
    for axis in axes[1:].tolist():
        count = b.Mul(count, b.cast(b.size(x, axis), np.float32))
    # A sum can overflow a 16-bit float where the mean does not.
    wide = x if x.dtype.itemsize > 2 else b.cast(x, np.float32)
    total = b.ReduceSum(wide, axes=axes, keepdims=node.attrs.get("keepdims", 1))
    return b.cast(b.Div(total, b.cast(count, wide.dtype)), x.dtype)
