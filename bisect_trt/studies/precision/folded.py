"""Find the Relus and Clips that were folded into a quantiser's range, and have to come back when it is taken out.

A tool that gives activations lopsided ranges drops a Relu or Clip before the quantiser, since the range then cuts
at the same values. Tools that keep ranges symmetric, as TensorRT wants them, drop none.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ...model.graph import Graph, Node, nested_nodes
from .quantizers import Bounds, Pair

# Calibration leaves a thin tail outside the range. This share of a tensor's L2 norm is more than that.
_MOST_TAIL = 0.03
_ROUND_DIGITS = 3


def from_original(graph: Graph, pairs: Mapping[str, Pair], original: Graph) -> dict[str, Bounds]:
    """By the float model's names: a pair reads or gives the tensor that the dropped node gave."""
    before, after = _writers(original), _writers(graph)
    found = {}
    for name, pair in pairs.items():
        tensors = (pair.source, *(node.outputs[0] for node in pair.nodes))
        dropped = next((before[tensor] for tensor in tensors if tensor in before), None)
        writer = after.get(pair.source or "")
        if dropped and writer and writer.op_type != dropped.op_type and (bounds := _bounds(dropped, original)):
            found[name] = bounds
    return found


def from_ranges(graph: Graph, pairs: Mapping[str, Pair]) -> tuple[dict[str, Bounds], dict[str, Bounds]]:
    """The bounds that are certain, and those of pairs that either stand for a Clip or were calibrated wrongly."""
    activations = {name: pair for name, pair in pairs.items() if not pair.is_weight and pair.step}
    lopsided = any(abs(pair.low + pair.high) > 2 * pair.step for pair in activations.values())
    writers = _writers(graph)
    certain, possible = {}, {}
    for name, pair in activations.items() if lopsided else ():
        # No calibration cuts at zero, and none finds a range of a round width, unless a node made it so.
        low = 0.0 if pair.low == 0 and pair.least < -pair.step else -math.inf
        high = 0.0 if pair.high == 0 and pair.most > pair.step else math.inf
        width = pair.high - pair.low
        if pair.source in writers and _is_round(width) and not _is_round(pair.step):
            low = _roundest(pair.low, 0.51 * pair.step)
            high = low + float(f"{width:.{_ROUND_DIGITS}g}")
        elif low == 0 and abs(pair.high - 6) < pair.step:
            high = 6.0
        if (low, high) != (-math.inf, math.inf):
            certain[name] = low, high
        if pair.source in writers and pair.clipped_within((low, high)) > _MOST_TAIL**2 * pair.energy:
            possible[name] = pair.low, pair.high
    return certain, possible


def _writers(graph: Graph) -> dict[str, Node]:
    nodes = map(Node, nested_nodes(node.proto for node in graph.nodes))
    return {name: node for node in nodes for name in node.outputs}


def _bounds(node: Node, graph: Graph) -> Bounds | None:
    if node.op_type != "Clip":
        return (0.0, math.inf) if node.op_type == "Relu" else None
    low, high = (
        graph.weights[name].item() if name in graph.weights else node.attribute(attribute, default)
        for name, attribute, default in zip(
            (*node.slots[1:], "", ""), ("min", "max"), (-math.inf, math.inf), strict=False
        )
    )
    return float(low), float(high)


def _is_round(number: float) -> bool:
    return math.isclose(number, float(f"{number:.{_ROUND_DIGITS}g}"), rel_tol=5e-7)


def _roundest(number: float, tolerance: float) -> float:
    """The number of the fewest digits that is this near."""
    shorter = (float(f"{number:.{digits}g}") for digits in range(1, _ROUND_DIGITS + 1))
    return next((other for other in shorter if abs(other - number) <= tolerance), number)
