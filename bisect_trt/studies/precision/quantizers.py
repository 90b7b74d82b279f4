"""The Q/DQ pairs of a model: what each one loses, and the model without some of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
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
from ...remedies.rewrite import replaced

# Even four bits leave a weight closer to its original than this.
_MOST_WEIGHT_ERROR = 0.5
_COMPARED_ELEMENTS = 4096
_UNBOUNDED = -math.inf, math.inf

Bounds = tuple[float, float]


@dataclass
class Pair:
    """A quantiser with its dequantisers. A weight that is stored quantised has only the second.

    `source` is the float tensor that its readers get once it is taken out, and `bounds` those of a Relu or Clip whose
    work its range does. The range goes from `low` to `high`, and the values from `least` to `most`. `energy` sums
    the squares of what it gives, and `below`, `above` and `stepped` those of what it loses.
    """

    nodes: list[Node]
    source: str | None
    is_weight: bool
    bounds: Bounds | None = None
    low: float = 0.0
    high: float = 0.0
    step: float = 0.0
    least: float = 0.0
    most: float = 0.0
    energy: float = 0.0
    below: float = 0.0
    above: float = 0.0
    stepped: float = 0.0

    @property
    def top(self) -> float:
        return max(-self.low, self.high)

    @property
    def peak(self) -> float:
        return largest(np.clip([self.least, self.most], *self.bounds or _UNBOUNDED))

    @property
    def clips(self) -> bool:
        return self.clipped_within(self.bounds or _UNBOUNDED) > self.stepped

    @property
    def error(self) -> float:
        """The relative L2 error of its own tensor."""
        return math.sqrt((self.clipped_within(self.bounds or _UNBOUNDED) + self.stepped) / (self.energy or 1))

    def clipped_within(self, bounds: Bounds) -> float:
        """What it cuts off, other than at the ends that these bounds cut at anyway."""
        return self.below * (bounds[0] < self.low - self.step) + self.above * (bounds[1] > self.high + self.step)

    def note(self, values: np.ndarray, inside: np.ndarray, given: np.ndarray) -> None:
        """Some values, those held to the range, and what the pair makes of them."""
        finite = np.isfinite(values)
        self.least = min(self.least, float(np.min(values, initial=0, where=finite)))
        self.most = max(self.most, float(np.max(values, initial=0, where=finite)))
        cut = np.asarray(values - inside)
        self.below += _squares(cut[cut < 0])
        self.above += _squares(cut[cut > 0])
        self.stepped += _squares(inside - given)
        self.energy += _squares(given)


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
        weights = dict(self._restored)
        stand_ins: dict[str, list[onnx.NodeProto]] = {}
        for pair in (self.pairs[name] for name in removed):
            op_type, inputs = self._plain_form(pair, weights)
            for node in pair.nodes:
                stand_in = helper.make_node(op_type, inputs, node.outputs, node.name)
                stand_ins[node.name] = [stand_in] if node.op_type in operators.DEQUANTIZERS else []

        def edit_bodies(proto: onnx.NodeProto) -> None:
            for body in subgraphs(proto):
                edited = onnx.GraphProto(node=[new for old in body.node for new in stand_ins.get(old.name, [old])])
                for inner in edited.node:
                    edit_bodies(inner)
                del body.node[:]
                body.node.extend(edited.node)

        replacements = {node: [node.edited(edit_bodies)] for node in self.graph.nodes if node.bodies}
        for node in (node for node in self.graph.nodes if node.name in stand_ins):
            replacements[node] = [Node(proto, node.position, node.path) for proto in stand_ins[node.name]]
        return replaced(self.graph, replacements, weights) or self.graph

    def _plain_form(self, pair: Pair, weights: dict[str, np.ndarray]) -> tuple[str, list[str]]:
        """The operator that is left of a pair, and its inputs. A Clip's bounds are added to the `weights`."""
        assert pair.source is not None
        if pair.bounds is None or pair.bounds == (0, math.inf):
            return "Relu" if pair.bounds else "Identity", [pair.source]
        first = pair.nodes[0]
        dtype = self.graph.weights.get(first.slots[1], np.zeros(0, FLOAT32)).dtype
        names = [f"{first.outputs[0]}/{end}" for end in ("min", "max")]
        weights.update((name, np.array(bound, dtype)) for name, bound in zip(names, pair.bounds, strict=True))
        given = (name if math.isfinite(bound) else "" for name, bound in zip(names, pair.bounds, strict=True))
        return "Clip", [pair.source, *given]

    def _match(self, pair: Pair, inputs: list[Value | None], weight: Value) -> None:
        """Quantisers rename weights, so the original is known by its values."""
        step = weight.data.size // _COMPARED_ELEMENTS | 1

        def error(array: np.ndarray) -> float:
            return relative_error(array.flat[::step].astype(FLOAT32), weight.data.flat[::step])

        best = min(self._floats[weight.data.shape], key=error, default=None)
        if best is not None and error(best) < _MOST_WEIGHT_ERROR:
            pair.source = self._names.fresh(f"{pair.nodes[0].outputs[0]}/float")
            self._restored[pair.source] = original = np.asarray(best, weight.dtype, order="C")
            pair.high = largest(weight.data)
            pair.low, pair.step = -pair.high, largest(inputs[1].data) if inputs[1] else 0.0
            values = original.astype(FLOAT32)
            pair.note(values, np.where(np.abs(values - weight.data) > pair.step, weight.data, values), weight.data)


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
    pair.low, pair.high, pair.step = float(np.min(low)), float(np.max(high)), largest(np.asarray(scale))
    pair.note(np.asarray(values), np.asarray(np.clip(values, low, high)), (result.data.astype(FLOAT32) - zero) * scale)


def _squares(array: np.ndarray) -> float:
    return float(np.square(array, dtype=np.float64).sum())
