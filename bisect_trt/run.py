"""One run, from the user's files to the report folder."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from .clock import Clock, OutOfTime
from .compare.comparison import Judge
from .compare.envelope import Tolerance
from .data import Sample, Source, load_inputs
from .diagnose.outside import Outside
from .errors import InputError, SetupError
from .model.case import Case
from .model.graph import Graph
from .model.load import load_model
from .model.operators import is_quantizing
from .model.profile import FLAGS, make_profile, parse_shapes
from .model.spec import TensorSpec
from .options import Options, settings_of
from .report.bundle import Bundler
from .report.folder import save_report
from .report.page import write_page
from .report.verdict import conclude
from .results import Report
from .runtime.backend import Backend, Job
from .runtime.child.machine import cuda_driver
from .runtime.kernels import RunFailed
from .runtime.reference import Reference
from .search.investigation import Investigation
from .search.oracle import Oracle, precision_of
from .search.recording import Recording
from .settings import Settings, parse_size
from .text import counted, listing, printable
from .version import VERSION
from .workaround.search import find_workaround

# The rest of a time limit is kept for writing and verifying what was found.
_SEARCH_SHARE = 0.85
# Overlapping builds takes three TensorRT processes of a few GiB each, and holds the weights twice over.
_LEAST_MEMORY_TO_OVERLAP = 24 * 2**30
_MOST_OVERLAPPED_WEIGHTS = 2**29


class Run:
    def __init__(
        self, options: Options, directory: Path, scratch: Path, clock: Clock, progress: Callable[[str, int], None]
    ) -> None:
        self._options = options
        self._scratch = scratch
        self._clock = clock
        self._progress = progress
        self._settings = settings_of(options)
        self._budget = parse_size(options.memory_budget, "--memory-budget")
        self._report = Report("inconclusive", "", directory)
        self._backends: list[Backend] = []

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    def execute(self, model: Path, sources: Sequence[Source]) -> Report:
        report, options = self._report, self._options
        report.model = model.name
        self._clock.limit = _SEARCH_SHARE * (options.time_limit or math.inf)
        # The worker loads its runtime while the model is read and recorded.
        backend = self._backend(options.backend or "auto", options.python)
        self._phase("Loading the model")
        graph = load_model(model)
        cases = self._cases(graph, model, sources)
        self._settings = self._with_int8(graph)
        backend.whole_size = sum(node.op_type != "Constant" for node in graph.ancestors(graph.output_names))
        on_tensorrt = not (options.backend or "").startswith("ort:")
        if on_tensorrt and not options.build_only and _has_room_to_overlap(graph) and cuda_driver():
            backend.overlap_builds()
        try:
            self._investigate(backend, cases)
        except (OutOfTime, KeyboardInterrupt) as stop:
            report.summary = f"{_stopped(stop)} before anything could be compared."
        except SetupError as error:
            report.summary = str(error)
            error.report = self._save(backend)
            raise
        return self._save(backend)

    def _backend(self, name: str, python: str | os.PathLike[str] | None) -> Backend:
        options = self._options
        folder = self._scratch / f"backend-{len(self._backends)}"
        folder.mkdir()
        plugins = [str(Path(path).resolve()) for path in options.plugins]
        backend = Backend(
            name, folder, self._clock, str(python) if python else None, plugins, options.timeout, options.tf32
        )
        self._backends.append(backend)
        return backend

    def _phase(self, phase: str) -> None:
        self._progress(phase, self._backends[0].builds)

    def _cases(self, graph: Graph, model: Path, sources: Sequence[Source]) -> list[tuple[Sample, Case]]:
        options, specs = self._options, [TensorSpec.of(info) for info in graph.inputs]
        texts = options.min_shapes, options.opt_shapes, options.max_shapes
        low, best, high = given = [parse_shapes(text, flag, specs) for text, flag in zip(texts, FLAGS, strict=True)]
        dynamic = {spec.name for spec in specs if spec.dynamic}
        hints = {name: shape for name, shape in (high | low | best).items() if name in dynamic}
        return [
            (sample, Case(graph, sample.arrays, make_profile(given, specs, sample.arrays), model.resolve()))
            for sample in load_inputs(sources, specs, hints)
        ]

    def _with_int8(self, graph: Graph) -> Settings:
        quantized = any(
            proto.op_type.endswith("uantizeLinear") for proto in graph.reached(n.proto for n in graph.nodes)
        )
        if self._settings.int8 and not quantized:
            raise InputError(
                "--int8 needs a model with QuantizeLinear and DequantizeLinear nodes, since a calibrated engine has "
                "no exact reference. Quantise the model first, or drop --int8."
            )
        # A weakly typed builder refuses Q/DQ nodes without the flag, so no engine of this model can have lacked it.
        implied = any(map(is_quantizing, graph.nodes)) and not (self._options.backend or "").startswith("ort:c")
        return dataclasses.replace(self._settings, int8=quantized and (implied or self._settings.int8))

    def _investigate(self, backend: Backend, cases: list[tuple[Sample, Case]]) -> None:
        report, options = self._report, self._options
        self._phase("Recording the reference")
        reference = Reference(options.reference, self._clock)
        tolerance = None if options.atol is options.rtol is None else Tolerance(options.atol or 0, options.rtol or 0)
        judge = Judge(reference, precision_of(self._settings, options.backend or "auto"), tolerance)
        oracle = Oracle(backend, judge, self._settings, self._scratch, self._budget, self._phase)
        recording = _record(oracle, cases[0][1])
        outside = Outside(options, oracle)
        outside.read(recording, 0)
        self._phase("Starting the backend")
        backend.check_settings(self._settings)
        self._describe(backend, reference)
        if backend.converts(self._settings):
            report.notices.append(
                f"{report.backend} takes precision from the model's types, so it got a converted graph."
            )
        index = self._failing_sample(oracle, cases) if len(cases) > 1 and not recording.foreign else 0
        if index:
            recording = _record(oracle, cases[index][1])
            outside.read(recording, index)
        borrowed = listing(sorted(reference.kernels.borrowed))
        if borrowed:
            report.notices.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
        report.sample = cases[index][0].label
        report.notices[:0] = cases[index][0].notices
        outside.run_engine(recording)

        investigation = Investigation(oracle, recording, options.build_only)
        stopped = None
        try:
            investigation.run()
            if investigation.refuted_on_cpu():
                report.notices.append("ONNX Runtime is wrong on CUDA for this model, so the reference ran on the CPU.")
                reference.kernels.device = "cpu"
                self._describe(backend, reference)
                oracle = oracle.with_settings(self._settings)
                investigation = Investigation(oracle, _record(oracle, recording.case))
                investigation.run()
            report.diagnoses = outside.diagnose(investigation)
        except (OutOfTime, KeyboardInterrupt) as stop:
            stopped = stop
            backend.abandon()
            investigation.salvage()
        self._clock.limit = options.time_limit or math.inf
        self._write_findings(oracle, investigation, isinstance(stopped, KeyboardInterrupt))
        report.notices += [*investigation.notices, *outside.notices]
        conclude(report, investigation, options.build_only, _stopped(stopped) if stopped else None)
        if options.workaround and investigation.faults and stopped is None:
            report.workaround = find_workaround(oracle, investigation, report.directory)

    def _failing_sample(self, oracle: Oracle, cases: list[tuple[Sample, Case]]) -> int:
        job = Job(run=not self._options.build_only, reuse=True)
        for index, (sample, case) in enumerate(cases):
            self._phase(f"Running sample {index + 1} of {len(cases)}")
            probe = oracle.assess(case, oracle.backend.run(case, oracle.settings, job, "confirm"))
            if not probe.passed or probe.outcome.status != "ran":
                ordinal = f"Sample {index + 1} of {len(cases)} ({printable(sample.label)})"
                self._report.notices.append(f"{ordinal} is the first that {'fails' if probe.failure else 'was tried'}.")
                return index
        self._report.notices.append(
            f"The outputs agree on all {counted(len(cases), 'sample')}; the table is of the first."
        )
        return 0

    def _write_findings(self, oracle: Oracle, investigation: Investigation, interrupted: bool) -> None:
        report, options = self._report, self._options
        pythons = [str(python) for python in options.retry_with] if investigation.faults else []
        others = {python: self._backend(options.backend or "auto", python) for python in pythons}
        bundler = Bundler(oracle, report.directory, report.environment, options.anonymize, others)
        bundler.stopped = interrupted
        report.findings = [bundler.write(number, fault) for number, fault in enumerate(investigation.faults, 1)]

    def _describe(self, backend: Backend, reference: Reference) -> None:
        report, runtime = self._report, backend.runtime
        report.backend, report.reference, report.flags = runtime.label, reference.label, self._settings.flags()
        facts = {"backend": runtime.label, "reference": reference.label, "bisect-trt": VERSION}
        report.environment = facts | runtime.machine | runtime.packages

    def _save(self, backend: Backend) -> Report:
        report = self._report
        report.probes, report.whole_model_builds = backend.builds, backend.whole_builds
        report.warnings = list(backend.warnings)[:100]
        report.seconds = round(self._clock.elapsed, 2)
        self.close()
        save_report(report)
        write_page(report)
        return report


def _has_room_to_overlap(graph: Graph) -> bool:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return memory >= _LEAST_MEMORY_TO_OVERLAP and graph.weight_bytes < _MOST_OVERLAPPED_WEIGHTS


def _record(oracle: Oracle, case: Case) -> Recording:
    try:
        return oracle.record(case)
    except RunFailed as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on this data, at {error}\n"
            "There is no right answer to compare with. Give real data with --input, or fix the export."
        ) from error


def _stopped(stop: BaseException) -> str:
    return "The time limit ran out" if isinstance(stop, OutOfTime) else "The run was interrupted"
