"""Write one fault as a folder and a zip, and verify it with the zip's own script."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import shutil
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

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
from .anonymize import Anonymous, anonymize, without_paths
from .commands import Recipe, polygraphy_command, trtexec_command, write_script
from .markdown import bug_report
from .sentences import fault_notes, fault_summary

Item = TypeVar("Item")

GITHUB_ZIP_LIMIT = 25 * 10**6
_LOG_TAIL_LINES = 30
_SECOND_CHANCES = 3
# Such names are safe as keys in an npz, which is a zip, and in the arguments of trtexec and Polygraphy.
_PLAIN_NAME = re.compile(r"(?!.*\.\.)[\w/][\w./:-]{0,200}", re.ASCII)


@dataclass
class _Draft:
    """The results of a finding's slow steps, kept so that its files can be written again after an interruption."""

    fault: Fault
    anonymous: Anonymous | None = None
    expected: Mapping[str, np.ndarray] = field(default_factory=dict)
    verified: bool = False
    log: str | None = None
    clause: str | None = None
    notes: list[str] = field(default_factory=list)
    retries: list[dict[str, str]] = field(default_factory=list)


class Bundler:
    """`others` are the backends of --retry-with, by the interpreter's path.

    Once `stopped`, it writes findings without building or running anything.
    """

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
        folder, draft = self._directory / f"finding-{number}", _Draft(fault)
        try:
            return self._write(number, draft, folder)
        except (OutOfTime, KeyboardInterrupt):
            self.stopped = True
            self._backend.abandon()
            shutil.rmtree(folder, ignore_errors=True)
            return self._write(number, draft, folder)

    def _write(self, number: int, draft: _Draft, folder: Path) -> Finding:
        fault = draft.fault
        # Nothing is written before this, so that no file ever holds a real name.
        if self._anonymous and draft.anonymous is None:
            if not self.stopped:
                self._oracle.report(f"Anonymising finding {number}")
            draft.anonymous = anonymize(fault, self._oracle, search=not self.stopped)
        shared = draft.anonymous.fault if draft.anonymous else fault
        folder.mkdir()
        if draft.anonymous:
            names = json.dumps(draft.anonymous.names, indent=2)
            (self._directory / f"{folder.name}-names.json").write_text(names + "\n")
        recipe = self._recipe(draft, shared, folder)
        probe = recipe.probe
        graph = self._backend.as_built(probe.case.graph, self._oracle.settings)
        save_model(graph, folder / "repro.onnx")
        for name, arrays in (("inputs", probe.case.feeds), ("expected", recipe.expected), ("actual", probe.actual)):
            if arrays or name == "inputs":
                write_npz(folder / f"{name}.npz", arrays)
        write_script(recipe, folder)

        if not self.stopped:
            self._oracle.report(f"Verifying finding {number} with its repro.py")
            self._verify(draft, shared, recipe, folder)
            if shared.tries > recipe.tries:
                write_script(dataclasses.replace(recipe, tries=shared.tries), folder)
            draft.clause = why(fault, self._oracle.judge)
            draft.notes += self._opinions(fault)
            for python in self._others:
                draft.retries.append(self._retry(python, shared, probe, folder))
        fault.rate = fault.rate or shared.rate
        finding = self._finding(fault, draft, folder)

        log = self._cleaned(probe.outcome.log if draft.log is None else draft.log, folder)
        # The zip tells of the repro's own error. The untouched model's can hold any of its names.
        public = self._finding(dataclasses.replace(shared, message=""), draft, folder)
        public.summary, public.message = (self._cleaned(text, folder) for text in (public.summary, public.message))
        public.retries = [{key: self._cleaned(text, folder) for key, text in item.items()} for item in draft.retries]
        commands = polygraphy_command(recipe, folder), trtexec_command(recipe, folder)
        (folder / "build.log").write_text(printable(log, keep_lines=True), encoding="utf-8")
        text = bug_report(public, recipe, graph, self._environment, commands, log)
        (folder / "report.md").write_text(text, encoding="utf-8")
        size = _zip(folder).stat().st_size
        if size > GITHUB_ZIP_LIMIT:
            finding.notes.append(f"The zip is {size_text(size)}, over GitHub's limit of 25 MB. Share a link to it.")
        return finding

    def _finding(self, fault: Fault, draft: _Draft, folder: Path) -> Finding:
        failure, real = fault.failure, draft.anonymous.real if draft.anonymous else None
        notes = [*fault_notes(fault, self._title), *draft.notes]
        if real is not None:
            notes.append(f"Names and values were replaced. What remains of the model: {'; '.join(real)}.")
        return Finding(
            kind=fault.kind,
            cause=fault.cause.ref() if fault.cause else None,
            symptom=next((node.ref() for node in (fault.symptom, fault.cause) if node), None),
            summary=fault_summary(fault, self._title, draft.clause),
            repro=f"{folder.name}/repro.onnx",
            verified=draft.verified,
            minimal=fault.minimal,
            blame=fault.blame,
            notes=notes,
            message=fault.message or failure.message,
            log_tail="\n".join(fault.probe.outcome.log.splitlines()[-_LOG_TAIL_LINES:]) if failure.breaks else "",
            signal=failure.signal,
            nodes=[
                node.ref() for node in fault.probe.case.graph.nodes if node.op_type != "Constant" or node is fault.cause
            ],
            also=fault.also,
            hidden_by_marking=fault.hidden,
            failure_rate=fault.rate,
            zip=f"{folder.name}.zip",
            real_values=real,
            retries=draft.retries,
        )

    def _replay(self, backend: Backend, fault: Fault, case: Case, folder: Path) -> Probe:
        """Run the written files, and judge the result against the reference on the case that they were made from."""
        path = (folder / "repro.onnx").resolve()
        graph = load_model(path)
        specs = [TensorSpec.of(info) for info in graph.inputs]
        feeds = load_inputs([folder / "inputs.npz"], specs)[0].arrays if specs else {}
        builds_only = fault.failure.breaks and fault.failure.stage in ("parse", "build")
        outcome = backend.run(Case(graph, feeds, case.profile, path), self._settings, Job(run=not builds_only))
        return self._oracle.assess(case, outcome, judged=not fault.failure.breaks)

    def _verify(self, draft: _Draft, fault: Fault, recipe: Recipe, folder: Path) -> None:
        plugins = dict(zip(recipe.plugins, self._backend.plugins, strict=True)) if self._anonymous else {}
        with contextlib.closing(self._backend.script()) as script:
            try:
                result = script.run(_zip(folder), plugins)
            finally:
                self._backend.builds += script.builds
                if len(recipe.probe.case.graph.nodes) >= self._backend.whole_size:
                    self._backend.whole_builds += script.builds
        draft.verified, draft.log = result.reproduced, result.log
        if not result.reproduced:
            draft.notes.append(f"The zip's repro.py did not show the fault. It said: {printable(result.verdict)}")
        elif fault.rate is None and not result.steady:
            reducer = Reducer(self._oracle, fault.probe)
            fault.rate = reducer.failure_rate(8) or 1 / script.builds
            fault.tries = max(reducer.tries, 4)

    def _opinions(self, fault: Fault) -> list[str]:
        judge = self._oracle.judge
        if fault.blame != "backend" or judge.tolerance:
            return []
        if sides_with_backend(fault.probe, judge, "onnx"):
            return [
                f"ONNX's own reference implementation agrees with {self._title}, so ONNX Runtime may be the wrong side."
            ]
        return []

    def _retry(self, python: str, fault: Fault, written: Probe, folder: Path) -> dict[str, str]:
        backend = self._others[python]
        self._oracle.report(f"Running the repro in {printable(python)}")
        try:
            label = backend.runtime.label
            probes = (self._replay(backend, fault, written.case, folder) for _ in range(fault.tries))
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

    def _recipe(self, draft: _Draft, fault: Fault, folder: Path) -> Recipe:
        """The fault's probe under the names that the written files have."""
        probe, backend = fault.probe, self._backend
        if probe.comparison is not None:
            draft.expected = probe.comparison.expected
        elif not self.stopped:
            with contextlib.suppress(CannotRun):
                draft.expected = self._oracle.judge.compare(probe.case).expected
        changes = _unsafe_names(probe.case)
        message = self._cleaned(fault.failure.message, folder)
        for old in sorted(changes, key=len, reverse=True):
            message = message.replace(old, changes[old])

        def rekeyed(items: Mapping[str, Item]) -> dict[str, Item]:
            return {changes.get(name, name): item for name, item in items.items()}

        written = dataclasses.replace(
            probe,
            case=_checkable(renamed(probe.case, lambda name: changes.get(name, name)) if changes else probe.case),
            failure=dataclasses.replace(fault.failure, message=message),
            actual=rekeyed(probe.actual),
            judgements=rekeyed(probe.judgements),
        )
        plugins = backend.plugins
        if self._anonymous:
            plugins = [f"./plugin-{index}{Path(path).suffix}" for index, path in enumerate(plugins, 1)]
        tries, limits = max(fault.tries, _SECOND_CHANCES), (backend.timeouts["build"], backend.timeouts["run"])
        return Recipe(written, rekeyed(draft.expected), backend.runtime, self._settings, plugins, tries, *limits)

    def _cleaned(self, text: str, folder: Path) -> str:
        text = text.replace(str((folder / "repro.onnx").resolve()), "repro.onnx")
        if not self._anonymous:
            return text
        places = (self._directory.resolve(), self._oracle.scratch, Path.cwd(), Path.home(), sys.prefix)
        return without_paths(text, [*map(str, places), *self._backend.plugins, *self._others])


def _unsafe_names(case: Case) -> dict[str, str]:
    """A new name for each input and output that needs one."""
    names = [*case.feeds, *case.graph.output_names]
    taken = {*names, *case.graph.producer, *case.graph.weights}
    free = (name for index in range(2 * len(taken) + 1) if (name := f"tensor_{index}") not in taken)
    return {name: next(free) for name in names if not _PLAIN_NAME.fullmatch(name)}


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


def _zip(folder: Path) -> Path:
    path = folder.with_name(f"{folder.name}.zip")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
    return path
