"""Matches a window with `ceil_mode` or `auto_pad`, whose output size rests on a rounding rule."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("MaxPool AveragePool LpPool Conv", "Replaced ceil_mode and auto_pad in {} with explicit padding.")
def pad_explicitly(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    attrs = node.attrs
    auto_pad, ceil_mode = attrs.pop("auto_pad", ""), attrs.pop("ceil_mode", 0)
    sizes = node.inputs[0].shape[2:], node.outputs[0].shape[2:], attrs.get("kernel_shape") or node.inputs[1].shape[2:]
    # An average that counts padding does not count the overhang of ceil_mode.
    counts_overhang = ceil_mode and attrs.get("count_include_pad")
    if not (ceil_mode or auto_pad.startswith("SAME")) or counts_overhang or any(None in shape for shape in sizes):
        return None
    before, after, kernel = map(np.array, sizes)
    total = (after - 1) * attrs.get("strides", 1) + (kernel - 1) * attrs.get("dilations", 1) + 1 - before
    halves = {"SAME_UPPER": total.clip(0) // 2, "SAME_LOWER": (total.clip(0) + 1) // 2}
    starts = halves.get(auto_pad, np.array(attrs.get("pads", 0 * total)[: len(total)]))
    attrs["pads"] = [*starts, *(total - starts).clip(0)]
    return b.keep(node)
