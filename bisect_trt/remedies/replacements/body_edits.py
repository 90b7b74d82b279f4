"""Edit the body of a Loop or an If, whose tensors the reference has not recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder


def value_of(b: Builder, tensor: gs.Tensor | None) -> np.ndarray | None:
    """The value of a constant, whether it is the body's own or the model's."""
    if tensor is None:
        return None
    if isinstance(tensor, gs.Constant):
        return tensor.values
    if tensor.name in b.graph.producer or tensor.name in b.graph.weights:
        return b.value(tensor)
    if tensor.inputs and tensor.inputs[0].op == "Constant":
        (value,) = tensor.inputs[0].attrs.values()
        return value.values if isinstance(value, gs.Constant) else np.asarray(value)
    return None


def edit_body(b: Builder, body: gs.Graph, replace: Callable[[gs.Node], Sequence[gs.Variable | None] | None]) -> None:
    """`replace` gives what takes the place of a node's outputs, with None for one that goes. With None, it stays."""
    nodes: list[gs.Node] = []
    with b.inside(nodes):
        for node in list(body.nodes):
            if (results := replace(node)) is None:
                nodes.append(node)
                continue
            outputs, node.outputs = list(node.outputs), []
            for old, new in zip(outputs, results, strict=True):
                if new is not None and old.name:
                    b.Identity(new)
                    nodes[-1].outputs, old.dtype = [old], old.dtype or new.dtype
    body.nodes = nodes
