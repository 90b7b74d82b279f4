"""Type a graph explicitly in fp16 or bf16, with chosen nodes in fp32 and Casts between the two."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from . import operators
from .flatten import Names, flatten
from .float_types import FORMAT_NAMES, FloatTypes
from .graph import Graph, subgraphs
from .save import INVALID_MODEL, is_consistent, to_model, weights_of
from .values import BFLOAT16, FLOAT16, FLOAT32, element_type

_FIRST_BF16_OPSET = 22
# Before it, Q/DQ nodes take only fp32, and casts around them would keep them from fusing with their operator.
_FIRST_FP16_SCALE_OPSET = 19

# The name of each tensor in each type that it has been cast to.
_Casts = dict[tuple[str, np.dtype], str]


class ConversionError(Exception):
    """The conversion gave no valid model. That is no fault of the backend's."""


def to_half(graph: Graph, bfloat: bool = False, keep: Collection[str] = (), keep_ends: bool = True) -> Graph:
    """Compute in 16 bits. Nodes named in `keep` stay in fp32, and so do inputs and outputs with `keep_ends`."""
    mixed = MixedPrecision(graph, BFLOAT16 if bfloat else FLOAT16)
    converted = mixed.convert(mixed.within(keep), keep_ends)
    if not is_consistent(converted) and is_consistent(graph):
        raise ConversionError("its types do not fit together")
    return converted


def to_fp32(graph: Graph) -> Graph:
    """A 16-bit model that computes in fp32, between the same inputs and outputs."""
    mixed = MixedPrecision(graph, FLOAT16)
    return mixed.convert(mixed.nodes)


class MixedPrecision:
    """Works out once which nodes can change type, so that `convert` is quick enough to call for each trial.

    `graph` is the flattened model, whose names all the rest uses.
    """

    def __init__(self, graph: Graph, half: np.dtype) -> None:
        self.half = half
        self.graph, self.origins = flatten(graph)
        reached = graph.reached(node.proto for node in graph.nodes)
        quantized = any(proto.op_type in operators.DEQUANTIZERS for proto in reached)
        opset = _FIRST_BF16_OPSET if half == BFLOAT16 else _FIRST_FP16_SCALE_OPSET if quantized else 0
        if self.graph.opsets.get("", opset) < opset:
            self.graph, added = flatten(at_least_opset(self.graph, opset))
            self.origins = added | self.origins
        self.types = FloatTypes(self.graph, half)
        self.nodes = self.types.convertible
        self._weights: dict[tuple[str, np.dtype], np.ndarray] = {}

    def within(self, names: Collection[str]) -> set[str]:
        """These nodes, with all that lies in their bodies or functions."""
        given = set(names)
        return {name for name, origin in self.origins.items() if not given.isdisjoint((name, *origin.path[:1]))}

    def weight(self, name: str, dtype: np.dtype) -> np.ndarray:
        if (name, dtype) not in self._weights:
            self._weights[name, dtype] = _saturated(self.graph.weights[name], dtype)
        return self._weights[name, dtype]

    def convert(self, keep: Collection[str] = (), keep_ends: bool = True) -> Graph:
        """The graph in 16 bits, but for the nodes in `keep`. Without `keep_ends`, inputs and outputs change too."""
        graph, converter = self.graph, _Converter(self, keep)
        source = onnx.GraphProto(input=graph.inputs, output=graph.outputs, value_info=graph.declared.values())
        proto = converter.scope(source, (node.proto for node in graph.nodes), None if keep_ends else self.half, {})
        passed = {name: graph.weights[name] for name in (*graph.output_names, *graph.defaults) if name in graph.weights}
        return Graph.of(proto, graph.header, converter.weights | passed)


