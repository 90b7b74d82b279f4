"""The reference: a graph walked node by node on ONNX Runtime.

Walking, rather than running the model whole, bounds memory, steps over nodes that have no implementation, and lets
a hook change any value on the way, inside bodies too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import numpy_helper

from ..core.clock import Clock
from ..core.errors import SetupError
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.inline import expand_call
from ..model.load import dense
from ..model.operators import CONTROL_FLOW
from ..model.values import Value
from .control_flow import run_control_flow
from .kernels import CannotRun, Kernels, RunFailed

Lookup = Callable[[str], Value]


class Hook:
    """Sees each node's values during a walk, and may replace them."""

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        return inputs

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        return outputs

    def entering(self, node: Node, body: Graph, lookup: Lookup) -> None:
        """A body of `node` is about to run, with these inputs and captured values."""

    def failed(self, node: Node, inputs: list[Value | None], error: Exception) -> list[Value]:
        """Values to go on with, for a node that the reference could not run."""
        raise error


class Reference:
    def __init__(self, device: str, clock: Clock) -> None:
        self.kernels = Kernels("cpu" if device == "auto" else device)
        self.clock = clock
        self._bodies: WeakKeyDictionary[Node, dict[str, Graph]] = WeakKeyDictionary()
        if device in ("auto", "cuda"):
            problem = self.kernels.cuda_problem()
            if problem is None:
                self.kernels.device = "cuda"
            elif device == "cuda":
                raise SetupError(
                    f"The reference cannot run on CUDA: {problem}. Use --reference cpu, or run "
                    "`pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'`."
                )

    @property
    def label(self) -> str:
        return f"ONNX Runtime {self.kernels.version} ({self.kernels.device.upper()})"

    def outputs(self, case: Case, hook: Hook | None = None) -> dict[str, Value]:
        graph = case.graph
        return self.evaluate(graph, graph.nodes, given(case), graph.output_names, hook)

    def evaluate(
        self, graph: Graph, nodes: Sequence[Node], lookup: Lookup, wanted: Sequence[str], hook: Hook | None = None
    ) -> dict[str, Value]:
        names = set(wanted)
        found = {
            name: value
            for _, outputs in self.walk(graph, nodes, lookup, hook)
            for name, value in outputs.items()
            if name in names
        }
        return {name: found[name] if name in found else lookup(name) for name in wanted}

    def walk(
        self, graph: Graph, nodes: Sequence[Node], lookup: Lookup, hook: Hook | None = None
    ) -> Iterator[tuple[Node, dict[str, Value]]]:
        """Run the nodes in order. `lookup` has every value that they read but do not make."""
        hook = hook or Hook()
        uses = Counter(name for node in nodes for name in node.inputs)
        live: dict[str, Value] = {}

        def scope(name: str) -> Value:
            return live[name] if name in live else lookup(name)

        for node in nodes:
            self.clock.check()
            inputs = [scope(name) if name else None for name in node.slots]
            try:
                results = self._run(graph, node, inputs, scope, hook)
            except CannotRun as error:
                results = hook.failed(node, inputs, error)
            outputs = dict(zip(node.outputs, results, strict=True))
            for name in node.inputs:
                uses[name] -= 1
                if not uses[name]:
                    live.pop(name, None)
            live.update((name, value) for name, value in outputs.items() if uses[name])
            yield node, outputs

    def body(self, graph: Graph, node: Node, attribute: str = "") -> Graph:
        """The named body of a control-flow node or, with no name, the expansion of a function call."""
        known = self._bodies.setdefault(node, {})
        if attribute not in known:
            function = graph.function(node.proto)
            if function is not None and not attribute:
                known[attribute] = expand_call(node, function, graph.header)
            else:
                known[attribute] = Graph.of(node.bodies[attribute], graph.header, parent=node)
        return known[attribute]

    def _run(self, graph: Graph, node: Node, inputs: list[Value | None], scope: Lookup, hook: Hook) -> list[Value]:
        def run_body(attribute: str, arguments: Sequence[Value]) -> list[Value]:
            self.clock.check()
            body = self.body(graph, node, attribute)
            bound = dict(zip((info.name for info in body.inputs), arguments, strict=True))
            lookup = _scoped(body, bound, scope)
            hook.entering(node, body, lookup)
            names = [info.name for info in body.outputs]
            values = self.evaluate(body, body.nodes, lookup, names, hook)
            return [values[name] for name in names]

        if graph.function(node.proto) is not None:
            return hook.after(node, inputs, run_body("", ()))
        if node.op_type in CONTROL_FLOW and not node.domain:
            try:
                results = run_control_flow(node, inputs, run_body, graph.opsets[""])
            except (ValueError, IndexError, KeyError) as error:
                raise RunFailed(node, error) from error
            return hook.after(node, inputs, [v for v, name in zip(results, node.proto.output, strict=False) if name])
        if node.op_type == "Constant" and not node.domain:
            return hook.after(node, inputs, [Value.of(_constant(node))])
        return hook.after(node, inputs, self.kernels.run(node, graph, hook.before(node, inputs)))


def given(case: Case) -> Lookup:
    """Looks up a case's feeds and weights."""
    return lambda name: Value.of(case.feeds[name] if name in case.feeds else case.graph.weights[name])


def _scoped(body: Graph, bound: Mapping[str, Value], outer: Lookup) -> Lookup:
    def lookup(name: str) -> Value:
        if name in bound:
            return bound[name]
        return Value.of(body.weights[name]) if name in body.weights else outer(name)

    return lookup


def _constant(node: Node) -> np.ndarray:
    if len(node.proto.attribute) != 1:
        raise RunFailed(node, "a Constant needs exactly one attribute")
    name = node.proto.attribute[0].name
    value = node.attribute(name)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, onnx.SparseTensorProto):
        return dense(value)
    if "string" in name:
        return np.char.decode(np.array(value)).astype(object)
    return np.array(value, np.float32 if "float" in name else np.int64)
