"""Hold a model and its plan to the budget through a whole loop, in which their errors add up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ...compare.accuracy import Budget, Scores
from ...core.results import Workaround
from ...core.text import counted
from ...model.graph import Graph
from ...probe.bench import Bench
from ...probe.outcome import Outcome
from ...probe.sides import ReferenceSide
from ...probe.variant import Variant
from ..steps.follow import Course, follow
from ..steps.loop import Loop
from .engines import Engine
from .proof import Proof, Prover
from .repairs import Repairs
from .simulation import Margin

_MOST_PLANS = 3
# At this divergence, logits move against each other by less than a near tie.
_TEXT_LIMIT = 1e-3


def default_budget(budget: Budget, loop: Loop) -> Budget:
    """Logits can be large and close together, so their l2 says little about the text."""
    logits = loop.carry.language and loop.carry.language.logits
    return Budget({**budget.limits, f"{logits}:kl": _TEXT_LIMIT}) if logits else budget


class OwnState:
    """`before` is how the model fared with no plan. It `drifts` if its engine missed the loop, and so uses 16 bits."""

    def __init__(
        self, bench: Bench, loop: Loop, repairs: Repairs, prover: Prover | None, before: Course | None = None
    ) -> None:
        self.drifts = before is not None and before.outcome is Outcome.WRONG
        self._bench, self._loop, self._repairs, self._prover = bench, loop, repairs, prover
        self._before = before
        self._after: Course | None = None

    def as_is(self, engine: Engine | None) -> Course:
        """A backend with no engine to measure may have avoided 16 bits, so its pass needs the simulation's too."""
        course = self._follow(self._repairs.as_is, engine)
        self.drifts = engine is not None and course.outcome is Outcome.WRONG
        if engine is not None and engine.size is None and course.outcome is Outcome.RIGHT:
            course = self._follow(self._repairs.as_is, None)
        self._before = course
        return course

    def prove(self, prove: Callable[[], Proof]) -> Proof:
        """`prove` takes the latest plan, which is made on single steps. While that misses the loop, another is made."""
        repairs, prover, before = self._repairs, self._prover, self._before
        if prover and before and before.outcome is Outcome.WRONG and not repairs.simulation.misses(repairs.scores):
            prover.attempt(self._margin(before, repairs.scores, Margin()))
        proof = prove()
        for attempt in range(1, _MOST_PLANS + 1):
            if (proposal := proof.proposal) is None:
                break
            course = self._follow(proposal.graph, proof.engine if proof.checked == "run" else None)
            if course.outcome is not Outcome.WRONG or attempt == _MOST_PLANS:
                self._after = course
                break
            tried = [*proof.tried, f"Kept {counted(len(proposal.kept), 'node')} in higher precision. {course.summary}"]
            margin = self._margin(course, proposal.scores, proposal.margin)
            if prover is None:
                proof = Proof(repairs.propose(margin), evidence=proof.evidence)
            else:
                proof = prove() if prover.attempt(margin) else Proof()
            proof.tried[:0] = tried
        return proof

    def vouch_for(self, workaround: Workaround) -> None:
        if self._after is not None:
            self._after.vouch_for(workaround)

    def _follow(self, graph: Graph, engine: Engine | None) -> Course:
        bench, loop = self._bench, self._loop
        if engine is not None:
            return follow(bench, loop, engine.evaluation.variant, blame=False, slot=engine.evaluation.request(0).slot)
        simulated = ReferenceSide(bench.reference, hook=self._repairs.simulation.rounding)
        course = follow(bench, loop, Variant(graph, bench.config), simulated, blame=False)
        return dataclasses.replace(course, summary=f"In simulation: {course.summary}")

    def _margin(self, course: Course, scores: Scores, before: Margin) -> Margin:
        """For a plan whose single steps have less error than these `scores`, by as much as their loop missed."""
        spent = self._repairs.simulation.budget.spent(scores) or 1
        return dataclasses.replace(before, gain=Margin().gain * min(max(course.spent, 2), self._loop.count) / spent)
