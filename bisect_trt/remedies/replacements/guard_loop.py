"""Matches a Loop that its condition ends, and that stacks nothing. TensorRT 8.6 runs its body once too often."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("Loop", "Made {} keep its state once its condition is false.")
def guard_loop(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    body, (_, condition) = node.attrs["body"], b.inputs(node, 2)
    numbers = all(tensor.shape is not None and tensor.dtype != bool for tensor in node.inputs[2:])
    if not condition or not numbers or len(node.outputs) != len(node.inputs) - 2:
        return None
    going = b.variable(np.dtype(bool), condition.shape)
    with b.inside(body.nodes):
        states = [b.Where(going, new, old) for new, old in zip(body.outputs[1:], body.inputs[2:], strict=True)]
        still = b.And(going, body.outputs[0])
        body.outputs = [still, *states, b.Identity(still)]
    body.inputs.append(going)
    node.inputs.append(condition)
    node.outputs.append(b.variable(np.dtype(bool)))
    return b.keep(node)[:-1]
