"""Run a variant of the model through the loop on its own state, so that its errors add up.

A step can differ from the reference's in three ways. It is wrong on its own inputs, and then has a node to blame. Or
rounding has added up, until it changes a token or misses the budget. Or two tokens were so close that either is right.

Judging a step alone takes many runs of the reference, so it is done only where the drift jumps or something differs.
The subject is always fed the reference's token, so that the steps after a near tie can still be compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ...backends.result import NO_OUTPUT, Result
from ...compare.accuracy import Budget, Outputs, Scores
from ...compare.metrics import difference, magnitudes, relative_error
from ...compare.power import VISIBLE
from ...core.count import counting
from ...core.results import Steps, Workaround
from ...core.text import counted, error_text, printable, quoted, scores_text
from ...model.case import Case
from ...model.values import widen
from ...probe.bench import Bench
from ...probe.outcome import Outcome, Probe
from ...probe.request import Request
from ...probe.sides import Side
from ...probe.variant import Variant
from ..events import Doubt, Events, Miss, Notice
from .carry import Carry
from .loop import Loop, Step
from .ties import Flip, excused, find_flip

_JUMP = 2.0


@dataclass(frozen=True)
class Course:
    """How a variant fared. It has no `steps` if it could not be run, and is `unbuilt` if the build failed.

    `suspects` are the steps for a search to take, and `spent` is the share of the budget that the loop used up.
    """

    loop: Loop
    outcome: Outcome
    summary: str
    steps: Steps | None = None
    suspects: dict[Step, Case] = field(default_factory=dict)
    spent: float = 0.0
    unbuilt: Result | None = None

    @property
    def drifts(self) -> bool:
        """Whether rounding adds up too far, with no step wrong by itself."""
        return self.outcome is Outcome.WRONG and not self.suspects

    def vouch_for(self, workaround: Workaround) -> None:
        """A model that is handed back is verified only if it holds through the loop too."""
        if self.outcome is Outcome.RIGHT:
            workaround.changes.append(self.summary)
        else:
            workaround.verified = False
            workaround.tried.append(self.summary)

    def events(self) -> Events:
        """For the user's own model. A finding at one of the suspects takes the place of the miss."""
        yield from filter(None, [self.steps])
        if self.outcome is Outcome.UNDECIDED:
            yield Doubt(self.summary)
            return
        yield Notice(self.summary)
        if self.outcome is Outcome.WRONG:
            yield Miss(self.summary)


class _Difference(NamedTuple):
    step: Step
    text: str
    margin: float | None = None


def follow(
    bench: Bench, loop: Loop, variant: Variant, subject: Side | None = None, blame: bool = True, slot: str = ""
) -> Course:
    """The `subject` may be another than the bench's, such as a simulation. The bench's judge says what rounding is.

    Without `blame`, no step is judged alone. That is for a plan, which is meant to differ as far as its budget allows.
    An engine of the variant that is kept in `slot` is used again.
    """
    return _Follower(bench, loop, variant, subject or bench.subject, blame, slot).run()


