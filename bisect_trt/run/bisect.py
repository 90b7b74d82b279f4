"""The main command's studies, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..compare.accuracy import Budget
from ..core.results import Workaround
from ..core.text import listing
from ..data.dataset import Dataset
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..studies import events
from ..studies.agreement import conclusion
from ..studies.ends import has_given_range, try_ends
from ..studies.events import Doubt, Events, IfStopped, Notice, Table
from ..studies.locate.investigation import Investigation
from ..studies.locate.table import marked
from ..studies.outside.check import UserOutputCheck
from ..studies.precision.table import clear_harmless_range
from ..studies.providers import mark_providers
from ..studies.safe_profile import profile_advice
from ..studies.samples import Samples
from ..studies.search import Faults, Search
from ..studies.steps.follow import Course
from ..studies.sweep import Sweep
from .findings import FindingWriter
from .session import Session
from .steps import follow_untouched, unroll


def run_studies(budget: Budget | None, session: Session, bench: Bench, cases: Dataset) -> Events:
    bench = dataclasses.replace(bench, judge=dataclasses.replace(bench.judge, budget=budget))
    course = None
    if loop := (yield from unroll(session.options, bench, cases)):
        session.describe_sides(bench)
        course = yield from follow_untouched(session.options, bench, loop)
        cases = loop.samples(course.suspects if course else None)
    yield from _Bisection(session, bench, cases, course).run()


class _Bisection:
    def __init__(self, session: Session, bench: Bench, cases: Dataset, course: Course | None) -> None:
        self._session = session
        self._options = options = session.options
        self._bench = bench
        self._cases = cases
        self._course = course
        self._outside = UserOutputCheck(bench, options.observed, options.expected, options.engine)
        self._samples = Samples(bench, cases, options.build_only, self._outside.needs_outputs)
        self._sweep = Sweep(bench, self._samples) if options.sweep else None
        self._writer = FindingWriter(session, bench)
        self._search: Search | None = None
        self._untried: list[str] = []

    def run(self) -> Events:
        yield events.Samples(self._samples.results)
        yield IfStopped(self._so_far)
        yield from self._start()
        yield from self._screen()
        yield from self._check_untouched_model()
        yield from self._repair_and_go_on()
        yield from self._conclude()

    def _start(self) -> Events:
        bench, cases = self._bench, self._cases
        self._outside.read(self._samples.recording(0), len(cases))
        if budget := bench.judge.budget:
            yield from map(Notice, budget.check(self._samples.truth()))
        bench.progress("Starting the backend")
        self._session.describe_sides(bench)
        if bench.runtime.converts(bench.config):
            yield Notice(f"{bench.runtime.label} takes precision from the model's types, so it got a converted graph.")
        self._outside.run_engine(cases)

    def _screen(self) -> Events:
        """Put what the screen finds on disk at once. The untouched model may take minutes to confirm it."""
        course = self._course
        if course and course.unbuilt:
            self._samples.untouched.adopt(self._cases.by_size()[0], course.unbuilt)
        investigation = self._samples.prepare()
        if course and course.steps:
            return  # The untouched model has run already, and another build could take the place of its engine.
        if investigation.runs and (self._bench.subject.overlaps or investigation.screen.is_worthwhile):
            investigation.screen.run(only_first=True)
            if investigation.screen.wrong:
                faults = [investigation.shrunk(fault) for fault in investigation.screen.wrong[:1]]
                yield self._writer.write(faults, confirmed=False)
                investigation.screen.run()

    def _check_untouched_model(self) -> Events:
        samples, sweep = self._samples, self._sweep
        if (sweep or len(self._cases) > 1 or has_given_range(self._cases)) and samples.run_all():
            if sweep:
                sweep.run()
            elif has_given_range(self._cases) and not samples.count("fault"):
                self._untried = list(try_ends(self._bench, samples))
        samples.investigate()
        self._session.describe_sides(self._bench)  # The reference may have moved to the CPU.
        index, first = samples.decisive()
        # What a fault needs of an earlier sample would be taken for a need of its shapes.
        for fault in (fault for fault in first.faults[:1] if not fault.cut.before):
            boundaries = sweep.boundaries() if sweep else []
            first.faults[0] = fault = fault.noting(*boundaries).but(boundaries=boundaries)
            # A fault that comes and goes could pass by luck.
            if fault.rate is None and (boundaries or fault.probe.case.profile):
                first.faults[0] = fault.noting(*profile_advice(self._bench, samples, index, sweep))
        if not first.faults:
            yield self._writer.write([])
        yield from self._outside.diagnose(samples)

    def _repair_and_go_on(self) -> Events:
        options, samples, directory = self._options, self._samples, self._session.report.directory
        first, course = samples.decisive()[1], self._course
        search = self._search = Search(first, self._cases, options.build_only, options.workaround, course)
        for event in search.run(directory, self._writer.tries):
            yield from self._findings(event.faults) if isinstance(event, Faults) else [event]
        if samples.count("agree") == len(samples.results) and (route := search.draft.route()):
            # A loop has been held to the budget on all its steps, with near ties excused.
            diagnoses = [] if course else route.check_budget(samples.results)
            yield from diagnoses
            if (diagnoses or (course and course.drifts)) and options.workaround and route.can_plan:
                yield route.hand_back(directory, False, course)

    def _conclude(self) -> Events:
        search, (index, first) = self._search, self._samples.decisive()
        assert search is not None
        if not search.faults and first.avoided is None:
            clear_harmless_range(first.table)
        if route := search.draft.route():
            route.annotate(first.table, first.recording, index)
            yield from route.record(self._session.report.directory)
        yield from self._notices(index, first)
        yield from self._findings(search.faults)
        unrun = self._course.summary if self._course and self._course.unbuilt and not search.faults else None
        if doubt := first.doubt or search.latest.doubt or self._outside.doubt or unrun:
            yield Doubt(doubt)
        elif not search.faults:
            yield conclusion(first, self._cases, self._options.build_only, self._untried)

    def _so_far(self) -> Events:
        if self._samples.keep_partial_result():
            index, first = self._samples.decisive()
            yield from self._notices(index, first)
            faults = self._search.so_far() if self._search else first.faults
            if faults or first.whole is not None:
                yield from self._findings(faults)
            if faults and self._options.workaround and self._session.report.workaround is None:
                tried = self._search.repairer.tried if self._search else []
                yield Workaround(False, tried=[*tried, "The search for a workaround was stopped early."])
                search = self._search or Search(first, self._cases, self._options.build_only, True, self._course)
                if not self._session.interrupted and (found := search.last_try(faults, self._session.report.directory)):
                    yield found

    def _findings(self, faults: Sequence[Fault]) -> Events:
        index, first = self._samples.decisive()
        yield Table(marked(first.table, faults), self._cases.names[index])
        yield self._writer.write(faults)

    def _notices(self, index: int, first: Investigation) -> Events:
        samples, bench = self._samples, self._bench
        texts = [*samples.notice(index), *self._cases.notices[index]]
        if borrowed := listing(sorted(bench.reference.kernels.borrowed)):
            texts.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
        texts += [*samples.notices, *first.notices, *self._outside.notices]
        if first.whole is not None and bench.runtime.has_builder:
            texts += mark_providers(list(first.table.values()), first.whole.result)
        return (Notice(text) for text in texts)
