"""Find a fault, repair it, and go on with the repaired model, until the whole model works.

A real export has several faults, and one hides the next. Cutting a faulty node out would leave another model, with
new inputs and faults of its own, so that is done only when nothing repairs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.results import Workaround
from ..data.dataset import Dataset
from ..model.case import Case
from ..model.graph import Node
from ..probe.evaluation import Evaluation
from ..probe.fault import Fault, merged
from ..probe.outcome import Probe
from ..probe.variant import Variant
from .events import Event, Notice
from .locate.attribution import in_users_nodes, with_breakdown
from .locate.investigation import Investigation
from .mechanism import with_mechanism
from .precision.route import PrecisionRoute
from .steps.follow import Course, follow
from .steps.loop import Step
from .workaround.checks import NotEqual, problem
from .workaround.handback import hand_back
from .workaround.repair import Repairer, Stage
from .workaround.split import split_workaround

_MOST_ROUNDS = 24
# Past this size, building the rest of a model that does not parse takes longer than a user would wait for it.
_MOST_NODES_BUILT_AFTER_REJECTION = 2000


@dataclass(frozen=True)
class Faults:
    """All faults so far, for the run to write as findings."""

    faults: Sequence[Fault]


@dataclass(frozen=True)
class _Chain(Sequence[Case]):
    """A few cases, then many that are read on demand."""

    few: Sequence[Case]
    many: Sequence[Case]

    def __len__(self) -> int:
        return len(self.few) + len(self.many)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        return self.few[index] if index < len(self.few) else self.many[index - len(self.few)]


class Search:
    """`first` is the finished investigation of the untouched model, which may have found nothing.

    `faults` are in the user's own nodes. With `workaround`, the slower remedies are tried too, and the model is proved
    and handed back. With the untouched model's `course` through a loop, it has to hold through that loop too.
    """

    def __init__(
        self,
        first: Investigation,
        cases: Dataset,
        build_only: bool,
        workaround: bool,
        course: Course | None = None,
    ) -> None:
        self.faults: list[Fault] = []
        self._route: PrecisionRoute | None = None
        self.latest = self._first = first
        self._cases = cases
        self._build_only = build_only
        self._workaround = workaround
        self._course = course
        self._until = "run" if first.runs else "build"
        self._sample = first.recording.case
        self._stage = self._original = Stage(
            Variant(first.recording.graph, first.bench.config), first.recording, first.bench
        )
        self._repairer = Repairer(self._stage, cases, build_only, workaround, self._gets_past)
        self._left_out: list[Node] = []
        self._held: Variant | None = None
        self._whole: Evaluation | None = None
        self._latency: float | None = None
        self._tries = 1
        self._reported: set[Fault] = set()
        self._looked_at: list[Case] = []
        self._steps_seen: set[Step] = set()
        self._proof: tuple[Probe, list[str]] | None = None
        self.tried = self._repairer.tried

    def run(self, directory: Path) -> Iterator[Event | Faults]:
        tried, whole = self._repairer.tried, self._first.whole
        for _ in range(_MOST_ROUNDS):
            yield from self._report()
            if self.latest is self._first and self._workaround and whole is not None and self._first.faults:
                self._time_original(whole)
            if not self._go_on():
                break
            yield from self._investigate()
        else:
            tried.append(f"The search gave up after {_MOST_ROUNDS} rounds of repairs.")
        if self._workaround and self.faults:
            yield from self._hand_back(directory)

    def so_far(self) -> list[Fault]:
        """The faults, with those of an investigation that was cut short. This builds nothing."""
        self.latest.keep_partial_result()
        faults = self.faults
        for fault in self.latest.faults:
            own = all(node in self._first.recording.graph.index or node.path for node in fault.members)
            faults = merged(faults, fault) if own and fault not in self._reported else faults
        return faults

    def _report(self) -> Iterator[Event | Faults]:
        """Shrink each new fault, and tell of it at once."""
        latest, first = self.latest, self._first
        for at, fault in enumerate(latest.faults):
            self._tries = max(self._tries, fault.tries)
            if latest is not first:
                what = f"{fault.cause!r}" if fault.cause else "the model"
                reason = fault.failure.message.partition("\n")[0]
                self._repairer.tried.append(f"After that, {what} fails ({fault.kind}). {reason}".strip())
            fault = latest.faults[at] = with_mechanism(fault.but(config=fault.config or latest.bench.config), latest)
            own = fault if latest is first else in_users_nodes(fault, latest, first, self.faults)
            if own is not None and not self._is_harmless(own):
                if own.cause is not None and not any(own.repeats(known) for known in self.faults):
                    latest.bench.progress(f"Shrinking the repro of {own.cause!r}")
                    own = first.shrunk(own)
                    fault = latest.faults[at] = fault.but(builds_in_other_type=own.builds_in_other_type)
                # What was taken for lost range may have been this fault's doing.
                members = {node.position[0] for node in own.members if own.blame == "backend"}
                kept = [
                    known
                    for known in self.faults
                    if known.blame == "backend" or members.isdisjoint(node.position[0] for node in known.members)
                ]
                self.faults = merged(kept, own)
                self._reported.add(fault)
                yield Faults(self.faults)
        if latest is not first:
            yield from map(Notice, latest.notices)
            if (explained := with_breakdown(self.faults, first, latest)) is not None:
                self.faults = explained
                yield Faults(self.faults)

    def _is_harmless(self, fault: Fault) -> bool:
        """Cutting a model makes outputs of inner tensors, such as a mask that overflows harmlessly."""
        route = self.route() if fault.blame != "backend" and self._left_out else None
        return route is not None and not route.loses_accuracy

    def _go_on(self) -> bool:
        """Repair what the latest round found, or cut it out. Say whether there is anything to look at again."""
        latest, before = self.latest, (self._stage, self._held, len(self._left_out), self._sample)
        wrong = [fault for fault in latest.faults if fault.blame == "backend"]
        lost = [fault for fault in latest.faults if fault.blame != "backend"]
        if latest.faults and latest.explained and not (self._workaround or lost):
            return False
        stubborn = [fault for fault in wrong if not self._repaired(fault, on_whole_model=False)]
        for fault in stubborn:
            # A build of the whole model tells about one fault only if no other has changed meanwhile.
            if self._workaround and (self._stage is not before[0] or self._repaired(fault, on_whole_model=True)):
                break
            self._left_out += fault.anchors(self._stage.variant.graph)
            if fault.cause is None:
                return False
        if lost and not wrong:
            self._keep_in_range(lost)
        if not latest.faults and self.faults and self._workaround and not (self._left_out or self._held):
            self._prove()
        return before != (self._stage, self._held, len(self._left_out), self._sample)

    def _repaired(self, fault: Fault, on_whole_model: bool) -> bool:
        graph = self._stage.variant.graph
        if fault.cause is not None and not any(node in graph.index or node.path for node in [fault.cause]):
            return True  # The repair of another fault has replaced these nodes too.
        if not self._repairer.checks.possible():
            self._repairer.tried += [
                "Nothing, since the reference cannot check all of this model's nodes."
            ] * on_whole_model
            return False
        stage = self._repairer.repair(fault, self._stage, on_whole_model)
        if stage is not None:
            self._stage, self._held, self._route = stage, None, None
        return stage is not None

    def _keep_in_range(self, lost: list[Fault]) -> None:
        """The precision plan is the remedy for lost range. If the model is wrong even with it, look beneath it."""
        route = self.route()
        if route is None and self._workaround and self._repaired(lost[0], on_whole_model=True):
            return
        if route is None or self._held or self._is_harmless(lost[0]) or not route.has_plan():
            self._left_out += [node for fault in lost for node in fault.anchors(self._stage.variant.graph)]
        elif (config := route.beneath_the_plan()) is not None:
            self._held = dataclasses.replace(self._stage.variant, config=config)

    def route(self) -> PrecisionRoute | None:
        """The precision of the model as repaired so far, if it is in 16 bits or has a budget."""
        if self._route is None and self._first.runs:
            stage = self._stage
            self._route = PrecisionRoute.of(stage.bench, stage.variant.on_all(self._cases), stage.recording)
        return self._route

    def _investigate(self) -> Iterator[Event]:
        stage = self._stage.after(self._held) if self._held else self._stage
        graph, earlier = stage.variant.graph, self.latest
        self.latest = Investigation(stage.bench, stage.recording, self._build_only, after=earlier)
        if self._left_out:
            rejected = any(fault.kind == "parse_error" for fault in self.faults)
            parse_only = rejected and len(graph.nodes) > _MOST_NODES_BUILT_AFTER_REJECTION
            if parse_only:
                yield Notice("The rest of the model was parsed but not built. Run again once it parses.")
            self.latest.run_without(self._outside(stage.variant), earlier.steps_passed, parse_only)
        else:
            stage.bench.progress("Building the repaired model")
            self.latest.run(self._evaluation(stage.variant).start())

    def _outside(self, variant: Variant) -> list[Node]:
        names = {name for node in self._left_out for name in node.outputs}
        return [node for node in variant.graph.nodes if not names.isdisjoint(node.outputs)]

    def _evaluation(self, variant: Variant) -> Evaluation:
        """Each variant is built once, whether a remedy or a round asks for it."""
        known, bench = self._whole, self._first.bench
        same = known and (known.variant.graph, known.variant.config, known.samples[0]) == (
            variant.graph,
            variant.config,
            self._sample,
        )
        if known is None or not same:
            # Each sample may be valid where a corner of their common range is not, and no builder takes that.
            if self._cases.widened and self._sample.profile and len(self._repairer.corners) < 3 and self._cases.pin():
                self._look_at(self._cases.case(self._sample.feeds))
            known = bench.evaluate(variant, [self._sample], until=self._until, inspect=bench.runtime.is_tensorrt)
        self._whole = known
        return known

    def _look_at(self, sample: Case) -> None:
        self._sample = sample
        self._stage = dataclasses.replace(
            self._stage, recording=self._stage.bench.record(self._stage.variant.on(sample))
        )

    def _gets_past(self, variant: Variant, fault: Fault) -> tuple[bool, Probe]:
        """Whether a variant is right, or at least breaks down in another way or place."""
        bench = self._first.bench.with_config(variant.config)
        rest = self._left_out and bench.cutter(self._stage.after(variant).recording).without(self._outside(variant))
        probe = bench.check(rest, until=self._until) if rest else self._evaluation(variant).probe(0)
        before, after = (self.latest.whole and self.latest.whole.failure) or fault.failure, probe.failure
        if after is None or not before.gave_no_output:
            return probe.passed, probe
        moved = (before.names, repr(before.rejected)) != (after.names, repr(after.rejected))
        return not fault.failure.same(after) or (moved and not rest), probe

    def _prove(self) -> None:
        """Check the repaired model as the user's own was checked. Where it fails, the search goes on from there."""
        variant, checks, tried = self._stage.variant, self._repairer.checks, self._repairer.tried
        self._proof = None
        self._first.bench.progress("Checking the workaround on every sample")
        try:
            notes = checks.on_reference(variant.graph, every_sample=True)
        except NotEqual as error:
            tried.append(f"{' '.join(variant.changes)} On the whole model: {error}")
            return
        ends = [corner for corner in self._repairer.corners if corner.profile == self._sample.profile]
        cases = _Chain([self._sample, *ends[::-1]], self._cases if len(self._cases) > 1 else ())
        probe, case = checks.on_backend(variant, cases, self._tries, until=self._until)
        reason = problem(probe) or "the outputs are as far off as before." * self._is_as_far_off(probe)
        if not reason and self._course is not None:
            self._course = follow(self._stage.bench, self._course.loop, variant)
            if step := next((step for step in self._course.suspects if step not in self._steps_seen), None):
                self._steps_seen.add(step)
                self._look_at(self._course.suspects[step])
                return
        if not reason:
            self._proof = probe, notes
        elif probe.failure is not None and case not in self._looked_at:
            self._looked_at.append(case)
            self._look_at(case)
        else:
            tried.append(f"{' '.join(variant.changes)} On the whole model: {reason}")

    def _is_as_far_off(self, probe: Probe) -> bool:
        """A fault can be small enough to sit inside the whole model's envelope. Then the error must at least fall."""
        before = self._first.whole
        if before is None or before.failure or before.blank or not before.judgements or not probe.judgements:
            return False
        return probe.error > before.error / 2

    def _time_original(self, whole: Probe) -> None:
        """Now, while its engine is still there."""
        if whole.result.status == "ran":
            self._latency = self._first.bench.evaluate(self._original.variant, [self._sample]).latency()

    def _hand_back(self, directory: Path) -> Iterator[Event]:
        variant, bench, tried = self._stage.variant, self._stage.bench, self._repairer.tried
        lost = any(fault.blame != "backend" for fault in self.faults)
        course, found = self._course, None
        drifts = course is not None and course.drifts
        if self._left_out:
            # Where ONNX Runtime itself computes a node wrongly, moving it there cures nothing.
            if bench.runtime.has_builder or all(fault.failure.gave_no_output for fault in self.faults):
                found = split_workaround(
                    bench, variant, self._outside(variant), self._cases, directory, self._build_only
                )
                if found and found.parts and course:
                    found.changes.append("The parts were checked on single steps, and not on their own state.")
        elif (
            (lost or self._proof)
            and (route := self.route())
            and route.can_plan
            and (lost or drifts or route.misses_budget())
        ):
            try:
                notes = self._repairer.checks.on_reference(variant.graph, every_sample=True)
                found = route.hand_back(directory, lost, course)
                found.changes[:0] = [*variant.changes, *notes] if found.model else []
            except NotEqual as error:
                tried.append(f"{' '.join(variant.changes)} On the whole model: {error}")
        if self._proof and not self._left_out and not (found and (found.model or lost)):
            probe, notes = self._proof
            found = hand_back(
                self._evaluation(variant), self._original.variant, probe, notes, self._build_only, directory
            )
            found.original_latency_ms = self._latency and round(self._latency * 1000, 4)
            if course is not None:
                course.vouch_for(found)
        found = found or Workaround(False)
        found.tried[:0] = dict.fromkeys(tried)
        if not (found.tried or found.model or found.parts or found.checked):
            found.tried = ["Nothing, since no remedy applies to these nodes."]
        yield found
