"""What every run starts and ends with: the model, the samples, the two sides, and the saved report."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .backends import backend_named
from .backends.pool import Pool
from .compare.judgement import Tolerance
from .config.build import BuildConfig, parsed
from .config.spellings import our_flags
from .config.values import parse_size
from .core.clock import OutOfTime
from .core.errors import InputError, SetupError
from .core.results import Report
from .core.text import counted
from .core.version import VERSION
from .data.dataset import Dataset
from .data.load import find_inputs
from .data.script import run_script
from .model.graph import Graph
from .model.load import load_model
from .model.operators import is_quantizing
from .model.profile import FLAGS, parse_shapes
from .model.spec import TensorSpec
from .probe.checker import Checker, precision_of
from .probe.comparison import Judge
from .probe.prober import Prober
from .reference.walk import Reference
from .report.folder import save_report
from .report.junit import clear_junit, write_junit
from .report.page import write_page
from .task import Progress, Task

# The rest of a time limit is kept for writing and verifying what was found.
_SEARCH_SHARE = 0.85


class Session:
    def __init__(self, task: Task, progress: Progress) -> None:
        self.options, self.clock = task.options, task.clock
        self.report = Report("inconclusive", "", task.directory, model=task.model.name)
        self._task = task
        self._progress = progress
        self._probers: list[Prober] = []

    def close(self) -> None:
        for prober in self._probers:
            prober.close()

    def execute(self, studies: Callable[[Session, Checker, Dataset], None]) -> Report:
        """Load everything, let `studies` fill in the report, and save it."""
        report, options = self.report, self.options
        config, budget = parsed(options), parse_size(options.memory_budget, "--memory-budget")
        self.clock.limit = _SEARCH_SHARE * (options.time_limit or math.inf)
        if options.junit:
            clear_junit(Path(options.junit))
        # The worker loads its runtime while the model is read and recorded.
        prober = self.start_backend(options.python)
        self.progress("Loading the model")
        graph = load_model(self._task.model)
        config = _with_int8(config, graph, prober.kind.has_builder)
        prober.expect(graph, run=not options.build_only)
        tolerance = None if options.atol is options.rtol is None else Tolerance(options.atol or 0, options.rtol or 0)
        try:
            cases = self._cases(graph)
            self.progress("Recording the reference")
            judge = Judge(Reference(options.reference, self.clock), precision_of(config, prober.kind), tolerance)
            studies(self, Checker(prober, judge, config, self._task.scratch, budget, self.progress), cases)
        except (OutOfTime, KeyboardInterrupt) as stop:
            report.summary = self.stopped(stop, "anything could be compared")
            if any(sample.verdict == "fault" for sample in report.samples):
                report.verdict = "fault"
        except SetupError as error:
            report.summary = str(error)
            error.report = self._save()
            raise
        return self._save()

    def start_backend(self, python: str | os.PathLike[str] | None) -> Prober:
        options, folder = self.options, Path(tempfile.mkdtemp(dir=self._task.scratch))
        plugins = [str(Path(path).resolve()) for path in options.plugins]
        pool = Pool(backend_named(options.backend), options, folder, self.clock, str(python or ""), plugins)
        self._probers.append(Prober(pool, options.timeout))
        return self._probers[-1]

    def progress(self, phase: str) -> None:
        self._progress(phase, self._probers[0].builds)

    def describe_sides(self, checker: Checker) -> None:
        """Waits for the backend to load."""
        report, runtime, reference = self.report, checker.runtime, checker.judge.reference
        runtime.check(checker.config)
        report.backend, report.reference, report.flags = runtime.label, reference.label, our_flags(checker.config)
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

    def _cases(self, graph: Graph) -> Dataset:
        options, specs = self.options, [TensorSpec.of(info) for info in graph.inputs]
        texts = options.min_shapes, options.opt_shapes, options.max_shapes
        low, best, high = given = [parse_shapes(text, flag, specs) for text, flag in zip(texts, FLAGS, strict=True)]
        dynamic = {spec.name for spec in specs if spec.dynamic}
        hints = {name: shape for name, shape in (high | low | best).items() if name in dynamic}
        script = options.data_loader_script
        sources = [*self._task.sources, *([run_script(script, self._task.scratch, self.clock)] if script else [])]
        # The path is not resolved: in a Hugging Face cache, the external data lies beside the link.
        return Dataset(graph, self._task.model.absolute(), find_inputs(sources, specs, hints), given)

    def _save(self) -> Report:
        report, prober = self.report, self._probers[0]
        report.probes, report.whole_model_builds = prober.builds, prober.whole_builds
        report.warnings = list(prober.warnings)[:100]
        report.seconds = round(self.clock.elapsed, 2)
        self.close()
        save_report(report)
        write_page(report)
        if self.options.junit:
            write_junit(report, Path(self.options.junit))
        return report


def _with_int8(config: BuildConfig, graph: Graph, has_builder: bool) -> BuildConfig:
    if config.int8 and not graph.quantized:
        raise InputError(
            "--int8 needs a model with QuantizeLinear and DequantizeLinear nodes, since a calibrated engine has "
            "no exact reference. Quantise the model first, or drop --int8."
        )
    # A weakly typed builder refuses Q/DQ nodes without the flag, so no engine of this model can have lacked it.
    return dataclasses.replace(config, int8=config.int8 or (has_builder and any(map(is_quantizing, graph.nodes))))
