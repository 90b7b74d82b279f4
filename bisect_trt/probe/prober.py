"""The only way to a backend. It turns requests into results, and holds the cache, the build count and the deadline."""

from __future__ import annotations

import contextlib
import itertools
import logging
import shutil
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ..backends.child.repeats import LEAST_RUNS, MOST_RUNS
from ..backends.child.wire import RAW_TYPES, Job, Layer, Started, write_tensors
from ..backends.pool import Pool
from ..backends.result import Result, ScriptResult
from ..backends.runtime import Runtime
from ..backends.worker import Worker
from ..config.build import BuildConfig, held_in_fp32
from ..core.text import quoted
from ..model.build_config import for_graph, with_quantized_flags
from ..model.graph import Graph
from ..model.precision import ConversionError, to_half
from ..model.profile import full_profile
from ..model.save import save_model
from ..model.spec import TensorSpec
from ..model.values import is_packed
from .request import Feeds, Request

BUILD_TIMEOUT = 1800.0
RUN_TIMEOUT = 120.0
_OPTIONAL_TIMEOUT = 120.0
_OPTIONAL_FACTOR = 4
_INLINE_LIMIT = 2**28
_MOST_CACHED = 256
_LARGEST_CACHED = 2**23
_FEW_NODES = 16

_log = logging.getLogger(__name__)


class PendingResult:
    """The result of a request that a worker may still be busy with."""

    def __init__(self, finish: Callable[[], Result], worker: Worker | None = None) -> None:
        self._worker = worker
        self._finish = finish

    def done(self) -> bool:
        return self._worker is None or self._worker.wait(lambda: True)

    def wait_for_parser(self) -> None:
        worker = self._worker
        if worker is not None:
            worker.wait(lambda: worker.stage not in ("queued", "parse"))

    @cached_property
    def result(self) -> Result:
        result = self._finish()
        self._worker = None
        return result


