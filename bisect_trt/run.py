"""The main command's studies, in order."""

from __future__ import annotations

import contextlib
import math

from .core.clock import OutOfTime
from .core.errors import machine_errors
from .core.results import Report
from .core.text import listing
from .findings import FindingWriter
from .probe.checker import Checker
from .report.verdict import conclude, sample_notice
from .session import Cases, Session
from .studies.outside.check import UserOutputCheck
from .studies.samples import Samples
from .studies.workaround.search import find_workaround
from .task import Progress, Task


def execute(task: Task, progress: Progress) -> Report:
    """Do a run in this process."""
    with machine_errors(task.directory), contextlib.closing(Session(task, progress)) as session:
        return session.execute(run_studies)


def run_studies(session: Session, checker: Checker, cases: Cases) -> None:
    report, options = session.report, session.options
    samples = Samples(checker, [sample.label for sample, _ in cases], [case for _, case in cases], options.build_only)
    report.samples = samples.results
    outside = UserOutputCheck(checker, options.observed, options.expected, options.engine)
    outside.read(samples.recording(0), len(cases))
    session.progress("Starting the backend")
    session.describe_sides(checker)
    if checker.runtime.converts(checker.config):
        report.notices.append(f"{report.backend} takes precision from the model's types, so it got a converted graph.")
    outside.run_engine(samples.cases)
    stopped = None
    try:
        samples.investigate(samples.screen())
        report.diagnoses = outside.diagnose(samples)
    except (OutOfTime, KeyboardInterrupt) as stop:
        if not samples.keep_partial_result():
            raise
        stopped = stop
    session.describe_sides(checker)  # The reference may have moved to the CPU.
    index, investigation = samples.decisive()
    investigation.doubt = investigation.doubt or outside.doubt
    report.sample = cases[index][0].label
    report.notices[:0] = [*cases[index][0].notices, *sample_notice(samples.results, index)]
    if borrowed := listing(sorted(checker.judge.reference.kernels.borrowed)):
        report.notices.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
    report.notices += [*samples.notices, *investigation.notices, *outside.notices]

    session.clock.limit = options.time_limit or math.inf
    pythons = [str(python) for python in options.retry_with] if investigation.faults else []
    others = {python: session.start_backend(python) for python in pythons}
    writer = FindingWriter(checker, report, options.anonymize, others, stopped=isinstance(stopped, KeyboardInterrupt))
    report.findings = [writer.write(number, fault) for number, fault in enumerate(investigation.faults, 1)]
    why = session.stopped(stopped, "the whole model was checked") if stopped else None
    conclude(report, investigation, samples.cases, options.build_only, why)
    if options.workaround and investigation.faults and stopped is None and not writer.stopped:
        report.workaround = find_workaround(checker, investigation, report.directory)
