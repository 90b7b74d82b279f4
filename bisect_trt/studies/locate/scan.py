"""Mark every tensor as an output, and give each node its own error and its accumulated error.

Marking prevents fusion, so the scan is only a hint: it can hide a fault, and show one that the model does not have.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...compare.detail import describe
from ...compare.metrics import as_numbers, classify, relative_error
from ...core.results import Blame, Kind, Row
from ...model import operators
from ...model.case import Case
from ...model.graph import Node
from ...model.values import Value, is_packed
from ...probe.bench import Bench
from ...probe.comparison import Comparison, worst
from ...probe.cutter import Cutter
from ...probe.fault import compute_nodes
from ...probe.request import Request
from ...reference.kernels import CannotRun
from ...reference.store import Store
from ...reference.walk import given
from .apart import is_fragile, quickest, run_apart
from .range_blame import range_problem
from .table import set_outline

_UNFUSED = "INetworkDefinition.mark_unfused_tensors_as_debug_tensors"
_VECTORISED = re.compile("(?<!Row )major|vector|wide", re.IGNORECASE)
_MOST_SLICE_NODES = 2000
_MOST_DETAILED_ROWS = 3000
_LARGEST_MARKED_CONSTANT = 2**20


class _Way(NamedTuple):
    """What is marked beside the floats that depend on the inputs' values, and whether `fragile` nodes' ends are."""

    constants: bool = False
    integers: bool = False
    fragile: bool = True


# Each marks less than the one before, since marks are what breaks a build.
_WAYS = (_Way(constants=True, integers=True), _Way(integers=True), _Way(), _Way(fragile=False))


@dataclass(eq=False)
class Suspect:
    """A node whose own error is far beyond rounding. `nodes` adds the unmarked ones that it was checked with."""

    node: Node
    nodes: list[Node]
    kind: Kind
    blame: Blame
    ratio: float

    @property
    def main(self) -> Node:
        """The operator at work, where `node` only dequantises its result."""
        return compute_nodes(self.nodes)[-1]


class Scan:
    """`local` has what each suspect should have given on the backend's own inputs, and `marked` what it gave.

    `marked` also has the model's outputs. `complete` says that no node was left out for a failed build, and
    `had_wrong_inputs` that some could not be checked, because the backend's inputs to them were already too wrong.
    `undecided` nodes passed a comparison that has no power.
    With `constants`, what the builder would fold is marked too.
    """

    def __init__(self, bench: Bench, cutter: Cutter, rows: Mapping[Node, Row], constants: bool = True) -> None:
        self.suspects: list[Suspect] = []
        self.cleared: set[Node] = set()
        self.undecided: set[Node] = set()
        self.complete = True
        self.had_wrong_inputs = False
        self.local = Store(bench.scratch, bench.budget // 32)
        self.marked = Store(bench.scratch, bench.budget // 32)
        self._bench = bench
        self._cutter = cutter
        self._recording = cutter.recording
        self._graph = cutter.graph
        self._outputs = set(self._graph.output_names)
        self._rows = rows
        self._tainted: set[str] = set()
        self._ways = _WAYS[not constants :]
        self._dynamic = bench.shares_engines and bool(cutter.recording.case.profile)

    @property
    def checked_all(self) -> bool:
        return self.complete and not self.had_wrong_inputs and not self.undecided

    def run(self, pointless: Callable[[], bool] = lambda: False) -> None:
        for nodes in self._slices():
            ways = {self._marks(nodes, way): way for way in self._ways}
            for marked, way in ways.items():
                if pointless():
                    self.complete = False
                    return
                if self._scan(nodes, marked):
                    break
                self._ways = _WAYS[_WAYS.index(way) + 1 :] or (way,)
            else:
                marked = ()
            wanted = set(self._marks(nodes, _Way(integers=True))) - set(marked)
            self._scan_apart([node for node in nodes if not wanted.isdisjoint(node.outputs)])
        for node, row in self._rows.items():
            if (
                row.status == "unchecked"
                and node in self._graph.index
                and self._recording.static.issuperset(node.outputs)
            ):
                row.status = "folded"

    def run_unfused(self) -> None:
        """Scan again through debug tensors, which leave the fusions as they are, where TensorRT has them.

        They come under the engine's own names and in its layouts, so only some can be compared.
        """
        bench, case = self._bench, self._recording.case
        if _UNFUSED not in bench.runtime.members:
            return
        result = bench.subject.run(Request.of(case, bench.config, runs=1, inspect=True, unfused=True))
        made = [tensor for layer in result.layers if isinstance(layer, dict) for tensor in layer.get("Outputs", ())]
        linear = {tensor["Name"] for tensor in made if not _VECTORISED.search(tensor.get("Format/Datatype", "major"))}
        names = {name for name in result.outputs if name in self._graph.producer and name in linear | self._outputs}
        seen = {
            name: array for name in names if (array := result.outputs[name]).shape == self._recording.outline(name)[1]
        }
        for node in self._graph.nodes if seen.keys() - self._outputs else ():
            if actual := {name: self._typed(name, seen[name]) for name in node.outputs if name in seen}:
                self._check(node, actual, case, seen)

    def _slices(self) -> Iterator[list[Node]]:
        nodes: list[Node] = []
        size = 0
        for node in self._graph.ancestors(self._graph.output_names):
            if node.op_type == "Constant" or node in self._recording.uncheckable_nodes:
                continue
            outlines = [self._recording.outline(name) for name in node.outputs]
            added = sum(math.prod(shape or ()) * dtype.itemsize for dtype, shape in outlines)
            if nodes and (size + added > self._bench.budget // 4 or len(nodes) == _MOST_SLICE_NODES):
                yield nodes
                nodes, size = [], 0
            nodes.append(node)
            size += added
        if nodes:
            yield nodes

    def _marks(self, nodes: list[Node], way: _Way) -> tuple[str, ...]:
        fragile = [] if way.fragile else [node for node in nodes if is_fragile(node, self._bench)]
        spared = {name for node in fragile for name in (*node.inputs, *node.outputs)}

        def wanted(node: Node, name: str) -> bool:
            dtype, shape = self._recording.outline(name)
            if shape is None or is_packed(dtype):
                return False
            if name in self._outputs:
                return True
            # A Q/DQ pair is fused into the operator after it, and shape arithmetic is done by the builder.
            if name not in self._graph.consumers or operators.is_quantizing(node) or 0 in shape or name in spared:
                return False
            if name in self._recording.static:
                return way.constants and dtype.kind not in "iu" and math.prod(shape) <= _LARGEST_MARKED_CONSTANT
            return way.integers or dtype.kind not in "iub"

        return tuple(name for node in nodes for name in node.outputs if wanted(node, name))

    def _scan_apart(self, nodes: list[Node]) -> None:
        """Check each node on its own recorded inputs, which shows no accumulated error."""
        cuts = {node: self._cutter.cut([node], node.outputs) for node in nodes}
        unchecked = set(nodes)
        for node, probe in run_apart(self._bench, cuts):
            if probe.result.status == "ran":
                unchecked.remove(node)
                results = probe.result.outputs
                actual = {name: self._typed(name, results[name]) for name in node.outputs if name in results}
                self._check(node, actual, probe.case, results, accumulates=False)
        self.complete &= not unchecked

    def _scan(self, nodes: list[Node], marked: Sequence[str]) -> bool:
        if not marked:
            return True
        bench, wanted = self._bench, set(marked)
        inside = {name for node in nodes for name in node.outputs}
        case = self._cutter.cut(self._graph.ancestors(marked, lambda name: name not in inside), marked, self._dynamic)
        for name in case.feeds:
            # Errors carry on from slice to slice, unless they would leave nothing to check.
            if name in self.marked and _usable(self.marked[name].data, case.feeds[name]):
                case.feeds[name] = self.marked[name].narrow()
        result = bench.subject.run(
            bench.request(case, f"scan of {marked[0]}", config=quickest(bench), runs=1, cached=True)
        )
        if result.status != "ran":
            # The cut may fail for its dynamic shapes alone, which only save builds.
            dynamic, self._dynamic = self._dynamic, False
            return dynamic and self._scan(nodes, marked)
        members = set(nodes)
        for node in nodes:
            names = [name for name in node.outputs if name in wanted and name in result.outputs]
            if names:
                actual = {name: self._typed(name, result.outputs[name]) for name in names}
                self._check(node, actual, case, result.outputs)
                for name in names:
                    leaves = name in self._outputs or not members.issuperset(self._graph.consumers.get(name, ()))
                    if leaves and name not in self.marked:
                        self.marked.put(name, actual[name])
            elif self._tainted.intersection(node.inputs):
                self._tainted.update(node.outputs)
        return True

    def _typed(self, name: str, array: np.ndarray) -> Value:
        return Value.of(array.astype(self._recording.values.dtypes[name], copy=False))

    def _check(
        self,
        node: Node,
        actual: dict[str, Value],
        case: Case,
        results: Mapping[str, np.ndarray],
        accumulates: bool = True,
    ) -> None:
        recording = self._recording

        def known(name: str) -> bool:
            return name in results or name in recording.static or name not in case.graph.producer

        group = self._graph.ancestors(actual, known)
        made = {name for member in group for name in member.outputs}
        inputs: dict[str, Value] = {}
        for name in {name for member in group for name in member.inputs} - made:
            source = given(case) if name in case.feeds else recording.lookup
            inputs[name] = self._typed(name, results[name]) if name in results else source(name)
        arrays = {name: value.data for name, value in actual.items()}
        suspect, local = None, None
        if all(name not in results or _usable(v.data, recording.lookup(name).data) for name, v in inputs.items()):
            # The backend's inputs to this node may already be too wrong to compute with.
            with contextlib.suppress(CannotRun):
                suspect, local = self._judge(node, group, inputs, actual)
        del inputs  # They may be large, and the row needs two more tensors.
        self.had_wrong_inputs |= local is None
        if suspect is None and local is not None and node not in self.undecided:
            self.cleared.update(group)
        self._fill_row(node, group, arrays, suspect, local)
        if not accumulates and node in self._rows:
            self._rows[node].accumulated = None

    def _judge(
        self, node: Node, group: list[Node], inputs: dict[str, Value], actual: dict[str, Value]
    ) -> tuple[Suspect | None, float]:
        comparison = Comparison(self._bench.judge, self._graph, group, inputs.__getitem__, list(actual))
        arrays = {name: value.data for name, value in actual.items()}
        judgements = comparison.rate(arrays)
        local = max(judgement.error for judgement in judgements.values())
        ratio = worst(judgements)
        if ratio <= 1:
            if any(judgement.powerless for judgement in judgements.values()):
                self.undecided.add(node)
            return None, local
        kind = max(judgements.values(), key=lambda judgement: judgement.ratio).kind or "mismatch"
        problem = range_problem(comparison, arrays) if self._bench.may_lose_range(comparison) else None
        suspect = Suspect(node, group, kind, problem[0] if problem else "backend", ratio)
        self.suspects.append(suspect)
        for name, value in actual.items():
            self.marked.put(name, value)
            self.local.put(name, Value.of(comparison.expected[name]))
        return suspect, local

    def _fill_row(
        self, node: Node, group: list[Node], actual: dict[str, np.ndarray], suspect: Suspect | None, local: float | None
    ) -> None:
        expected = {name: self._recording.lookup(name).data for name in actual}
        errors = {name: relative_error(expected[name], array) for name, array in actual.items()}
        name = max(errors, key=errors.__getitem__)
        inherited = bool(self._tainted.intersection(node.inputs)) and errors[name] > max(3 * (local or 0), 1e-5)
        if suspect or inherited:
            self._tainted.update(node.outputs)
        row = self._rows.get(node)
        if row is None:
            return
        set_outline(row, self._recording, name)
        row.local, row.accumulated = local, errors[name]
        if suspect:
            row.status, row.kind = "suspect" if suspect.blame == "backend" else suspect.blame, suspect.kind
        elif inherited or local is None:
            row.status, row.kind = "inherited", classify(expected[name], actual[name])
        else:
            row.status = "unchecked" if node in self.undecided else "ok"
        for member in group:
            if member is not node and member in self._rows and row.status == "ok":
                self._rows[member].status = "ok"
        array = actual[name]
        if array.size and array.dtype != object:
            row.zeros = 1 - np.count_nonzero(array) / array.size
            row.nonfinite = 1 - np.count_nonzero(np.isfinite(array)) / array.size
        in_full = suspect is not None or len(self._rows) <= _MOST_DETAILED_ROWS
        row.detail = describe(name, expected[name], array, in_full)


def _usable(actual: np.ndarray, recorded: np.ndarray) -> bool:
    """Whether a backend's tensor has the right shape, and no NaN or infinity of its own."""
    if actual.shape != recorded.shape:
        return False
    if actual.dtype.kind != "f" or np.isfinite(actual).all():
        return True
    # An infinity in place of a huge value is still a usable mask.
    wanted = as_numbers(recorded)
    return bool((np.isfinite(as_numbers(actual)) | ~np.isfinite(wanted) | (wanted < -6e4)).all())
