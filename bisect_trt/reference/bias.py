"""An integer kernel adds its bias to an integer sum, so it rounds a float bias to the step of that sum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from ..model import operators
from ..model.graph import Graph, Node
from ..model.values import Value
from .walk import Hook, Reference

BIAS_SLOT = 2
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")


def bias_steps(reference: Reference, graph: Graph, nodes: Iterable[Node]) -> dict[Node, np.ndarray]:
    """The product of the two operands' scales, for each quantised node whose bias is not quantised already."""

    def scale(name: str) -> np.ndarray | None:
        source = graph.producer.get(name)
        if source is None or source.op_type not in operators.DEQUANTIZERS:
            return None
        wanted = source.slots[1]
        makers = graph.ancestors([wanted])
        read = {wanted, *(each for node in makers for each in node.inputs)}
        if not all(each in graph.weights or each in graph.producer for each in read):
            return None
        return reference.evaluate(graph, makers, lambda each: Value.of(graph.weights[each]), [wanted])[wanted].data

    steps = {}
    for node in nodes:
        if node.op_type in _WITH_BIAS and len(node.slots) > BIAS_SLOT and graph.quantized:
            data, weight, bias = map(scale, node.slots[:3])
            if data is not None and weight is not None and bias is None:
                steps[node] = np.abs(data).max() * np.abs(weight.astype(np.float32))
    return steps


class RoundedBiases(Hook):
    """Rounds the biases just as integer kernels do. That is no chance error, so one run gives its true size."""

    def __init__(self, steps: Mapping[Node, np.ndarray]) -> None:
        self._steps = steps

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        bias = inputs[BIAS_SLOT] if node in self._steps else None
        if bias is None:
            return inputs
        step = fitted(self._steps[node], bias.data)
        return [*inputs[:BIAS_SLOT], bias._replace(data=(np.rint(bias.data / step) * step).astype(bias.data.dtype))]


def fitted(step: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A step for each channel of the bias, or else the largest for all."""
    return step if step.shape == bias.shape[-1:] else step.max()
