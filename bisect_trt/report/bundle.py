"""Write one fault as a folder and a zip, and verify it from the written files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..clock import OutOfTime
from ..data import load_inputs, write_npz
from ..errors import BisectError
from ..model.case import Case
from ..model.load import load_model
from ..model.rename import renamed
from ..model.save import is_consistent, save_model, tensor_info
from ..model.spec import TensorSpec
from ..results import Finding
from ..runtime.backend import Backend, Job
from ..runtime.kernels import CannotRun
from ..search.explain import sides_with_backend, why
from ..search.fault import Fault
from ..search.oracle import Oracle, Probe
from ..search.reducer import Reducer
from ..text import printable, size_text
from .anonymize import anonymize, without_paths
from .commands import Recipe, polygraphy_command, trtexec_command, write_script
from .markdown import bug_report
from .sentences import fault_notes, fault_summary

GITHUB_ZIP_LIMIT = 25 * 10**6
_LOG_TAIL_LINES = 30
_SECOND_CHANCES = 3
# Such names are safe as keys in an npz, which is a zip, and in the arguments of trtexec and Polygraphy.
_PLAIN_NAME = re.compile(r"(?!.*\.\.)[\w/][\w./:-]{0,200}", re.ASCII)


class Bundler:
    """`others` are the backends of --retry-with, by the interpreter's path."""

    def __init__(
        self,
        oracle: Oracle,
        directory: Path,
        environment: Mapping[str, str],
        anonymous: bool,
        others: Mapping[str, Backend],
    ) -> None:
        self.stopped = False
        self._oracle = oracle
        self._backend = oracle.backend
        self._directory = directory
        self._environment = environment
        self._anonymous = anonymous
        self._others = others
        self._title = oracle.backend.runtime.title
        converted = self._backend.converts(oracle.settings)
        self._settings = dataclasses.replace(oracle.settings, fp16=False, bf16=False) if converted else oracle.settings

    def write(self, number: int, fault: Fault) -> Finding:
        folder = self._directory / f"finding-{number}"
        folder.mkdir()
        shared, real = fault, None
        if self._anonymous:
            self._oracle.report(f"Anonymising finding {number}")
            anonymous = anonymize(fault, self._oracle)
            shared, real = anonymous.fault, anonymous.real
            (self._directory / f"{folder.name}-names.json").write_text(json.dumps(anonymous.names, indent=2) + "\n")
        case = _checkable(_plainly_named(shared.probe.case))
        graph = self._backend.as_built(case.graph, self._oracle.settings)
        save_model(graph, folder / "repro.onnx")
        write_npz(folder / "inputs.npz", case.feeds)

        notes: list[str] = []
        clause, verified, retries = None, None, []
        try:
            if not self.stopped:
                self._oracle.report(f"Verifying finding {number} in a fresh process")
                verified = self._verify(shared, case, folder, notes)
                clause = why(fault, self._oracle.judge)
                notes += self._opinions(fault)
                retries = [self._retry(python, shared, case, folder) for python in self._others]
        except (OutOfTime, KeyboardInterrupt):
            self.stopped = True
        if real is not None:
            notes.append(f"Names and values were replaced. What remains of the model: {'; '.join(real)}.")
        probe = verified or _under_names(shared.probe, case)
        fault.rate = fault.rate or shared.rate
        finding = self._finding(fault, clause, notes, folder, verified is not None)
        finding.real_values, finding.retries = real, retries

        log = self._cleaned(probe.outcome.log, folder)
        public = self._finding(shared, clause, notes, folder, finding.verified)
        public.summary, public.message = (self._cleaned(text, folder) for text in (public.summary, public.message))
        public.retries = [{key: self._cleaned(text, folder) for key, text in retry.items()} for retry in retries]
        recipe = self._recipe(probe, shared, folder)
        commands = polygraphy_command(recipe, folder), trtexec_command(recipe, folder)
        write_script(recipe, folder)
        (folder / "build.log").write_text(printable(log, keep_lines=True), encoding="utf-8")
        text = bug_report(public, recipe, graph, self._environment, commands, log)
        (folder / "report.md").write_text(text, encoding="utf-8")
        size = _zip(folder)
        if size > GITHUB_ZIP_LIMIT:
            finding.notes.append(f"The zip is {size_text(size)}, over GitHub's limit of 25 MB. Share a link to it.")
        return finding

    def _finding(self, fault: Fault, clause: str | None, notes: Sequence[str], folder: Path, verified: bool) -> Finding:
        failure = fault.failure
        return Finding(
            kind=fault.kind,
            cause=fault.cause.ref() if fault.cause else None,
            symptom=next((node.ref() for node in (fault.symptom, fault.cause) if node), None),
            summary=fault_summary(fault, self._title, clause),
            repro=f"{folder.name}/repro.onnx",
            verified=verified,
            minimal=fault.minimal,
            blame=fault.blame,
            notes=[*fault_notes(fault, self._title), *notes],
            message=failure.message,
            log_tail="\n".join(fault.probe.outcome.log.splitlines()[-_LOG_TAIL_LINES:]) if failure.breaks else "",
            signal=failure.signal,
            nodes=[
                node.ref() for node in fault.probe.case.graph.nodes if node.op_type != "Constant" or node is fault.cause
            ],
            also=fault.also,
            hidden_by_marking=fault.hidden,
            failure_rate=fault.rate,
            zip=f"{folder.name}.zip",
        )

    def _replay(self, backend: Backend, fault: Fault, case: Case, folder: Path, role: str) -> Probe:
        """Run the written files, and judge the result against the reference on the case that they were made from."""
        path = (folder / "repro.onnx").resolve()
        graph = load_model(path)
        specs = [TensorSpec.of(info) for info in graph.inputs]
        feeds = load_inputs([folder / "inputs.npz"], specs)[0].arrays if specs else {}
        builds_only = fault.failure.breaks and fault.failure.stage in ("parse", "build")
        job = Job(run=not builds_only, verbose=role == "fresh")
        outcome = backend.run(Case(graph, feeds, case.profile, path), self._settings, job, role)
        return self._oracle.assess(case, outcome, judged=not fault.failure.breaks)

    def _verify(self, fault: Fault, case: Case, folder: Path, notes: list[str]) -> Probe | None:
        reducer = Reducer(self._oracle, fault.probe)
        for attempt in range(max(fault.tries, _SECOND_CHANCES)):
            probe = self._replay(self._backend, fault, case, folder, "fresh")
            if reducer.matches(probe):
                if fault.rate is None and (attempt or probe.rate < 1):
                    fault.rate = reducer.failure_rate(8) or 1 / (attempt + 1)
                    fault.tries = max(reducer.tries, 4)
                return probe
            if not probe.passed:
                break
        notes.append("The repro did not fail in the same way when run from its files in a fresh process.")
        return None

    def _opinions(self, fault: Fault) -> list[str]:
        judge = self._oracle.judge
        if fault.blame != "backend" or judge.tolerance:
            return []
        if sides_with_backend(fault.probe, judge, "onnx"):
            return [
                f"ONNX's own reference implementation agrees with {self._title}, so ONNX Runtime may be the wrong side."
            ]
        return []

    def _retry(self, python: str, fault: Fault, case: Case, folder: Path) -> dict[str, str]:
        backend = self._others[python]
        self._oracle.report(f"Running the repro in {printable(python)}")
        try:
            label = backend.runtime.label
            probes = (self._replay(backend, fault, case, folder, "search") for _ in range(fault.tries))
            probe = next(probes)
            probe = next((other for other in probes if not other.passed), probe) if probe.passed else probe
        except BisectError as error:
            return {"python": python, "runtime": "none", "result": f"not run: {error}"}
        needs_run = fault.failure.needs_run
        if probe.failure is not None:
            result = "still fails" if fault.failure.same(probe.failure) else f"fails differently: {probe.failure.kind}"
        elif probe.doubt or (needs_run and probe.outcome.status != "ran"):
            result = f"not run: {probe.doubt or 'there is no GPU'}"
        else:
            result = "passes" if needs_run else "builds"
        return {"python": python, "runtime": label, "result": result}

    def _recipe(self, probe: Probe, fault: Fault, folder: Path) -> Recipe:
        expected: dict[str, np.ndarray] = {}
        if probe.comparison is not None:
            expected = probe.comparison.expected
            write_npz(folder / "actual.npz", dict(probe.actual))
        elif not self.stopped:
            with contextlib.suppress(CannotRun, OutOfTime):
                expected = self._oracle.judge.compare(probe.case).expected
        if expected:
            write_npz(folder / "expected.npz", expected)
        plugins = self._backend.plugins
        if self._anonymous:
            plugins = [f"./plugin-{index}{Path(path).suffix}" for index, path in enumerate(plugins, 1)]
        timeouts = self._backend.timeouts
        timeout = timeouts.get(fault.failure.stage, timeouts["build"]) if fault.kind == "timeout" else timeouts["build"]
        # The script's limit also covers starting the runtime.
        timeout += 60 if self._backend.runtime.is_tensorrt else 5
        return Recipe(probe, expected, self._backend.runtime, self._settings, plugins, fault.tries, timeout)

    def _cleaned(self, text: str, folder: Path) -> str:
        text = text.replace(str((folder / "repro.onnx").resolve()), "repro.onnx")
        if not self._anonymous:
            return text
        places = (self._directory.resolve(), self._oracle.scratch, Path.cwd(), Path.home(), sys.prefix)
        return without_paths(text, [*map(str, places), *self._backend.plugins, *self._others])


