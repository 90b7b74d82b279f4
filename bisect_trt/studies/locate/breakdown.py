"""A model that gives no output at all: it is refused, does not build, crashes or hangs."""

from __future__ import annotations

from ...core.text import printable
from ...model.graph import Node
from ...probe.cutter import Cutter
from ...probe.failure import Failure
from ...probe.outcome import Probe
from .bisection import bisect
from .inquiry import Inquiry


def locate_breakdown(inquiry: Inquiry, cutter: Cutter, probe: Probe) -> list[Node]:
    """Rule out the backend itself, ask the screen, and then bisect. Returns the nodes to take out for another look."""
    bench, failure = inquiry.bench, probe.failure
    assert failure is not None
    screens = inquiry.runs and probe is inquiry.whole
    untried = probe is inquiry.whole and not inquiry.follows
    if untried and (problem := bench.fails_on_trivial_model(probe.case, failure)) is not None:
        inquiry.doubt = (
            f"The backend fails in the same way on a model of one Relu or Identity, so no node is to blame: "
            f"{printable(problem.splitlines()[0])} Run `bisect-trt doctor`, and check the model's opset."
        )
        return []
    if screens and _take_screened(inquiry, failure):
        return []
    bench.progress(f"Locating the {failure.kind.replace('_', ' ')}")
    if screens and not (failure.rejected or probe.named(cutter.graph.nodes) or _seeds(inquiry, failure)):
        inquiry.screen.run(products=True)
    return bisect(inquiry, cutter, probe, _seeds(inquiry, failure) if screens else [], [])


def _seeds(inquiry: Inquiry, failure: Failure) -> list[list[Node]]:
    """The nodes that broke the screen as the model breaks."""
    alike = [node for node, other in inquiry.screen.broken.items() if failure.same(other)]
    return [[node] for node in alike if node in inquiry.recording.graph.index]


def _take_screened(inquiry: Inquiry, failure: Failure) -> bool:
    """Take the screen's faults for those of a model that breaks down. Say whether they may be why it does.

    A node that gives a wrong shape breaks its readers, and what they then say is only a symptom. Whether it was
    one shows once the node is repaired.
    """
    screen, static = inquiry.screen, inquiry.recording.static
    screen.run()
    refusals = list(screen.refusals(failure))
    own = next((fault for fault in refusals if failure.same(fault.failure)), None)
    for fault in (*refusals, *screen.wrong):
        inquiry.add(fault.but(message=failure.message) if fault is own else fault)
    shaping = any(fault.misshapes or static.issuperset(fault.probe.wrong) for fault in screen.wrong)
    return own is not None or (shaping and not _seeds(inquiry, failure))
