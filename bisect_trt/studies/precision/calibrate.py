"""Quantise a float model to INT8, in the form that TensorRT takes. Its items are the layers.

Each matrix product and convolution gets symmetric Q/DQ pairs of its own, on its operands alone, so that it can go
back to float without any other. Weights have a scale for each output channel. A convolution also takes the residual
that is added to its result, since TensorRT fuses that sum into an INT8 kernel only if it is quantised.
"""

from __future__ import annotations

import contextlib
import io
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper

from ...core.count import counting
from ...core.text import counted, listing
from ...model.flatten import Names, flatten
from ...model.float_types import FloatTypes
from ...model.graph import Graph, Node
from ...model.precision import at_least_opset
from ...model.values import FLOAT16, FLOAT32, Value, largest
from ...reference.walk import Hook
from ...remedies.rewrite import replaced
from .dequantize import Dequantizer, Removal
from .quantizers import Pair, Quantizers
from .simulation import Simulation

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FIRST_PER_CHANNEL_OPSET = 13
_LEVELS = 127
_PERCENTILES = (99.999, 99.99)
_BINS = 2048
_MOST_CALIBRATING = 128
_MOST_COUNTED = 2**19
_COMPARING_SAMPLES = 4


@dataclass(frozen=True)
class _Operand:
    """An input that is to be quantised. `name` is its quantiser's, and `axis` that of a weight's output channels."""

    reader: Node
    slot: int
    name: str
    axis: int | None = None

    @property
    def tensor(self) -> str:
        return self.reader.slots[self.slot]


