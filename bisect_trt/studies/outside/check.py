"""Faults outside the model's nodes: in the user's export (--expected), engine (--engine) or program (--observed)."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...backends.result import Result
from ...compare.judgement import Judgement
from ...compare.metrics import relative_error
from ...compare.power import CLOSE, VISIBLE
from ...core.errors import InputError, SetupError
from ...core.formats import FP16
from ...core.results import Diagnosis
from ...core.text import error_text, printable, quoted
from ...data import Source
from ...data.load import Draft, find_outputs, read_outputs
from ...model.case import Case
from ...model.spec import TensorSpec
from ...model.values import widen
from ...probe.bench import Bench
from ...probe.comparison import Comparison, worst
from ...probe.variant import Variant
from ...reference.kernels import CannotRun
from ...reference.recording import Recording
from ..diff.sentences import coverage
from ..samples import Samples
from .arrays import is_numeric
from .export import EXPORT_AGAIN, compare_tensors, find_expected, lost_range, parting_diagnosis, read_inner
from .mistakes import explain_observed

# trtexec prints six digits.
_TEXT_PRECISION = 2e-5

Sources = Source | Sequence[Source] | None


class UserOutputCheck:
    """Compares the user's own outputs with the reference, on every sample. `doubt` says why that proved nothing."""

    def __init__(
        self, bench: Bench, observed: Sources, expected: Sources, engine: str | os.PathLike[str] | None
    ) -> None:
        self.notices: list[str] = []
        self.doubt: str | None = None
        self._sources = {"observed": observed, "expected": expected}
        self._engine_file = engine
        self._bench = bench
        self._outputs: dict[str, list[Draft]] = {}
        self._engine: list[Result] = []

    @property
    def needs_outputs(self) -> bool:
        """Whether the backend's own outputs are needed for each sample."""
        return bool(self._sources["observed"] or self._engine_file)

    def read(self, first: Recording, samples: int) -> None:
        """Try the user's outputs before the search, so that a bad file is refused at once."""
        for flag, source in self._sources.items():
            if source:
                specs = _output_specs(first)
                drafts = find_expected(source, specs, first) if flag == "expected" else find_outputs(source, specs)
                if len(drafts) > samples:
                    self.notices.append(
                        f"--{flag} has {len(drafts):,} samples, and only the first {samples:,} have inputs."
                    )
                self._outputs[flag] = drafts = drafts[:samples]
                self.notices += read_outputs(drafts, specs, 0, lenient=flag == "observed").notices
                if (count := len(drafts)) < samples:
                    self.notices.append(f"--{flag} has outputs for only the first {count:,} of {samples:,} samples.")

    def run_engine(self, cases: Sequence[Case]) -> None:
        if self._engine_file is None:
            return
        bench, path = self._bench, Path(self._engine_file)
        runtime, name = bench.runtime, quoted(str(path))
        if not runtime.can_run:
            raise SetupError(f"The engine {name} cannot be run, since there is no GPU. Check nvidia-smi.")
        bench.progress("Running your engine")
        evaluation = bench.evaluate(Variant(cases[0].graph, bench.config), cases, engine=path.resolve(), keep=False)
        for result in evaluation.results():
            message = printable(" ".join(result.message.split()))
            if result.status == "bad_engine":
                raise InputError(f"The engine {name} {why_unloadable(message, runtime.label)} It said: {message}")
            if result.status == "other_model":
                raise InputError(f"{message}. Give the model that {name} was built from.")
            if result.status == "environment":
                raise SetupError(message)
            self._engine.append(result)

    def diagnose(self, samples: Samples) -> list[Diagnosis]:
        """For each of the export, the engine and the program, what is wrong on the first sample that shows anything."""
        counts = {flag: len(drafts) for flag, drafts in self._outputs.items()}
        counts |= {"engine": len(self._engine)} if self._engine else {}
        if "observed" in counts and samples.count("fault"):
            self.notices.append("Your program's outputs were not diagnosed, since the backend itself is wrong here.")
            del counts["observed"]
        checks = {"expected": self._export, "engine": self._prebuilt, "observed": self._program}
        diagnoses: list[Diagnosis] = []
        remarks: dict[str, str] = {}
        for index, case in zip(range(max(counts.values(), default=0)), samples.cases, strict=False):
            self._bench.progress("Comparing your own outputs")
            recording = self._bench.record(case)
            if recording.uncheckable_nodes:
                self.doubt = (
                    "Your outputs could not be compared, because the model has random nodes or ones that ONNX Runtime "
                    "cannot run."
                )
                return []
            comparison = self._bench.judge.compare(case, recording.lookup)
            for flag in [flag for flag in checks if index < counts.get(flag, 0)]:
                found = checks[flag](_Sample(index, recording, comparison, samples.outputs.get(index, {})))
                if isinstance(found, str):
                    remarks[flag] = found
                    continue
                where = f"On sample {index + 1}{samples.file_of(index)}: " if len(samples.cases) > 1 else ""
                diagnoses += [dataclasses.replace(item, evidence=where + item.evidence) for item in found]
                remarks.pop(flag, None)
                del counts[flag]
        self.notices += remarks.values()
        return diagnoses

    def _load(self, flag: str, sample: _Sample) -> dict[str, np.ndarray]:
        specs = _output_specs(sample.recording)
        return read_outputs(self._outputs[flag], specs, sample.number, lenient=flag == "observed").arrays

    def _export(self, sample: _Sample) -> list[Diagnosis] | str:
        """Like the other checks, it gives a remark for outputs that are right, and no diagnosis for a doubt."""
        # Training frameworks use TF32 on a GPU by default.
        judge, case = self._bench.judge, sample.recording.case
        judge = dataclasses.replace(judge, precision=dataclasses.replace(judge.precision, tf32=True))
        outputs = self._load("expected", sample)
        judgements = judge.compare(case, sample.recording.lookup).rate(outputs)
        doubtful = {} if judge.tolerance else _doubtful(judgements)
        wrong, matched = worst(judgements) > 1 or (doubtful and case.graph.quantized), ""
        if inner := read_inner(self._outputs["expected"][sample.number], sample.recording):
            parting = compare_tensors(self._bench, judge, sample.recording, inner | outputs)
            matched = f" {coverage(parting.alignment)}"
            # A line that the user drew for the outputs stands.
            if parting.places and (wrong or not (judge.tolerance and outputs)):
                return [parting_diagnosis(parting)]
            if not outputs and not parting.alignment.claims[next(reversed(inner))]:
                self.doubt = (
                    f"The framework's tensors do not show whether the export is sound.{matched} Add its outputs."
                )
                return []
        if wrong:
            evidence = f"ONNX Runtime already differs from the framework, {_how(judgements)}."
            fix = EXPORT_AGAIN
            if case.graph.quantized:
                fix = "If those outputs are the float model's, this is what the quantisation loses: calibrate it again."
            return [Diagnosis("export", f"The export is at fault: {evidence}", fix)]
        if overflow := lost_range(self._bench, sample.recording):
            return [overflow]
        if doubtful:
            return self._undecided("The framework's outputs", doubtful)
        if not outputs:
            return f"ONNX Runtime follows the framework as far as its tensors go.{matched}"
        error = max((found.error for found in judgements.values()), default=0)
        if error > CLOSE:
            return f"ONNX Runtime is {error_text(error)} off the framework's outputs, which is within rounding's reach."
        return f"ONNX Runtime matches the training framework's outputs, so the export is sound.{matched}"

    def _prebuilt(self, sample: _Sample) -> list[Diagnosis] | str:
        engine, comparison = self._engine[sample.number], sample.comparison
        rebuild = "Build the engine again from this model, with the flags and profile used here."
        if engine.status != "ran":
            return [Diagnosis("engine", f"Your engine fails on these inputs: {printable(engine.message)}", rebuild)]
        judgements = comparison.rate(engine.outputs)
        if not judgements:
            raise InputError("The engine has none of the model's outputs. Give the model that it was built from.")
        doubtful = _doubtful(judgements, comparison.rate(sample.fresh))
        if worst(judgements) <= 1:
            return (
                self._undecided("Your engine's outputs", doubtful)
                if doubtful
                else "Your engine agrees with ONNX Runtime."
            )
        if sample.fresh and all(
            relative_error(widen(sample.fresh[name]), widen(engine.outputs[name])) <= 0.1 * min(found.error, 1)
            for name, found in judgements.items()
            if found.ratio > 1
        ):
            return "Your engine gives the same outputs as a fresh build."
        evidence = f"Your engine differs from ONNX Runtime and from a fresh build, {_how(judgements)}."
        judge = comparison.judge
        coarse = dataclasses.replace(judge, precision=dataclasses.replace(judge.precision, tf32=True, half=FP16))
        if worst(coarse.compare(sample.recording.case).rate(engine.outputs)) <= 1:
            evidence += " That is within fp16 rounding: if the engine was built with --fp16, give that flag here too."
        return [Diagnosis("engine", evidence, rebuild)]

    def _program(self, sample: _Sample) -> list[Diagnosis] | str:
        case, comparison, observed = sample.recording.case, sample.comparison, self._load("observed", sample)
        tolerance = comparison.judge.tolerance
        comparison.prepare()
        own = comparison.rate(sample.fresh or comparison.expected)
        numeric = {name: array for name, array in observed.items() if is_numeric(array)}
        judgements = comparison.rate(numeric)
        doubtful = {} if tolerance else _doubtful(judgements, own)
        # Rounding can give these a tie's other index, or one row more, which no plain distance would forgive.
        right = {name for name, found in judgements.items() if found.ratio <= 1 and math.isinf(found.allowed)}
        observed = {name: array for name, array in observed.items() if name not in right - doubtful.keys()}

        def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
            try:
                values = comparison.judge.rounding.outputs(Case(case.graph, feeds))
            except CannotRun:
                return None
            return {name: value.data for name, value in values.items() if value.is_tensor}

        def matches(name: str, wanted: np.ndarray, got: np.ndarray) -> bool:
            if tolerance:
                return tolerance.judge(wanted, widen(got)).ratio <= 1
            found, error = own[name], relative_error(wanted, widen(got))
            floor = _TEXT_PRECISION if wanted.dtype.kind == "f" else 0
            close = error <= max(floor, min(3 * found.error, 0.5), min(found.allowed, 10 * found.typical, VISIBLE))
            # Only the reference's own outputs have an envelope, which also sees a small value beside large ones.
            judged = close and wanted is comparison.expected[name]
            return comparison.rate({name: got})[name].ratio <= 1 if judged else close

        diagnoses = explain_observed(case.feeds, comparison.expected, observed, run, matches)
        if all(diagnosis.kind == "unexplained" for diagnosis in diagnoses):
            inside = worst(judgements) <= 1 and len(judgements) >= len(observed)
            if inside and doubtful:
                return self._undecided("Your program's outputs", doubtful)
            if not diagnoses:
                return "Your program's outputs agree with ONNX Runtime."
            if not sample.fresh:
                self.notices.append(
                    "Your program's outputs are wrong, but with no run of the backend it may be to blame."
                )
                return []
        return diagnoses

    def _undecided(self, subject: str, judgements: Mapping[str, Judgement]) -> list[Diagnosis]:
        self.doubt = (
            f"{subject} differ from ONNX Runtime's, {_how(judgements)}. This model magnifies rounding so much that "
            "a mistake can be neither shown nor ruled out. Set the line yourself with --atol and --rtol."
        )
        return []


