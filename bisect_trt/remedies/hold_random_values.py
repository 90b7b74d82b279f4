"""Matches a random node. It then reads a fixed table, so that two runs can be compared. This is never handed back."""

import numpy as np
import onnx_graphsurgeon as gs

from .builder import Builder, node_rewrite

# A prime, so that the values do not repeat along any one axis.
_TABLE_SIZE = 4099


@node_rewrite("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli", "Held the values of {} fixed.")
def hold_random_values(node: gs.Node, b: Builder) -> gs.Variable:
    attrs, dtype, random = node.attrs, node.outputs[0].dtype, np.random.default_rng(list(node.name.encode()))
    if "Normal" in node.op:
        table = random.normal(attrs.get("mean", 0), attrs.get("scale", 1), _TABLE_SIZE)
    else:
        table = random.uniform(attrs.get("low", 0), attrs.get("high", 1), _TABLE_SIZE)
    shape = b.Shape(node.inputs[0]) if node.inputs else b.constant(attrs["shape"], np.int64)
    places = b.Mod(b.Range(0, b.ReduceProd(shape, keepdims=0), 1), _TABLE_SIZE)
    values = b.Reshape(b.Gather(b.constant(table, np.float32), places), shape)
    return b.cast(b.Less(values, b.cast(node.inputs[0], np.float32)) if node.op == "Bernoulli" else values, dtype)
