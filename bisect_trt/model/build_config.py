"""The build flags that depend on the model: those that it implies, and those that name its layers and tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from ..config.build import FLAGS, BuildConfig
from ..config.values import TYPE_NAMES, matches, parse_types, type_for
from ..core.errors import InputError
from ..core.text import counted, listing, quoted
from .graph import Graph, nested_nodes
from .operators import DEQUANTIZERS, QUANTIZERS
from .save import to_model
from .spec import TensorSpec
from .values import BFLOAT16

FLOAT_TYPES: dict[str, np.dtype] = {"fp32": np.dtype("float32"), "fp16": np.dtype("float16"), "bf16": BFLOAT16}
_KINDS = {name: kind for kind, name in TYPE_NAMES.items()} | {"float64": "fp32"}


def fit_config(
    config: BuildConfig, graph: Graph, has_builder: bool, calibrates: bool = False
) -> tuple[BuildConfig, list[str]]:
    """The config with all that the model implies, and notices on what it names in vain.

    A command that `calibrates` takes --int8 for a float model.
    """
    if config.int8 and not (graph.quantized or calibrates):
        raise InputError(
            "--int8 needs a model with QuantizeLinear and DequantizeLinear nodes, since a calibrated engine has no "
            "exact reference. Let `bisect-trt precision MODEL --int8 --input DATA` quantise it, or drop --int8."
        )
    if has_builder:
        config = with_quantized_flags(config, graph)
    layers = [*parse_types(config.layer_precisions), *parse_types(config.layer_output_types)]
    config = dataclasses.replace(
        config,
        precision_constraints=config.precision_constraints or ("obey" if layers else None),
        input_types=_io_types(config, "input_types", graph.inputs, graph.output_names),
        output_types=_io_types(config, "output_types", graph.outputs, [info.name for info in graph.inputs]),
    )
    names = {*_node_names(graph), *graph.weights} if layers else set()
    unknown = [key for key in layers if key not in names and not any(matches(key, name) for name in names)]
    notice = (
        f"No node of the model is called {listing(dict.fromkeys(unknown))}. Unless TensorRT gives a layer of its own "
        "that name, the type that was asked for has no effect, here or in trtexec."
    )
    return config, [notice] if unknown else []


def with_quantized_flags(config: BuildConfig, graph: Graph) -> BuildConfig:
    """A weakly typed builder refuses Q/DQ nodes without their type's flag, so no engine can have lacked it."""
    formats = quantized_formats(graph)
    int8 = config.int8 or "int8" in formats
    return dataclasses.replace(config, int8=int8, fp8=config.fp8 or (not int8 and "fp8" in formats))


def for_graph(config: BuildConfig, graph: Graph) -> BuildConfig:
    """With the INT8 flag and no Q/DQ node, as in a cut of a quantised model, the builder would try to calibrate."""
    return dataclasses.replace(config, int8=False) if config.int8 and not graph.quantized else config


def quantized_formats(graph: Graph) -> list[str]:
    """Such as int8, int4 or fp8. The int32 of a bias is no format of its own."""
    names = {name.removeprefix("u").replace("float", "fp").partition("_")[0] for name in _quantized_types(graph)}
    return sorted(names - {"int32"})


def _quantized_types(graph: Graph) -> set[str]:
    """The numpy names of the types that the Q/DQ nodes quantise to."""
    protos = list(graph.reached(node.proto for node in graph.nodes)) if graph.quantized else []
    known = {name: array.dtype.name for name, array in graph.weights.items()}
    known |= {info.name: _dtype_name(info.type.tensor_type.elem_type) for info in graph.inputs}
    known |= {proto.output[0]: _dtype_name(code) for proto in protos for code in _stated_types(proto)}
    found = set()
    for proto in protos:
        if proto.op_type.startswith("TRT_FP8"):
            found.add("float8_e4m3fn")
        elif proto.op_type in QUANTIZERS and not proto.op_type.startswith("TRT_"):
            zero_point = "".join(proto.input[2:3])
            found.add(known.get(zero_point, "int8") if zero_point else known.get(proto.output[0], "uint8"))
        elif proto.op_type in DEQUANTIZERS and proto.input[0] in known and not proto.op_type.startswith("TRT_"):
            found.add(known[proto.input[0]])
    return found


