"""Compare a rewritten model with the original one tensor at a time, where their outputs are too unstable to compare."""

from __future__ import annotations

import numpy as np

from ...compare.judgement import Tolerance
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.values import Value, largest
from ...reference.kernels import CannotRun
from ...reference.recording import Recording
from ...reference.walk import Hook, Reference

# The reference computes 16-bit tensors in fp32 too, so one limit suits every type.
_ROUNDING = 1e-5


def equal_locally(rewritten: Case, original: Recording, reference: Reference) -> bool:
    """Whether the outputs are the original's, once rounding is taken out at each tensor that both models have."""
    try:
        outputs = reference.outputs(rewritten, _WithoutRounding(rewritten.graph, original))
    except CannotRun:
        return False
    return all(_close(original.lookup(name), value) for name, value in outputs.items() if value.is_tensor)


class _WithoutRounding(Hook):
    """Goes on from the original's value wherever that is close, so that only real differences are handed on."""

    def __init__(self, graph: Graph, original: Recording) -> None:
        self._graph = graph
        self._original = original

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        if node not in self._graph.index:
            return outputs
        return [self._nearest(name, value) for name, value in zip(node.outputs, outputs, strict=True)]

    def _nearest(self, name: str, value: Value) -> Value:
        if not value.is_float or name not in self._original.graph.producer:
            return value
        recorded = self._original.lookup(name)
        return recorded if _close(recorded, value) else value


def _close(right: Value, other: Value) -> bool:
    """Element by element, so that a mask's -1e9 excuses nothing beside it."""
    if not right.is_tensor or (right.dtype, right.data.shape) != (other.dtype, other.data.shape):
        return False
    if not right.is_float:
        return np.array_equal(right.data, other.data)
    return Tolerance(_ROUNDING * min(1, largest(right.data)), _ROUNDING).judge(right.data, other.data).ratio <= 1
