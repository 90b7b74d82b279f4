"""Matches a window with `ceil_mode` or `auto_pad`, whose output size rests on a rounding rule."""

import numpy as np
import onnx_graphsurgeon as gs

from .rewrite import node_rewrite


@node_rewrite("MaxPool AveragePool LpPool Conv", "Replaced ceil_mode and auto_pad in {} with explicit padding.")
def pad_explicitly(node: gs.Node) -> bool:
    auto_pad, ceil_mode = node.attrs.pop("auto_pad", ""), node.attrs.pop("ceil_mode", 0)
    before, after = np.array(node.inputs[0].shape[2:]), np.array(node.outputs[0].shape[2:])
    kernel = np.array(node.attrs.get("kernel_shape") or node.inputs[1].shape[2:])
    total = (after - 1) * node.attrs.get("strides", 1) + (kernel - 1) * node.attrs.get("dilations", 1) + 1 - before
    halves = {"SAME_UPPER": total.clip(0) // 2, "SAME_LOWER": (total.clip(0) + 1) // 2}
    starts = halves.get(auto_pad, np.array(node.attrs.get("pads", 0 * total)[: len(total)]))
    node.attrs["pads"] = [*starts, *(total - starts).clip(0)]
    return bool(ceil_mode) or auto_pad in halves