class _Follower:
    def __init__(self, bench: Bench, loop: Loop, variant: Variant, subject: Side, blame: bool, slot: str) -> None:
        self._bench, self._loop, self._variant, self._subject, self._blame = bench, loop, variant, subject, blame
        self._request = partial(Request.of, config=variant.config, keep=True, slot=slot, runs=1)
        # With no budget of the user's, only a state that has plainly drifted away is a miss.
        self._budget = bench.judge.budget or Budget({"l2": VISIBLE})
        self._explained: dict[str, np.ndarray] = {}
        self._suspects: dict[Step, Case] = {}
        self._unrun: Result | None = None
        self._wrong: _Difference | None = None
        self._missed: Step | None = None
        self._changes: list[_Difference] = []
        self._ties: list[_Difference] = []

    def run(self) -> Course:
        scores = self._budget.score(self._pairs())
        if self._unrun is not None:
            reason = printable(self._unrun.message.partition("\n")[0]) or "it was built, but there is nothing to run on"
            unbuilt = self._unrun if self._unrun.status in NO_OUTPUT else None
            summary = f"The loop could not be run: {reason}"
            return Course(self._loop, Outcome.UNDECIDED, summary, None, self._suspects, unbuilt=unbuilt)
        found = self._wrong or min(self._misses(scores), key=_number, default=None)
        first = found or min(self._changes + self._ties, key=_number, default=None)
        steps = Steps(self._loop.count, first and first.step.number, first and first.margin)
        if found is not None:
            return Course(self._loop, Outcome.WRONG, found.text, steps, self._suspects, self._budget.spent(scores))
        return Course(self._loop, Outcome.RIGHT, self._agreement(scores, first), steps, self._suspects)

    def _pairs(self) -> Iterator[tuple[Outputs, Outputs]]:
        """What the budget is held to, step by step, up to the first that is wrong alone."""
        loop, actual = self._loop, None
        for step in counting(self._bench.progress, "Running the loop's steps", loop.steps):
            case = loop.case(step, actual)
            result = self._subject.run(self._request(self._variant.on(case)))
            if result.status != "ran":
                self._note_failure(step, case, result)
                return
            actual = {name: widen(array) for name, array in result.outputs.items()}
            if name := _misshapen(loop.carry, loop.expected(step), actual):
                self._suspects[step] = case
                self._wrong = _Difference(step, f"At {printable(step.name)}, {quoted(name)} has the wrong shape.")
                return
            pair = self._compare(step, case, result, actual)
            if self._wrong:
                return
            yield pair

    def _note_failure(self, step: Step, case: Case, result: Result) -> None:
        if result.status in NO_OUTPUT:
            self._suspects[step] = case
        if result.status in NO_OUTPUT and (step.previous or result.stage == "run"):
            reason = printable(result.message.partition("\n")[0]) or result.status
            self._wrong = _Difference(step, f"The loop breaks at {printable(step.name)}: {reason}")
        else:
            self._unrun = result

    def _compare(self, step: Step, case: Case, result: Result, actual: Outputs) -> tuple[Outputs, Outputs]:
        expected, carry = self._loop.expected(step), self._loop.carry
        flip = find_flip(carry.language, expected, actual) if carry.language else None
        drift = {name: _drift(expected[name], actual[name]) for name in expected if name in actual}
        jumps = any((found > _JUMP * self._explained.get(name, 0)).any() for name, found in drift.items())
        probe = self._assess(case, result, bool(flip)) if flip or (jumps and self._blame) else None
        if flip and probe:
            is_tie = flip.is_tie(probe)
            change = _Difference(step, f"{printable(step.name)}, {flip}", flip.margin)
            (self._ties if is_tie else self._changes).append(change)
            actual = excused(flip, expected, actual) if is_tie else actual
        watched = expected if self._bench.judge.budget else {name: expected[name] for name in carry.sources.values()}
        if self._missed is None and self._budget.spent(self._budget.score([(watched, actual)])) > 1:
            self._missed = step
            probe = probe or (self._assess(case, result) if self._blame else None)
        if probe and self._blame:
            self._note_probe(step, probe, flip)
            self._explained |= {name: np.maximum(drift[name], self._explained.get(name, 0)) for name in drift}
        return watched, actual

    def _assess(self, case: Case, result: Result, with_noise: bool = False) -> Probe:
        probe = self._bench.assess(case, result)
        if not with_noise or probe.comparison is None:
            return probe
        probe.comparison.prepare()
        return self._bench.assess(case, result, probe.comparison)

    def _note_probe(self, step: Step, probe: Probe, flip: Flip | None) -> None:
        if self._bench.is_wrong(probe):
            name = probe.worst_output
            text = (
                f"The loop first goes wrong at {printable(step.name)}: on that step's own inputs, {quoted(name)} is "
                f"{error_text(probe.judgements[name].error)} from the reference's."
            )
            self._wrong = _Difference(step, text, flip.margin if flip else None)
            self._suspects = {step: probe.case}
        elif probe.failure is not None and not self._suspects:
            self._suspects = {step: probe.case}

    def _misses(self, scores: Scores) -> Iterator[_Difference]:
        """What has added up too far. A text has to stay the same, unless the budget says how many tokens may change."""
        is_rounding = self._blame and not self._suspects
        cause = " That step is right on its own inputs, so the cause is rounding." if is_rounding else ""
        if not any(key.endswith(("top1", "top5")) for key in self._budget.limits):
            for step, text, margin in self._changes:
                yield _Difference(step, f"The text changes at {text}. That is no near tie.{cause}", margin)
        if self._missed is not None and self._budget.spent(scores) > 1:
            step, given = self._missed, self._bench.judge.budget
            what = f"misses the budget of {given}" if given else f"drifts by more than {VISIBLE:.0%}"
            text = (
                f"On its own state, the model {what} from {printable(step.name)}, and comes to {scores_text(scores)}."
            )
            yield _Difference(step, text + cause, next((it.margin for it in self._changes if it.step == step), None))

    def _agreement(self, scores: Scores, first: _Difference | None) -> str:
        loop = self._loop
        steps = counted(loop.count, "step") + (f" of each of {loop.texts:,} prompts" if loop.texts > 1 else "")
        what = "gives" if self._bench.judge.budget else "keeps that state within"
        text = f"Over {steps} on its own state, the model {what} {scores_text(scores)}."
        if first is None:
            return f"{text} Its tokens are the reference's." if loop.carry.language else text
        if self._changes:
            return f"{text} The text first changes at {first.text}."
        return f"{text} Its tokens differ only at {counted(len(self._ties), 'near tie')}, first at {first.text}."


def _misshapen(carry: Carry, expected: Outputs, actual: Outputs) -> str | None:
    """An output that the loop needs, and cannot go on with."""
    needed = [*carry.sources.values(), *(carry.language.outputs if carry.language else ())]
    return next((name for name in needed if name not in actual or actual[name].shape != expected[name].shape), None)


def _number(found: _Difference) -> int:
    return found.step.number


def _drift(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The relative error of the whole, and that of the worst element."""
    if expected.shape != actual.shape:
        return np.full(2, math.inf)
    worst = difference(expected, actual).max(initial=0) / (magnitudes(expected).max(initial=0) or 1)
    return np.array([relative_error(expected, actual), worst])
