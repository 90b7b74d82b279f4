"""A finding names the user's own nodes, and its repro holds them, whatever was repaired before it was found."""

from __future__ import annotations

from collections.abc import Sequence

from ...model.operators import is_quantizing
from ...probe.fault import Fault, merged
from .investigation import Investigation
from .reducer import Reducer


def in_users_nodes(fault: Fault, found_in: Investigation, first: Investigation, known: Sequence[Fault]) -> Fault | None:
    """None for a fault in what a repair wrote, which is no fault of the user's model."""
    graph, repaired = first.recording.graph, found_in.recording.graph
    origins = {node.name: graph.nodes[node.position[0]] for node in repaired.nodes if node not in graph.index}
    faulty = {node for earlier in known if earlier.blame == "backend" for node in earlier.anchors(graph)}
    also = [origins[ref.name].ref() if ref.name in origins and not ref.path else ref for ref in fault.also]
    fault = fault.but(config=fault.config or found_in.bench.config, also=[], message="").also_at(also, [])
    # Runtimes fuse a Q/DQ node with its operator, so a repair of the one gives the other a new form too.
    gone = {name for node in faulty if is_quantizing(node) and node not in repaired.index for name in node.outputs}
    if fault.blame == "backend" and any(not gone.isdisjoint(node.inputs) for node in fault.members):
        return None
    rewritten = {node.position[0] for node in origins.values()}
    if all(node in graph.index or (node.path and node.position[0] not in rewritten) for node in fault.members):
        return fault
    cause = fault.cause and graph.nodes[fault.cause.position[0]]
    if fault.cause not in graph.index and cause in faulty and fault.blame == "backend":
        return None
    nodes = graph.ordered({graph.nodes[node.position[0]] for node in fault.cut.graph.nodes})
    if faulty.isdisjoint(nodes) and fault.blame == "backend":
        bench = first.bench.with_config(fault.config or first.bench.config)
        cutter = bench.cutter(first.recording)
        reducer = Reducer(bench, fault.probe)
        reducer.tries = fault.tries
        if reducer.attempt(cutter.cut(nodes, dynamic=fault.cut.dynamic)):
            for own in found_in.locator.finish(reducer, cutter)[0][:1]:
                return own.but(config=fault.config).also_at(also, [])
    symptom = fault.symptom and graph.nodes[fault.symptom.position[0]]
    companions = fault.companions | {node.position for node in [fault.cause] if node}
    note = "The repro holds some nodes as they were rewritten, since the model's own have another fault."
    return fault.but(cause=cause, symptom=symptom, companions=companions).noting(note)


def unexplained_by(new: Fault, known: Sequence[Fault]) -> list[Fault]:
    """The known faults but for lost range whose repro holds a node that is wrong, and so proved nothing."""
    wrong = {node.position[0] for node in new.members if new.blame == "backend"}
    return [old for old in known if old.blame == "backend" or wrong.isdisjoint(n.position[0] for n in old.members)]


def with_breakdown(faults: list[Fault], first: Investigation, latest: Investigation) -> list[Fault] | None:
    """The faults, once it is known which of them stops the untouched model. None if nothing is new.

    That is one which fails in the same way, or else the wrong node whose repair has got the model past that point.
    """
    failure = first.whole.failure if first.whole else None
    if failure is None or not failure.gave_no_output or any(fault.message for fault in faults):
        return None
    graph = first.recording.graph
    culprit = next((fault for fault in faults if fault.failure.gave_no_output and failure.same(fault.failure)), None)
    if culprit is not None:
        return merged([fault for fault in faults if fault is not culprit], culprit.but(message=failure.message))
    now = latest.whole.failure if latest.whole else None
    if now is not None and failure.same(now) and repr(now.rejected) == repr(failure.rejected):
        return None
    assert first.whole is not None
    named = [failure.rejected] if failure.rejected else first.whole.named(graph.nodes)
    wrong = [fault for fault in faults if fault.blame == "backend" and not fault.failure.gave_no_output]
    for fault in sorted(wrong, key=lambda fault: not fault.misshapes):
        after = graph.descendants(fault.anchors(graph))
        if not named or named[0] in after:
            symptom = next((node for node in named if node is not fault.cause), None)
            stopping = fault.but(
                message=failure.message, symptom=symptom, symptom_kind=failure.kind, shapes=_shapes(fault)
            )
            return merged([other for other in faults if other is not fault], stopping)
    return None


def _shapes(fault: Fault) -> tuple[list[int], list[int]] | None:
    probe = fault.probe
    if probe.comparison is None or fault.failure.kind != "shape":
        return None
    return list(probe.actual[probe.worst_output].shape), list(probe.comparison.expected[probe.worst_output].shape)