class Prober:
    """`whole_builds` counts the builds of the whole model, and `warnings` has the backend's on the user's own file."""

    def __init__(self, pool: Pool, timeout: float | None = None) -> None:
        self.builds = 0
        self.whole_builds = 0
        self.saves_timings = True  # Otherwise the file of --timing-cache is only read.
        self.warnings: dict[str, None] = {}
        self.kind, self.plugins = pool.kind, pool.plugins
        build, run = timeout or BUILD_TIMEOUT, timeout or RUN_TIMEOUT
        self.timeouts = {"build": build, "run": build if pool.kind.builds_on_first_run else run}
        self.abandon, self.close = pool.abandon, pool.close
        self._pool = pool
        self._optional_timeout = timeout or _OPTIONAL_TIMEOUT
        self._whole_size = sys.maxsize
        self._runs = LEAST_RUNS  # Raised once a result has been seen to change only in a later run.
        self._numbers = itertools.count()
        self._cache: OrderedDict[bytes, Result] = OrderedDict()
        self._kept: dict[str, tuple[Request, Path]] = {}

    @cached_property
    def runtime(self) -> Runtime:
        """Waits for the backend to load, and raises SetupError if it cannot."""
        runtime = self._pool.runtime
        self.warnings.update(dict.fromkeys(self.start_message()["warnings"]))
        return runtime

    def start_message(self) -> Started:
        """What the worker found in its interpreter, whether or not the runtime loaded."""
        return self._pool.worker().start_message()

    def expect(self, model: Graph, run: bool) -> None:
        """Say which graph is the whole model, and whether it will be run."""
        self._whole_size = sum(node.op_type != "Constant" for node in model.ancestors(model.output_names))
        if run and self._pool.can_overlap(model.weight_bytes):
            self._pool.overlap_builds()

    @property
    def overlaps(self) -> bool:
        return self._pool.overlap

    def as_built(self, graph: Graph, config: BuildConfig) -> Graph:
        """The graph that the backend gets."""
        if not self.runtime.converts(config):
            return graph
        return to_half(graph, config.bf16, held_in_fp32(config, (node.name for node in graph.nodes)))

    def layers_of(self, graph: Graph, config: BuildConfig, nodes: Sequence[str]) -> list[str]:
        """The names under which a builder that picks types can hold these nodes: theirs, and their further layers'."""
        if not (nodes and self.runtime.is_tensorrt):
            return list(nodes)
        network = self.run(Request(graph, config, [{}], until="parse", inspect=True, cached=True)).network
        return list(dict.fromkeys([*nodes, *_layers_behind(network, graph, nodes)]))

    def run(self, request: Request) -> Result:
        """The result of a request with one sample."""
        (feeds,) = request.samples
        # A reduction comes back to the same few nodes, and their weights take far less time to hash than to build.
        weights = request.graph.weight_bytes
        few = len(request.graph.nodes) <= _FEW_NODES and weights < _INLINE_LIMIT
        size = (0 if few else weights) + sum(array.nbytes for array in feeds.values())
        key = request.digest(feeds) if request.cached and size < _LARGEST_CACHED else None
        if key is None:
            return self._submit(request, feeds).result
        # A build that was given up early is no answer to a request that would wait for it.
        timeout_key = key + b"optional" if request.optional else key
        result = self._cache.get(key) or self._cache.get(timeout_key)
        if result is None:
            result = self._submit(request, feeds).result
            self._cache[timeout_key if result.status == "timeout" else key] = result
            if len(self._cache) > _MOST_CACHED:
                self._cache.popitem(last=False)
        return result

    def start(self, request: Request) -> PendingResult:
        """Let a `keep` request build in the background, if builds overlap. Otherwise it is finished on return."""
        (feeds,) = request.samples
        pending = self._submit(request, feeds)
        if not self._in_background(request):
            _ = pending.result
        return pending

    def run_script(self, archive: Path, graph: Graph, plugins: Mapping[str, str]) -> ScriptResult:
        """Run the repro.py in a zip of `graph`. `plugins` maps the names that the zip uses to the real libraries."""
        with contextlib.closing(self._pool.script()) as script:
            try:
                return script.run(archive, plugins)
            finally:
                self._count(graph, script.builds)

    def _in_background(self, request: Request) -> bool:
        return request.keep and not request.slot and self._pool.overlap

    def _count(self, graph: Graph, builds: int, parsed: bool = True) -> None:
        self.builds += builds
        self.whole_builds += builds * (parsed and len(graph.nodes) >= self._whole_size)

    def _submit(self, request: Request, feeds: Feeds) -> PendingResult:
        pool, graph = self._pool, request.graph
        pool.clock.check()
        folder = pool.scratch / f"job-{next(self._numbers)}"
        folder.mkdir()
        try:
            model = self._model_file(request, folder)
        except ConversionError as error:
            reason = f"The model could not be converted to 16 bits ({error}). Export it in that type instead."
            return PendingResult(lambda: Result("environment", reason))
        runs = request.until == "run" and self.runtime.can_run
        unrunnable = _unrunnable(graph) if runs else None
        job = self._job(request, feeds, model, folder, run=runs and unrunnable is None)
        worker = pool.worker("background" if self._in_background(request) else "search")
        sooner = {"build": min(self.timeouts["build"], self._optional_timeout)} if request.optional else {}
        worker.submit(job, self.timeouts | sooner)
        started = pool.clock.elapsed
        pool.start_script_early()
        self._count(graph, request.engine is None, parsed=not job.parse_only)

        def finish() -> Result:
            result = worker.collect()
            shutil.rmtree(folder, ignore_errors=True)
            if result.status != "timeout":
                self._optional_timeout = max(self._optional_timeout, _OPTIONAL_FACTOR * (pool.clock.elapsed - started))
            if unrunnable is not None and result.status == "built":
                result.status, result.message = "environment", unrunnable
            self._count(graph, -worker.reused)
            if result.status == "parse_error" and not job.parse_only:
                self.whole_builds -= len(graph.nodes) >= self._whole_size
            if (result.changed_at or 0) > LEAST_RUNS:
                self._runs = max(self._runs, min(2 * (result.changed_at or 0), MOST_RUNS))
            if request.file is not None:
                self.warnings.update(dict.fromkeys(result.warnings))
            what = f"{len(graph.nodes)} nodes {[node.name for node in graph.nodes[:6]]!a}, {len(graph.outputs)} outputs"
            built = not (worker.reused or job.parse_only or result.status == "parse_error")
            if built and len(graph.nodes) >= self._whole_size and request.config.opt_level != 0:
                what += ", the whole model at full optimisation"
            _log.debug(
                "%.1f to %.1f s: %s: %s %.400a", started, pool.clock.elapsed, what, result.status, result.message
            )
            return result

        return PendingResult(finish, worker)

    def _job(self, request: Request, feeds: Feeds, model: Path, folder: Path, run: bool) -> Job:
        config = config_for(self.runtime, request.graph, request.config)
        profile = request.profile and full_profile(request.graph, request.profile, feeds)
        samples = [
            write_tensors(folder / f"feeds-{number}", {name: (a, a.dtype.name) for name, a in sample.items()})
            for number, sample in enumerate((*request.before, feeds))
        ]
        least = min(request.runs or self._runs, self._runs)
        return Job(
            str(model),
            self.runtime.worker_config(config, profile),
            samples,
            results=f"{folder}-results",
            engine=str(request.engine) if request.engine else None,
            profile=request.profile,
            parse_only=request.until == "parse",
            run=run,
            least_runs=least,
            most_runs=request.runs or (least if request.cached else MOST_RUNS),
            timed=request.timed,
            inspect=request.inspect,
            unfused=request.unfused,
            cached=request.cached,
            saves_timings=self.saves_timings,
            keep=request.keep,
            slot=request.slot,
        )

    def _model_file(self, request: Request, folder: Path) -> Path:
        """A worker knows the engine that it has kept by the model's path."""
        if request.file is not None and not self.runtime.converts(request.config):
            return request.file
        if request.keep and request.slot in self._kept:
            kept, path = self._kept[request.slot]
            if _same_model(kept, request):
                return path
            del self._kept[request.slot]
            shutil.rmtree(path.parent)
        built = self.as_built(request.graph, request.config)
        if request.keep:
            folder = folder.with_name(f"{folder.name}-kept")
            folder.mkdir()
            self._kept[request.slot] = Request(request.graph, request.config, ()), folder / "model.onnx"
        save_model(built, folder / "model.onnx", _INLINE_LIMIT)
        return folder / "model.onnx"


