"""Faults outside the model's nodes: in the user's export (--expected), engine (--engine) or program (--observed)."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..compare.comparison import Comparison, worst
from ..compare.envelope import Judgement
from ..compare.formats import FP16
from ..compare.metrics import relative_error
from ..data import load_outputs
from ..errors import InputError, SetupError
from ..model.case import Case
from ..model.spec import TensorSpec
from ..model.values import widen
from ..options import Options
from ..results import Diagnosis
from ..runtime.backend import Job
from ..runtime.kernels import CannotRun
from ..runtime.outcome import Outcome
from ..search.investigation import Investigation
from ..search.oracle import Oracle
from ..search.recording import Recording
from ..text import error_text, printable, quoted
from .mistakes import explain_observed

# trtexec prints six digits.
_TEXT_PRECISION = 2e-5


class Outside:
    def __init__(self, options: Options, oracle: Oracle) -> None:
        self.notices: list[str] = []
        self._options = options
        self._oracle = oracle
        self._observed: dict[str, np.ndarray] = {}
        self._expected: dict[str, np.ndarray] = {}
        self._engine: Outcome | None = None

    def read(self, recording: Recording, sample: int) -> None:
        """Load the user's outputs before the search, so that a bad file is refused at once."""
        outlines = {name: recording.outline(name) for name in recording.graph.output_names}
        specs = [TensorSpec(name, dtype, shape) for name, (dtype, shape) in outlines.items() if shape is not None]
        self.notices = []
        for source, arrays in ((self._options.observed, self._observed), (self._options.expected, self._expected)):
            if source:
                loaded = load_outputs(source, specs, sample, lenient=arrays is self._observed)
                arrays.update(loaded.arrays)
                self.notices += loaded.notices

    def run_engine(self, recording: Recording) -> None:
        if self._options.engine is None:
            return
        oracle, path = self._oracle, Path(self._options.engine)
        runtime, name = oracle.backend.runtime, quoted(str(path))
        if not runtime.can_run:
            raise SetupError(f"The engine {name} cannot be run, since there is no GPU. Check nvidia-smi.")
        oracle.report("Running your engine")
        self._engine = oracle.backend.run(recording.case, oracle.settings, Job(engine=path.resolve()))
        message = printable(" ".join(self._engine.message.split()))
        if self._engine.status == "bad_engine":
            raise InputError(f"The engine {name} {why_unloadable(message, runtime.label)} It said: {message}")
        if self._engine.status == "other_model":
            raise InputError(f"{message}. Give the model that {name} was built from.")
        if self._engine.status == "environment":
            raise SetupError(message)

    def diagnose(self, investigation: Investigation) -> list[Diagnosis]:
        recording = investigation.recording
        if not (self._observed or self._expected or self._engine):
            return []
        if recording.foreign:
            investigation.doubt = (
                "Your outputs could not be compared, because the model has random nodes or ones that ONNX Runtime "
                "cannot run."
            )
            return []
        self._oracle.report("Comparing your own outputs")
        whole = investigation.whole
        comparison = (whole and whole.comparison) or self._oracle.judge.compare(recording.case)
        fresh = whole.actual if whole else {}
        found = [*self._export(recording.case), *self._prebuilt(recording.case, comparison, fresh)]
        return found + self._program(investigation, comparison, fresh)

    def _export(self, case: Case) -> list[Diagnosis]:
        if not self._expected:
            return []
        # Training frameworks use TF32 on a GPU by default.
        judge = self._oracle.judge
        judge = dataclasses.replace(judge, precision=dataclasses.replace(judge.precision, tf32=True))
        judgements = judge.compare(case).rate(self._expected)
        if worst(judgements) <= 1:
            self.notices.append("ONNX Runtime matches the training framework's outputs, so the export is sound.")
            return []
        return [
            Diagnosis(
                "export",
                f"The export is at fault: ONNX Runtime already differs from the framework, {_how(judgements)}.",
                "Export in eval mode, heed the exporter's tracing warnings, and check that both got the same input.",
            )
        ]

    def _prebuilt(self, case: Case, comparison: Comparison, fresh: Mapping[str, np.ndarray]) -> list[Diagnosis]:
        engine = self._engine
        if engine is None:
            return []
        rebuild = "Build the engine again from this model, with the flags and profile used here."
        if engine.status != "ran":
            return [Diagnosis("engine", f"Your engine fails on these inputs: {printable(engine.message)}", rebuild)]
        judgements = comparison.rate(engine.outputs)
        if not judgements:
            raise InputError("The engine has none of the model's outputs. Give the model that it was built from.")
        if worst(judgements) <= 1:
            self.notices.append("Your engine agrees with ONNX Runtime.")
            return []
        if fresh and all(
            relative_error(widen(fresh[name]), widen(engine.outputs[name])) <= 0.1 * found.error
            for name, found in judgements.items()
            if found.ratio > 1
        ):
            self.notices.append("Your engine gives the same outputs as a fresh build.")
            return []
        evidence = f"Your engine differs from ONNX Runtime and from a fresh build, {_how(judgements)}."
        judge = comparison.judge
        coarse = dataclasses.replace(judge, precision=dataclasses.replace(judge.precision, tf32=True, half=FP16))
        if worst(coarse.compare(case).rate(engine.outputs)) <= 1:
            evidence += " That is within fp16 rounding: if the engine was built with --fp16, give that flag here too."
        return [Diagnosis("engine", evidence, rebuild)]

    def _program(
        self, investigation: Investigation, comparison: Comparison, fresh: Mapping[str, np.ndarray]
    ) -> list[Diagnosis]:
        if not self._observed:
            return []
        if investigation.faults:
            self.notices.append("Your program's outputs were not diagnosed, since the backend itself is wrong here.")
            return []
        case = investigation.recording.case
        comparison.prepare()
        own = comparison.rate(fresh or comparison.expected)

        def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
            try:
                values = comparison.judge.reference.outputs(Case(case.graph, feeds))
            except CannotRun:
                return None
            return {name: value.data for name, value in values.items() if value.is_tensor}

        def matches(name: str, wanted: np.ndarray, got: np.ndarray) -> bool:
            if comparison.judge.tolerance:
                return comparison.judge.tolerance.judge(wanted, widen(got)).ratio <= 1
            found = own[name]
            floor = _TEXT_PRECISION if wanted.dtype.kind == "f" else 0
            return relative_error(wanted, widen(got)) <= max(
                floor, 3 * found.error, min(found.allowed, 10 * found.typical)
            )

        diagnoses = explain_observed(case.feeds, comparison.expected, self._observed, run, matches)
        if not diagnoses:
            self.notices.append("Your program's outputs agree with ONNX Runtime.")
        elif not fresh and all(diagnosis.kind == "unexplained" for diagnosis in diagnoses):
            self.notices.append("Your program's outputs are wrong, but with no run of the backend it may be to blame.")
            return []
        return diagnoses


def why_unloadable(message: str, runtime: str) -> str:
    if re.search(r"incompatible device|expecting compute|compute capability", message, re.IGNORECASE):
        return "was built for another GPU. Build it again on this one."
    if re.search(r"plugin", message, re.IGNORECASE):
        return "needs a plugin that is not loaded. Give its library with --plugins."
    if re.search(r"version", message, re.IGNORECASE):
        return f"was built by another version than {runtime}. Build it again, or give that version with --python."
    return f"is not an engine of {runtime}: it is damaged, or from another version or GPU. Build it again."


def _how(judgements: Mapping[str, Judgement]) -> str:
    name = max(judgements, key=lambda name: judgements[name].ratio)
    found = judgements[name]
    effect = {"zero": "is zero", "nonfinite": "has NaN or infinity", "shape": "has another shape"}
    return f"where the output {quoted(name)} {effect.get(found.kind or '', f'is off by {error_text(found.error)}')}"
