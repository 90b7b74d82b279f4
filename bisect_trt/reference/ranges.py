"""Overflow and underflow of fp16, which the reference leaves out and so has to simulate."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from ..core.formats import FP16, FP16_MAX
from ..core.results import Blame
from ..model import operators
from ..model.graph import Node
from ..model.values import Value, largest
from .precision import Precision
from .walk import Hook

# Below this, fp16 keeps fewer than five bits of a value.
_FAINT = 2.0**-20


def leaves_range(value: Value | None, precision: Precision) -> Blame | None:
    if value is None or not value.is_float or precision.storage(value.dtype) is not FP16:
        return None
    if largest(value.data) > FP16_MAX:
        return "overflow"
    size = np.abs(value.data)
    return "underflow" if ((size > 0) & (size < _FAINT)).any() else None


class Narrowing(Hook):
    """Holds the values of some nodes, or of all, to fp16's range.

    With `saturate`, a large input is clipped rather than made infinite, as builders and converters do to weights.
    """

    def __init__(self, precision: Precision, nodes: Container[Node] | None = None, saturate: bool = False) -> None:
        self.first: dict[Blame, Node] = {}
        self.inside: Node | None = None
        self._precision = precision
        self._nodes = nodes
        self.saturate = saturate

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        if self._spares(node):
            return inputs
        if self.inside is None and inputs and self._overflows_inside(node, inputs[0]):
            self.inside = node
        return [value and self._narrowed(node, value, self.saturate) for value in inputs]

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        if node.op_type == "Constant" or self._spares(node):
            return outputs
        return [self._narrowed(node, value, False) for value in outputs]

    def _spares(self, node: Node) -> bool:
        return node.name in self._precision.held or (self._nodes is not None and node not in self._nodes)

    def _narrowed(self, node: Node, value: Value, saturate: bool) -> Value:
        problem = leaves_range(value, self._precision)
        if problem is None:
            return value
        self.first.setdefault(problem, node)
        # What an earlier node has made infinite stays so.
        data = (
            np.where(np.isinf(value.data), value.data, value.data.clip(-FP16_MAX, FP16_MAX)) if saturate else value.data
        )
        with np.errstate(over="ignore"):
            return value._replace(data=np.asarray(data).astype(np.float16).astype(value.data.dtype))

    def _overflows_inside(self, node: Node, value: Value | None) -> bool:
        if value is None or not value.is_float or self._precision.storage(value.dtype) is not FP16:
            return False
        if node.op_type in operators.SQUARES:
            return largest(value.data) ** 2 > FP16_MAX
        averages = node.op_type in ("ReduceMean", "GlobalAveragePool")
        return averages and value.data.ndim > 0 and largest(np.abs(value.data).sum(-1)) > FP16_MAX
