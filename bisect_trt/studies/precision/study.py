"""`bisect-trt precision`: does the model meet the budget and, if not, what is the least that makes it?"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ...compare.accuracy import Scores
from ...core.results import SampleResult
from ...core.text import counted, error_text, scores_text
from ...model.case import Case
from ...model.values import FLOAT16
from ...probe.bench import Bench
from ...probe.outcome import Outcome
from ..events import Agreement, Events, IfStopped, Miss, Notice, Samples, Table
from ..locate.table import blank_rows
from ..steps.loop import Loop
from .calibrate import CalibratedLayers
from .choice import choices, show
from .engines import Engine, Engines
from .handback import bf16_advice, format_name, hand_back, precision_record
from .own_state import OwnState
from .proof import Proof, Prover, has_shrunk
from .repairs import Repairs
from .simulation import Margin
from .table import add_ranges, add_simulated

# A simulated error of this many budgets is more than a backend's own rounding could make up for.
_CLEAR_MISS = 2


class PrecisionStudy:
    """Without `engines`, it rests on the simulation alone. With `build_only`, a plan that builds counts as verified."""

    def __init__(
        self,
        bench: Bench,
        repairs: Repairs,
        engines: Engines | None,
        directory: Path,
        build_only: bool = False,
        loop: Loop | None = None,
    ) -> None:
        self._bench = bench
        self._repairs = repairs
        self._directory = directory
        self._build_only = build_only
        self._simulation = repairs.simulation
        self._prover = Prover(bench, repairs, engines) if engines else None
        self._as_is: Engine | None = None
        self._own_state = OwnState(bench, loop, repairs, self._prover) if loop else None

    def run(self, names: Sequence[str]) -> Events:
        repairs, simulation, prover = self._repairs, self._simulation, self._prover
        clear_miss = simulation.budget.spent(repairs.scores) > _CLEAR_MISS
        yield IfStopped(self._stopped)
        if prover is not None:
            self._as_is = prover.as_is(lambda: clear_miss and prover.attempt(repairs.margin))
        doubt = self._doubt_of_engine()
        engine = self._as_is if self._as_is and self._as_is.scores and not doubt else None
        results = [engine.outputs(index) for index in range(len(engine.results))] if engine else repairs.results
        scores = simulation.score(results)
        missed = simulation.misses(scores)
        each = [simulation.score_of({index: actual}) for index, actual in enumerate(results)]
        samples = [
            SampleResult(name, "fault" if missed and simulation.misses(found) else "agree", found["l2"])
            for name, found in zip([*names, "the profile's largest shapes"], each, strict=False)
        ]
        worst = max(range(len(each)), key=lambda index: each[index]["l2"])
        cause, miscomputed = self._cause(engine, worst) if engine and missed else ("", False)
        summary = self._summary(scores, engine, samples) + cause
        yield Samples(samples)
        yield from map(Notice, filter(None, [doubt, self._failure(), None if missed else self._tightness()]))
        yield Miss(summary) if missed else Agreement(summary)
        if own_state := self._own_state:
            course = own_state.as_is(engine)
            yield from (event for event in course.events() if not (missed and isinstance(event, Miss)))
            if course.outcome is Outcome.WRONG and not missed:
                missed, summary = True, course.summary

        proof, workaround = Proof(), None
        if missed or isinstance(repairs.dequantizer, CalibratedLayers):
            prove = partial(self._prove, missed, miscomputed)
            proof = own_state.prove(prove) if own_state and not miscomputed else prove()
            workaround = hand_back(self._directory, self._bench, repairs, self._as_is, proof)
            workaround.verified |= self._build_only and workaround.checked == "build"
            if own_state:
                own_state.vouch_for(workaround)
            if missed and proof.proposal is None and not miscomputed:
                yield Miss(f"{summary} {workaround.tried[-1]}")
        record = precision_record(repairs, self._as_is, proof, scores, self._directory)
        yield IfStopped()
        yield record
        if workaround is not None:
            yield workaround
        show(record, list(choices(repairs, prover, self._as_is, not missed, proof)), self._directory)
        record.explanation += bf16_advice(repairs)
        yield self._table(proof, worst, samples[worst].name)

    def _prove(self, missed: bool, miscomputed: bool) -> Proof:
        """A calibration that meets the budget is handed back with no margin, if no plan has one."""
        repairs = self._repairs
        self._bench.progress("Choosing what to keep in higher precision")
        margin = repairs.margin if missed or repairs.propose(repairs.margin) else Margin(gain=1.0)
        if self._prover is not None and self._as_is is not None:
            if not missed and self._prover.last is None:
                self._prover.attempt(margin)
            drifts = self._own_state is not None and self._own_state.drifts
            return self._prover.prove(self._as_is, with_fp32=True, backend_is_wrong=miscomputed, lost_range=drifts)
        return Proof(repairs.propose(margin), evidence="No backend has built it.")

    def _stopped(self) -> Events:
        """The best plan so far, unless its engine has missed the budget, and the ranking as far as it got."""
        repairs, simulation = self._repairs, self._simulation
        proposal, last = repairs.so_far(), self._prover and self._prover.last
        if last and last[0] is proposal and last[1].scores and simulation.misses(last[1].scores):
            proposal = None
        proof = Proof(proposal, tried=["The search for a plan was stopped early."])
        if proposal is not None:
            count, total = len(simulation.cases if proposal.scores else simulation.hardest), len(simulation.cases)
            proof.evidence = (
                f"This is the best plan so far. It meets the budget in simulation, on {count:,} of "
                f"{counted(total, 'sample')}, and is not proved on an engine."
            )
        if proposal is None and not simulation.misses(repairs.scores):
            return
        workaround = hand_back(self._directory, self._bench, repairs, self._as_is, proof)
        record = precision_record(repairs, self._as_is, proof, repairs.scores, self._directory)
        if proposal is None and repairs.dequantizer and record.ranking:
            record.explanation.append(f"These lose most, of the {len(record.ranking):,} that were ranked:")
            record.explanation += repairs.dequantizer.worst_lines(repairs.dequantizer.ranking())
        yield from (record, workaround)

    def _summary(self, scores: Scores, engine: Engine | None, samples: Sequence[SampleResult]) -> str:
        simulation = self._simulation
        where = f"on {self._bench.runtime.title}" if engine else "in simulation"
        if [index for index, item in enumerate(samples) if item.verdict == "fault"] == [len(simulation.given)]:
            where += ", at the profile's largest shapes"
        return (
            f"In {format_name(self._repairs)}, the model {'misses' if simulation.misses(scores) else 'meets'} the "
            f"budget of {simulation.budget}: it gives {scores_text(scores)} {where}."
        )

    def _doubt_of_engine(self) -> str | None:
        """Why the backend's run does not count, if it met the budget only by avoiding 16 bits."""
        repairs, as_is, misses = self._repairs, self._as_is, self._simulation.misses
        if not (as_is and as_is.scores) or misses(as_is.scores) or not misses(repairs.scores) or repairs.half is None:
            return None
        picks = self._bench.runtime.picks_types(self._bench.config)
        real = as_is.size is not None and (not picks or has_shrunk(as_is.size, repairs.as_is))
        if real and repairs.error_in_range is None:
            return None
        return (
            f"{self._bench.runtime.title} gave {scores_text(as_is.scores)} this time, by computing some or "
            "all nodes in fp32 of its own accord. A build that really uses 16 bits there will not."
        )

    def _failure(self) -> str | None:
        if self._as_is is None or self._as_is.built:
            return None
        return f"The backend fails on it ({self._as_is.problem}). `bisect-trt MODEL` finds the node."

    def _tightness(self) -> str | None:
        repairs = self._repairs
        node = repairs.half == FLOAT16 and self._simulation.first_overflow(repairs.as_is, Margin().headroom)
        if not node:
            return None
        return f"There is little headroom: the values at {node!r} overflow fp16, or would if they were twice as large."

    def _cause(self, engine: Engine, index: int) -> tuple[str, bool]:
        """Why the engine misses the budget, and whether that is because it is wrong, as opposed to imprecise."""
        repairs, title = self._repairs, self._bench.runtime.title
        if repairs.error_in_range is not None:
            return "", False
        if repairs.has_own_islands and self._bench.runtime.picks_types(self._bench.config):
            return " A builder that picks types itself is free to ignore the model's own fp32 nodes.", False
        case = engine.evaluation.variant.on(self._simulation.cases[index])
        probe = self._bench.assess(case, engine.results[index])
        if not self._bench.is_wrong(probe):
            return (
                f" That is lost to {'quantisation' if repairs.dequantizer else 'rounding'}, and no fault of {title}'s.",
                False,
            )
        what = "quantised model" if repairs.dequantizer else "model"
        return (
            f" {format_name(repairs)} itself accounts for {scores_text(repairs.scores)}. Beyond that, "
            f"{title} computes the {what} wrongly: it is "
            f"{error_text(probe.judgements[probe.worst_output].error)} from ONNX Runtime's run of the same {what}. "
            "`bisect-trt MODEL` finds the node."
        ), True

    def _table(self, proof: Proof, index: int, name: str) -> Table:
        recording = self._bench.record(self._simulation.cases[index])
        rows = blank_rows(recording)
        add_ranges(rows, self._repairs, proof.proposal)
        if dequantizer := self._repairs.dequantizer:
            recording = self._bench.record(Case(dequantizer.unquantized, recording.case.feeds))
        add_simulated(rows, self._repairs, recording, index)
        return Table(list(rows.values()), name)
