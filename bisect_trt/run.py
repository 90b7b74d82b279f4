"""The main command's studies, in order."""

from __future__ import annotations

import contextlib
import math
from functools import partial
from pathlib import Path

from .compare.accuracy import Budget
from .core.clock import OutOfTime
from .core.errors import SetupError, machine_errors
from .core.results import Report
from .core.text import listing
from .data.dataset import Dataset
from .findings import FindingWriter
from .model.load import load_model
from .model.values import BFLOAT16
from .probe.checker import Checker
from .report.verdict import conclude, sample_notice
from .session import Session
from .studies.outside.check import UserOutputCheck
from .studies.precision.engines import Engines
from .studies.precision.route import PrecisionRoute
from .studies.precision.study import PrecisionStudy, Untellable, config_for, simulate
from .studies.safe_profile import profile_advice
from .studies.samples import Samples
from .studies.sweep import Sweep
from .studies.workaround.search import find_workaround
from .task import Progress, Task


def execute(task: Task, progress: Progress) -> Report:
    """Do a run in this process."""
    with machine_errors(task.directory), contextlib.closing(Session(task, progress)) as session:
        given = task.options.accuracy
        budget = Budget.parse([given] if isinstance(given, str) else given)
        if task.command == "precision":
            return session.execute(partial(run_precision, budget))
        return session.execute(partial(run_studies, budget if given else None))


def run_precision(budget: Budget, session: Session, checker: Checker, cases: Dataset) -> None:
    report, options = session.report, session.options
    original = load_model(Path(options.float_model)) if options.float_model else None
    report.reference = checker.judge.reference.label
    report.notices += dict.fromkeys(notice for notices in cases.notices for notice in notices)
    try:
        repairs = simulate(checker, cases, budget, original)
    except Untellable as error:
        report.summary = str(error)
        return
    engines = None
    try:
        session.progress("Starting the backend")
        if repairs.half != BFLOAT16 or checker.runtime.has_bf16:
            checker = checker.with_config(config_for(repairs, checker))
            session.describe_sides(checker)
            engines = Engines(checker, repairs.simulation, options.build_only)
        else:
            report.notices.append(f"{checker.runtime.label} has no bf16, so this rests on the simulation alone.")
    except SetupError as error:
        if options.backend:
            raise
        report.notices.append(f"There is no backend, so this rests on the simulation alone. {error}")
    PrecisionStudy(report, checker, repairs, engines).run(cases.names)
    if options.build_only and report.workaround and report.workaround.checked == "build":
        report.workaround.verified = True


def run_studies(budget: Budget | None, session: Session, checker: Checker, cases: Dataset) -> None:
    report, options = session.report, session.options
    outside = UserOutputCheck(checker, options.observed, options.expected, options.engine)
    samples = Samples(checker, cases, options.build_only, outside.needs_outputs)
    report.samples = samples.results
    sweep = Sweep(checker, samples) if options.sweep else None
    outside.read(samples.recording(0), len(cases))
    route = None if options.build_only else PrecisionRoute.of(checker, samples, budget)
    session.progress("Starting the backend")
    session.describe_sides(checker)
    route = route if checker.runtime.can_run else None
    if checker.runtime.converts(checker.config):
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
    interrupted = isinstance(stopped, KeyboardInterrupt)
    for number, fault in enumerate(investigation.faults, 1):
        writer = FindingWriter(
            route.checker_of(fault) if route else checker, investigation, report, options.anonymize, others, interrupted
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
        report.workaround = find_workaround(checker, investigation, cases, options.build_only, report.directory)
