"""Matches a ScatterND or ScatterElements with a `reduction`, which TensorRT refuses or ignores."""

import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("ScatterND ScatterElements", "Replaced the reduction of {} with a Loop, which is slow for many updates.")
def scatter_in_loop(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    data, indices, updates = node.inputs
    reduction, depth = node.attrs.pop("reduction", "none"), indices.shape[-1]
    if reduction == "none" or (node.op == "ScatterND" and depth is None):
        return None
    axis = node.attrs.get("axis", 0) % len(data.shape)
    if node.op == "ScatterND":
        indices = b.Reshape(indices, [-1, depth])
        updates = b.Reshape(updates, b.Concat([-1], b.Slice(b.Shape(data), [depth], [len(data.shape)]), axis=0))

    # No two updates of one step have the same target.
    def step(index: gs.Variable, result: gs.Variable) -> list[gs.Variable]:
        where, update = (b.Gather(tensor, b.Unsqueeze(index, axes=[0]), axis=axis) for tensor in (indices, updates))
        old = b.add(node.op.replace("Scatter", "Gather"), result, where, **node.attrs)
        return [b.add(node.op, result, where, b.add(reduction.capitalize(), old, update), **node.attrs)]

    return b.loop(b.size(indices, axis), [data], step)
