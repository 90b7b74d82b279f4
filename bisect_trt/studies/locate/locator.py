"""Take one failure from a whole case down to the nodes that cause it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...core.results import NodeRef
from ...model.graph import Node
from ...model.operators import ACTIVATIONS
from ...model.values import FLOAT32
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault, compute_nodes
from ...probe.outcome import Probe
from ..explain import misreading
from .effects import Effects
from .flaky import reduce_steadily
from .passes.bodies import culprit_in_loop, lifted_cases, trim_bodies
from .passes.nodes import bypass_nodes, cut_down
from .passes.shrink import shrink_tensors
from .range_blame import range_problem
from .reducer import Reducer
from .repeats import fingerprint, occurrences
from .writers import wrong_writer

_SHRINKING_TRIES = 2
# Any that these limits skip are found when the rest of the model is checked.
_MOST_REPEAT_PROBES = 64
_MOST_REPEAT_MISSES = 2
_MOST_NAMED = 4
_MOST_MISREAD = 8

Misshape = tuple[Node, tuple[list[int], list[int]]]


class Locator:
    """`active` is the reduction under way, which is all there is to report if time runs out."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.active: Reducer | None = None

    def locate(
        self,
        cutter: Cutter,
        probe: Probe,
        seeds: Iterable[list[Node]] = (),
        suspects: Iterable[Node] = (),
        tries: int = 1,
    ) -> tuple[list[Fault], list[Node]]:
        """The faults behind a failing probe, and the nodes to take out in order to look for more.

        `seeds` are small groups to try before bisecting. No fault comes back if the failure is too faint to blame.
        """
        self.active = reducer = Reducer(self.bench, probe, self._relevance(cutter, probe))
        reducer.tries = tries
        if reducer.target.gave_no_output:
            seeds = [*seeds, *_hints(cutter, probe)]
        if not self._start(reducer, cutter, seeds) and reducer.dynamic:
            reducer.attempt(cutter.cut(cutter.graph.nodes))
        faults, removed = self.finish(reducer, cutter, suspects)
        return [_match_symptom(fault, cutter, probe) for fault in faults], removed

    def finish(self, reducer: Reducer, cutter: Cutter, suspects: Iterable[Node] = ()) -> tuple[list[Fault], list[Node]]:
        """Reduce from the reducer's best case, which is the cutter's whole case or a cut of it."""
        self.active = reducer
        self.bench.progress("Reducing")
        finished, rate = reduce_steadily(reducer, cutter)
        if reducer.best.case.before:
            reducer.attempt(reducer.best.case.after())
        best = reducer.best
        if best.case.file is not None or not reducer.matches(best):
            return [], []
        group = best.case.graph.nodes
        fault = Fault(best, best.case, None, rate=rate if rate < 1 else None, tries=reducer.tries)
        if not finished:
            note = (
                "No small group of nodes fails. It may take a graph of this size, or a long chain of nodes, "
                "such as one that computes a shape from the data."
            )
            return [fault.noting(note)], []
        fault = self._name_cause(fault, cutter, set(suspects))
        if not cutter.recording.guessed.isdisjoint(best.case.feeds):
            fault = fault.noting("The repro's inputs are made up, since ONNX Runtime cannot run a node before them.")
        assert fault.cause is not None
        anchor = fault.cause
        fault = fault.but(companions=frozenset(node.position for node in cutter.cut([anchor]).graph.nodes))
        inner = self._descend(reducer) if fault.blame == "backend" else []
        if inner:
            depth = len(anchor.position)
            anchor = next((node for node in group if node.position == inner[0].position[:depth]), anchor)
        places = [] if suspects and len(compute_nodes(group)) == 1 else list(self._repeats(reducer, cutter, anchor))
        groups = [list(place.values()) for place in places]
        faults = [
            found.also_at([_moved(found, anchor, place[anchor]) for place in places], groups)
            for found in inner or [fault]
        ]
        self.active = None
        return faults, [anchor, *(place[anchor] for place in places)]

    def shrunk(self, fault: Fault) -> Fault:
        """The fault with a smaller repro, in which it still has the same cause."""
        kind = fault.failure.kind
        keep = {node.position for node in fault.probe.case.graph.nodes} & {
            node.position for node in (fault.cause, fault.symptom) if node
        }
        cure = self._other_type_that_builds(fault)

        def admits(probe: Probe) -> bool:
            kept = keep <= {node.position for node in probe.case.graph.nodes}
            if not kept or probe.failure is None or probe.failure.kind != kind:
                return False
            # It has to stay plain to see, and must not turn from the backend's fault into the model's, or back.
            faint = probe.ratio < min(reducer.best.ratio, 10)
            if not probe.failure.gave_no_output and (faint or self.blame(probe)[0] != fault.blame):
                return False
            return cure is None or cure.check(probe.case, fault.failure).failure is None

        reducer = Reducer(self.bench, fault.probe, admits)
        reducer.tries = min(fault.tries, _SHRINKING_TRIES)
        if fault.blame == "backend":
            trim_bodies(reducer)
            bypass_nodes(reducer, keep)
        shrink_tensors(reducer)
        if (
            fault.blame == "backend"
            and reducer.best.case is not fault.cut
            and len(compute_nodes(reducer.best.case.graph.nodes)) > len(keep)
        ):
            cut_down(reducer, self.bench.cutter(self.bench.record(reducer.best.case)))
        inner = fault.cause and culprit_in_loop(self.bench, fault.cause, fault.cut, reducer.best.case)
        fault = fault.but(probe=reducer.best, minimal=True, builds_in_other_type=cure is not None, inner=inner)
        if cure is None:
            return fault
        return fault.noting(f"The same nodes build {'with' if cure.config.fp16 else 'without'} --fp16.")

    def _other_type_that_builds(self, fault: Fault) -> Bench | None:
        """A kernel may exist in one type only. A smaller repro can then fail in both, for its size alone."""
        bench, arrays = self.bench, fault.cut.feeds.values()
        floats = any(array.dtype == FLOAT32 for array in arrays)
        if fault.failure.kind != "build_error" or not floats or not bench.runtime.is_tensorrt or bench.config.bf16:
            return None
        other = bench.with_config(dataclasses.replace(bench.config, fp16=not bench.config.fp16))
        return other if other.check(fault.cut, fault.failure).passed else None

    def _start(self, reducer: Reducer, cutter: Cutter, seeds: Iterable[list[Node]]) -> bool:
        return any(
            reducer.attempt(cutter.cut(seed, dynamic=dynamic))
            for seed in seeds
            for dynamic in (False, True)[: 1 + cutter.has_dynamic_shapes]
        )

    def _relevance(self, cutter: Cutter, whole: Probe) -> Callable[[Probe], bool]:
        """A cut can differ where the model does not care, as in a mask that overflows. Such a cut is no lead."""
        if whole.comparison is None:
            return lambda probe: True
        effects = Effects(cutter.recording, whole.comparison)

        def admits(probe: Probe) -> bool:
            hypothesis = effects.of_cut(probe.wrong)
            if self.blame(probe)[0] != "backend":
                return effects.explains(hypothesis, whole.actual)
            return effects.matters(hypothesis)

        return admits

    def blame(self, probe: Probe) -> tuple[str, Node | None]:
        comparison = probe.comparison
        low = comparison is not None and self.bench.may_lose_range(comparison)
        return (comparison and low and range_problem(comparison, probe.actual)) or ("backend", None)

    def _name_cause(self, fault: Fault, cutter: Cutter, suspects: set[Node]) -> Fault:
        probe, members = fault.probe, fault.members
        if fault.failure.gave_no_output:
            fault = fault.but(cause=fault.failure.rejected or _last_kernel(probe.named(members) or members))
            return self._trace_wrong_shape(fault, cutter) if len(members) > 1 else fault
        blame, offender = self.blame(probe)
        last = probe.case.graph.ancestors([probe.worst_output])
        # In a group, the node that triggers the fault is the one that the backend can be shown to misread.
        group = members if len(members) > 1 and blame == "backend" else []
        misread = [node for node in group[:_MOST_MISREAD] if misreading(node, probe, self.bench.judge)]
        pointed = misread or [node for node in members if node in suspects]
        chosen = pointed[0] if pointed else _last_kernel(compute_nodes(last) or members)
        cause = offender if offender in members else wrong_writer(self.bench, cutter, probe, chosen) or chosen
        symptom = last[-1] if blame != "backend" and last and last[-1] is not cause else None
        return fault.but(blame=blame, cause=cause, symptom=symptom)

    def _trace_wrong_shape(self, fault: Fault, cutter: Cutter) -> Fault:
        # A parser knows no sizes in a dynamic graph, but does in the same nodes with static shapes.
        parsed = fault.failure.kind == "parse_error"
        static = fault.probe if parsed else self.bench.check(cutter.cut(fault.members), fault.failure)
        source = _misshaped(cutter, static.result.shapes, fault.members) or self._misshaped_when_run(cutter, fault)
        if source is None:
            return fault
        symptom = (static.failure and static.failure.rejected) or fault.cause
        return fault.but(cause=source[0], shapes=source[1], symptom=None if symptom is source[0] else symptom)

    def _misshaped_when_run(self, cutter: Cutter, fault: Fault) -> Misshape | None:
        """Run the nodes before the one at which a run fails: all marked, and then unmarked, in case that hides it."""
        assert fault.cause is not None
        upstream = fault.cut.graph.ancestors(fault.cause.inputs)
        every = [name for node in compute_nodes(upstream) for name in node.outputs]
        for marked in (every, None) if upstream and fault.failure.needs_run else ():
            outputs = self.bench.check(cutter.cut(upstream, marked, fault.cut.dynamic), fault.failure).result.outputs
            found = _misshaped(cutter, {name: list(outputs[name].shape) for name in outputs}, upstream)
            if found is not None:
                return found
        return None

    def _descend(self, reducer: Reducer) -> list[Fault]:
        """The faults inside a body or function of the best case, if it still fails when lifted out."""
        faults: list[Fault] = []
        for case in lifted_cases(self.bench, reducer.best.case):
            self.bench.progress("Looking inside a body")
            probe = reducer.failing(case, lifted=True)
            while probe is not None:
                cutter = self.bench.cutter(self.bench.record(probe.case))
                found, removed = self.locate(cutter, probe, tries=reducer.tries)
                faults += found
                rest = cutter.without(removed) if removed else None
                probe = self.bench.check(rest, reducer.target) if rest else None
                probe = probe if probe and probe.failure else None
            self.active = reducer
            if faults:
                break
        return faults

    def _repeats(self, reducer: Reducer, cutter: Cutter, anchor: Node) -> Iterator[dict[Node, Node]]:
        """The other places with the same nodes that fail too. A failure to build needs one probe per shape."""
        best = reducer.best.case
        known = {fingerprint(best): True}
        probes = misses = 0
        for place in occurrences(cutter.graph, best.graph.nodes, anchor):
            case = cutter.cut(place.values(), dynamic=reducer.dynamic)
            key = fingerprint(case)
            if key not in known or reducer.target.kind not in ("parse_error", "build_error"):
                probes += 1
                if probes > _MOST_REPEAT_PROBES or misses == _MOST_REPEAT_MISSES:
                    return
                self.bench.progress("Checking like nodes")
                probe = reducer.failing(case)
                known[key] = probe is not None and reducer.admits(probe)
                misses = 0 if known[key] else misses + 1
            if known[key]:
                yield place


