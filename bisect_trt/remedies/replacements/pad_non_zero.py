"""Matches the NonZero of `y[mask] = f(x[mask])`: rows are picked, computed one by one, and scattered back.

It then gives an index for every element, and repeats a picked one in place of each that is not. So its shape is
static, and the scatter writes the same values to the same places. There is no such form where the picked rows are
an output, or are summed or counted.
"""

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..builder import Builder
from ..rewrite import Tensors, is_breakdown, rewrite


@rewrite("Gave {} a static shape, by repeating an index in place of each zero.", suits=is_breakdown, reach="model")
def pad_non_zero(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    sources = [node for node in graph.nodes if node.op_type == "NonZero"]
    masks: dict[str, str] = {node.outputs[0]: node.slots[0] for node in sources}
    scatters = []
    for node in graph.nodes:
        if node.op_type == "ScatterND" and node.slots[0] not in masks and node.slots[1] in masks:
            scatters.append(node)
        elif mask := next((masks[name] for name in node.inputs if name in masks), None):
            masks |= dict.fromkeys(node.outputs, mask)
    if set(sources).isdisjoint(nodes) or not masks.keys().isdisjoint(graph.output_names):
        return None

    def replace(node: gs.Node, b: Builder) -> gs.Variable:
        mask = b.tensor(masks[node.inputs[1].name]) if node.op == "ScatterND" else node.inputs[0]
        picked = b.Reshape(b.cast(mask, bool), [-1])
        if node.op == "ScatterND":
            any_picked = b.Greater(b.ReduceMax(b.cast(picked, np.int32), keepdims=0), 0)
            return b.Where(any_picked, b.ScatterND(*node.inputs, **node.attrs), node.inputs[0])
        every = b.Range(0, b.size(picked, 0), 1)
        flat = b.Where(picked, every, b.ReduceMax(b.Where(picked, every, 0), keepdims=0))
        rows: list[gs.Variable] = []
        for axis in reversed(range(len(mask.shape))):
            outer = b.Div(flat, b.size(mask, axis))
            flat, rows = outer, [b.Unsqueeze(b.Sub(flat, b.Mul(outer, b.size(mask, axis))), axes=[0]), *rows]
        return b.Concat(*rows, axis=0)

    result = Builder(graph, tensors).replace([*sources, *scatters], replace)
    return result if result and _repeats_are_harmless(graph, result, sources, scatters, tensors) else None


def _repeats_are_harmless(old: Graph, new: Graph, sources: list[Node], scatters: list[Node], tensors: Tensors) -> bool:
    """The sample may pick every row or none, which would hide a sum. So compare the two with about half picked."""
    given = {}
    for name in (node.slots[0] for node in sources):
        mask = tensors.sample(name)
        half = np.random.default_rng(0).random(mask.shape) < 0.5
        given[name] = (half & (mask != 0) if np.count_nonzero(mask) > mask.size / 2 else half).astype(mask.dtype)
        # With fewer than two picked, or all of them, a sum or a mean may still look harmless.
        if not 1 < np.count_nonzero(given[name]) < mask.size:
            given[name] = (np.arange(mask.size) != 0).reshape(mask.shape).astype(mask.dtype)
        if mask.size < 3:
            return False
    names = [node.outputs[0] for node in scatters]
    before, after = (tensors.evaluate(graph, names, given) for graph in (old, new))
    pairs = zip(before or [], after or [], strict=False)
    return bool(before and after) and all(np.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs)
