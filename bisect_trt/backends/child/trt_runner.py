"""TensorRT and TensorRT-RTX as the backend under test.

Polygraphy makes the builder's config and runs the engines. Parsing and profiles use TensorRT's own API, because
Polygraphy folds the parser's errors into one message and reads tensor names as globs.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import operator
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import trt_setup
from .machine import expose_cuda_runtime
from .timing_cache import SharedTimingCache, TimingCache
from .wire import RAW_TYPES, Failed, Tensor

_TYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "BOOL": "bool",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
}
# With no GPU, TensorRT-RTX adds this complaint to every unrelated error.
_NO_DRIVER_NOISE = re.compile(r"^.*catchCudaError.*$\n?", re.MULTILINE)


class _Kept(NamedTuple):
    """`shape_inputs` has the names of the network's shape tensors, by their place among its inputs."""

    model: str
    key: object
    shape_inputs: dict[int, str]
    plan: Any


class TrtRunner:
    def __init__(self, module: str, classes: list[str], plugins: list[str], has_gpu: bool) -> None:
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if module == "tensorrt_rtx" else "0"
        expose_cuda_runtime()
        self.trt: Any = importlib.import_module(module)
        # Polygraphy imports PyTorch wherever it is installed, only to recognise its tensors. That takes seconds.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        self.polygraphy: Any = importlib.import_module("polygraphy.backend.trt")
        log = importlib.import_module("polygraphy.logger").G_LOGGER
        log.module_severity = log.WARNING
        self.module = module
        self.classes = classes
        self.has_gpu = has_gpu
        self.logger = _make_logger(self.trt)
        self.timing_caches: dict[str | None, TimingCache] = {}
        self.facts: dict[str, Any] = {}
        self.kept: dict[str, _Kept] = {}
        if module == "tensorrt" and not has_gpu:
            raise Failed(
                "environment",
                "TensorRT needs an NVIDIA GPU, and none was found. Check nvidia-smi or, to parse and build without "
                "one, run `pip install tensorrt-rtx` and use --backend tensorrt-rtx.",
            )
        try:
            self.builder = self.trt.Builder(self.logger)
        except Exception as error:
            reason = self._errors(error)
            raise Failed("environment", f"{module} cannot start: {reason} Run `bisect-trt doctor`.") from error
        with contextlib.suppress(AttributeError):
            self.trt.init_libnvinfer_plugins(self.logger, "")
        self.dynamic_plugins = [index for index, library in enumerate(plugins) if self._load_plugin(library)]

    def describe(self) -> dict[str, Any]:
        sources, default = self.trt.TacticSource.__members__, self.builder.create_builder_config().get_tactic_sources()
        return {
            "tactic_sources": {name: bool(default >> int(source) & 1) for name, source in sources.items()},
            "dynamic_plugins": self.dynamic_plugins,
            "version": self.trt.__version__,
            "can_run": self.has_gpu,
            "members": [f"{owner}.{name}" for owner in self.classes for name in dir(getattr(self.trt, owner))],
            "narrows_int64": not hasattr(self.trt.DataType, "INT64"),
        }

    def take_warnings(self) -> list[str]:
        warnings, self.logger.warnings = self.logger.warnings, []
        return warnings

    @contextlib.contextmanager
    def prepare(
        self, job: dict[str, Any], feeds: dict[str, Tensor], stage: Callable[..., None]
    ) -> Iterator[Callable[[], dict[str, Tensor]] | None]:
        self.logger.errors.clear()
        plan = Path(job["engine"]).read_bytes() if job["engine"] else self._build(job, feeds, stage)
        self.facts = {} if plan is None else {"engine_bytes": memoryview(plan).nbytes}
        if not job["run"]:
            yield None
            return
        stage("load")
        runtime = self.trt.Runtime(self.logger)
        if job["engine"]:
            runtime.engine_host_code_allowed = True
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise Failed("bad_engine" if job["engine"] else "run_error", self._errors("The engine did not load."))
        if job["inspect"]:
            described = engine.create_engine_inspector().get_engine_information(self.trt.LayerInformationFormat.JSON)
            self.facts["layers"] = json.loads(described, strict=False)["Layers"]
        inputs = self._engine_inputs(engine, feeds)
        context = trt_setup.create_context(self.trt, engine)
        if context is None:
            raise Failed("run_error", self._errors("The engine gave no execution context."))
        if job["unfused"]:
            context.unfused_tensors_debug_state = True
        runner = self.polygraphy.TrtRunner(context)
        try:
            with self._as_run_error():
                runner.activate()
                stage("run")
                self._infer(runner, inputs)
                # A warm process reuses device memory, where an output that is never written could look right.
                for buffer in runner.output_allocator.buffers.values():
                    if buffer.nbytes:
                        buffer.copy_from(np.zeros(buffer.shape, np.uint8))
            yield lambda: self._infer(runner, inputs)
            if job["timed"]:
                self.facts["latency"] = _latency(runner)
        finally:
            with contextlib.suppress(Exception):
                for buffer in runner.output_allocator.buffers.values():
                    buffer.free()
                runner.deactivate()

    def _errors(self, fallback: object) -> str:
        return self._denoised("\n".join(self.logger.errors)) or str(fallback)

    def _denoised(self, message: str) -> str:
        return ((not self.has_gpu and _NO_DRIVER_NOISE.sub("", message)) or message).strip()

    def _load_plugin(self, library: str) -> bool:
        try:
            return trt_setup.load_plugin(self.trt, library)
        except OSError as error:
            raise Failed("plugin", f"The plugin library {library} cannot be loaded: {self._errors(error)}") from error

    def _build(self, job: dict[str, Any], feeds: dict[str, Tensor], stage: Callable[..., None]) -> Any:
        kept = self.kept.get(job["slot"]) if job["keep"] else None
        if kept and kept.model == job["model"] and kept.key == _engine_key(job, feeds, kept.shape_inputs):
            stage("reuse", shape_inputs=list(kept.shape_inputs))
            return kept.plan
        stage("parse")
        network = trt_setup.create_network(self.trt, self.builder, job["config"])
        parser = self.trt.OnnxParser(network, self.logger)
        try:
            parsed = _parse(parser, Path(job["model"]))
        except Exception as error:
            raise Failed("parse_error", self._errors(error)) from error
        if not parsed:
            raise self._parse_failure(parser, network)
        if job["parse_only"]:
            return None
        inputs = enumerate(map(network.get_input, range(network.num_inputs)))
        shape_inputs = {index: tensor.name for index, tensor in inputs if tensor.is_shape_tensor}
        stage("build", shape_inputs=list(shape_inputs))
        timings = self._timing_cache(job)
        config = self._config(job, network, timings.file() if timings else None)
        self._add_profile(config, network, job["profile"], feeds)
        plan = self.builder.build_serialized_network(network, config)
        if plan is None:
            raise Failed("build_error", self._errors("The builder gave no engine."), shapes=_shapes(network))
        if timings:
            timings.update(config)
        kept = _Kept(job["model"], _engine_key(job, feeds, shape_inputs), shape_inputs, plan)
        self.kept = self.kept | {job["slot"]: kept} if job["keep"] else {}
        return plan

    def _parse_failure(self, parser: Any, network: Any) -> Failed:
        if not parser.num_errors:
            return Failed("parse_error", self._errors("The parser gave no reason."))
        error = parser.get_error(0)
        message = self._denoised(error.desc())
        if message.removeprefix("Assertion failed: ") == "false":
            message = f"{error.code().name}: the operator is not supported"
        # TensorRT 8 gives the reason only to the log, and follows it there with a dump of the node.
        reasons = [line for line in self.logger.errors if "Error Code" in line and line not in error.desc()]
        if "Error Code" not in message and reasons:
            message = self._denoised(f"{message}\n{reasons[0]}")
        name = error.node_name() if hasattr(error, "node_name") else None
        return Failed("parse_error", message, node=error.node(), node_name=name, shapes=_shapes(network))

    def _config(self, job: dict[str, Any], network: Any, timing_cache: str | None = None) -> Any:
        keywords = self._resolved(job["config"]["create_config"])
        create = self.polygraphy.CreateConfig(profiles=[], load_timing_cache=timing_cache, **keywords)
        # TensorRT 8.6 logs of every cache that it "will not be used", and then uses it. That is no error of the build.
        with self.logger.set_aside() if timing_cache else contextlib.nullcontext():
            config = create(self.builder, network)
        trt_setup.configure(self.trt, network, config, job["config"])
        # The inspector names layers' types and tactics only at this verbosity, which changes no choice of the builder.
        config.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED
        if tactics := job["config"]["disabled_tactics"]:
            config.algorithm_selector = self.selector = _make_selector(self.trt, tactics)
        if job["unfused"]:
            network.mark_unfused_tensors_as_debug_tensors()
        return config

    def _timing_cache(self, job: dict[str, Any]) -> TimingCache | None:
        """The user's file serves every build. Without one, only the builds of the search share their timings."""
        path = job["config"]["builder_settings"].get("set_timing_cache")
        if path is None and not (job["cached"] and self.module == "tensorrt"):
            return None
        if path not in self.timing_caches:
            self.timing_caches[path] = (
                SharedTimingCache(path, job["saves_timings"], self.builder, self.logger) if path else TimingCache()
            )
        return self.timing_caches[path]

    def _resolved(self, value: Any) -> Any:
        """The value, with each string such as "trt.MemoryPoolType.WORKSPACE" replaced by what it names."""
        if isinstance(value, dict):
            return {self._resolved(key): self._resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item) for item in value]
        return operator.attrgetter(value)(self) if isinstance(value, str) and value.startswith("trt.") else value

    def _add_profile(self, config: Any, network: Any, given: dict[str, Any], feeds: dict[str, Tensor]) -> None:
        """Inputs with no bounds `given` get those of their data."""
        profile = self.builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            array = _feed(feeds, tensor.name)
            if array.ndim != len(tensor.shape):
                advice = "TensorRT takes an input with no declared shape for a scalar. Declare one in the model for"
                raise Failed("environment", f"{advice} {tensor.name!r}.")
            if tensor.is_shape_tensor:
                values = [int(value) for value in _narrowed(array, _TYPE_NAMES[tensor.dtype.name]).reshape(-1)]
                profile.set_shape_input(tensor.name, *given.get(tensor.name, [values] * 3))
            elif -1 in tuple(tensor.shape) or array.size > 1:  # A static scalar or empty tensor has nothing to bound.
                profile.set_shape(tensor.name, *given.get(tensor.name, [array.shape] * 3))
        # Static inputs need one too: without it, TensorRT 8.6 cannot run NonZero or NonMaxSuppression.
        config.add_optimization_profile(profile)

    def _engine_inputs(self, engine: Any, feeds: dict[str, Tensor]) -> dict[str, Any]:
        from polygraphy.common import FormattedArray

        inputs = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            type_name = _TYPE_NAMES.get(engine.get_tensor_dtype(name).name)
            if type_name is None:
                raise Failed("environment", f"Tensors of type {engine.get_tensor_dtype(name).name} cannot be passed.")
            if engine.get_tensor_mode(name) != self.trt.TensorIOMode.INPUT:
                continue
            array = _narrowed(_feed(feeds, name), type_name)
            # Polygraphy passes bytes of any type this way, but an empty buffer has no address to bind.
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.size else np.zeros(8, np.uint8)
            inputs[name] = FormattedArray(content, shape=array.shape)
        return inputs

    @contextlib.contextmanager
    def _as_run_error(self) -> Iterator[None]:
        from polygraphy.exception import PolygraphyException

        try:
            yield
        except PolygraphyException as error:
            status = "run_error" if self.logger.errors or "CUDA Error" in str(error) else "environment"
            raise Failed(status, self._errors(error)) from error

    def _infer(self, runner: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        self.logger.errors.clear()
        with self._as_run_error():
            results = runner.infer(inputs, check_inputs=False, return_raw_buffers=True)
        outputs = {}
        for name, result in results.items():
            if isinstance(result, np.ndarray):  # Polygraphy adds the debug tensors as plain arrays.
                outputs[name] = result, result.dtype.name
                continue
            type_name = _TYPE_NAMES[runner.engine.get_tensor_dtype(name).name]
            dtype, shape = np.dtype(RAW_TYPES.get(type_name, type_name)), tuple(result.shape)
            size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
            outputs[name] = result.array.reshape(-1)[:size].view(dtype).reshape(shape), type_name
        return outputs


def _engine_key(job: dict[str, Any], feeds: dict[str, Tensor], shape_inputs: dict[int, str]) -> object:
    """Equal for a model's jobs that one engine serves. An input with no bounds is built for its shape or values."""
    free = {name: array for name, (array, _) in feeds.items() if name not in job["profile"]}
    values = [_feed(feeds, name).tolist() for name in shape_inputs.values() if name not in job["profile"]]
    return job["config"], job["profile"], {name: array.shape for name, array in free.items()}, values


def _parse(parser: Any, model: Path) -> bool:
    """On Windows the parser can open only ASCII paths. It finds external data beside the path that it is told."""
    if str(model).isascii():
        return bool(parser.parse_from_file(str(model)))
    previous = Path.cwd()
    os.chdir(model.parent)
    try:
        return bool(parser.parse(Path(model.name).read_bytes(), "./model.onnx"))
    finally:
        os.chdir(previous)


def _latency(runner: Any) -> float:
    """The seconds that one execution takes, back to back on buffers that are already on the GPU."""

    def batch(size: int) -> float:
        started = time.perf_counter()
        for _ in range(size):
            runner.context.execute_async_v3(runner.stream.ptr)
        runner.stream.synchronize()
        return (time.perf_counter() - started) / size

    size = max(1, min(100, int(0.1 / batch(1))))
    return statistics.median(batch(size) for _ in range(7))


def _feed(feeds: dict[str, Tensor], name: str) -> np.ndarray:
    """The parser puts two underscores before the name of an input that is also an output."""
    found = feeds.get(name) or feeds.get(name.removeprefix("__"))
    if found is None:
        raise Failed("other_model", f"The engine has an input that the model lacks: {name}")
    return found[0]


def _narrowed(array: np.ndarray, type_name: str) -> np.ndarray:
    """TensorRT 8 takes int64 and fp64 inputs as 32-bit ones, so the user's program has to cast them too."""
    return array if type_name in RAW_TYPES else array.astype(type_name, copy=False)


def _shapes(network: Any) -> dict[str, list[int]]:
    shapes = {}
    for layer in network:
        for index in range(layer.num_outputs):
            # The rejected layer, and any after it, has no shape to give.
            with contextlib.suppress(Exception):
                tensor = layer.get_output(index)
                shapes[tensor.name] = [tensor.shape[axis] for axis in range(len(tensor.shape))]
    return shapes


def _make_selector(trt: Any, excluded: list[str]) -> Any:
    class Selector(trt.IAlgorithmSelector):
        def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
            """An empty list leaves every choice open."""
            tactics = (f"0x{choice.algorithm_variant.tactic % 2**64:016x}" for choice in choices)
            return [index for index, tactic in enumerate(tactics) if tactic not in excluded]

        def report_algorithms(self, contexts: Any, choices: Any) -> None:
            pass

    return Selector()


def _make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: list[str] = []
            self.quiet = False

        def log(self, severity: Any, message: str) -> None:
            rank = int(severity)
            if rank <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif rank == int(trt.ILogger.WARNING):
                self.warnings.append(message)
            else:
                return
            if not self.quiet:
                with contextlib.suppress(OSError, UnicodeError):
                    print(f"[{'FEW'[rank]}] {message}", file=sys.stderr, flush=True)

        @contextlib.contextmanager
        def set_aside(self) -> Iterator[list[str]]:
            """Collect messages apart, so that they become no part of a build's failure or its log."""
            kept = self.errors, self.warnings, self.quiet
            self.errors = self.warnings = []
            self.quiet = True
            try:
                yield self.errors
            finally:
                self.errors, self.warnings, self.quiet = kept

    return Logger()
