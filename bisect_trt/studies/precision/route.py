"""The main command's use of the precision plan: for lost range, for --accuracy, and for the table's gaps."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ...compare.accuracy import Budget
from ...config.build import BuildConfig
from ...core.results import Diagnosis, PrecisionReport, Row, SampleResult, Workaround
from ...core.text import scores_text
from ...model.case import Case
from ...model.graph import Node
from ...model.precision import ConversionError
from ...probe.bench import Bench
from ...reference.kernels import CannotRun
from ...reference.recording import Recording
from ..events import Notice
from ..steps.follow import Course
from .engines import Engine, Engines
from .handback import bf16_advice, format_name, hand_back, precision_record
from .own_state import OwnState
from .proof import Proof, Prover
from .repairs import VISIBLE_LOSS, Repairs, flagged_half, held_nodes, own_half
from .simulation import Margin
from .table import add_ranges, add_simulated


class PrecisionRoute:
    """Made only for a run in 16 bits or with a budget, of a model that can be simulated. It may be a repaired one."""

    def __init__(self, bench: Bench, repairs: Repairs) -> None:
        self._bench = bench
        self._repairs = repairs
        self._proof: Proof | None = None
        if bench.judge.budget is None and repairs.error_in_range is not None:
            # The user asked for no more than a cure of the lost range.
            least = repairs.simulation.budget.limits["l2"]
            repairs.simulation.budget = Budget({"l2": max(least, float(f"{2 * repairs.error_in_range:.2g}"))})
        self._simulation = repairs.simulation
        self._prover = Prover(bench, repairs, Engines(bench, repairs.simulation, build_only=False))

    @classmethod
    def of(cls, bench: Bench, cases: Sequence[Case], recording: Recording) -> PrecisionRoute | None:
        graph, config, budget = recording.graph, bench.config, bench.judge.budget
        flagged = flagged_half(config)
        half = own_half(graph) if flagged is None else flagged
        if (half is None and budget is None) or recording.uncheckable_nodes:
            return None
        with contextlib.suppress(CannotRun, ConversionError):
            held, typed = held_nodes(config, graph), flagged is None
            budget = budget or Budget.parse([])
            return cls(bench, Repairs(bench.reference, cases, budget, half, held, typed, progress=bench.progress))
        return None

    @property
    def _as_is(self) -> Engine:
        return self._prover.untouched or self._prover.as_is()

    @property
    def loses_accuracy(self) -> bool:
        """Whether real 16 bits would visibly change the outputs."""
        scores, asked = self._repairs.scores, self._bench.judge.budget is not None
        return scores["l2"] > VISIBLE_LOSS or (asked and self._simulation.misses(scores))

    @property
    def can_plan(self) -> bool:
        return self._repairs.half is not None

    def misses_budget(self) -> bool:
        return self._as_is.scores is not None and self._simulation.misses(self._as_is.scores)

    def has_plan(self) -> bool:
        """Make the plan, if there is one, and build it."""
        _ = self._as_is  # Its engine is measured before another takes its place.
        return self._prover.last is not None or self._prover.attempt(Margin())

    def beneath_the_plan(self) -> BuildConfig | None:
        """If the backend is wrong even with the plan, give the flags that hold the model itself to that plan."""
        assert self._prover.last is not None
        proposal, engine = self._prover.last
        if engine.scores is not None and not self._is_wrong(engine, range(len(self._simulation.given))):
            return None
        return self._prover.holding(self._repairs.model, self._bench.config, proposal)

    def _is_wrong(self, engine: Engine, indices: Sequence[int]) -> bool:
        """Whether it is further off than rounding explains, on the worst of these samples."""
        index = max(indices, key=lambda at: self._simulation.error_of(at, engine.outputs(at)))
        return self._bench.is_wrong(self._bench.assess(self._simulation.cases[index], engine.results[index]))

    def check_budget(self, results: Sequence[SampleResult]) -> list[Diagnosis]:
        """For a run with no fault so far: a loss beyond the user's budget is one, although rounding explains it."""
        if self._bench.judge.budget is None or not self.misses_budget():
            return []
        as_is = self._as_is
        assert as_is.scores is not None
        found = self._simulation.score_each(map(as_is.outputs, range(len(as_is.results))))
        for result, scores in zip(results, found, strict=False):
            result.verdict = "fault" if self._simulation.misses(scores) else result.verdict
        title, config = self._bench.runtime.title, self._bench.config
        largest = range(len(self._simulation.given), len(as_is.results))
        if largest and self._is_wrong(as_is, largest):
            evidence = f"At the profile's largest shapes, {title} is further off than rounding explains."
            return [Diagnosis("shapes", evidence, "Give a sample of those shapes, or --sweep, to find the node.")]
        if self._repairs.half is not None:
            name, fix = format_name(self._repairs), "Keep some nodes in fp32, as the plan of --workaround does."
        elif config.tf32 and self._bench.runtime.uses_tf32:
            name, fix = "TF32", "Build with --no-tf32."
        else:
            name, fix = "fp32", "Allow a larger error."
        evidence = (
            f"{title} gives {scores_text(as_is.scores)}, which misses the budget of {self._simulation.budget}. "
            f"That is {name} rounding, and no node is computed wrongly."
        )
        return [Diagnosis("rounding", evidence, fix)]

    def hand_back(self, directory: Path, lost_range: bool, course: Course | None = None) -> Workaround:
        """With the model's `course` through a loop, the plan has to hold through that loop too."""
        own_state = OwnState(self._bench, course.loop, self._repairs, self._prover, course) if course else None
        prove = partial(
            self._prover.prove, self._as_is, False, lost_range=lost_range or bool(own_state and own_state.drifts)
        )
        self._proof = own_state.prove(prove) if own_state else prove()
        workaround = hand_back(directory, self._bench, self._repairs, self._as_is, self._proof)
        if own_state:
            own_state.vouch_for(workaround)
        return workaround

    def record(self, directory: Path) -> list[PrecisionReport | Notice]:
        """What was measured, if the model's own engine was."""
        as_is, notice = self._prover.untouched, self._simulation.cases.notice
        if as_is is None or as_is.scores is None:
            return []
        record = precision_record(self._repairs, as_is, self._plan, as_is.scores, directory)
        record.explanation += bf16_advice(self._repairs)
        return [record, Notice(notice)] if notice else [record]

    def annotate(self, rows: Mapping[Node, Row], recording: Recording, index: int) -> None:
        add_ranges(rows, self._repairs, self._plan.proposal)
        add_simulated(rows, self._repairs, recording, index)

    @property
    def _plan(self) -> Proof:
        return self._proof or Proof(*self._prover.last or ())
