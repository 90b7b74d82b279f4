"""Reduce a case whose fault may come and go, and find out whether it does."""

from __future__ import annotations

from ...probe.cutter import Cutter
from ...probe.fault import compute_nodes
from ...probe.retries import RATE_BUILDS, SUSPECT_BUILDS, tries_for
from .passes.nodes import cut_down
from .reducer import Reducer


def reduce_steadily(reducer: Reducer, cutter: Cutter) -> tuple[bool, float]:
    """Whether no further node can go, and the share of runs in which what is left fails."""
    finished, best = _cut_down(reducer, cutter), reducer.best
    if not finished or not reducer.matches(best) or reducer.target.kind in ("parse_error", "timeout"):
        return finished, 1.0
    if reducer.tries == 1 and len(compute_nodes(best.case.graph.nodes)) > 1 and _was_luck(reducer, cutter):
        reducer.bench.progress("Reducing a fault that comes and goes")
        finished = _cut_down(reducer, cutter)
    return finished, reducer.failure_rate(RATE_BUILDS) if reducer.tries > 1 else best.rate


def _was_luck(reducer: Reducer, cutter: Cutter) -> bool:
    """A group can be an artefact of a fault that comes and goes: one that passed by luck without a member."""
    best = reducer.best
    reducer.failure_rate(SUSPECT_BUILDS)
    if reducer.tries == 1:
        reducer.in_rounds(lambda: cut_down(reducer, cutter), 1)
        reducer.tries = 1 if reducer.best is best else tries_for(0.5)
    return reducer.tries > 1


def _cut_down(reducer: Reducer, cutter: Cutter) -> bool:
    def once() -> bool:
        return cut_down(reducer, cutter)

    finished = once() if reducer.tries == 1 else reducer.in_rounds(once, reducer.tries)
    if reducer.best.case.file is None or reducer.attempt(cutter.cut(cutter.graph.nodes, dynamic=reducer.dynamic)):
        return finished
    # The file failed and the same nodes have just passed, so perhaps the fault comes and goes.
    if reducer.tries == 1 and reducer.matches(reducer.best) and finished:
        reducer.tries = SUSPECT_BUILDS
        return _cut_down(reducer, cutter)
    return finished
