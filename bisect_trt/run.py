"""One run, from the user's files to the report folder."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from .clock import Clock, OutOfTime
from .compare.comparison import Judge
from .compare.judgement import Tolerance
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
from .runtime.backend import Backend
from .runtime.child.machine import cuda_driver
from .runtime.kernels import RunFailed
from .runtime.reference import Reference
from .search.investigation import Investigation
from .search.oracle import Oracle, precision_of
from .search.recording import Recording
from .search.samples import Samples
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
            report.summary = self._stopped(stop, "anything could be compared")
            if any(sample.verdict == "fault" for sample in report.samples):
                report.verdict = "fault"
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
        # The path is not resolved: in a Hugging Face cache, the external data lies beside the link.
        return [
            (sample, Case(graph, sample.arrays, make_profile(given, specs, sample.arrays), model.absolute()))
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
        outside.read(recording, len(cases))
        samples = Samples([sample.label for sample, _ in cases], [case for _, case in cases])
        report.samples = samples.results
        self._phase("Starting the backend")
        backend.check_settings(self._settings)
        self._describe(backend, reference)
        if backend.converts(self._settings):
            report.notices.append(
                f"{report.backend} takes precision from the model's types, so it got a converted graph."
            )
        # The reference cannot vouch for the outputs of a model with random or unknown nodes, only for its parts.
        screened = len(cases) > 1 and not recording.foreign
        chosen = samples.screen(oracle, not options.build_only) if screened else list(range(len(cases)))
        outside.run_engine(samples.cases)

        investigations: dict[int, Investigation] = {}
        stopped = None
        try:
            for index in chosen:
                case = samples.cases[index]
                recording = recording if recording.case is case else _record(oracle, case)
                investigations[index] = investigation = Investigation(oracle, recording, options.build_only)
                investigation.run()
                if investigation.refuted_on_cpu():
                    report.notices.append(
                        "ONNX Runtime is wrong on CUDA for this model, so the reference ran on the CPU."
                    )
                    reference.kernels.device = "cpu"
                    self._describe(backend, reference)
                    oracle = oracle.with_settings(self._settings)
                    investigations[index] = investigation = Investigation(oracle, _record(oracle, case))
                    investigation.run()
                samples.settle(index, investigation, options.build_only)
                if investigation.faults:
                    break
                # Only the first that agrees and the first in doubt can come to be reported.
                if any(bool(other.doubt) == bool(investigation.doubt) for other in list(investigations.values())[:-1]):
                    del investigations[index]
            report.diagnoses = outside.diagnose(samples)
        except (OutOfTime, KeyboardInterrupt) as stop:
            if not investigations:
                raise
            stopped = stop
            backend.abandon()
            list(investigations.values())[-1].salvage()
        index, investigation = max(investigations.items(), key=lambda item: (bool(item[1].faults), bool(item[1].doubt)))
        investigation.doubt = investigation.doubt or outside.doubt
        self._describe_samples(samples, index, cases[index][0])
        borrowed = listing(sorted(reference.kernels.borrowed))
        if borrowed:
            report.notices.append(f"ONNX Runtime has no kernel for {borrowed} here, so ONNX's own reference ran those.")
        self._clock.limit = options.time_limit or math.inf
        self._write_findings(oracle, investigation, isinstance(stopped, KeyboardInterrupt))
        report.notices += [*investigation.notices, *outside.notices]
        why = self._stopped(stopped, "the whole model was checked") if stopped else None
        conclude(report, investigation, samples.cases, options.build_only, why)
        if options.workaround and investigation.faults and stopped is None:
            report.workaround = find_workaround(oracle, investigation, report.directory)

    def _describe_samples(self, samples: Samples, index: int, sample: Sample) -> None:
        report, total = self._report, len(samples.cases)
        report.sample = sample.label
        ordinal = f"Sample {index + 1} of {total} ({printable(sample.label)})"
        sentence = {
            "fault": f"{ordinal} is the first that fails.",
            "inconclusive": f"{ordinal} is the one that this verdict is about.",
            "agree": f"{ordinal} is the one in the table; {samples.count('agree'):,} agree.",
        }[samples.results[index].verdict]
        report.notices[:0] = [*sample.notices, *([sentence] if total > 1 else [])]

    def _stopped(self, stop: BaseException, goal: str) -> str:
        cause = "The time limit ran out" if isinstance(stop, OutOfTime) else "The run was interrupted"
        verdicts = Counter(sample.verdict for sample in self._report.samples)
        if not verdicts.keys() - {"inconclusive"}:
            return f"{cause} before {goal}."
        failed = f" and {verdicts['fault']:,} failed" if verdicts["fault"] else ""
        return (
            f"{cause} before the check was complete. Of {counted(verdicts.total(), 'sample')}, "
            f"{verdicts['agree']:,} passed{failed}."
        )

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
