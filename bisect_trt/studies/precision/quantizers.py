"""The Q/DQ pairs of a model: what each one loses, and the model without some of them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from ...compare.metrics import relative_error
from ...model import operators
from ...model.flatten import Names
from ...model.graph import Graph, Node, nested_nodes, subgraphs
from ...model.values import FLOAT32, Value, largest
from ...reference.walk import Hook

# Even four bits leave a weight closer to its original than this.
_MOST_WEIGHT_ERROR = 0.5
_COMPARED_ELEMENTS = 4096


@dataclass
class Pair:
    """A quantiser with its dequantisers. A weight that is stored quantised has only the second.

    `source` is the float tensor that its readers get once it is taken out. `clipped` and `stepped` sum the squares of
    its two kinds of error. `activation` is the top of the Relu or Relu6 whose work its range does, if any.
    """

    nodes: list[Node]
    source: str | None
    is_weight: bool
    clipped: float = 0.0
    stepped: float = 0.0
    peak: float = 0.0
    top: float = 0.0
    step: float = 0.0
    activation: float | None = None


class Quantizers(Hook):
    """Finds the pairs of a flattened graph. As a hook on that graph, it measures them and finds their float weights."""

    def __init__(self, graph: Graph, float_weights: Mapping[str, np.ndarray]) -> None:
        self.graph = graph
        self.pairs = {pair.nodes[0].name: pair for pair in _pairs(graph)}
        self._restored: dict[str, np.ndarray] = {}
        self._names = Names(name for proto in _protos(graph) for name in (*proto.input, *proto.output))
        self._floats = defaultdict(list)
        for array in (array for array in float_weights.values() if "float" in array.dtype.name):
            for turned in (array, array.T) if array.ndim == 2 else (array,):
                self._floats[turned.shape].append(turned)

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        pair = self.pairs.get(node.name)
        if pair is not None and node.op_type in operators.QUANTIZERS:
            _measure(pair, node, inputs, outputs[0])
        elif pair is not None and pair.source is None:
            self._match(pair, inputs, outputs[0])
        return outputs

    def without(self, removed: Collection[str]) -> Graph:
        weights = self.graph.weights | self._restored
        replaced: dict[str, list[onnx.NodeProto]] = {}
        for pair in (self.pairs[name] for name in removed):
            assert pair.source is not None
            for node in pair.nodes:
                inputs = [pair.source]
                if pair.activation == 6:
                    inputs += [f"{pair.source}/relu6/{bound}" for bound in (0, 6)]
                    dtype = self.graph.weights.get(pair.nodes[0].slots[1], np.zeros(0, FLOAT32)).dtype
                    weights.update(zip(inputs[1:], (np.array(0, dtype), np.array(6, dtype)), strict=True))
                op_type = "Identity" if pair.activation is None else "Clip" if pair.activation == 6 else "Relu"
                stand_in = helper.make_node(op_type, inputs, node.outputs, node.name)
                replaced[node.name] = [stand_in] if node.op_type in operators.DEQUANTIZERS else []

        def rewritten(protos: Iterable[onnx.NodeProto]) -> onnx.GraphProto:
            scope = onnx.GraphProto(node=[new for proto in protos for new in replaced.get(proto.name, [proto])])
            for body in (body for proto in scope.node for body in subgraphs(proto)):
                nodes = rewritten(body.node).node
                del body.node[:]
                body.node.extend(nodes)
            return scope

        graph = dataclasses.replace(
            self.graph, nodes=Graph.of(rewritten(node.proto for node in self.graph.nodes), self.graph.header, {}).nodes
        )
        graph = dataclasses.replace(graph, nodes=graph.ancestors(graph.output_names))
        used = {*graph.consumers, *graph.output_names}
        return dataclasses.replace(graph, weights={name: array for name, array in weights.items() if name in used})

    def _match(self, pair: Pair, inputs: list[Value | None], weight: Value) -> None:
        """Quantisers rename weights, so the original is known by its values."""
        step = weight.data.size // _COMPARED_ELEMENTS | 1

        def error(array: np.ndarray) -> float:
            return relative_error(array.flat[::step].astype(FLOAT32), weight.data.flat[::step])

        best = min(self._floats[weight.data.shape], key=error, default=None)
        if best is not None and error(best) < _MOST_WEIGHT_ERROR:
            pair.source = self._names.fresh(f"{pair.nodes[0].outputs[0]}/float")
            self._restored[pair.source] = original = np.asarray(best, weight.dtype, order="C")
            pair.peak, pair.top = largest(original.astype(FLOAT32)), largest(weight.data)
            pair.step = largest(inputs[1].data) if inputs[1] else 0.0
            gap = np.abs(original.astype(FLOAT32) - weight.data)
            pair.clipped, pair.stepped = _squares(gap[gap > pair.step]), _squares(gap[gap <= pair.step])


def _protos(graph: Graph) -> Iterator[onnx.NodeProto]:
    return nested_nodes(node.proto for node in graph.nodes)


def _pairs(graph: Graph) -> Iterator[Pair]:
    nodes = [Node(proto) for proto in _protos(graph)]
    constant, quantized = set(graph.weights), set()
    readers = defaultdict(list)
    for node in nodes:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
        for name in node.slots:
            readers[name].append(node)
    for node in nodes:
        if node.op_type in operators.QUANTIZERS:
            # Some exporters put a Cast between the two.
            members = [node]
            for member in members:
                members += readers[member.outputs[0]] if member is node or member.op_type == "Cast" else []
            quantized.update(members)
            whole = all(member.op_type in (*operators.DEQUANTIZERS, "Cast") for member in members[1:])
            if whole and len(members) > 1 and node.outputs[0] not in graph.output_names:
                yield Pair(members, node.slots[0], node.slots[0] in constant)
        elif node.op_type in operators.DEQUANTIZERS and node.slots[0] in constant and node not in quantized:
            yield Pair([node], None, True)


def _measure(pair: Pair, node: Node, inputs: list[Value | None], result: Value) -> None:
    values, scale, zero = (value.data.astype(FLOAT32) if value else FLOAT32.type(0) for value in [*inputs, None][:3])
    if not values.size:
        return
    if scale.size > 1:
        axis = node.attribute("axis", 1) % values.ndim
        if block := node.attribute("block_size"):
            blocks = np.arange(values.shape[axis]) // block
            scale, zero = (part.take(blocks, axis) if part.ndim else part for part in (scale, zero))
        else:
            scale, zero = (part.reshape(-1, *[1] * (values.ndim - 1 - axis)) for part in (scale, zero))
    limits = (ml_dtypes.finfo if "float" in result.dtype.name else ml_dtypes.iinfo)(result.dtype)
    low, high = ((float(end) - zero) * scale for end in (limits.min, limits.max))
    pair.top, pair.step = max(largest(np.asarray(low)), largest(np.asarray(high))), largest(np.asarray(scale))
    # Quantisers drop a Relu or Relu6 that the range after it makes needless. No calibration cuts at zero otherwise.
    if not np.any(low) and values.min() < -pair.step and not pair.is_weight:
        pair.activation = 6 if abs(pair.top - 6) < pair.step else np.inf
    values = values if pair.activation is None else np.clip(values, 0, pair.activation)
    inside = np.clip(values, low, high)
    pair.peak = max(pair.peak, largest(np.asarray(values)))
    pair.clipped += _squares(np.asarray(values - inside))
    pair.stepped += _squares(inside - (result.data.astype(FLOAT32) - zero) * scale)


def _squares(array: np.ndarray) -> float:
    return float(np.square(array, dtype=np.float64).sum())
