"""Matches TensorFlow's nearest Resize, at any sizes: rounding `x` down is rounding `x - 0.5` half up."""

import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite

_TENSORFLOW = {"mode": "nearest", "coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
_EQUAL = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}


@node_rewrite("Resize", "Changed {} to half_pixel with round_prefer_ceil.")
def resize_half_pixel(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    if not _TENSORFLOW.items() <= {"mode": "nearest", **node.attrs}.items():
        return None
    node.attrs.update(_EQUAL)
    return b.keep(node)