class CalibratedLayers(Dequantizer):
    """Every other sample calibrates, and the rest are held out. `method` says where the ranges end.

    The nodes that the flags have `held` in fp32 are left alone.
    """

    def __init__(self, simulation: Simulation, graph: Graph, held: Collection[str] = ()) -> None:
        super().__init__(simulation)
        self.truth, self.origins = flatten(at_least_opset(graph, _FIRST_PER_CHANNEL_OPSET))
        self._layers = {name: operands for name, operands in _layers(self.truth) if name not in held}
        self.removable = list(self._layers)
        count = len(simulation.given)
        self.calibrating = range(0, count, max(2, count // _MOST_CALIBRATING))
        simulation.hold_out([index for index in range(count) if index not in self.calibrating])
        simulation.take_truth(self.truth)

        choices = {method: self._constants_for(peaks) for method, peaks in self._ranges().items()}
        methods = counting(simulation.progress, "Comparing ways to calibrate", list(choices))
        self.method = min(methods, key=lambda method: self._error_with(choices[method]))
        self._constants = choices[self.method]
        self.model = self._quantized(self._layers, self._constants)
        self._quantizers = Quantizers(self.model, {})
        simulation.outputs(self.model, simulation.hardest[0], self._quantizers)

    def without(self, removed: Collection[str]) -> Graph:
        return self._quantized(self._layers.keys() - set(removed), self._constants) if removed else self.model

    def pair_of(self, name: str) -> Pair:
        return max((self._quantizers.pairs[operand.name] for operand in self._layers[name]), key=lambda p: p.error)

    def summary(self, removal: Removal) -> list[str]:
        total, kept = len(self._layers), len(removal.names)
        return [
            f"The ranges end at the {self.method} of {counted(len(self.calibrating), 'sample')}. "
            f"The other {len(self.simulation.held_out):,} did not calibrate, and the budget holds for them alone too.",
            f"Matrix products and convolutions: {total - kept:,} in INT8, and {kept:,} in float.",
            *self.worst_lines(removal.names),
        ]

    def changes(self, removal: Removal) -> list[str]:
        but = f", and left {listing(self.origins[name].name for name in removal.names)} in float" * bool(removal.names)
        return [f"Quantised {counted(len(self._layers) - len(removal.names), 'layer')} to INT8{but}."]

    def _operands(self) -> Iterator[_Operand]:
        return (operand for operands in self._layers.values() for operand in operands)

    def _ranges(self) -> dict[str, Mapping[str, float]]:
        """Each activation's largest magnitude, by each method. The first run finds where the histograms end."""
        peaks = _Peaks({operand.tensor for operand in self._operands()} - self.truth.weights.keys())
        self._calibrate(peaks, "Calibrating the ranges")
        histograms = _Histograms(peaks.found)
        self._calibrate(histograms, "Calibrating the percentiles")
        clipped = {f"{share}th percentile": histograms.percentile(share) for share in _PERCENTILES}
        return {"largest values": peaks.found, **clipped}

    def _calibrate(self, hook: Hook, phase: str) -> None:
        for index in counting(self.simulation.progress, phase, self.calibrating):
            self.simulation.outputs(self.truth, index, hook)

    def _error_with(self, constants: Mapping[str, np.ndarray]) -> float:
        graph, simulation = self._quantized(self._layers, constants), self.simulation
        indices = self.calibrating[:_COMPARING_SAMPLES]
        return sum(simulation.error_of(index, simulation.actual(graph, index)) for index in indices)

    def _constants_for(self, peaks: Mapping[str, float]) -> dict[str, np.ndarray]:
        """All that the pairs read, given each activation's range."""
        activations = (operand for operand in self._operands() if operand.tensor not in self.truth.weights)
        found = (_ends(operand, np.array(peaks.get(operand.tensor, 0))) for operand in activations)
        return self._weight_constants | {name: array for ends in found for name, array in ends.items()}

    @cached_property
    def _weight_constants(self) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for operand in (operand for operand in self._operands() if operand.tensor in self.truth.weights):
            weight = self.truth.weights[operand.tensor]
            found |= _ends(operand, np.abs(weight).max(tuple(set(range(weight.ndim)) - {operand.axis}), initial=0))
            has_window = operand.reader.op_type == "Conv" and operand.axis == 0 and math.prod(weight.shape[2:]) > 1
            if has_window and operand.tensor not in self.truth.defaults:
                found[f"{operand.name}/kernel"] = rounded_kernel(weight, found[f"{operand.name}/scale"])
        return found

    def _quantized(self, layers: Collection[str], constants: Mapping[str, np.ndarray]) -> Graph:
        by_reader = defaultdict(list)
        for operand in (operand for name, operands in self._layers.items() if name in layers for operand in operands):
            by_reader[operand.reader].append(operand)
        replacements = {
            reader: _with_pairs(reader, operands, constants, self.truth.weights)
            for reader, operands in by_reader.items()
        }
        return replaced(self.truth, replacements, constants) or self.truth


def rounded_kernel(weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A convolution's weight in whole steps, such that each window's sum is off by no more than half a step.

    Neighbouring pixels are alike, so it is mostly that sum's error which reaches the result. Of the values that
    rounding to nearest has moved the wrong way for it, those nearest to a tie go the other way.
    """
    steps = weight.reshape(*weight.shape[:2], -1) / scale[:, None, None]
    nearest = np.rint(steps)
    lack = np.rint((steps - nearest).sum(-1, keepdims=True))
    rank = ((nearest - steps) * np.sign(lack)).argsort(-1).argsort(-1)
    whole = np.clip(nearest + np.sign(lack) * (rank < np.abs(lack)), -_LEVELS, _LEVELS)
    return np.asarray(whole * scale[:, None, None], FLOAT32).reshape(weight.shape)


def _ends(operand: _Operand, peak: np.ndarray) -> dict[str, np.ndarray]:
    """The scale and zero point. A scale has to stay above zero in fp16 too."""
    scale = np.where(peak > 0, np.maximum(peak / _LEVELS, np.finfo(FLOAT16).smallest_subnormal), 1).astype(FLOAT32)
    return {f"{operand.name}/scale": scale, f"{operand.name}/zero": np.zeros(scale.shape, np.int8)}


def has_layers(graph: Graph, held: Collection[str]) -> bool:
    return any(name not in held for name, _ in _layers(flatten(graph)[0]))


def _layers(graph: Graph) -> Iterator[tuple[str, list[_Operand]]]:
    """Those inside an If or a Loop stay in float, and so do products of constants, which the builder folds."""
    types = FloatTypes(graph, FLOAT16)
    names, sums = Names(types.names), set[Node]()
    constant = set(graph.weights)
    for node in graph.nodes:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
    for node in graph.nodes:
        if node.op_type not in _LAYERS or node.name not in types.convertible or node.outputs[0] in constant:
            continue
        weight = graph.weights.get(node.slots[1])
        axis = None if weight is None else _channel_axis(node, weight.ndim)
        places: list[tuple[Node, int, int | None]] = [(node, 0, None), (node, 1, axis)]
        if node.op_type == "Conv" and (residual := _residual(graph, node, constant)) and residual[0] not in sums:
            sums.add(residual[0])
            places.append((*residual, None))
        operands = [_Operand(at, slot, names.fresh(f"{at.name}/quantize{slot}"), axis) for at, slot, axis in places]
        yield node.name, operands


def _channel_axis(node: Node, rank: int) -> int | None:
    if node.op_type == "Conv" or node.attribute("transB"):
        return 0
    return 1 if (node.op_type == "ConvTranspose" and node.attribute("group", 1) == 1) or rank == 2 else None


def _residual(graph: Graph, node: Node, constant: Collection[str]) -> tuple[Node, int] | None:
    """The Add that a convolution's result goes to, perhaps through a bias or a norm, and its other input's slot."""
    while len(readers := graph.consumers.get(node.outputs[0], [])) == 1:
        reader = readers[0]
        others = [slot for slot, name in enumerate(reader.slots) if name != node.outputs[0] and name not in constant]
        if others or reader.op_type not in ("Add", "BatchNormalization", "Mul"):
            return (reader, others[0]) if others and reader.op_type == "Add" else None
        node = reader
    return None


def _with_pairs(
    reader: Node, operands: Sequence[_Operand], constants: Collection[str], weights: Mapping[str, np.ndarray]
) -> list[Node]:
    protos, copy = [], reader.edited(lambda proto: None).proto
    for operand in operands:
        name = operand.name
        source = f"{name}/kernel" if f"{name}/kernel" in constants else operand.tensor
        for op_type, label, result in (("QuantizeLinear", "", "int8"), ("DequantizeLinear", "/back", "float")):
            inputs, source = [source, f"{name}/scale", f"{name}/zero"], f"{name}/{result}"
            protos.append(helper.make_node(op_type, inputs, [source], name + label, axis=operand.axis))
        copy.input[operand.slot] = source
    # TensorRT 8.6 cannot take the window from weights that a DequantizeLinear gives.
    if reader.op_type.startswith("Conv") and reader.attribute("kernel_shape") is None and reader.slots[1] in weights:
        copy.attribute.append(helper.make_attribute("kernel_shape", weights[reader.slots[1]].shape[2:]))
    return [Node(proto, reader.position, reader.path) for proto in (*protos, copy)]


class _Peaks(Hook):
    def __init__(self, tensors: Collection[str]) -> None:
        self.found = dict.fromkeys(tensors, 0.0)

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        for name, value in zip(node.slots, inputs, strict=True):
            if value and name in self.found:
                self.found[name] = max(self.found[name], largest(value.data))
        return inputs


class _Histograms(Hook):
    """Feeds ONNX Runtime's collector during a walk, so that no more than one tensor is held for it at a time."""

    def __init__(self, peaks: Mapping[str, float]) -> None:
        from onnxruntime.quantization.calibrate import HistogramCollector

        self._peaks = {name: peak for name, peak in peaks.items() if peak}
        self._collector = HistogramCollector("percentile", True, _BINS, 2 * _LEVELS, _PERCENTILES[0], "same")
        # The first values that it sees fix the width of its bins.
        self._collect({name: np.array([0, peak], FLOAT32) for name, peak in self._peaks.items()})

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        for name, value in zip(node.slots, inputs, strict=True):
            if value and name in self._peaks and node.op_type in (*_LAYERS, "Add"):
                some = value.data.flat[:: value.data.size // _MOST_COUNTED | 1]
                self._collect({name: np.append(some[np.isfinite(some)], FLOAT32.type(0))})
        return inputs

    def percentile(self, share: float) -> dict[str, float]:
        self._collector.percentile = share
        with contextlib.redirect_stdout(io.StringIO()):
            found = self._collector.compute_collection_result() if self._peaks else {}
        # A tensor that is nearly all zeros has its percentile there.
        return {name: float(found[name][1]) or peak for name, peak in self._peaks.items()}

    def _collect(self, arrays: Mapping[str, np.ndarray]) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self._collector.collect(arrays)
