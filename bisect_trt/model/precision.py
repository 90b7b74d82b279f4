"""Convert a graph to fp16 or bf16, for backends that take their precision from the model's types."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterator

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, numpy_helper, version_converter

from .casts import move_casts_into_bodies, without_round_trips
from .graph import Graph, nested_nodes, subgraphs
from .operators import DEQUANTIZERS
from .save import is_consistent, to_model
from .values import BFLOAT16, FLOAT32

_FIRST_BF16_OPSET = 22
# Before it, Q/DQ nodes take only fp32, and casts around them would keep them from fusing with their operator.
_FIRST_FP16_SCALE_OPSET = 19


class ConversionError(Exception):
    """The converter gave no valid model. That is no fault of the backend's."""


def to_half(graph: Graph, bfloat: bool = False, keep: Collection[str] = (), keep_ends: bool = True) -> Graph:
    """Compute in 16 bits. Nodes named in `keep` stay in fp32, and so do inputs and outputs with `keep_ends`."""
    from onnxruntime.transformers import float16

    logging.getLogger(float16.__name__).setLevel(logging.ERROR)
    try:
        model = to_model(graph)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        quantized = any(proto.op_type in DEQUANTIZERS for proto in nested_nodes(model.graph.node))
        opset = _FIRST_BF16_OPSET if bfloat else _FIRST_FP16_SCALE_OPSET if quantized else 0
        if graph.opsets.get("", opset) < opset:
            model = version_converter.convert_version(model, opset)
        own = {proto.name for proto in model.graph.node}
        unable = _without(model, "bfloat16" if bfloat else "float16", float16.ALWAYS_FLOAT_INPUTS)
        blocked = {*float16.DEFAULT_OP_BLOCK_LIST, *unable}
        originals = _tag_constants(model.graph) if bfloat else {}
        model = float16.convert_float_to_float16(
            model, keep_io_types=keep_ends, op_block_list=sorted(blocked), node_block_list=list(keep)
        )
        move_casts_into_bodies(model.graph, own)
        if bfloat:
            _retarget(model.graph, originals)
        converted = without_round_trips(Graph.of_model(model), graph)
    except Exception as error:
        raise ConversionError(str(error).strip().splitlines()[0] if str(error).strip() else repr(error)) from error
    converted = dataclasses.replace(
        converted,
        declared={name: converted.declared[name] for name in graph.declared.keys() & converted.declared.keys()},
    )
    known = {*converted.producer, *converted.weights, *(info.name for info in converted.inputs)}
    if not known.issuperset(converted.consumers):
        raise ConversionError("it reads a tensor that nothing makes")
    if not is_consistent(converted) and is_consistent(graph):
        raise ConversionError("its types do not fit together")
    return converted


def _without(model: onnx.ModelProto, type_name: str, mixed: Collection[str]) -> set[str]:
    """The operators that take fp32, but not this type. The converter knows the fp32 inputs of the `mixed` ones."""
    opsets = {item.domain: item.version for item in model.opset_import}
    found = set()
    for domain, op_type in {(node.domain, node.op_type) for node in nested_nodes(model.graph.node)}:
        if not onnx.defs.has(op_type, domain):
            found.add(op_type)
            continue
        schema = onnx.defs.get_schema(op_type, opsets[domain], domain)
        allowed = {name for constraint in schema.type_constraints for name in constraint.allowed_type_strs}
        fixed = op_type not in mixed and any(formal.type_str == "tensor(float)" for formal in schema.inputs)
        if fixed or ("tensor(float)" in allowed and f"tensor({type_name})" not in allowed):
            found.add(op_type)
    return found


def _graphs(proto: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [proto, *(body for node in nested_nodes(proto.node) for body in subgraphs(node))]


def _constants(proto: onnx.GraphProto) -> Iterator[TensorProto]:
    for graph in _graphs(proto):
        yield from graph.initializer
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _tag_constants(proto: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Each fp32 constant in bf16, under a tag that stays on it. Names would not do: they are missing or repeated."""
    originals = {}
    for number, tensor in enumerate(_constants(proto)):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.doc_string = f"constant {number}"
            originals[tensor.doc_string] = numpy_helper.to_array(tensor).astype(BFLOAT16)
    return originals


def _retarget(proto: onnx.GraphProto, originals: dict[str, np.ndarray]) -> None:
    """Turn the converter's fp16 into bf16. Values come from the originals, since fp16 has clipped and rounded them."""
    for tensor in _constants(proto):
        if tensor.data_type == TensorProto.FLOAT16:
            values = originals.get(tensor.doc_string)
            if values is None:
                values = numpy_helper.to_array(tensor).astype(FLOAT32).astype(BFLOAT16)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in _graphs(proto):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.type.tensor_type.elem_type == TensorProto.FLOAT16:
                info.type.tensor_type.elem_type = TensorProto.BFLOAT16
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.BFLOAT16
