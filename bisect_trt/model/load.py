"""Read a model file, and say plainly what is wrong with one that cannot be used."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ..core.errors import InputError
from ..core.text import quoted, size_text
from .graph import Graph, nested_nodes, subgraphs
from .values import is_packed

MOST_FILE_BYTES = 2**31
MOST_NODES = 2_000_000
MOST_FUNCTION_DEPTH = 64
MOST_SPARSE_ELEMENTS = 2**31

# A mapping holds a file descriptor, so the weights in one file share one.
_mappings: WeakValueDictionary[tuple[Path, int, int], np.ndarray] = WeakValueDictionary()


def load_model(path: Path) -> Graph:
    model = _parse(path)
    _check_names(model)
    try:
        for tensor in _inner_tensors(model):
            if external_data_helper.uses_external_data(tensor):
                tensor.CopyFrom(numpy_helper.from_array(_array(tensor, path), tensor.name))
        weights = {tensor.name: _array(tensor, path) for tensor in model.graph.initializer}
        weights.update({sparse.values.name: dense(sparse) for sparse in model.graph.sparse_initializer})
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError(f"A weight in {quoted(str(path))} is damaged ({error}). Export the model again.") from error
    graph = Graph.of_model(model, weights)
    _check_connected(graph)
    _check_functions(graph)
    return graph


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    if math.prod(sparse.dims) > MOST_SPARSE_ELEMENTS:
        raise InputError(f"The sparse tensor {quoted(sparse.values.name)} has over 2^31 elements. Split it.")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
    return array


def _parse(path: Path) -> onnx.ModelProto:
    name = quoted(str(path))
    if path.is_dir():
        raise InputError(f"{name} is a folder. Give the path of the .onnx file.")
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise InputError(f"{name} is over 2 GiB, which no .onnx file can be. Save it with external data.")
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"The model {name} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"The model {name} cannot be read: {error.strerror}. Check the path.") from error
    if not content:
        raise InputError(f"The model {name} is empty. Export or download it again.")
    if _is_lfs_pointer(content):
        raise InputError(f"{name} is a Git LFS pointer, not the model itself. Run `git lfs pull` to fetch it.")
    if content.startswith(b"PK"):
        raise InputError(f"{name} is a zip archive (a checkpoint or an npz?), not an ONNX model. Export it to ONNX.")
    if content.startswith((b"ptrt", b"ftrt")):
        raise InputError(f"{name} is a TensorRT engine. Give the ONNX model it was built from, and --engine.")
    if content[4:8] == b"ORTM":
        raise InputError(
            f"{name} is in ONNX Runtime's own .ort format, which TensorRT cannot read. "
            "Give the .onnx file that it was converted from."
        )
    broken = InputError(
        f"{name} is not a valid ONNX model: it is truncated, corrupt, nested too deeply or of another format. "
        "Export or download it again."
    )
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise broken from error
    if not model.HasField("graph") or not model.opset_import:
        raise broken
    if not model.graph.output:
        raise InputError(f"The model {name} has no outputs, so there is nothing to compare. Export it again.")
    if len(model.graph.node) > MOST_NODES:
        raise InputError(f"The model {name} has more than {MOST_NODES:,} nodes. Split it and check each part.")
    return model


def _is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Tensors in attributes and bodies, which travel with their node."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in nested_nodes(nodes):
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            yield from (tensor for body in subgraphs(node) for tensor in body.initializer)


def _array(tensor: onnx.TensorProto, model_path: Path) -> np.ndarray:
    if not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _external_file(entries.get("location", ""), model_path)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    shape, offset = tuple(tensor.dims), int(entries.get("offset", 0))
    available = file.stat().st_size - offset
    length = int(entries.get("length", available)) if is_packed(dtype) else math.prod(shape) * dtype.itemsize
    if offset < 0 or not 0 <= length <= available:
        with file.open("rb") as stream:
            if _is_lfs_pointer(stream.read(64)):
                raise InputError(f"The external data {quoted(str(file))} is a Git LFS pointer. Run `git lfs pull`.")
        raise InputError(
            f"The external data {quoted(str(file))} is truncated: {quoted(tensor.name)} needs {size_text(length)} "
            f"at offset {offset}. Copy or download it again."
        )
    if is_packed(dtype) or length < 2**20:
        content = np.fromfile(file, np.uint8, length, offset=offset).tobytes()
        return numpy_helper.to_array(onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=content))
    return _mapping(file)[offset : offset + length].view(dtype).reshape(shape)


def _mapping(file: Path) -> np.ndarray:
    stat = file.stat()
    key = file, stat.st_mtime_ns, stat.st_size
    mapping = _mappings.get(key)
    if mapping is None:
        mapping = _mappings[key] = np.memmap(file, np.uint8, "r")
    return np.asarray(mapping)


def _external_file(location: str, model_path: Path) -> Path:
    folder = model_path.parent.resolve()
    file = (folder / location).resolve()
    # A hub's cache links the model and its data into one folder of blobs, so the model's real folder counts too.
    if Path(location).is_absolute() or not (file.is_relative_to(folder) or file.parent == model_path.resolve().parent):
        raise InputError(
            f"The external data path {quoted(location)} leaves the model's folder, so it is refused. "
            "Save the model with its data beside it."
        )
    if not file.is_file():
        raise InputError(
            f"The model's external data {quoted(location)} is missing. Put that file in {quoted(str(folder))}."
        )
    return file


def _check_names(model: onnx.ModelProto) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    graph = model.graph
    names = [item.name for items in (graph.input, graph.output, graph.initializer) for item in items]
    for node in nested_nodes(graph.node):
        names += [node.name, node.op_type, node.domain, node.doc_string, *node.input, *node.output]
    broken = next((name for name in names if not isinstance(name, str)), None)
    if broken is not None:
        raise InputError(f"The model is invalid: the name {broken[:60]!r} is not UTF-8. Export it again.")


def _check_connected(graph: Graph) -> None:
    known = {*graph.weights, *graph.producer, *(info.name for info in graph.inputs)}
    for name in (*graph.consumers, *graph.output_names):
        if name not in known:
            raise InputError(f"The model is invalid: {quoted(name)} is used, but nothing makes it. Export it again.")


def _check_functions(graph: Graph) -> None:
    """Refuse functions that call themselves, or that expand past the node limit."""
    sizes: dict[int, int] = {}

    def size(proto: onnx.NodeProto, depth: int) -> int:
        function = graph.function(proto)
        if function is None:
            return 1
        if depth > MOST_FUNCTION_DEPTH:
            raise InputError(
                f"The function {quoted(function.name)} calls itself, or is nested over {MOST_FUNCTION_DEPTH} deep. "
                "Export the model without local functions."
            )
        if id(function) not in sizes:
            sizes[id(function)] = sum(size(inner, depth + 1) for inner in nested_nodes(function.node))
        return sizes[id(function)]

    if graph.header.functions and sum(size(p, 1) for p in nested_nodes(n.proto for n in graph.nodes)) > MOST_NODES:
        raise InputError(f"The model's functions expand to over {MOST_NODES:,} nodes. Split it and check each part.")
