"""Matches an If that only spares its other branch an empty tensor, as in torchvision's `batched_nms`.

TensorRT 8 needs both branches to give one shape, and takes the empty one for the If's.
"""

from __future__ import annotations

import numpy as np

from ...model.graph import Graph, Node
from ..rewrite import Tensors, is_breakdown, rewrite
from .fold_constants import folded
from .take_branch import take_branches


@rewrite("Removed the check for an empty tensor in {}, whose other branch then gives the same.", suits=is_breakdown)
def drop_empty_guard(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    guards = [node for node in nodes if node.op_type == "If" and _is_needless(node, graph, tensors)]
    # What kept a parser from reading the branch may be the constants that it took from outside.
    plain = folded(graph, [], tensors, inside=guards) or graph
    names = {node.name for node in guards}
    return take_branches(plain, {node: False for node in plain.nodes if node.name in names})


def _is_needless(node: Node, graph: Graph, tensors: Tensors) -> bool:
    """Whether both branches give the same empty tensors, whichever axis of the tested one is empty."""
    tested = _tested_for_elements(node.slots[0], tensors)
    if tested is None:
        return False
    shape = tensors.shape(tested) or ()
    branches = [take_branches(graph, {node: then}) for then in (True, False)]
    axes = [axis for axis, size in enumerate(shape) if size is None]
    for axis in axes:
        length = tensors.sample(tested).shape[axis]
        given = {name: _emptied(name, length, tensors) for name in node.inputs[1:]}
        short, long = (branch and tensors.evaluate(branch, node.outputs, given) for branch in branches)
        if not (short and long) or any(a.size or a.shape != b.shape for a, b in zip(short, long, strict=True)):
            return False
    return bool(axes)


def _tested_for_elements(condition: str, tensors: Tensors) -> str | None:
    """The x of `x.numel() == 0`."""

    def source(name: str) -> Node | None:
        node = tensors.graph.producer.get(name)
        return source(node.slots[0]) if node and node.op_type in ("Cast", "Identity") else node

    test = source(condition)
    zero = tensors.constant(test.slots[1]) if test and test.op_type == "Equal" else None
    if test is None or zero is None or zero.any() or (count := source(test.slots[0])) is None:
        return None
    if count.op_type == "ReduceProd" and (shape := source(count.slots[0])) and shape.op_type == "Shape":
        return None if shape.attribute("start") or shape.attribute("end") is not None else shape.slots[0]
    return count.slots[0] if count.op_type == "Size" else None


def _emptied(name: str, length: int, tensors: Tensors) -> np.ndarray:
    """The sample, with nothing along each varying axis that is as long as the tested one."""
    array = tensors.sample(name)
    pairs = zip(tensors.shape(name) or (), array.shape, strict=False)
    return array[(*(slice(0 if size is None and seen == length else None) for size, seen in pairs), ...)]