def has_narrow_floats(graph: Graph) -> bool:
    """Whether a weakly typed build can compute in other types than a strongly typed one."""
    names = {array.dtype.name for array in graph.weights.values()}
    names |= {_dtype_name(info.type.tensor_type.elem_type) for info in graph.inputs}
    names |= {_dtype_name(code) for p in graph.reached(node.proto for node in graph.nodes) for code in _stated_types(p)}
    return graph.quantized or bool(names & {"float16", "bfloat16"})


def spelt_out(config: BuildConfig, graph: Graph, rename: Callable[[str], str] = str) -> BuildConfig:
    """The config with an entry for each node that a wildcard stands for, and none for nodes that the graph lacks."""
    if not (config.layer_precisions or config.layer_output_types):
        return config
    inferred = onnx.shape_inference.infer_shapes(to_model(graph, large_weights=False)).graph
    specs = map(TensorSpec.of, (*inferred.value_info, *inferred.output))
    integers = {spec.name for spec in specs if spec.dtype is not None and spec.dtype.kind in "iub"}
    skipped = {node.name for node in graph.nodes if integers.issuperset(node.outputs)}

    def entries(field: str) -> dict[str, str] | None:
        types = parse_types(getattr(config, field))
        found = {name: types.get(name) if name in skipped else type_for(name, types) for name in _node_names(graph)}
        return {rename(name): kind for name, kind in found.items() if kind} or None

    return dataclasses.replace(
        config, layer_precisions=entries("layer_precisions"), layer_output_types=entries("layer_output_types")
    )


def with_tensors(config: BuildConfig, graph: Graph, rename: Callable[[str], str]) -> BuildConfig:
    """The config with the I/O types of just this graph's inputs and outputs, under their new names."""

    def entries(field: str, infos: Iterable[onnx.ValueInfoProto]) -> dict[str, str] | None:
        types = parse_types(getattr(config, field))
        return {rename(info.name): types[info.name] for info in infos if info.name in types} or None

    return dataclasses.replace(
        config, input_types=entries("input_types", graph.inputs), output_types=entries("output_types", graph.outputs)
    )


def io_type(spec: TensorSpec) -> str:
    """trtexec's name for the type in which an engine takes a tensor, unless it is told otherwise."""
    return "" if spec.dtype is None else _KINDS.get(spec.dtype.name, spec.dtype.name)


def _io_types(
    config: BuildConfig, field: str, infos: Sequence[onnx.ValueInfoProto], others: Sequence[str]
) -> dict[str, str] | None:
    """The type of every tensor by its name, or None if all are the model's. Polygraphy lists the `others` with them."""
    given, flag = parse_types(getattr(config, field)), FLAGS[field].ours
    own = {spec.name: io_type(spec) for spec in map(TensorSpec.of, infos)}
    if "#0" in given:
        if len(given) != len(own):
            raise InputError(f"{flag} has {counted(len(given), 'type')} for {listing(own)}. Give one, or one for each.")
        given = dict(zip(own, given.values(), strict=True))
    if unknown := [key for key in given if not any(matches(key, name) for name in (*own, *others))]:
        raise InputError(f"{flag} names {listing(unknown)}, but the model has {listing(own)}. Check the names.")
    types = {name: type_for(name, given) or kind for name, kind in own.items()}
    for name, kind in types.items():
        if (
            kind != own[name]
            and not {kind, own[name]} <= FLOAT_TYPES.keys()
            and (own[name], kind) != ("int64", "int32")
        ):
            raise InputError(
                f"{flag} makes {quoted(name)} {kind}, but it is {own[name]} in the model. bisect-trt can change only "
                "one float type to another, and int64 to int32."
            )
    return None if types == own else types


def _node_names(graph: Graph) -> list[str]:
    return [proto.name for proto in nested_nodes(node.proto for node in graph.nodes) if proto.name]


def _stated_types(proto: onnx.NodeProto) -> list[int]:
    """The element type that a Constant, a Cast or the like gives its result."""
    typed = [item.i for item in proto.attribute if item.name in ("to", "dtype", "output_dtype") and item.i]
    return typed + [item.t.data_type for item in proto.attribute if item.HasField("t")]


def _dtype_name(code: int) -> str:
    return helper.tensor_dtype_to_np_dtype(code).name if code in helper.get_all_tensor_dtypes() else ""
