"""The studies of `bisect-trt precision`, in order."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ..compare.accuracy import Budget
from ..core.errors import SetupError
from ..data.dataset import Dataset
from ..model.load import load_model
from ..model.values import BFLOAT16
from ..probe.bench import Bench
from ..probe.sides import ReferenceSide
from ..studies.events import Doubt, Events, Notice
from ..studies.precision.engines import Engines
from ..studies.precision.own_state import default_budget
from ..studies.precision.setup import Untellable, config_for, simulate
from ..studies.precision.study import PrecisionStudy
from .session import Session
from .steps import unroll


def run_precision(budget: Budget, session: Session, bench: Bench, cases: Dataset) -> Events:
    options = session.options
    original = load_model(Path(options.float_model)) if options.float_model else None
    truth = dataclasses.replace(bench, truth=ReferenceSide(bench.reference, original))
    if loop := (yield from unroll(options, truth, cases)):
        cases, budget = loop.samples(), budget if options.accuracy else default_budget(budget, loop)
        bench = dataclasses.replace(bench, judge=dataclasses.replace(bench.judge, budget=budget))
    yield from (Notice(notice) for notices in cases.notices for notice in notices)
    try:
        repairs = simulate(bench, cases, budget, original)
    except Untellable as error:
        yield Doubt(str(error))
        return
    yield from map(Notice, filter(None, [*budget.check(repairs.simulation.expected), repairs.simulation.cases.notice]))
    engines = None
    try:
        session.progress("Starting the backend")
        if repairs.half != BFLOAT16 or bench.runtime.has_bf16:
            bench = bench.with_config(config_for(repairs, bench))
            session.describe_sides(bench)
            engines = Engines(bench, repairs.simulation, options.build_only)
        else:
            yield Notice(f"{bench.runtime.label} has no bf16, so this rests on the simulation alone.")
    except SetupError as error:
        if options.backend:
            raise
        yield Notice(f"There is no backend, so this rests on the simulation alone. {error}")
    study = PrecisionStudy(bench, repairs, engines, session.report.directory, options.build_only, loop)
    yield from study.run(cases.names)
