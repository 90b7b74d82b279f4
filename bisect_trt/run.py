"""The main command's studies, in order."""

from __future__ import annotations

import contextlib
import math

from .core.clock import OutOfTime
from .core.errors import machine_errors
from .core.results import Report
from .core.text import listing
from .data.dataset import Dataset
from .findings import FindingWriter
from .probe.checker import Checker
from .report.verdict import conclude, sample_notice
from .session import Session
from .studies.outside.check import UserOutputCheck
from .studies.safe_profile import profile_advice
from .studies.samples import Samples
from .studies.sweep import Sweep
from .studies.workaround.search import find_workaround
from .task import Progress, Task


def execute(task: Task, progress: Progress) -> Report:
    """Do a run in this process."""
    with machine_errors(task.directory), contextlib.closing(Session(task, progress)) as session:
        return session.execute(run_studies)


def run_studies(session: Session, checker: Checker, cases: Dataset) -> None:
    report, options = session.report, session.options
    outside = UserOutputCheck(checker, options.observed, options.expected, options.engine)
    samples = Samples(checker, cases, options.build_only, outside.needs_outputs)
    report.samples = samples.results
    sweep = Sweep(checker, samples) if options.sweep else None
    outside.read(samples.recording(0), len(cases))
    session.progress("Starting the backend")
    session.describe_sides(checker)
    if checker.runtime.converts(checker.config):
        report.notices.append(f"{report.backend} takes precision from the model's types, so it got a converted graph.")
    outside.run_engine(samples.cases)
    stopped = None
    try:
        if (sweep or len(cases) > 1) and samples.screen() and sweep:
            sweep.run()
        samples.investigate()
        report.diagnoses = outside.diagnose(samples)
    except (OutOfTime, KeyboardInterrupt) as stop:
        if not samples.keep_partial_result():
            raise
        stopped = stop
    session.describe_sides(checker)  # The reference may have moved to the CPU.
    index, investigation = samples.decisive()
    investigation.doubt = investigation.doubt or outside.doubt
    report.sample = cases.names[index]
    report.notices[:0] = [*sample_notice(samples, index), *cases.notices[index]]
    if borrowed := listing(sorted(checker.judge.reference.kernels.borrowed)):
        report.notices.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
    report.notices += [*samples.notices, *investigation.notices, *outside.notices]

    boundaries = sweep.boundaries() if sweep and investigation.faults else []
    for fault in investigation.faults[:1]:
        fault.notes += boundaries
        # A fault that comes and goes could pass by luck.
        if stopped is None and fault.rate is None and (boundaries or fault.probe.case.profile):
            try:
                fault.notes += profile_advice(checker, samples, index, sweep)
            except (OutOfTime, KeyboardInterrupt):
                checker.prober.abandon()
    session.clock.limit = options.time_limit or math.inf
    pythons = [str(python) for python in options.retry_with] if investigation.faults else []
    others = {python: session.start_backend(python) for python in pythons}
    writer = FindingWriter(checker, report, options.anonymize, others, stopped=isinstance(stopped, KeyboardInterrupt))
    report.findings = [writer.write(number, fault) for number, fault in enumerate(investigation.faults, 1)]
    why = session.stopped(stopped, "the whole model was checked") if stopped else None
    conclude(report, investigation, samples.cases, options.build_only, why)
    report.summary = " ".join([report.summary, *boundaries])
    if options.workaround and investigation.faults and stopped is None and not writer.stopped:
        report.workaround = find_workaround(checker, investigation, report.directory)
