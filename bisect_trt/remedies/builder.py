"""Write the replacement of a node with onnx-graphsurgeon.

Graphsurgeon sees one node at a time, and no weights: importing a whole model is slow, drops its metadata and
corrupts int4.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from ..model.graph import Graph, Node, nested_nodes
from ..model.operators import CONTROL_FLOW
from ..model.values import element_type
from ..probe.fault import Fault
from .bodies import in_bodies, scope_of
from .inference import NotRecorded
from .rewrite import Rewrite, Tensors, replaced

# It returns the tensors that take the place of the node's outputs, or None if the node does not match.
Replace = Callable[[gs.Node, "Builder"], gs.Variable | Sequence[gs.Variable] | None]


def node_rewrite(operators: str, description: str, **when: Any) -> Callable[[Replace], Rewrite]:
    """It reaches the nodes of these operators inside the bodies of the nodes that it is given, too."""
    wanted = set(operators.split())

    def decorate(replace: Replace) -> Rewrite:
        def apply(graph: Graph, nodes: list[Node], tensors: Tensors, scope: str = "") -> Graph | None:
            builder, changed = Builder(graph, tensors, scope), {}
            for node in nodes:
                if node.op_type in wanted and not node.domain:
                    changed[node] = builder.replacement(node, replace)
                elif any(proto.op_type in wanted for proto in nested_nodes([node.proto])):
                    container = in_bodies(node, graph, tensors, inside)
                    changed[node] = [container] if container else None
            return replaced(graph, {node: new for node, new in changed.items() if new}, builder.weights)

        def inside(body: Graph, tensors: Tensors) -> Graph | None:
            nodes = [node for node in body.nodes if node.bodies or _has_ranks(node, tensors)]
            with contextlib.suppress(NotRecorded):
                return apply(body, nodes, tensors, scope_of(nodes[0])) if nodes else None
            return None

        plain = Rewrite(description, apply, **when)
        return dataclasses.replace(plain, suits=lambda fault: plain.suits(fault) and _may_help(wanted, plain, fault))

    return decorate


def _may_help(operators: set[str], rewrite: Rewrite, fault: Fault) -> bool:
    """A container holds many operators besides the one that is blamed, and each rewrite of those costs a build."""
    cause = fault.cause
    if cause is None or not (cause.path or cause.bodies) or rewrite.reach != "operator":
        return True
    return not operators.isdisjoint({cause.op_type, *CONTROL_FLOW})


def _has_ranks(node: Node, tensors: Tensors) -> bool:
    names = (*node.inputs, *node.outputs)
    return all(tensors.dtype(name) is not None and tensors.shape(name) is not None for name in names)


class Builder:
    """`b.Add(x, 1)` adds a node and returns its output. A number takes the type that the operator wants there.

    A keyword is an attribute or an input, as the model's opset has it, so `b.Squeeze(x, axes=[0])` suits any opset.
    """

    def __init__(self, graph: Graph, tensors: Tensors, scope: str = "") -> None:
        """`scope` starts each new name, which keeps the names in a body apart from those around it."""
        self._scope = scope
        self.graph = graph
        self.tensors = tensors
        self.opset = graph.opsets.get("", 17)
        self._nodes: list[gs.Node] = []
        self._weights: dict[str, np.ndarray] = {}
        self._taken = {*graph.producer, *graph.consumers, *(node.name for node in graph.nodes)}
        self._numbers = itertools.count()
        self._prefix = ""

    def replace(self, nodes: Sequence[Node], replace: Replace) -> Graph | None:
        replacements = {node: new for node in nodes if (new := self.replacement(node, replace)) is not None}
        return replaced(self.graph, replacements, self.weights)

    def replacement(self, node: Node, replace: Replace) -> list[Node] | None:
        """The nodes that take this one's place. The constants that they read are in `weights`."""
        self._nodes, self._prefix = [], self._scope + node.name
        known = {name: self.tensor(name) for name in (*node.inputs, *node.outputs)}
        imported = OnnxImporter.import_node(node.proto, {}, known, self.opset, None)
        results = replace(imported, self)
        if results is None:
            return None
        results = [results] if isinstance(results, gs.Tensor) else results
        for old, new in zip(imported.outputs, results, strict=False):
            if old.name:
                fresh = any(new is output for item in self._nodes for output in item.outputs)
                (new if fresh and new.name not in node.outputs else self.Identity(new)).name = old.name
        # A node of the same operator keeps the name, by which the user's precision flags may know it.
        next((new for new in self._nodes if new.op == node.op_type), self._nodes[-1]).name = node.name
        return [Node(OnnxExporter.export_node(new), node.position, node.path) for new in self._nodes]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return self._weights

    def tensor(self, name: str) -> gs.Variable:
        return gs.Variable(name, self.tensors.dtype(name), self.tensors.shape(name))

    def inputs(self, node: gs.Node, count: int) -> list[Any]:
        """The node's first inputs, with None for each that is left out."""
        return [*(tensor if tensor.name else None for tensor in node.inputs), *[None] * count][:count]

    def value(self, tensor: gs.Variable | None) -> np.ndarray | None:
        """The value of one of the model's own tensors, if it is a constant."""
        return None if tensor is None else self.tensors.constant(tensor.name)

    def constant(self, value: Any, dtype: Any = None) -> gs.Variable:
        array, name = np.asarray(value, dtype), self._name("constant")
        self._weights[name] = array
        return gs.Variable(name, array.dtype, array.shape)

    def variable(self, dtype: np.dtype | None, shape: tuple[int | None, ...] | None = None) -> gs.Variable:
        return gs.Variable(self._name("tensor"), dtype, shape)

    def keep(self, node: gs.Node) -> list[gs.Variable]:
        """Add the node itself, with any edits, and return its new outputs."""
        outputs = [self.variable(old.dtype, old.shape) if old.name else old for old in node.outputs]
        self._nodes.append(gs.Node(node.op, node.name, node.attrs, list(node.inputs), outputs, node.domain))
        return outputs

    @contextlib.contextmanager
    def inside(self, body: list[gs.Node]) -> Iterator[None]:
        outer, self._nodes = self._nodes, body
        yield
        self._nodes = outer

    def cast(self, tensor: gs.Variable, dtype: Any) -> gs.Variable:
        # To numpy, None equals float64.
        if tensor.dtype is not None and tensor.dtype == dtype:
            return tensor
        result = self.Cast(tensor, to=element_type(np.dtype(dtype)))
        result.dtype = np.dtype(dtype)
        return result

    def size(self, tensor: gs.Variable, axis: int | list[int]) -> gs.Variable:
        return self.Gather(self.Shape(tensor), axis if np.min(axis) >= 0 else np.mod(axis, len(tensor.shape)))

    def loop(self, count: gs.Variable, state: list[gs.Variable], step: Callable[..., list[gs.Variable]]) -> Any:
        """`step(index, *state)` gives the next state, and then any tensors to stack. Returns the last of both."""
        index, going = self.variable(np.dtype(np.int64), ()), self.variable(np.dtype(bool), ())
        before, nodes = [self.variable(tensor.dtype) for tensor in state], list[gs.Node]()
        with self.inside(nodes):
            results = [self.Identity(tensor) for tensor in (going, *step(index, *before))]
        body = gs.Graph(nodes, [index, going, *before], results, name=self._name("body"))
        outputs = self.add("Loop", count, np.array(True), *state, outputs=len(results) - 1, body=body)
        for output, result in zip(outputs, results[1:], strict=True):
            output.dtype = result.dtype
        return outputs

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return partial(self.add, op_type)

    def add(self, op_type: str, *inputs: Any, outputs: int | None = None, **keywords: Any) -> Any:
        """Returns the one output or, given a number of `outputs`, a list."""
        schema = onnx.defs.get_schema(op_type, self.opset)
        slots = [*inputs, *(keywords.pop(formal.name, None) for formal in schema.inputs[len(inputs) :])]
        while slots[-1] is None:
            slots.pop()
        kinds = [schema.inputs[min(slot, len(schema.inputs) - 1)].type_str for slot in range(len(slots))]
        types = {kind: item.dtype for kind, item in zip(kinds, slots, strict=True) if isinstance(item, gs.Tensor)}
        for slot, item in enumerate(slots):
            if not isinstance(item, gs.Tensor):
                slots[slot] = gs.Variable.empty() if item is None else self.constant(item, types.get(kinds[slot]))
        results = []
        for slot in range(outputs or 1):
            formal = schema.outputs[min(slot, len(schema.outputs) - 1)]
            only = {"tensor(bool)": np.dtype(bool), "tensor(int64)": np.dtype(np.int64)}.get("".join(formal.types))
            results.append(gs.Variable(self._name(op_type), types.get(formal.type_str, only)))
        self._nodes.append(gs.Node(op_type, results[0].name, keywords, slots, results))
        return results if outputs else results[0]

    def _name(self, kind: str) -> str:
        names = (f"{self._prefix}/{kind}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)