class _Converter:
    """One conversion. A tensor keeps its name in the type that it is made in, and gets a new one in any other."""

    def __init__(self, mixed: MixedPrecision, keep: Collection[str]) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._mixed = mixed
        self._types = mixed.types
        self._keep = keep
        self._names = Names(mixed.types.names)
        self._made: dict[str, tuple[str, np.dtype | None]] = {}

    def scope(
        self, source: onnx.GraphProto, protos: Iterable[onnx.NodeProto], ends: np.dtype | None, casts: _Casts
    ) -> onnx.GraphProto:
        """The main graph or a body. `ends` is the new type of its float inputs and outputs, if they change."""
        scope = onnx.GraphProto(name=source.name, input=source.input, output=source.output)
        end_types = {}
        for info in (*scope.input, *scope.output):
            if (dtype := self._types.of(info.name)) is not None:
                end_types[info.name] = dtype if ends is None else ends
                info.type.tensor_type.elem_type = element_type(end_types[info.name])
        self._made.update((info.name, (info.name, end_types.get(info.name))) for info in scope.input)
        for proto in protos:
            self._add_node(proto, scope, end_types, casts)
        # The types of other domains' results cannot be inferred again.
        foreign = {name for proto in scope.node if proto.domain for name in proto.output}
        scope.value_info.extend(info for info in source.value_info if info.name in foreign - end_types.keys())
        return scope

    def _add_node(
        self, original: onnx.NodeProto, scope: onnx.GraphProto, end_types: dict[str, np.dtype], casts: _Casts
    ) -> None:
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        found = self._mixed.nodes.get(proto.name)
        slots, writes = (found.slots, found.writes) if found else ((), ())
        dtype = FLOAT32 if proto.name in self._keep else self._mixed.half
        takes_any = proto.op_type in ("Cast", *operators.READS_SHAPE)
        for slot, name in enumerate(original.input):
            wanted = dtype if slot in slots else None if takes_any else self._types.of(name)
            proto.input[slot] = self._read(name, wanted, scope, casts)
        for body in subgraphs(proto):
            body.CopyFrom(self.scope(body, body.node, dtype if found else None, dict(casts)))
        if writes:
            _set_output_type(proto, dtype)
        renamed = []
        for slot, name in enumerate(original.output):
            own = dtype if name in writes else self._types.of(name)
            if own is not None and own != end_types.get(name, own):
                proto.output[slot] = self._name(name, own)
                renamed.append(name)
            self._made[name] = proto.output[slot], own
        scope.node.append(proto)
        for name in renamed:
            casts[name, end_types[name]] = self._cast(self._made[name][0], name, end_types[name], scope)

    def _read(self, name: str, dtype: np.dtype | None, scope: onnx.GraphProto, casts: _Casts) -> str:
        """The name of a tensor in this type. None takes it as it comes."""
        label, own = self._made.get(name, (name, self._types.of(name)))
        graph = self._mixed.graph
        as_it_is = dtype is None or own is None or dtype == own
        # A weight that is an input's default has to be cast, since another value may be fed.
        constant = name in graph.weights and name not in graph.defaults
        if name in graph.weights and (as_it_is or not constant):
            self.weights[name] = graph.weights[name]
        if as_it_is or dtype is None:
            return label
        if (name, dtype) not in casts:
            target = casts[name, dtype] = self._name(name, dtype)
            if constant:
                self.weights[target] = self._mixed.weight(name, dtype)
            else:
                self._cast(label, target, dtype, scope)
        return casts[name, dtype]

    def _name(self, tensor: str, dtype: np.dtype) -> str:
        return self._names.fresh(f"{tensor}/{FORMAT_NAMES[dtype]}")

    def _cast(self, source: str, target: str, dtype: np.dtype, scope: onnx.GraphProto) -> str:
        name = self._names.fresh(f"{target}/cast")
        scope.node.append(helper.make_node("Cast", [source], [target], name, to=element_type(dtype)))
        return target


def at_least_opset(graph: Graph, opset: int) -> Graph:
    if graph.opsets.get("", opset) >= opset:
        return graph
    fed = {info.name for info in graph.inputs}
    try:
        model = version_converter.convert_version(to_model(graph, large_weights=False), opset)
    except (RuntimeError, version_converter.ConvertError, *INVALID_MODEL) as error:
        raise ConversionError(f"it needs opset {opset}, to which ONNX cannot convert it") from error
    # The converter drops metadata.
    header = copy.deepcopy(graph.header)
    header.ir_version = model.ir_version
    del header.opset_import[:]
    header.opset_import.extend(model.opset_import)
    weights = {name: array for name, array in weights_of(model, graph.weights).items() if name not in fed}
    return Graph.of(model.graph, header, weights)


def _set_output_type(proto: onnx.NodeProto, dtype: np.dtype) -> None:
    if proto.op_type == "ConstantOfShape":
        value = numpy_helper.to_array(proto.attribute.pop().t) if proto.attribute else np.zeros(1, FLOAT32)
        proto.attribute.append(helper.make_attribute("value", numpy_helper.from_array(_saturated(value, dtype))))
    for attribute in proto.attribute:
        if (proto.op_type, attribute.name) in (("Cast", "to"), ("DequantizeLinear", "output_dtype")):
            attribute.i = element_type(dtype)


def _saturated(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As in TensorRT, a constant out of range becomes the nearest one that is neither infinite nor zero."""
    limits, wide = ml_dtypes.finfo(dtype), array.astype(FLOAT32, copy=False)
    size = np.clip(np.abs(wide), float(limits.smallest_subnormal), float(limits.max))
    return np.where(np.isfinite(wide) & (wide != 0), np.copysign(size, wide), wide).astype(dtype)
