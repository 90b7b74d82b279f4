"""The last resort for any failure: cut the model down until no node can go."""

from __future__ import annotations

from ...core.text import counted, error_text, listing, printable, quoted
from ...model.graph import Node
from ...probe.cutter import Cutter
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...probe.retries import tries_for
from .artefacts import fails_sooner, needs_new_ends
from .inquiry import Inquiry


def bisect(inquiry: Inquiry, cutter: Cutter, probe: Probe, seeds: list[list[Node]], suspects: list[Node]) -> list[Node]:
    """Returns the nodes to take out for another look."""
    faults, removed = inquiry.locator.locate(cutter, probe, seeds, suspects, tries_for(probe.rate))
    inquiry.locator.active = inquiry.unplaced = None
    if not faults:
        inquiry.doubt = _no_node(probe)
    elif probe is inquiry.whole and probe.failure is not None:
        faults[0] = faults[0].but(message=probe.failure.message)
    for fault in faults:
        if _comes_of_cutting(inquiry, fault, cutter):
            names = listing(node.name for node in fault.members)
            inquiry.notices.append(f"Not checked, because they fail only once the model is cut around them: {names}.")
        else:
            inquiry.add(fault.but(hidden=_marking_hides(inquiry, fault)))
    return removed


def _marking_hides(inquiry: Inquiry, fault: Fault) -> bool:
    """The scan passed these nodes, and neither luck nor its lack of an earlier sample is why."""
    cleared = inquiry.scan is not None and inquiry.scan.cleared.issuperset(fault.members)
    return cleared and fault.rate is None and not fault.failure.gave_no_output and not fault.cut.before


def _comes_of_cutting(inquiry: Inquiry, fault: Fault, cutter: Cutter) -> bool:
    model = inquiry.recording.graph
    if not fault.failure.gave_no_output or cutter.graph is model:
        return False
    sooner = fails_sooner(fault.probe.result, inquiry.steps_passed)
    return sooner or needs_new_ends(inquiry.bench, fault, model, cutter.graph)


def _no_node(probe: Probe) -> str:
    assert probe.failure is not None
    if probe.failure.gave_no_output:
        reason = printable(probe.failure.message.splitlines()[0])
        return f"The model's file fails, but no cut of its nodes does, not even all of them: {reason}"
    error = error_text(probe.judgements[probe.worst_output].error)
    return (
        f"The output {quoted(probe.worst_output)} is off by {error}, more than rounding should give, "
        f"but none of the {counted(len(probe.case.graph.nodes), 'node')} is clearly wrong. "
        "Try other inputs, or set the line yourself with --atol and --rtol."
    )
