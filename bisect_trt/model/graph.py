"""A sorted, indexed view of an ONNX graph.

Weights live outside the protos and nodes are shared between graphs, so cutting a subgraph copies nothing.
"""

from __future__ import annotations

import copy
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..core.errors import InputError
from ..core.results import NodeRef
from ..core.text import listing, quoted
from .origin import origin_of
from .spec import TensorSpec

_ESSENTIALS = ("ir_version", "opset_import", "functions")
_MODEL_METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string", "metadata_props")
_GRAPH_METADATA = ("name", "doc_string", "metadata_props")


def subgraphs(proto: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in proto.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(protos: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Every node, with those inside bodies."""
    for proto in protos:
        yield proto
        for body in subgraphs(proto):
            yield from nested_nodes(body.node)


def reads(proto: onnx.NodeProto) -> tuple[str, ...]:
    """The node's inputs, then the outer values that its bodies capture."""
    names = list(proto.input)
    for body in subgraphs(proto):
        local = {item.name for item in (*body.input, *body.initializer)}
        local.update(name for inner in body.node for name in inner.output)
        names += [name for inner in body.node for name in reads(inner) if name not in local]
        names += [output.name for output in body.output if output.name not in local]
    return tuple(dict.fromkeys(filter(None, names)))


class Node:
    """`position` orders nodes as in the user's model, and `path` names the containers a node was lifted out of."""

    def __init__(self, proto: onnx.NodeProto, position: tuple[int, ...] = (), path: tuple[str, ...] = ()) -> None:
        self.proto = proto
        self.position = position
        self.path = path
        self.file_index = 0
        self.name: str = proto.name
        self.op_type: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
        self.slots: tuple[str, ...] = tuple(proto.input)
        self.inputs = reads(proto)
        self.outputs: tuple[str, ...] = tuple(filter(None, proto.output))

    def __repr__(self) -> str:
        return f"{quoted(self.name)} ({quoted(self.op_type)[1:-1]})"

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for nodes that compute the same function, whatever their names."""
        attributes = tuple(sorted(attribute.SerializeToString() for attribute in self.proto.attribute))
        slots = tuple(map(bool, self.slots)), tuple(map(bool, self.proto.output))
        return self.domain, self.op_type, self.proto.overload, attributes, slots

    @cached_property
    def bodies(self) -> dict[str, onnx.GraphProto]:
        return {attribute.name: attribute.g for attribute in self.proto.attribute if attribute.HasField("g")}

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(item) for item in self.proto.attribute if item.name == name), default)

    def edited(self, edit: Callable[[onnx.NodeProto], object]) -> Node:
        """A copy with `edit` applied to its proto."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        edit(proto)
        return Node(proto, self.position, self.path)

    def ref(self) -> NodeRef:
        return NodeRef(self.name, self.op_type, list(self.outputs), list(self.path), *origin_of(self.proto))


@dataclass(eq=False)
class Graph:
    """`header` is the model with no nodes or weights: its opsets, local functions, metadata and list of inputs."""

    nodes: list[Node]
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    weights: dict[str, np.ndarray]
    header: onnx.ModelProto
    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        proto: onnx.GraphProto,
        header: onnx.ModelProto,
        weights: dict[str, np.ndarray] | None = None,
        parent: Node | None = None,
    ) -> Graph:
        """Index a graph. Nodes are copied, sorted, and named where they have no name of their own."""
        if weights is None:
            weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.initializer}
        position, path = (parent.position, (*parent.path, parent.name)) if parent else ((), ())
        nodes = [Node(node, path=path) for node in _named(proto.node)]
        for index, node in enumerate(nodes):
            node.file_index = index
        nodes = _sorted(nodes)
        for index, node in enumerate(nodes):
            node.position = (*position, index)
        inputs = [_copy(info) for info in proto.input if info.name not in weights]
        declared = {info.name: _copy(info) for info in (*proto.value_info, *proto.output)}
        return cls(nodes, inputs, [_copy(info) for info in proto.output], weights, header, declared)

    @classmethod
    def of_model(cls, model: onnx.ModelProto, weights: dict[str, np.ndarray] | None = None) -> Graph:
        header = onnx.ModelProto(**_fields(model, (*_ESSENTIALS, *_MODEL_METADATA)))
        # Before IR version 4 every weight had to be listed as an input, and none could be fed.
        defaults = {tensor.name for tensor in model.graph.initializer if model.ir_version >= 4}
        # The other inputs only hold their places, so that one which is frozen later does not pass for a default.
        listed = [info if info.name in defaults else onnx.ValueInfoProto() for info in model.graph.input]
        header.graph.CopyFrom(onnx.GraphProto(input=listed, **_fields(model.graph, _GRAPH_METADATA)))
        return cls.of(model.graph, header, weights)

    @cached_property
    def defaults(self) -> dict[str, onnx.ValueInfoProto]:
        """The weights that the model also lists as inputs, so that ONNX Runtime can be fed another value."""
        infos = (info for info in self.header.graph.input if info.name in self.weights)
        return {info.name: info for info in infos if describes(info, self.weights[info.name])}

    def fed(self, names: Collection[str]) -> Graph:
        """The graph with these of its `defaults` as inputs. Their values move to the header, to be saved with it."""
        header = copy.deepcopy(self.header)
        header.graph.initializer.extend(numpy_helper.from_array(self.weights[name], name) for name in names)
        inputs = [*self.inputs, *(self.defaults[name] for name in names)]
        weights = {name: array for name, array in self.weights.items() if name not in names}
        return replace(self, inputs=inputs, weights=weights, header=header)

    def without_metadata(self) -> Graph:
        header = onnx.ModelProto(**_fields(self.header, _ESSENTIALS))
        header.graph.input.extend(self.defaults.values())
        return replace(self, header=header)

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return dict(found)

    @cached_property
    def output_names(self) -> list[str]:
        return list(dict.fromkeys(info.name for info in self.outputs))

    @cached_property
    def opsets(self) -> dict[str, int]:
        return {"" if item.domain == "ai.onnx" else item.domain: item.version for item in self.header.opset_import}

    @cached_property
    def dynamic(self) -> bool:
        return any(TensorSpec.of(info).dynamic for info in self.inputs)

    @cached_property
    def quantized(self) -> bool:
        return any(proto.op_type.endswith("uantizeLinear") for proto in self.reached(n.proto for n in self.nodes))

    @cached_property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    @cached_property
    def _functions(self) -> dict[tuple[str, str, str], onnx.FunctionProto]:
        return {(item.domain, item.name, item.overload): item for item in self.header.functions}

    def function(self, proto: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((proto.domain, proto.op_type, proto.overload))

    def reached(self, protos: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        """These nodes, and all that they run through bodies and local functions."""
        pending, seen = [protos], set()
        while pending:
            for proto in nested_nodes(pending.pop()):
                yield proto
                function = self.function(proto)
                if function is not None and id(function) not in seen:
                    seen.add(id(function))
                    pending.append(function.node)

    def schema(self, node: Node) -> onnx.defs.OpSchema | None:
        try:
            return onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
        except (KeyError, onnx.defs.SchemaError):
            return None

    def ancestors(self, names: Iterable[str], stop: Callable[[str], bool] = lambda name: False) -> list[Node]:
        """The nodes that compute these tensors, going no further up than the tensors that `stop` accepts."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producer.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += [name for name in node.inputs if not stop(name)]
        return self.ordered(found)

    def descendants(self, nodes: Iterable[Node]) -> list[Node]:
        """These nodes and all that depend on them."""
        found = set(nodes)
        pending = list(found)
        while pending:
            for name in pending.pop().outputs:
                fresh = [node for node in self.consumers.get(name, ()) if node not in found]
                found.update(fresh)
                pending += fresh
        return self.ordered(found)

    def between(self, first: Node, last: Node) -> list[Node]:
        """The nodes on the paths from `first` to `last`."""
        upstream = set(self.ancestors(last.outputs))
        return [node for node in self.descendants([first]) if node in upstream]

    def neighbours(self, nodes: Iterable[Node]) -> list[Node]:
        """These nodes, with their producers and consumers."""
        found = set(nodes)
        for node in list(found):
            found.update(self.producer[name] for name in node.inputs if name in self.producer)
            found.update(user for name in node.outputs for user in self.consumers.get(name, ()))
        return self.ordered(found)

    @cached_property
    def index(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.index.__getitem__)


def describes(info: onnx.ValueInfoProto, array: np.ndarray) -> bool:
    """Whether the array has the declared type and sizes."""
    spec = TensorSpec.of(info)
    declared = array.shape if spec.shape is None else spec.shape
    if spec.dtype is None or spec.dtype != array.dtype or len(declared) != array.ndim:
        return False
    return all(size == own for size, own in zip(declared, array.shape, strict=True) if isinstance(size, int))


def _fields(message: onnx.ModelProto | onnx.GraphProto, names: Collection[str]) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name in names}


def _copy(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    # A child message keeps its whole parent alive, and the parent holds a second copy of the weights.
    return copy.deepcopy(info)


def _named(protos: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    given = {proto.name for proto in protos}
    used: set[str] = set()
    for index, original in enumerate(protos):
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        if not proto.name or proto.name in used:
            proto.name = f"{proto.name or proto.op_type}_{index}"
            while proto.name in given or proto.name in used:
                proto.name += "_"
        used.add(proto.name)
        yield proto


def _sorted(nodes: list[Node]) -> list[Node]:
    """Sort topologically, and otherwise keep the file's order."""
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in node.outputs:
            if producer.setdefault(name, index) != index:
                raise InputError(f"The model is invalid: two nodes write {quoted(name)}. Export it again.")
    waiting = [0] * len(nodes)
    users = defaultdict(list)
    for index, node in enumerate(nodes):
        for source in {producer[name] for name in node.inputs if name in producer}:
            waiting[index] += 1
            users[source].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for user in users[index]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = listing((node.name for node, count in zip(nodes, waiting, strict=True) if count), most=4)
        raise InputError(f"The model is invalid: it has a cycle among {stuck}. Export it again.")
    return order
