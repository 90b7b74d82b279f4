"""Matches NonMaxSuppression. TensorRT orders an image's rows by score, and ONNX Runtime by class and then score."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite(
    "NonMaxSuppression",
    "Sorted the rows of {} by image, class and score, as ONNX Runtime does.",
    suits=lambda fault: not fault.failure.gave_no_output,
)
def sort_nms_rows(node: gs.Node, b: Builder) -> gs.Variable:
    (rows,) = b.keep(node)
    image, label, box = (b.cast(b.Gather(rows, column, axis=1), np.float32) for column in range(3))
    # The number of rows depends on the data, which TopK's K may not. So count the rows that come before each.
    before = None
    for key in (box, b.Neg(b.GatherND(node.inputs[1], rows)), label, image):
        mine, other = b.Unsqueeze(key, axes=[1]), b.Unsqueeze(key, axes=[0])
        less = b.Less(other, mine)
        before = less if before is None else b.Or(less, b.And(b.Equal(other, mine), before))
    return b.ScatterND(rows, b.cast(b.ReduceSum(b.cast(before, np.float32), axes=[1]), np.int64), rows)
