"""Nodes that the reference cannot vouch for: random ones, and those that it cannot run.

The rest of the model is judged in its place. Of the model's own outputs, only what no draw would give can be ruled out.
"""

from __future__ import annotations

from ...backends.result import Result
from ...compare.drawn import judge_drawn, lacks_spread
from ...core.text import listing, quoted
from ...model import operators
from ...model.graph import Node
from ...model.values import widen
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...reference.recording import Recording
from .inquiry import Inquiry


def set_aside(inquiry: Inquiry, cutter: Cutter, probe: Probe) -> tuple[Cutter, list[Node]]:
    """Take the backend's word for these nodes. Returns them, to be taken out of the cutter's case."""
    recording, adopted = cutter.recording, with_backend_values(inquiry.bench, cutter)
    if adopted is None:
        names = [name for node in recording.unsupported_nodes for name in node.outputs]
        inquiry.doubt = f"The backend gave no values for {listing(names)}, which ONNX Runtime cannot compute."
        return cutter, []
    if doubt := implausible(adopted.recording, probe.result):
        inquiry.doubt = doubt
        _blame_draws(inquiry, adopted)
    for nodes, why in (
        (adopted.recording.unsupported_nodes, "ONNX Runtime cannot run them"),
        (recording.random, "they are random"),
    ):
        if nodes and not inquiry.faults:
            inquiry.notices.append(f"Not checked, because {why}: {listing(node.name for node in nodes)}.")
    return adopted, list(adopted.recording.uncheckable_nodes)


def with_backend_values(bench: Bench, cutter: Cutter) -> Cutter | None:
    """Record the case again, with the backend's results for the nodes that the reference cannot run."""
    case = cutter.recording.case
    names = [name for node in cutter.recording.unsupported_nodes for name in node.outputs]
    if not names:
        return cutter
    marked = cutter.cut(cutter.graph.ancestors(names), names, bench.shares_engines and bool(case.profile))
    result = bench.subject.run(bench.request(marked, "unsupported", runs=1))
    return bench.cutter(bench.record(case, result.outputs)) if result.status == "ran" else None


def implausible(recording: Recording, result: Result) -> str | None:
    """Why the backend's outputs cannot be right, whatever it drew at random."""
    sized_by_chance = _sized_by_chance(recording)
    for outputs, _ in result.variants:
        for name in (name for name in recording.graph.output_names if name in outputs):
            expected, actual = recording.lookup(name).data, widen(outputs[name])
            kind = judge_drawn(expected, actual, same_shape=name not in sized_by_chance).kind
            if kind or lacks_spread(expected, actual):
                how = {"shape": "another shape", "nonfinite": "NaN or infinity"}.get(kind or "", "one value throughout")
                return (
                    f"The output {quoted(name)} has {how} on the backend, and not on ONNX Runtime, but no node that "
                    "can be checked is wrong. Make the random values an input, so that all of them can be."
                )
    return None


def _blame_draws(inquiry: Inquiry, cutter: Cutter) -> None:
    for node in cutter.recording.random:
        if node.op_type in operators.RANDOM:
            probe = inquiry.bench.check(cutter.cut([node]))
            if inquiry.bench.is_wrong(probe):
                inquiry.add(Fault(probe, probe.case, node))


def _sized_by_chance(recording: Recording) -> set[str]:
    """The tensors whose shapes may follow from random values, as the length of generated speech does."""
    graph, drawn, sizing = recording.graph, set[str](), []
    for node in graph.nodes:
        read = [name for name in node.inputs if name in drawn and node.op_type not in operators.READS_SHAPE]
        if read or node in recording.random:
            drawn.update(node.outputs)
        counts = any(recording.outline(name)[0].kind in "iu" for name in read)
        if node.bodies or counts or (read and node.op_type in {*operators.DATA_SHAPED, "Range"}):
            sizing.append(node)
    return {name for node in graph.descendants(sizing) for name in node.outputs} & drawn