def _plainly_named(case: Case) -> Case:
    names = [*case.feeds, *case.graph.output_names]
    taken = {*names, *case.graph.producer, *case.graph.weights}
    free = (name for index in range(2 * len(taken) + 1) if (name := f"tensor_{index}") not in taken)
    changes = {name: next(free) for name in names if not _PLAIN_NAME.fullmatch(name)}
    return renamed(case, lambda name: changes.get(name, name)) if changes else case


def _checkable(case: Case) -> Case:
    """ONNX infers a few sizes otherwise than runtimes compute them. Then the checker accepts only unstated ones."""
    if is_consistent(case.graph):
        return case
    specs = map(TensorSpec.of, case.graph.outputs)
    outputs = [
        info if spec.dtype is None else tensor_info(spec.name, spec.dtype, (None,) * len(spec.shape or ()))
        for info, spec in zip(case.graph.outputs, specs, strict=True)
    ]
    return dataclasses.replace(case, graph=dataclasses.replace(case.graph, outputs=outputs))


def _under_names(probe: Probe, case: Case) -> Probe:
    """An unverified probe's results, under the names that the written case has."""
    new = dict(zip(probe.case.graph.output_names, case.graph.output_names, strict=True))
    if probe.comparison is not None and case is not probe.case:
        probe.comparison.expected = {new[name]: array for name, array in probe.comparison.expected.items()}
    actual = {new[name]: probe.actual[name] for name in probe.actual if name in new}
    judgements = {new[name]: found for name, found in probe.judgements.items()}
    return dataclasses.replace(probe, case=case, actual=actual, judgements=judgements)


def _zip(folder: Path) -> int:
    path = folder.with_name(f"{folder.name}.zip")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
    return path.stat().st_size
