"""Do the written files show the fault, here and in other interpreters?"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from ..backends.result import ScriptResult
from ..config.build import BuildConfig
from ..core.errors import BisectError
from ..core.text import printable
from ..data import load_inputs
from ..model.build_config import has_narrow_floats
from ..model.case import Case
from ..model.graph import Graph
from ..model.load import load_model
from ..model.spec import TensorSpec
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..probe.prober import Prober
from ..probe.request import Request
from ..probe.retries import RATE_BUILDS
from ..studies.locate.reducer import Reducer


def verify(bench: Bench, fault: Fault, archive: Path, plugins: Mapping[str, str]) -> tuple[ScriptResult, Fault]:
    """Run the zip's own repro.py. If that shows the fault only at times, the fault comes back with its rate."""
    result = bench.subject.run_script(archive, fault.probe.case.graph, plugins)
    gone = not result.reproduced and result.builds > 1
    if fault.rate is not None or not (gone or (result.reproduced and not result.steady)):
        return result, fault
    reducer = Reducer(bench, fault.probe)
    rate = reducer.failure_rate(RATE_BUILDS)
    if gone and rate in (0, 1):
        return result, fault  # No luck is in it, so the files differ from the case.
    for _ in range(reducer.tries // result.builds if gone else 0):
        result = result if result.reproduced else bench.subject.run_script(archive, fault.probe.case.graph, plugins)
    return result, fault.but(rate=rate or 1 / result.builds, tries=max(reducer.tries, 4))


def retry(bench: Bench, other: Prober, python: str, fault: Fault, source: Case, folder: Path) -> dict[str, str]:
    """Run the written files on another backend, and judge them by the `source` case that they were made from."""
    bench.progress(f"Running the repro in {printable(python)}")
    failure, path = fault.failure, (folder / "repro.onnx").resolve()
    graph = load_model(path)
    specs = [TensorSpec.of(info) for info in graph.inputs]
    feeds = load_inputs([folder / "inputs.npz"], specs)[0].arrays if specs else {}
    until = "run" if failure.needs_run else "build"
    try:
        label, config = other.runtime.label, _same_build(bench, other, graph)
        request = Request(graph, config, [feeds], source.profile, path, until=until, before=source.before)  # type: ignore[arg-type]
        for _ in range(fault.tries):
            probe = bench.assess(source, other.run(request), judged=not failure.gave_no_output)
            if not probe.passed:
                break
    except BisectError as error:
        return {"python": python, "runtime": "none", "result": f"not run: {error}"}
    if probe.failure is not None:
        result = "still fails" if failure.same(probe.failure) else f"fails differently: {probe.failure.kind}"
    elif not probe.passed or (failure.needs_run and probe.result.status != "ran"):
        result = f"not run: {probe.doubt or ('rounding hides the answer' if probe.judgements else 'there is no GPU')}"
    else:
        result = "passes" if failure.needs_run else "builds"
        result += ", but as a graph converted to 16 bits, which is another build" * other.runtime.converts(config)
    return {"python": python, "runtime": label, "result": result}


def _same_build(bench: Bench, other: Prober, graph: Graph) -> BuildConfig:
    """Left to pick the types, another version could compute a 16-bit graph in fp32, and seem to have fixed it."""
    config = bench.runtime.after_conversion(bench.config)
    if not bench.runtime.picks_types(bench.config) and other.runtime.weakly_typed:
        config = dataclasses.replace(config, strongly_typed=has_narrow_floats(graph))
    config = dataclasses.replace(config, timing_cache=None)  # It holds for one version only.
    other.runtime.check(config)
    return config
