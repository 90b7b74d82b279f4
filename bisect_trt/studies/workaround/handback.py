"""Prove the repaired model, and hand it back: as it is, with a precision plan, or split in parts."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...config.spellings import our_flags, trtexec_flags
from ...core.results import Workaround
from ...core.text import listing
from ...model.case import Case
from ...model.save import lost_defaults, save_model
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...probe.variant import Variant
from ..steps.follow import Course, follow
from ..steps.loop import Step
from .checks import NotEqual, problem
from .draft import Draft
from .repair import Repairer
from .split import split_workaround


@dataclass(frozen=True)
class _Chain(Sequence[Case]):
    """A few cases, then many that are read on demand."""

    few: Sequence[Case]
    many: Sequence[Case]

    def __len__(self) -> int:
        return len(self.few) + len(self.many)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        return self.few[index] if index < len(self.few) else self.many[index - len(self.few)]


class HandBack:
    """`untouched` is the probe of the user's own model, and `course` its way through a loop, if it runs in one."""

    def __init__(
        self, draft: Draft, repairer: Repairer, untouched: Probe | None, course: Course | None, build_only: bool
    ) -> None:
        self._draft = draft
        self._repairer = repairer
        self._untouched = untouched
        self._course = course
        self._build_only = build_only
        self._looked_at: list[Case] = []
        self._steps_seen: set[Step] = set()
        self._proof: tuple[Probe, list[str]] | None = None
        self._latency: float | None = None
        self._original_latency: float | None = None

    def time_original(self) -> None:
        """Call this while the untouched model's engine is still there."""
        original = self._draft.original
        if self._untouched is not None and self._untouched.result.status == "ran":
            self._original_latency = original.bench.evaluate(original.variant, [self._draft.sample]).latency()

    def unoptimised(self, tries: int, directory: Path) -> Workaround | None:
        """The model as it has been repaired so far, if it is right at the level that builds soonest and fuses least."""
        draft, variant = self._draft, self._draft.variant
        if draft.left_out() or draft.held:
            return None
        if variant.config.opt_level != 0:
            change = "Lowered the optimisation level to 0, as time ran out. A longer search may keep the speed."
            config = dataclasses.replace(variant.config, opt_level=0)
            draft.advance(draft.stage.after(Variant(variant.graph, config, (*variant.changes, change))))
        self.prove(tries)
        found = self.workaround([], directory) if self._proof else None
        return found if found and found.checked else None

    def prove(self, tries: int) -> None:
        """Check the repaired model as the user's own was checked. Where it fails, the draft turns to that sample."""
        draft, self._proof = self._draft, None
        draft.stage.bench.progress("Checking the workaround on every sample")
        if (notes := self._notes()) is None:
            return
        # It is timed first, since a sample of other shapes may need an engine that takes this one's place.
        self._latency = draft.evaluate(draft.variant).latency()
        ends = [corner for corner in draft.corners if corner.profile == draft.sample.profile]
        cases = _Chain([draft.sample, *ends[::-1]], draft.cases if len(draft.cases) > 1 else ())
        probe, case = self._repairer.checks.on_backend(draft.variant, cases, tries, until=draft.until)
        if probe.failure is not None and case not in self._looked_at:
            self._looked_at.append(case)
            draft.look_at(case)
        elif reason := problem(probe) or "the outputs are as far off as before." * self._is_as_far_off(probe):
            self._refuse(reason)
        elif (step := self._wrong_step()) is not None:
            draft.look_at(step)
        else:
            self._proof = probe, notes

    def workaround(self, faults: Sequence[Fault], directory: Path) -> Workaround:
        lost = any(fault.blame != "backend" for fault in faults)
        if self._draft.left_out():
            found = self._split(directory)
        else:
            found = self._planned(lost, directory) if lost or self._proof else None
            if self._proof and not (found and (found.model or lost)):
                found = self._as_it_is(*self._proof, directory)
        found = found or Workaround(False)
        found.tried[:0] = dict.fromkeys(self._repairer.tried)
        if not (found.tried or found.model or found.parts or found.checked):
            found.tried = ["Nothing, since no remedy applies to these nodes."]
        return found

    def _notes(self) -> list[str] | None:
        """How the outputs changed on the reference, or None if they changed too much on some sample."""
        try:
            return self._repairer.checks.on_reference(self._draft.variant.graph, every_sample=True)
        except NotEqual as error:
            self._refuse(str(error))
            return None

    def _refuse(self, reason: str) -> None:
        self._repairer.tried.append(f"{' '.join(self._draft.variant.changes)} On the whole model: {reason}")

    def _is_as_far_off(self, probe: Probe) -> bool:
        """A fault can be small enough to sit inside the whole model's envelope. Then the error must at least fall."""
        before = self._untouched
        if before is None or before.failure or before.blank or not before.judgements or not probe.judgements:
            return False
        return probe.error > before.error / 2

    def _wrong_step(self) -> Case | None:
        """Run the loop on the repaired model's own state, and give a step that is wrong and was not yet searched."""
        if self._course is None:
            return None
        course = self._course = follow(self._draft.stage.bench, self._course.loop, self._draft.variant)
        step = next((step for step in course.suspects if step not in self._steps_seen), None)
        self._steps_seen.update([step] if step else [])
        return course.suspects[step] if step else None

    def _split(self, directory: Path) -> Workaround | None:
        draft, bench = self._draft, self._draft.stage.bench
        # Where ONNX Runtime itself computes a node wrongly, moving it there cures nothing.
        if not bench.runtime.has_builder and not draft.only_refusals:
            return None
        found = split_workaround(bench, draft.variant, draft.left_out(), draft.cases, directory, self._build_only)
        if found and found.parts and self._course:
            found.changes.append("The parts were checked on single steps, and not on their own state.")
        return found

    def _planned(self, lost_range: bool, directory: Path) -> Workaround | None:
        """The repaired model with a precision plan, if it needs one."""
        route, course = self._draft.route(), self._course
        if not (route and route.can_plan and (lost_range or (course and course.drifts) or route.misses_budget())):
            return None
        if (notes := self._notes()) is None:
            return None
        found = route.hand_back(directory, lost_range, course)
        found.changes[:0] = [*map(str, self._draft.variant.changes), *notes] if found.model else []
        return found

    def _as_it_is(self, proof: Probe, notes: list[str], directory: Path) -> Workaround:
        draft, bench = self._draft, self._draft.stage.bench
        runtime, config = bench.runtime, bench.config
        original, graph = draft.original.variant.graph, draft.variant.graph
        ran = proof.result.status == "ran"
        changes = [*map(str, draft.variant.changes), *notes, *lost_defaults(original, graph)]
        if proof.blank:
            changes.append(f"This data leaves nothing to compare in {listing(proof.blank)}. Check it with other data.")
        compared = ran and not proof.blank
        found = Workaround(compared or self._build_only, changes=changes, checked="run" if compared else "build")
        if graph is not original or runtime.converts(config):
            found.model = "workaround.onnx"
            save_model(bench.subject.as_built(graph, config), directory / found.model)
        left = runtime.after_conversion(config)
        found.flags = list(map(shlex.quote, (trtexec_flags if runtime.is_tensorrt else our_flags)(left)))
        if config.disabled_optimizers:
            found.flags.append(f"disabled_optimizers={list(config.disabled_optimizers)}")
        found.latency_ms = _milliseconds(self._latency)
        found.original_latency_ms = _milliseconds(self._original_latency)
        if self._course is not None:
            self._course.vouch_for(found)
        return found


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 4)
