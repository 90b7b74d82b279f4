"""What ONNX's schemas say of a node in another opset."""

from __future__ import annotations

import dataclasses

import onnx
from onnx import helper

from ...model.graph import Graph, Node
from ...model.values import element_type
from ..rewrite import Tensors

# The newest opset that TensorRT 8.6 knows.
SAFE_OPSET = 17

# Values that an attribute gained, which no schema lists, and the opset in which it did.
_NEW_VALUES = {
    ("Pad", b"wrap"): 19,
    ("Resize", b"half_pixel_symmetric"): 19,
    **{(op_type, value): 18 for op_type in ("ScatterElements", "ScatterND") for value in (b"max", b"min")},
}


def with_opset(graph: Graph, opset: int) -> Graph:
    if graph.opsets.get("") == opset:
        return graph
    header = onnx.ModelProto()
    header.CopyFrom(graph.header)
    del header.opset_import[:]
    header.opset_import.extend(helper.make_opsetid(*item) for item in (graph.opsets | {"": opset}).items())
    return dataclasses.replace(graph, header=header)


def moved(node: Node, source: Graph, target: Graph, tensors: Tensors) -> Node | None:
    """The node for the target's opset, without the attributes that do nothing. None if it has no meaning there."""
    old, new = source.schema(node), target.schema(node)
    if old is None or (new is not None and new.since_version == old.since_version):
        return node
    if new is None or len(node.slots) > new.max_input or not _takes_values(node, new, tensors):
        return None
    lost = [item for item in node.proto.attribute if item.name not in new.attributes]
    if not all(_does_nothing(item, old) for item in lost):
        return None

    def drop(proto: onnx.NodeProto) -> None:
        for item in lost:
            proto.attribute.remove(item)

    return node.edited(drop) if lost else node


def type_name(code: int) -> str:
    """An element type as a schema spells it."""
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _does_nothing(attribute: onnx.AttributeProto, schema: onnx.defs.OpSchema) -> bool:
    if attribute.name == "dilations":
        return set(attribute.ints) <= {1}
    default = schema.attributes[attribute.name].default_value
    return bool(default.name) and helper.get_attribute_value(default) == helper.get_attribute_value(attribute)


def _takes_values(node: Node, schema: onnx.defs.OpSchema, tensors: Tensors) -> bool:
    if any(_NEW_VALUES.get((node.op_type, item.s), 0) > schema.since_version for item in node.proto.attribute):
        return False
    if node.op_type == "GridSample" and len(tensors.shape(node.slots[0]) or ()) != 4:
        return False
    for names, formals in ((node.slots, schema.inputs), (node.proto.output, schema.outputs)):
        for slot, name in enumerate(names):
            allowed = formals[min(slot, len(formals) - 1)].types
            dtype = tensors.dtype(name) if name and tensors.shape(name) is not None else None
            if dtype is not None and type_name(element_type(dtype)) not in allowed:
                return False
    return True


def function_body(node: Node, graph: Graph, tensors: Tensors) -> onnx.FunctionProto | None:
    """ONNX's own definition of the node, which may be written for another opset than the graph's."""
    schema = graph.schema(node)
    if schema is None:
        return None
    typed = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = typed or schema.function_opset_versions  # type: ignore[attr-defined]
    if not versions or any(tensors.dtype(name) is None for name in node.inputs):
        return None
    version = max((item for item in versions if item <= graph.opsets[node.domain]), default=min(versions))
    if typed:
        types = [
            helper.make_tensor_type_proto(element_type(tensors.dtype(name)), tensors.shape(name))
            if name
            else onnx.TypeProto()
            for name in node.slots
        ]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.proto.SerializeToString(), [item.SerializeToString() for item in types]
        )
    else:
        content = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(content)
    function.attribute_proto.extend(
        item.default_value for item in schema.attributes.values() if item.default_value.name
    )
    return function if function.node else None
