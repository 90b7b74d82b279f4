"""Matches a 1-D Conv or ConvTranspose. TensorRT-RTX fails on some of them, and takes the same with a height of 1."""

import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("Conv ConvTranspose", "Wrote the 1-D convolution of {} as a 2-D one.")
def lift_conv_to_2d(node: gs.Node, b: Builder) -> gs.Variable | None:
    attrs = node.attrs
    if len(node.inputs[0].shape) != 3:
        return None
    for name, neutral in {
        "dilations": 1,
        "kernel_shape": 1,
        "strides": 1,
        "output_shape": 1,
        "output_padding": 0,
    }.items():
        if name in attrs:
            attrs[name] = [neutral, *attrs[name]]
    if "pads" in attrs:
        attrs["pads"] = [0, attrs["pads"][0], 0, attrs["pads"][1]]
    x, weights, bias = b.inputs(node, 3)
    return b.Squeeze(b.add(node.op, b.Unsqueeze(x, axes=[2]), b.Unsqueeze(weights, axes=[2]), bias, **attrs), axes=[2])