class _Sample(NamedTuple):
    """`fresh` has the outputs of our own build, if it ran."""

    number: int
    recording: Recording
    comparison: Comparison
    fresh: Mapping[str, np.ndarray]


def _output_specs(recording: Recording) -> list[TensorSpec]:
    outlines = {name: recording.outline(name) for name in recording.graph.output_names}
    return [TensorSpec(name, dtype, shape) for name, (dtype, shape) in outlines.items() if shape is not None]


def _doubtful(judgements: Mapping[str, Judgement], own: Mapping[str, Judgement] | None = None) -> dict[str, Judgement]:
    """The outputs that pass only because the envelope is wide. `own` are the judgements of a build that is right."""
    return {
        name: found
        for name, found in judgements.items()
        if found.powerless
        or found.error > max(VISIBLE, *((3 * own[name].error, found.typical) if own and name in own else (0,)))
    }


def why_unloadable(message: str, runtime: str) -> str:
    if re.search(r"incompatible device|expecting compute|compute capability", message, re.IGNORECASE):
        return "was built for another GPU. Build it again on this one."
    if re.search(r"plugin", message, re.IGNORECASE):
        return "needs a plugin that is not loaded. Give its library with --plugins."
    if re.search(r"version", message, re.IGNORECASE):
        return f"was built by another version than {runtime}. Build it again, or give that version with --python."
    return f"is not an engine of {runtime}: it is damaged, or from another version or GPU. Build it again."


def _how(judgements: Mapping[str, Judgement]) -> str:
    name = max(judgements, key=lambda name: (judgements[name].ratio > 1, judgements[name].error))
    found = judgements[name]
    effect = {"zero": "is zero", "nonfinite": "has NaN or infinity", "shape": "has another shape"}
    return f"where the output {quoted(name)} {effect.get(found.kind or '', f'is off by {error_text(found.error)}')}"
