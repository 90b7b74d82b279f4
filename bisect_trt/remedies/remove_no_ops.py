"""Matches a node that copies its input unchanged, such as a Transpose that moves no axis. Optimisers misfold those."""

from typing import Any

import onnx_graphsurgeon as gs

from .builder import Builder, node_rewrite


@node_rewrite("Transpose Reshape Flatten Expand Tile Slice Pad Cast Concat", "Removed what does nothing among {}.")
def remove_no_ops(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, y = node.inputs[0], node.outputs[0]
    if node.op == "Transpose":
        same = node.attrs.get("perm") == list(range(len(x.shape)))
    elif node.op == "Cast":
        same = x.dtype == y.dtype
    else:
        settings: list[Any] = [b.value(tensor) for tensor in node.inputs[1:] if tensor.name]
        same = x.shape == y.shape and None not in x.shape and all(value is not None for value in settings)
        # A Slice can reverse an axis, and a Pad can shift one.
        if same and node.op == "Slice":
            same = all((steps > 0).all() for steps in settings[3:])
        elif same and node.op == "Pad":
            same = not any(node.attrs.get("pads") or settings[0])
    return x if same else None
