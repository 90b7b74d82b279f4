"""The main command's studies, in order."""

from __future__ import annotations

import math

from ..compare.accuracy import Budget
from ..core.clock import OutOfTime
from ..core.text import listing
from ..data.dataset import Dataset
from ..probe.bench import Bench
from ..studies.outside.check import UserOutputCheck
from ..studies.precision.route import PrecisionRoute
from ..studies.safe_profile import profile_advice
from ..studies.samples import Samples
from ..studies.sweep import Sweep
from ..studies.workaround.search import find_workaround
from .findings import FindingWriter
from .session import Session
from .verdict import conclude, sample_notice


def run_studies(budget: Budget | None, session: Session, bench: Bench, cases: Dataset) -> None:
    report, options = session.report, session.options
    outside = UserOutputCheck(bench, options.observed, options.expected, options.engine)
    samples = Samples(bench, cases, options.build_only, outside.needs_outputs)
    report.samples = samples.results
    sweep = Sweep(bench, samples) if options.sweep else None
    outside.read(samples.recording(0), len(cases))
    route = None if options.build_only else PrecisionRoute.of(bench, samples, budget)
    session.progress("Starting the backend")
    session.describe_sides(bench)
    route = route if bench.runtime.can_run else None
    if bench.runtime.converts(bench.config):
        report.notices.append(f"{report.backend} takes precision from the model's types, so it got a converted graph.")
    outside.run_engine(samples.cases)
    stopped = None
    try:
        if not (route and route.investigate_range()):
            if (sweep or len(cases) > 1) and samples.screen() and sweep:
                sweep.run()
            samples.investigate()
            if route:
                route.drop_harmless(samples.decisive()[1])
        report.diagnoses = outside.diagnose(samples)
        if route and samples.count("agree") == len(samples.results):
            report.diagnoses += route.check_budget()
    except (OutOfTime, KeyboardInterrupt) as stop:
        if not samples.keep_partial_result():
            raise
        stopped = stop
    session.describe_sides(bench)  # The reference may have moved to the CPU.
    index, investigation = samples.decisive()
    investigation.doubt = investigation.doubt or outside.doubt
    report.sample = cases.names[index]
    report.notices[:0] = [*sample_notice(samples, index), *cases.notices[index]]
    if borrowed := listing(sorted(bench.reference.kernels.borrowed)):
        report.notices.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
    report.notices += [*samples.notices, *investigation.notices, *outside.notices]

    boundaries = sweep.boundaries() if sweep and investigation.faults else []
    for fault in investigation.faults[:1]:
        fault.notes += boundaries
        # A fault that comes and goes could pass by luck.
        if stopped is None and fault.rate is None and (boundaries or fault.probe.case.profile):
            try:
                fault.notes += profile_advice(bench, samples, index, sweep)
            except (OutOfTime, KeyboardInterrupt):
                bench.subject.abandon()
    session.clock.limit = options.time_limit or math.inf
    pythons = [str(python) for python in options.retry_with] if investigation.faults else []
    others = {python: session.start_backend(python) for python in pythons}
    interrupted = isinstance(stopped, KeyboardInterrupt)
    for number, fault in enumerate(investigation.faults, 1):
        writer = FindingWriter(
            route.bench_of(fault) if route else bench, investigation, report, options.anonymize, others, interrupted
        )
        report.findings.append(writer.write(number, fault))
        interrupted = writer.stopped
    why = session.stopped(stopped, "the whole model was checked") if stopped else None
    conclude(report, investigation, samples.cases, options.build_only, why)
    report.summary = " ".join([report.summary, *boundaries])
    if stopped is not None or interrupted:
        return
    repaired = route is not None and route.finish(report, investigation, index, options.workaround)
    if options.workaround and investigation.faults and not repaired:
        report.workaround = find_workaround(bench, investigation, cases, options.build_only, report.directory)
