"""Matches a window with `ceil_mode` or `auto_pad`, whose output size rests on a rounding rule."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("MaxPool AveragePool LpPool Conv", "Replaced ceil_mode and auto_pad in {} with explicit padding.")
def pad_explicitly(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    attrs = node.attrs
    auto_pad, ceil_mode = attrs.pop("auto_pad", ""), attrs.pop("ceil_mode", 0)
    kernel = attrs.get("kernel_shape") or node.inputs[1].shape[2:]
    # An average that counts padding does not count the overhang of ceil_mode.
    counts_overhang = ceil_mode and attrs.get("count_include_pad")
    if not (ceil_mode or auto_pad.startswith("SAME")) or counts_overhang or None in kernel:
        return None
    windows = (np.array(kernel) - 1) * attrs.get("dilations", 1) + 1
    strides, given = (
        attrs.get("strides", [1] * len(kernel)),
        np.reshape(attrs.get("pads", [0, 0] * len(kernel)), (2, -1)),
    )
    pads = []
    for axis, (window, stride, (start, end)) in enumerate(zip(windows, strides, given.T, strict=True), 2):
        before, after = node.inputs[0].shape[axis], node.outputs[0].shape[axis]
        if before is not None and after is not None:
            total = (after - 1) * stride + window - before
        elif stride == 1 and auto_pad.startswith("SAME"):
            total = window - 1
        elif not auto_pad.startswith("SAME") and end + stride - 1 < window:
            # This rounds up at any size, and no window starts in the padding, where ceil_mode would drop it.
            total = start + end + stride - 1
        else:
            return None
        start = {"SAME_UPPER": max(total, 0) // 2, "SAME_LOWER": (max(total, 0) + 1) // 2}.get(auto_pad, start)
        pads.append((start, max(total - start, 0)))
    attrs["pads"] = np.transpose(pads).ravel().tolist()
    return b.keep(node)
