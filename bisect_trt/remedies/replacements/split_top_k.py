"""Matches a TopK whose constant K is past TensorRT's limit."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite

LARGEST_K = 3840


@node_rewrite("TopK", f"Split {{}} into rounds of at most {LARGEST_K:,} elements.")
def split_top_k(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    rest, k = b.inputs(node, 2)
    count = b.value(k)
    if count is None or count.item() <= LARGEST_K:
        return None
    axis = node.attrs.get("axis", -1) % len(rest.shape)
    along = [-1 if index == axis else 1 for index in range(len(rest.shape))]
    places = b.Expand(b.Reshape(b.Range(0, b.size(rest, axis), 1), along), b.Shape(rest))
    values, indices = [], []
    for left in range(count.item(), 0, -LARGEST_K):
        best, chosen = b.TopK(rest, [min(left, LARGEST_K)], outputs=2, axis=axis, largest=node.attrs.get("largest", 1))
        values.append(best)
        indices.append(b.GatherElements(places, chosen, axis=axis))
        # Close the gaps that this round leaves. Masking with infinity would tie with the data's own infinities.
        kept = b.ScatterElements(b.Add(b.Mul(places, 0), 1), chosen, b.Mul(chosen, 0), axis=axis)
        target = b.Mul(b.cast(b.CumSum(b.cast(kept, np.int32), axis), np.int64), kept)
        end = b.Sub(b.Gather(b.Shape(rest), [axis]), LARGEST_K - 1)
        rest, places = (
            b.Slice(b.ScatterElements(tensor, target, tensor, axis=axis), [1], end, [axis]) for tensor in (rest, places)
        )
    return [b.Concat(*values, axis=axis), b.Concat(*indices, axis=axis)]