def config_for(runtime: Runtime, graph: Graph, config: BuildConfig) -> BuildConfig:
    """With just the flags that the graph's Q/DQ nodes need. A provider gets none that would make it weakly typed."""
    if not runtime.picks_types(config):
        return config
    return for_graph(config if runtime.is_tensorrt else with_quantized_flags(config, graph), graph)


def _same_model(kept: Request, request: Request) -> bool:
    """A slot's graph may be cut anew for each sample, and is then known by its content."""
    if kept.graph is request.graph or not request.slot:
        return (kept.graph, kept.config) == (request.graph, request.config)
    return kept.digest({}) == Request(request.graph, request.config, ()).digest({})


def _layers_behind(network: Sequence[Layer], graph: Graph, nodes: Sequence[str]) -> Iterator[str]:
    """The layers between the nodes' outputs and the model's other tensors. Their names follow no rule."""
    producers = {name: layer for layer in network for name in layer["outputs"]}
    known, wanted = {*graph.producer, *graph.consumers}, set(nodes)
    pending = [name for node in graph.nodes if node.name in wanted for name in node.outputs]
    while pending:
        if (layer := producers.pop(pending.pop(), None)) is not None:
            pending += [name for name in layer["inputs"] if name not in known]
            if layer["has_precision"]:
                yield layer["name"]


def _unrunnable(graph: Graph) -> str | None:
    """Why a graph can be built but not run, when the runtimes' Python APIs cannot pass one of its tensors."""
    for spec in map(TensorSpec.of, (*graph.inputs, *graph.outputs)):
        if spec.dtype is not None and is_packed(spec.dtype) and spec.dtype.name not in RAW_TYPES:
            return (
                f"The model builds, but cannot be run from Python: {quoted(spec.name)} has the type {spec.dtype.name}. "
                "Cast it to or from a wider type inside the model."
            )
    return None