def _last_kernel(nodes: list[Node]) -> Node:
    """The last node, not counting activations. They only select a fused kernel of the operator before them."""
    return ([node for node in nodes if node.op_type not in ACTIVATIONS] or nodes)[-1]


def _match_symptom(fault: Fault, cutter: Cutter, whole: Probe) -> Fault:
    """A fault that reads the wrong memory can give zeros in a cut and other values in the model. The model counts."""
    probe = fault.probe
    if whole.comparison is None or whole.failure is None or fault.kind not in ("zero", "nonfinite"):
        return fault
    if fault.kind == whole.failure.kind or not all(name in cutter.graph.producer for name in probe.judgements):
        return fault
    effects = Effects(cutter.recording, whole.comparison)
    if effects.explains(effects.of_cut(probe.wrong), whole.actual, share=1):
        return fault
    note = "In the whole model, the same nodes give other wrong values than in the repro."
    return fault.but(symptom_kind="mismatch").noting(note)


def _moved(fault: Fault, anchor: Node, place: Node) -> NodeRef:
    """Where the fault's cause lies in another place."""
    if fault.cause is None or fault.cause is anchor:
        return place.ref()
    path = [*place.path, place.name, *fault.cause.path[len(anchor.path) + 1 :]]
    return dataclasses.replace(fault.cause.ref(), path=path, outputs=[])


def _hints(cutter: Cutter, probe: Probe) -> Iterator[list[Node]]:
    """Small groups that the backend's own error points at, which usually spare a bisection."""
    assert probe.failure is not None
    graph, rejected = cutter.graph, probe.failure.rejected
    for node in [rejected] if rejected else probe.named(graph.nodes)[:_MOST_NAMED]:
        source = _misshaped(cutter, probe.result.shapes, graph.ancestors(node.inputs))
        yield [node]
        if source is not None:
            yield graph.between(source[0], node)
        yield graph.neighbours([node])


def _misshaped(cutter: Cutter, shapes: Mapping[str, list[int]], nodes: list[Node]) -> Misshape | None:
    """The first node whose shape on the backend is not the reference's, with the two shapes."""
    recording = cutter.recording
    for node in nodes:
        for name in node.outputs:
            got, wanted = shapes.get(name), recording.values.shapes.get(name)
            if got is None or wanted is None or name in recording.guessed:
                continue
            if len(got) != len(wanted) or any(size not in (-1, right) for size, right in zip(got, wanted, strict=True)):
                return node, (got, list(wanted))
    return None
