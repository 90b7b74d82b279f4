"""Turn a graph back into an ONNX model or file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..core.text import listing
from .graph import Graph, describes
from .values import element_type, is_packed

INLINE_LIMIT = 2**31 - 2**26
# What ONNX's checker and inference raise. The last is for an element type that does not exist.
INVALID_MODEL = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError)
_SMALL_WEIGHT = 2**16


def to_model(graph: Graph, large_weights: bool = True) -> onnx.ModelProto:
    """Without `large_weights`, those are left as typed stubs that `save_model` and `weights_of` fill in."""
    model = onnx.ModelProto(producer_name="bisect-trt")
    model.MergeFrom(graph.header)
    del model.functions[:], model.opset_import[:], model.graph.input[:], model.graph.initializer[:]
    model.ir_version = max(model.ir_version, 4)
    protos = [node.proto for node in graph.nodes]
    reached = list(graph.reached(protos))
    called = {id(function): function for proto in reached if (function := graph.function(proto)) is not None}
    model.functions.extend(reversed(called.values()))
    domains = {"", "ai.onnx", *(proto.domain for proto in reached)}
    model.opset_import.extend(item for item in graph.header.opset_import if item.domain in domains)
    model.opset_import.extend(
        helper.make_opsetid(domain, 1) for domain in sorted(domains - {"", "ai.onnx"} - set(graph.opsets))
    )
    model.graph.name = model.graph.name or "graph"
    model.graph.node.extend(protos)
    model.graph.input.extend(_listed_inputs(graph))
    model.graph.output.extend(graph.outputs)
    outputs = set(graph.output_names)
    model.graph.value_info.extend(
        info for name, info in graph.declared.items() if name in graph.producer and name not in outputs
    )
    for name, array in graph.weights.items():
        if large_weights or array.nbytes < _SMALL_WEIGHT or array.dtype == object or is_packed(array.dtype):
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            model.graph.initializer.add(
                name=name,
                data_type=element_type(array.dtype),
                dims=array.shape,
                data_location=onnx.TensorProto.EXTERNAL,
            )
    return model


def _listed_inputs(graph: Graph) -> list[onnx.ValueInfoProto]:
    """An input with a default stands where the user's model has it."""
    inputs = list(graph.inputs)
    for index, info in enumerate(graph.header.graph.input):
        if info.name in graph.defaults:
            inputs.insert(index, info)
    return inputs


def _overridden(graph: Graph) -> list[onnx.TensorProto]:
    """The defaults of the inputs that the samples feed."""
    infos = {info.name: info for info in graph.inputs}
    tensors = (tensor for tensor in graph.header.graph.initializer if tensor.name in infos)
    return [tensor for tensor in tensors if describes(infos[tensor.name], numpy_helper.to_array(tensor))]


def lost_defaults(original: Graph, repaired: Graph) -> list[str]:
    """What to tell of the inputs with defaults that a repair has built in, wholly or in some of their readers."""

    def readers(graph: Graph, name: str) -> int:
        return len(graph.consumers.get(name, ())) if name in graph.defaults else -1

    lost = [name for name in original.defaults if readers(repaired, name) < readers(original, name)]
    kept = {tensor.name for tensor in _overridden(repaired)}
    needed = [tensor.name for tensor in _overridden(original) if tensor.name not in kept]
    sentences = {"Built in the default of {}: feed no other value.": lost, "Dropped the default of {}.": needed}
    return [sentence.format(listing(names)) for sentence, names in sentences.items() if names]


def weights_of(model: onnx.ModelProto, originals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The weights of a model that was made with stubs, and perhaps rewritten since."""
    return {
        tensor.name: originals[tensor.name]
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        else numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
    }


def save_model(graph: Graph, path: Path, inline_limit: int = INLINE_LIMIT) -> None:
    """Write one file or, for weights over the limit, stream them to a second one beside it."""
    inline = graph.weight_bytes <= inline_limit
    model = to_model(graph, large_weights=inline)
    model.graph.initializer.extend(_overridden(graph))
    stubs = [tensor for tensor in model.graph.initializer if tensor.data_location == onnx.TensorProto.EXTERNAL]
    if stubs:
        location = f"{path.name}.data"
        with path.with_name(location).open("wb") as stream:
            for tensor in stubs:
                array = np.ascontiguousarray(graph.weights[tensor.name])
                stream.seek(-stream.tell() % 4096, 1)
                for key, value in (("location", location), ("offset", stream.tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                stream.write(array.reshape(-1).view(np.uint8).data)
    path.write_bytes(model.SerializeToString())


def is_consistent(graph: Graph) -> bool:
    """Whether ONNX's own inference accepts the graph's types and shapes, as the checker's full check demands."""
    try:
        onnx.shape_inference.infer_shapes(to_model(graph, large_weights=False), check_type=True, strict_mode=True)
    except INVALID_MODEL:
        return False
    return True


def tensor_info(name: str, dtype: np.dtype, shape: tuple[int | str | None, ...] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)
