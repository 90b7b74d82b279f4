"""TensorRT and TensorRT-RTX as the backend under test. Polygraphy runs the engines that trt_setup.py makes."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .machine import expose_cuda_runtime
from .refusal import Failed
from .timing_cache import SharedTimingCache, TimingCache
from .trt_log import make_logger
from .trt_setup import EngineBuilder, feed_for, is_float
from .wire import RAW_TYPES, Job, Layer, Reply, Run, Sample, Stage, Tensor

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

Arrays = dict[str, np.ndarray]


class _Kept(NamedTuple):
    """`shape_inputs` has the names of the network's shape tensors, by their place among its inputs."""

    model: str
    key: object
    shape_inputs: dict[int, str]
    plan: Any


class TrtRunner:
    def __init__(self, module: str, classes: Sequence[str], plugins: Sequence[str], has_gpu: bool) -> None:
        self.trt: Any = importlib.import_module(module)
        if module == "tensorrt" and not has_gpu:
            raise Failed(
                "environment",
                "TensorRT needs an NVIDIA GPU, and none was found. Check nvidia-smi or, to parse and build without "
                "one, run `pip install tensorrt-rtx` and use --backend tensorrt-rtx.",
            )
        self.polygraphy = load_polygraphy(self.trt) if has_gpu else None
        self.classes = classes
        self.logger = make_logger(self.trt, has_gpu)
        self.timing_caches: dict[str | None, TimingCache] = {}
        self.facts: Reply = {}
        self.kept: dict[str, _Kept] = {}
        try:
            self.engines = EngineBuilder(self.trt, self.logger)
        except Failed as failure:
            raise Failed(failure.status, f"{failure.message} Run `bisect-trt doctor`.") from failure
        self.dynamic_plugins = [index for index, library in enumerate(plugins) if self.engines.load_plugin(library)]

    def describe(self) -> dict[str, Any]:
        settings = self.engines.builder.create_builder_config()
        sources, default = self.trt.TacticSource.__members__, settings.get_tactic_sources()
        return {
            "tactic_sources": {name: bool(default >> int(source) & 1) for name, source in sources.items()},
            "dynamic_plugins": self.dynamic_plugins,
            "version": self.trt.__version__,
            "can_run": self.polygraphy is not None,
            "members": [f"{owner}.{name}" for owner in self.classes for name in dir(getattr(self.trt, owner))],
            "narrows_int64": not hasattr(self.trt.DataType, "INT64"),
            "build_routes": settings.all_build_routes if hasattr(settings, "all_build_routes") else "",
        }

    def take_warnings(self) -> list[str]:
        warnings, self.logger.warnings = self.logger.warnings, []
        return warnings

    @contextlib.contextmanager
    def prepare(self, job: Job, samples: Sequence[Sample], stage: Stage) -> Iterator[Run | None]:
        self.logger.errors.clear()
        self.facts = {}
        arrays = [{name: array for name, (array, _) in sample.items()} for sample in samples]
        plan = read_engine(Path(job.engine)) if job.engine else self._build(job, arrays, stage)
        if plan is not None:
            self.facts["engine_bytes"] = memoryview(plan).nbytes
        if not job.run:
            yield None
            return
        stage("load")
        engine, context = self.engines.load(plan, job.config, prebuilt=bool(job.engine))
        if job.inspect:
            described = engine.create_engine_inspector().get_engine_information(self.trt.LayerInformationFormat.JSON)
            self.facts["layers"] = inspected_layers(described)
        *before, inputs = (self._engine_inputs(engine, sample) for sample in arrays)
        if job.unfused:
            context.unfused_tensors_debug_state = True
        assert self.polygraphy is not None
        runner = self.polygraphy.TrtRunner(context)
        try:
            with self._as_run_error():
                runner.activate()
                stage("run")
                for earlier in before or [inputs]:
                    self._infer(runner, earlier)
                # A warm process reuses device memory, where an output that is never written could look right.
                for buffer in runner.output_allocator.buffers.values():
                    if buffer.nbytes:
                        buffer.copy_from(np.zeros(buffer.shape, np.uint8))
            yield lambda: self._infer(runner, inputs)
            if job.timed:
                self.facts["latency"] = _latency(runner)
        finally:
            with contextlib.suppress(Exception):
                for buffer in runner.output_allocator.buffers.values():
                    buffer.free()
                runner.deactivate()

    def _build(self, job: Job, samples: list[Arrays], stage: Stage) -> Any:
        kept = self.kept.get(job.slot) if job.keep and not job.parse_only else None
        if kept and kept.model == job.model and kept.key == _engine_key(job, samples, kept.shape_inputs):
            stage("reuse", shape_inputs=list(kept.shape_inputs))
            return kept.plan
        stage("parse")
        network = self.engines.parse(Path(job.model), job.config)
        if job.parse_only:
            self.facts["network"] = [_described(layer) for layer in network] if job.inspect else []
            return None
        inputs = enumerate(map(network.get_input, range(network.num_inputs)))
        shape_inputs = {index: tensor.name for index, tensor in inputs if tensor.is_shape_tensor}
        stage("build", shape_inputs=list(shape_inputs))
        timings = self._timing_cache(job)
        settings = self.engines.configure(network, job.config, timings.read() if timings else None)
        # The inspector names layers' types and tactics only at this verbosity, which changes no choice of the builder.
        settings.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED
        if job.unfused:
            network.mark_unfused_tensors_as_debug_tensors()
        plan = self.engines.build(network, settings, job.profile, samples)
        if timings:
            timings.update(settings)
        if job.keep:
            self.kept[job.slot] = _Kept(job.model, _engine_key(job, samples, shape_inputs), shape_inputs, plan)
        return plan

    def _timing_cache(self, job: Job) -> TimingCache | None:
        """The user's file serves every build. Without one, only the builds of the search share their timings."""
        path = job.config["builder_settings"].get("set_timing_cache")
        if path is None and not (job.cached and self.trt.__name__ == "tensorrt"):
            return None
        if path not in self.timing_caches:
            self.timing_caches[path] = (
                SharedTimingCache(path, job.saves_timings, self.engines.builder, self.logger) if path else TimingCache()
            )
        return self.timing_caches[path]

    def _engine_inputs(self, engine: Any, sample: Arrays) -> dict[str, Any]:
        from polygraphy.common import FormattedArray

        inputs = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            type_name = _TYPE_NAMES.get(engine.get_tensor_dtype(name).name)
            if type_name is None:
                raise Failed("environment", f"Tensors of type {engine.get_tensor_dtype(name).name} cannot be passed.")
            if engine.get_tensor_mode(name) != self.trt.TensorIOMode.INPUT:
                continue
            array = feed_for(sample, name)
            # TensorRT 8 takes int64 and fp64 inputs as 32-bit ones, so the user's program has to cast them too.
            array = array if type_name in RAW_TYPES else array.astype(type_name, copy=False)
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
            raise Failed(status, self.logger.reason(error)) from error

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


