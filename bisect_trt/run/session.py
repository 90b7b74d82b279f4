"""What every run starts and ends with: the model, the samples, the two sides, and the saved report."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from ..compare.judgement import Tolerance
from ..config.build import FLAGS as BUILD_FLAGS
from ..config.build import BuildConfig, parsed
from ..config.spellings import our_flags
from ..config.values import parse_size, parse_types
from ..core.clock import OutOfTime
from ..core.errors import SetupError
from ..core.progress import Loading, Progress
from ..core.results import Report
from ..core.text import counted
from ..core.version import VERSION
from ..data import Sample
from ..data.dataset import Dataset
from ..data.load import StoredSample, find_inputs
from ..data.script import run_script
from ..model.build_config import FLOAT_TYPES, fit_config
from ..model.graph import Graph
from ..model.load import load_model
from ..model.profile import FLAGS, parse_shapes
from ..model.spec import TensorSpec
from ..probe.bench import Bench, precision_of
from ..probe.comparison import Judge
from ..probe.prober import Prober
from ..probe.sides import ReferenceSide
from ..reference.walk import Reference
from ..report.folder import save_report
from ..report.junit import clear_junit, write_junit
from ..report.page import write_page
from ..studies.events import Event, Events
from ..studies.steps.carry import Carry
from .ledger import Ledger
from .options import pasted_line, saves_timings
from .task import Task

# The rest of a time limit is kept for writing and verifying what was found.
_SEARCH_SHARE = 0.85
_MOST_STOPS = 3

Study = Callable[["Session", Bench, Dataset], Events]


class Session:
    def __init__(self, task: Task, progress: Progress) -> None:
        self.options, self.clock = task.options, task.clock
        self.report = Report("inconclusive", "", task.directory, model=task.model.name)
        self.interrupted = False
        self._task = task
        self._progress = progress
        self._probers: list[Prober] = []
        self._pasted = pasted_line(task.options)
        self._notices = [self._pasted.describe()] if task.options.from_command else []

    def close(self) -> None:
        for prober in self._probers:
            prober.close()

    def execute(self, study: Study) -> Report:
        """Load the model and start both sides, then follow the study."""
        options = self.options
        config, budget = parsed(options), parse_size(options.memory_budget, "--memory-budget")
        # The worker loads its runtime while the model is read and recorded.
        prober = self.start_backend(options.python)
        self.progress(Loading("Loading the model"))
        graph = load_model(self._task.model)
        config, notices = fit_config(
            config, graph, prober.kind.is_tensorrt, calibrates=self._task.command == "precision"
        )
        if self._pasted.best and prober.runtime.has(BUILD_FLAGS["bf16"]):
            config = dataclasses.replace(config, bf16=True)
        self._notices += notices + _workspace_notice(options)
        prober.expect(graph, run=not options.build_only)
        tolerance = None if options.atol is options.rtol is None else Tolerance(options.atol or 0, options.rtol or 0)

        def events() -> Events:
            cases = self.cases(graph, config)
            self.progress("Recording the reference")
            judge = Judge(Reference(options.reference, self.clock), precision_of(config, prober.kind), tolerance)
            truth, scratch = ReferenceSide(judge.rounding), self._task.scratch
            self.report.reference = judge.rounding.label
            yield from study(self, Bench(truth, prober, judge, config, scratch, budget, self.progress), cases)

        return self.follow(events())

    def follow(self, events: Iterable[Event]) -> Report:
        """Take a study's events, and save the report. This is the one place where Ctrl-C and the time limit end up."""
        report, options = self.report, self.options
        ledger, stopped = Ledger(report, self._write), None
        self.clock.limit = _SEARCH_SHARE * (options.time_limit or math.inf)
        if options.junit:
            clear_junit(Path(options.junit))
        report.complete = False
        # What a stop salvages may be stopped in turn. It is then asked for again, and has to hurry.
        for _ in range(_MOST_STOPS):
            try:
                for event in ledger.salvage() if stopped else events:
                    ledger.take(event)
                break
            except (OutOfTime, KeyboardInterrupt) as stop:
                self.interrupted |= isinstance(stop, KeyboardInterrupt)
                stopped = stopped or stop
                self.clock.limit = options.time_limit or math.inf
                for prober in self._probers:
                    prober.abandon()
            except SetupError as error:
                ledger.close(str(error))
                error.report = self._save()
                raise
        goal = "the whole model was checked" if report.rows else "anything could be compared"
        ledger.close(self.stopped(stopped, goal) if stopped else None)
        return self._save()

    @contextlib.contextmanager
    def whole_time_limit(self) -> Iterator[None]:
        """Lend the part of the time limit that is kept for writing findings."""
        limit, self.clock.limit = self.clock.limit, self.options.time_limit or math.inf
        yield
        self.clock.limit = limit

    def start_backend(self, python: str | os.PathLike[str] | None) -> Prober:
        pool = self._task.pool if python == self.options.python and not self._probers else self._task.start_pool(python)
        self._probers.append(Prober(pool, self.options.timeout))
        self._probers[-1].saves_timings = saves_timings(self.options)
        return self._probers[-1]

    def progress(self, phase: str) -> None:
        self._progress(phase, self._probers[0].builds if self._probers else 0)

    def describe_sides(self, bench: Bench) -> None:
        """Waits for the backend to load."""
        report, runtime, reference = self.report, bench.runtime, bench.reference
        if unused := runtime.check(bench.config):
            self._notices.append(f"{runtime.label} has no use for {', '.join(unused)}.")
        report.backend, report.reference, report.flags = runtime.label, reference.label, our_flags(bench.config)
        facts = {"backend": runtime.label, "reference": reference.label, "bisect-trt": VERSION}
        report.environment = facts | runtime.machine | runtime.packages

    def stopped(self, stop: BaseException, goal: str) -> str:
        """Why the run ended early, and how far it had got."""
        cause = "The time limit ran out" if isinstance(stop, OutOfTime) else "The run was interrupted"
        verdicts = Counter(sample.verdict for sample in self.report.samples)
        if not verdicts.keys() - {"inconclusive"}:
            return f"{cause} before {goal}."
        failed = f" and {verdicts['fault']:,} failed" if verdicts["fault"] else ""
        return (
            f"{cause} before the check was complete. Of {counted(verdicts.total(), 'sample')}, "
            f"{verdicts['agree']:,} passed{failed}."
        )

    def cases(self, graph: Graph, config: BuildConfig) -> Dataset:
        options, specs = self.options, [TensorSpec.of(info) for info in graph.inputs]
        texts = options.min_shapes, options.opt_shapes, options.max_shapes
        low, best, high = given = [parse_shapes(text, flag, specs) for text, flag in zip(texts, FLAGS, strict=True)]
        dynamic = {spec.name for spec in specs if spec.dynamic}
        best = best | parse_shapes(self._pasted.shapes, "--shapes", specs)
        hints = {name: shape for name, shape in (high | low | best).items() if name in dynamic}
        script = options.data_loader_script
        sources = [*self._task.sources, *([run_script(script, self._task.scratch, self.clock)] if script else [])]
        # Data is read in the types that the engine takes, which are those of raw files made for it.
        types = parse_types(config.input_types)
        bound = [
            dataclasses.replace(spec, dtype=FLOAT_TYPES.get(types.get(spec.name, ""), spec.dtype)) for spec in specs
        ]
        carry = Carry.parse(options.carry, graph) if options.carry else None
        state = [spec for spec in bound if carry and spec.name in carry.sources]
        optional = [*state, *map(TensorSpec.of, graph.defaults.values())]
        samples = find_inputs(sources, [spec for spec in bound if spec not in state], hints, optional)
        samples = carry.with_state(samples) if carry else samples
        if types:
            samples = [StoredSample(stored.name, partial(_in_model_types, stored, specs)) for stored in samples]
        # The path is not resolved: in a Hugging Face cache, the external data lies beside the link.
        fixed = any(prober.kind.is_tensorrt for prober in self._probers)
        return Dataset(graph, self._task.model.absolute(), samples, given, fixes_defaults=fixed)

    def _write(self) -> None:
        report = self.report
        for prober in self._probers[:1]:
            report.probes, report.whole_model_builds = prober.builds, prober.whole_builds
            report.warnings = list(prober.warnings)[:100]
        report.notices = list(dict.fromkeys([*self._notices, *report.notices]))
        report.seconds = round(self.clock.elapsed, 2)
        save_report(report)

    def _save(self) -> Report:
        self.close()
        self._write()
        write_page(self.report)
        if self.options.junit:
            write_junit(self.report, Path(self.options.junit))
        return self.report


def _in_model_types(stored: StoredSample, specs: list[TensorSpec]) -> Sample:
    sample = stored.read()
    arrays = sample.arrays | {spec.name: sample.arrays[spec.name].astype(spec.dtype, copy=False) for spec in specs}
    return dataclasses.replace(sample, arrays=arrays)


def _workspace_notice(options: BuildConfig) -> list[str]:
    size = str(options.workspace)
    if not size.isdigit() or int(size) >= 2**20:
        return []
    return [f"--workspace {size} is {size} bytes, where trtexec would read MiB. For that, write {size}M."]
