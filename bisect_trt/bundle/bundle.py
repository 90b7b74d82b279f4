"""Write one fault as a folder and a zip."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..backends.result import ScriptResult
from ..backends.runtime import Runtime
from ..config.build import BuildConfig
from ..core.results import Finding
from ..core.text import printable, size_text
from ..data import write_npz
from ..model.build_config import for_graph, with_tensors
from ..model.case import Case
from ..model.graph import Graph
from ..model.rename import renamed
from ..model.save import is_consistent, save_model, tensor_info
from ..model.spec import TensorSpec
from ..probe.fault import Fault
from ..studies.sentences import fault_notes, fault_summary
from .anonymize import Anonymous, without_paths
from .commands import Repro, polygraphy_command, trtexec_command, write_script
from .markdown import bug_report

Item = TypeVar("Item")

GITHUB_ZIP_LIMIT = 25 * 10**6
_LOG_TAIL_LINES = 30
_FEWEST_TRIES = 3
_TIMING_CACHE = "timing.cache"
# TensorRT logs the name of each operator that a library registers.
_PLUGIN_LINE = re.compile(r"^\[\w\] (?:.*Register\w+ .*creator|Plugin creator already registered).*\n?", re.M | re.I)
# Such names are safe as keys in an npz, which is a zip, and in the arguments of trtexec and Polygraphy.
_PLAIN_NAME = re.compile(r"(?!.*\.\.)[\w/][\w./:-]{0,200}", re.ASCII)


@dataclass
class Evidence:
    """What the studies have shown of a fault so far. Its files can be written again from this after an interruption."""

    fault: Fault
    anonymous: Anonymous | None = None
    expected: Mapping[str, np.ndarray] = field(default_factory=dict)
    script: ScriptResult | None = None
    clause: str | None = None
    notes: list[str] = field(default_factory=list)
    retries: list[dict[str, str]] = field(default_factory=list)

    @property
    def shared(self) -> Fault:
        """The fault as the zip may show it."""
        return self.anonymous.fault if self.anonymous else self.fault


class Bundle:
    """`case`, `config` and `plugins` have the written files' names. `private` paths stay out of an anonymous zip."""

    def __init__(
        self,
        folder: Path,
        evidence: Evidence,
        runtime: Runtime,
        config: BuildConfig,
        plugins: Sequence[str],
        timeouts: Mapping[str, float],
        private: Sequence[str],
    ) -> None:
        self._folder = folder
        self._evidence = evidence
        self._private = private
        self._graph: Graph | None = None
        probe, failure = evidence.shared.probe, evidence.shared.failure
        changes = _unsafe_names(probe.case)
        message = self._cleaned(failure.message)
        for old in sorted(changes, key=len, reverse=True):
            message = message.replace(old, changes[old])

        def rekeyed(items: Mapping[str, Item]) -> dict[str, Item]:
            return {changes.get(name, name): item for name, item in items.items()}

        case = renamed(probe.case, lambda name: changes.get(name, name)) if changes else probe.case
        self.case = _checkable(dataclasses.replace(case, before=[rekeyed(feeds) for feeds in probe.case.before]))
        self.plugins = [
            f"./plugin-{index}{Path(path).suffix}" if evidence.anonymous else path
            for index, path in enumerate(plugins, 1)
        ]
        written = dataclasses.replace(
            probe,
            case=self.case,
            failure=dataclasses.replace(failure, message=message),
            actual=rekeyed(probe.actual),
            judgements=rekeyed(probe.judgements),
        )
        self.config = evidence.anonymous.config if evidence.anonymous else config
        config = for_graph(runtime.after_conversion(self.config), probe.case.graph)
        config = with_tensors(config, probe.case.graph, lambda name: changes.get(name, name))
        # The cache fixes the choice of kernels, so the zip gets a copy.
        cache = runtime.supported(config).timing_cache
        self._timing_cache = cache if cache and Path(cache).is_file() else None
        config = dataclasses.replace(config, timing_cache=self._timing_cache and _TIMING_CACHE)
        tries = max(evidence.shared.tries, _FEWEST_TRIES)
        self._repro = Repro(written, rekeyed(evidence.expected), runtime, config, self.plugins, tries, timeouts)

    def write_repro(self, graph: Graph) -> Path:
        """Write what repro.py needs, and return the zip. `graph` is the case's as the backend gets it."""
        graph = graph.without_metadata()
        folder, repro, self._graph = self._folder, self._repro, graph
        folder.mkdir()
        if self._evidence.anonymous:
            names = json.dumps(self._evidence.anonymous.names, indent=2)
            folder.with_name(f"{folder.name}-names.json").write_text(names + "\n")
        save_model(graph, folder / "repro.onnx")
        if self._timing_cache:
            shutil.copyfile(self._timing_cache, folder / _TIMING_CACHE)
        for name, arrays in (("inputs", self.case.feeds), ("expected", repro.expected), ("actual", repro.probe.actual)):
            if arrays or name == "inputs":
                write_npz(folder / f"{name}.npz", arrays)
        for number, feeds in enumerate(self.case.before, 1):
            write_npz(folder / f"before-{number}.npz", feeds)
        write_script(repro, folder)
        return _zip(folder)

    def finish(self, environment: Mapping[str, str]) -> Finding:
        """Add the texts that tell what the checks showed, and return the finding under the user's own names."""
        assert self._graph is not None
        folder, evidence = self._folder, self._evidence
        repro = dataclasses.replace(self._repro, tries=max(self._repro.tries, evidence.shared.tries))
        write_script(repro, folder)
        log = self._cleaned(evidence.script.log if evidence.script else repro.probe.result.log)
        # No words about the real fault go into an anonymous zip: they could hold any name.
        if evidence.anonymous:
            public = self._finding(evidence.anonymous.fault, evidence.anonymous.clause, [])
        else:
            # The zip tells of the repro's own error, and not of the untouched model's.
            public = self._finding(dataclasses.replace(evidence.fault, message=""), evidence.clause, evidence.notes)
        public.summary, public.message = self._cleaned(public.summary), self._cleaned(public.message)
        public.notes = list(map(self._cleaned, public.notes))
        public.retries = [{key: self._cleaned(text) for key, text in item.items()} for item in evidence.retries]
        commands = polygraphy_command(repro, folder), trtexec_command(repro, folder)
        (folder / "build.log").write_text(printable(log, keep_lines=True), encoding="utf-8")
        text = bug_report(public, len(evidence.fault.also), repro, self._graph, environment, commands, log)
        (folder / "report.md").write_text(text, encoding="utf-8")
        finding, archive = self._finding(evidence.fault, evidence.clause, evidence.notes), _zip(folder)
        withheld = evidence.anonymous and evidence.anonymous.withheld
        if withheld:
            finding.notes.append(
                f"{withheld}, so there is no anonymised zip. Try data and weights that you may share, "
                "or run again without --anonymize."
            )
        # A group of nodes that was not narrowed to a cause is no bug report.
        if withheld or finding.cause is None:
            archive.unlink()
            finding.zip = None
        elif (size := archive.stat().st_size) > GITHUB_ZIP_LIMIT:
            finding.notes.append(f"The zip is {size_text(size)}, over GitHub's limit of 25 MB. Share a link to it.")
        return finding

    def _finding(self, fault: Fault, clause: str | None, remarks: Sequence[str]) -> Finding:
        evidence, failure, title = self._evidence, fault.failure, self._repro.runtime.title
        script, real = evidence.script, evidence.anonymous.real if evidence.anonymous else None
        notes = [*fault_notes(fault, title), *remarks]
        withheld = evidence.anonymous and evidence.anonymous.withheld
        if script and not script.reproduced and not withheld:
            notes.append(f"The zip's repro.py did not show the fault. It said: {printable(script.verdict)}")
        if real is not None and not withheld:
            notes.append(f"Names and values were replaced. What remains of the model: {'; '.join(real)}.")
        log = fault.probe.result.log if failure.gave_no_output else ""
        return Finding(
            kind=fault.kind,
            cause=(fault.inner or fault.cause).ref() if fault.cause else None,
            symptom=next((node.ref() for node in (fault.symptom, fault.cause) if node), None),
            summary=fault_summary(fault, title, clause),
            repro=f"{self._folder.name}/repro.onnx",
            verified=bool(script and script.reproduced),
            minimal=fault.minimal,
            blame=fault.blame,
            notes=notes,
            message=fault.message or failure.message,
            log_tail="\n".join(log.splitlines()[-_LOG_TAIL_LINES:]),
            signal=failure.signal,
            nodes=[
                node.ref() for node in fault.probe.case.graph.nodes if node.op_type != "Constant" or node is fault.cause
            ],
            also=fault.also,
            hidden_by_marking=fault.hidden,
            failure_rate=fault.rate,
            zip=f"{self._folder.name}.zip",
            real_values=real,
            retries=evidence.retries,
        )

    def _cleaned(self, text: str) -> str:
        text = text.replace(str((self._folder / "repro.onnx").resolve()), "repro.onnx")
        places = (self._folder.parent.resolve(), Path.cwd(), Path.home(), sys.prefix, *self._private)
        return without_paths(_PLUGIN_LINE.sub("", text), map(str, places)) if self._evidence.anonymous else text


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
    partial = path.with_suffix(".part")  # A run that is killed leaves no half of a zip.
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
    return partial.replace(path)