def load_polygraphy(trt: Any) -> Any:
    """Polygraphy's TensorRT backend. What it needs in order to run an engine is checked now, and not after a build."""
    rtx = trt.__name__ == "tensorrt_rtx"
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(rtx))
    # Polygraphy imports PyTorch wherever it is installed, only to recognise its tensors. That takes seconds.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    found = importlib.import_module("polygraphy").__version__
    least = "0.50.3" if rtx or _release(trt.__version__) >= [11] else "0.49.26"
    if _release(found) < _release(least):
        advice = f"Run `pip install 'polygraphy>={least}'` for {sys.executable}."
        raise Failed("environment", f"Polygraphy {found} is too old for {trt.__name__} {trt.__version__}. {advice}")
    log = importlib.import_module("polygraphy.logger").G_LOGGER
    log.module_severity = log.WARNING
    expose_cuda_runtime()
    try:
        importlib.import_module("polygraphy.cuda").wrapper()
    except (OSError, importlib.import_module("polygraphy.exception").PolygraphyException) as error:
        raise Failed(
            "environment",
            f"No engine can run without the CUDA runtime library ({error}). "
            "Run `pip install nvidia-cuda-runtime`, or for CUDA 12 `pip install nvidia-cuda-runtime-cu12`.",
        ) from error
    return importlib.import_module("polygraphy.backend.trt")


def read_engine(path: Path) -> bytes:
    """Ultralytics writes the length of its metadata in four bytes, then that JSON object, and then the engine."""
    content = path.read_bytes()
    end = 4 + int.from_bytes(content[:4], "little")
    return content[end:] if (content[4:5], content[end - 1 : end]) == (b"{", b"}") else content


def inspected_layers(described: str) -> list[Any]:
    """The inspector's layers, each tensor with the one field "Format/Datatype" that TensorRT 11 has split in two."""
    layers = json.loads(described, strict=False)["Layers"]
    detailed = [entry for entry in layers if isinstance(entry, dict)]
    for fields in (fields for entry in detailed for side in ("Inputs", "Outputs") for fields in entry.get(side, ())):
        if "Datatype" in fields:
            layout = fields.get("Format", "")
            if layout and "linear" not in layout.lower():  # Its values cannot be read in order, whatever it is called.
                layout += " vectorized"
            fields.setdefault("Format/Datatype", f"{layout} {fields['Datatype']}".strip())
    return layers


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _described(layer: Any) -> Layer:
    inputs = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
    outputs = list(map(layer.get_output, range(layer.num_outputs)))
    converts = layer.type.name in ("CAST", "IDENTITY")
    return {
        "name": layer.name,
        "inputs": [tensor.name for tensor in inputs],
        "outputs": [tensor.name for tensor in outputs],
        "has_precision": bool(inputs) and not converts and all(map(is_float, (inputs[0], *outputs))),
    }


def _engine_key(job: Job, samples: list[Arrays], shape_inputs: dict[int, str]) -> object:
    """Equal for a model's jobs that one engine serves. An input with no bounds is built for its shapes or values."""
    shapes = [{name: array.shape for name, array in sample.items() if name not in job.profile} for sample in samples]
    free = [name for name in shape_inputs.values() if name not in job.profile]
    values = [[feed_for(sample, name).tolist() for name in free] for sample in samples]
    rows = list(zip(shapes, values, strict=True))
    return job.config, job.profile, rows[-1], [row for row in rows if row != rows[-1]]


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
