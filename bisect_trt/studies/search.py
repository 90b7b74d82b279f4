"""Find a fault, repair it, and go on with the repaired model, until the whole model works.

A real export has several faults, and one hides the next. Cutting a faulty node out would leave another model, with
new inputs and faults of its own, so that is done only when nothing repairs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.results import Workaround
from ..data.dataset import Dataset
from ..probe.fault import Fault, merged
from .events import Event, Notice
from .locate.attribution import in_users_nodes, unexplained_by, with_breakdown
from .locate.investigation import Investigation
from .locate.reducer import Reducer
from .mechanism import with_mechanism
from .steps.follow import Course
from .workaround.draft import Draft
from .workaround.handback import HandBack
from .workaround.repair import Repairer

_MOST_ROUNDS = 24
# Past this size, building the rest of a model that does not parse takes longer than a user would wait for it.
_MOST_NODES_BUILT_AFTER_REJECTION = 2000


@dataclass(frozen=True)
class Faults:
    """All faults so far, for the run to write as findings."""

    faults: Sequence[Fault]


class Search:
    """`first` is the finished investigation of the untouched model, which may have found nothing.

    `faults` are in the user's own nodes. With `workaround`, the slower remedies are tried too, and the model is proved
    and handed back. With the untouched model's `course` through a loop, it has to hold through that loop too.
    """

    def __init__(
        self, first: Investigation, cases: Dataset, build_only: bool, workaround: bool, course: Course | None = None
    ) -> None:
        self.faults: list[Fault] = []
        self.latest = self._first = first
        self.draft = Draft(first.bench, first.recording, cases, first.runs)
        self.repairer = Repairer(self.draft, thorough=workaround)
        self._hand_back = HandBack(self.draft, self.repairer, first.whole, course, build_only)
        self._build_only = build_only
        self._workaround = workaround
        self._tries = 1
        self._reported: set[Fault] = set()

    def run(self, directory: Path, tries_of: Callable[[Fault], int]) -> Iterator[Event | Faults]:
        """`tries_of` tells what the check of a reported fault's zip has shown."""
        draft, hand_back = self.draft, self._hand_back
        yield from self._report(tries_of)
        if not self.faults:
            return
        if self._workaround:
            hand_back.time_original()
        for _ in range(_MOST_ROUNDS):
            version = draft.version
            if self.latest.faults:
                self._treat(self.latest)
            elif self._workaround and not (draft.left_out() or draft.held):
                hand_back.prove(self._tries)
            if draft.version == version or any(fault.cause is None for fault in self._left_unrepaired()):
                break
            yield from self._investigate()
            yield from self._report(tries_of)
        else:
            self.repairer.tried.append(f"The search gave up after {_MOST_ROUNDS} rounds of repairs.")
        if self._workaround:
            yield hand_back.workaround(self.faults, directory)

    def so_far(self) -> list[Fault]:
        """The faults, with those of an investigation that was cut short. This builds nothing."""
        self.latest.keep_partial_result()
        faults = self.faults
        for fault in self.latest.faults:
            own = all(node in self._first.recording.graph.index or node.path for node in fault.members)
            faults = merged(faults, fault) if own and fault not in self._reported else faults
        return faults

    def last_try(self, faults: Sequence[Fault], directory: Path) -> Workaround | None:
        """A workaround from one quick build, for a search that has run out of time. Lost range needs a whole plan."""
        if any(fault.blame != "backend" for fault in faults):
            return None
        return self._hand_back.unoptimised(max(fault.tries for fault in faults), directory)

    def _investigate(self) -> Iterator[Event]:
        draft, earlier = self.draft, self.latest
        stage = draft.stage.after(draft.held) if draft.held else draft.stage
        self.latest = Investigation(stage.bench, stage.recording, self._build_only, after=earlier)
        if left_out := draft.left_out():
            rejected = any(fault.kind == "parse_error" for fault in self.faults)
            parse_only = rejected and len(stage.variant.graph.nodes) > _MOST_NODES_BUILT_AFTER_REJECTION
            if parse_only:
                yield Notice("The rest of the model was parsed but not built. Run again once it parses.")
            self.latest.run_without(left_out, earlier.steps_passed, parse_only)
        else:
            stage.bench.progress("Building the repaired model")
            self.latest.run(draft.evaluate(stage.variant).start())
        yield from map(Notice, self.latest.notices)
        for fault in self.latest.faults:
            what, reason = fault.cause or "the model", fault.failure.message.partition("\n")[0]
            self.repairer.tried.append(f"After that, {what} fails ({fault.kind}). {reason}".strip())

    def _report(self, tries_of: Callable[[Fault], int]) -> Iterator[Faults]:
        """Shrink each new fault, and tell of it at once."""
        latest, first = self.latest, self._first
        for at in range(len(latest.faults)):
            known = self.faults
            while (own := self._as_finding(at)) is not None:
                self.faults = merged(unexplained_by(own, known), own)
                self._reported.add(latest.faults[at])
                yield Faults(self.faults)
                if not self._reduce_again(at, tries_of(own)):
                    break
                self.faults = known
        if latest is not first and (explained := with_breakdown(self.faults, first, latest)) is not None:
            self.faults = explained
            yield Faults(self.faults)

    def _as_finding(self, at: int) -> Fault | None:
        latest, first, fault = self.latest, self._first, self.latest.faults[at]
        self._tries = max(self._tries, fault.tries)
        fault = latest.faults[at] = with_mechanism(fault.but(config=fault.config or latest.bench.config), latest)
        own = fault if latest is first else in_users_nodes(fault, latest, first, self.faults)
        if own is None or self._is_harmless(own):
            return None
        if own.cause is not None and not any(own.repeats(known) for known in self.faults):
            latest.bench.progress(f"Shrinking the repro of {own.cause!r}")
            own = first.shrunk(own)
            latest.faults[at] = fault.but(builds_in_other_type=own.builds_in_other_type)
        return own

    def _reduce_again(self, at: int, tries: int) -> bool:
        """A group that turns out to come and go may hold nodes without which it passed only by luck."""
        latest, fault = self.latest, self.latest.faults[at]
        if tries == 1 or fault.tries > 1 or len(fault.members) == 1 or fault.blame != "backend":
            return False
        reducer = Reducer(latest.bench.with_config(fault.config or latest.bench.config), fault.probe)
        reducer.tries = tries
        cutter = reducer.bench.cutter(reducer.bench.record(fault.probe.case))
        again = latest.locator.finish(reducer, cutter)[0][:1]
        latest.faults[at : at + len(again)] = [new.but(config=fault.config, message=fault.message) for new in again]
        return bool(again)

    def _is_harmless(self, fault: Fault) -> bool:
        """Cutting a model makes outputs of inner tensors, such as a mask that overflows harmlessly."""
        route = self.draft.route() if fault.blame != "backend" and self.draft.left_out() else None
        return route is not None and not route.loses_accuracy

    def _treat(self, latest: Investigation) -> None:
        """Repair what a round found, or else cut it out. Lost range waits until no node is wrong."""
        draft, repairer, version = self.draft, self.repairer, self.draft.version
        wrong = [fault for fault in latest.faults if fault.blame == "backend"]
        if not wrong:
            self._keep_in_range(latest)
        elif self._workaround or not latest.explained or len(wrong) < len(latest.faults):
            stubborn = [fault for fault in wrong if not repairer.repair(fault)]
            # A build of the whole model tells about one fault only if no other has changed meanwhile.
            for fault in () if self._workaround and draft.version != version else stubborn:
                if self._workaround and repairer.repair(fault, latest.whole or fault.probe):
                    break
                draft.leave_out([fault])

    def _left_unrepaired(self) -> list[Fault]:
        left_out = set(self.draft.left_out())
        return [fault for fault in self.latest.faults if not left_out.isdisjoint(fault.members)]

    def _keep_in_range(self, latest: Investigation) -> None:
        """The precision plan is the remedy for lost range. If the model is wrong even with it, look beneath it."""
        draft, route, fault = self.draft, self.draft.route(), latest.faults[0]
        if route is None and self._workaround and self.repairer.repair(fault, latest.whole or fault.probe):
            return
        if route is None or draft.held or self._is_harmless(fault) or not route.has_plan():
            draft.leave_out(latest.faults)
        elif (config := route.beneath_the_plan()) is not None:
            draft.hold(dataclasses.replace(draft.variant, config=config))
