"""From an ONNX file to an engine that is ready to run, for the worker and for repro.py alike.

A `config` has a section for each class of TensorRT's API, with the value for each of that class's members.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .refusal import Failed

_FLOATS = ("FLOAT", "HALF", "BF16")


class EngineBuilder:
    def __init__(self, trt: Any, logger: Any) -> None:
        self.trt, self.logger = trt, logger
        try:
            self.builder = trt.Builder(logger)
        except Exception as error:
            raise Failed("environment", f"{trt.__name__} cannot start: {logger.reason(error)}") from error
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(logger, "")

    def load_plugin(self, path: str) -> bool:
        """Older libraries register their creators as they load. Newer ones export them, and for those this is true."""
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            exports = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
            if exports and not self.trt.get_plugin_registry().load_library(path):
                raise OSError("TensorRT's plugin registry refused it.")
        except OSError as error:
            raise Failed(
                "plugin", f"The plugin library {path} cannot be loaded: {self.logger.reason(error)}"
            ) from error
        return exports

    def parse(self, model: Path, config: dict) -> Any:
        trt, flags = self.trt, list(config["network_flags"])
        old = trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10
        flags += ["EXPLICIT_BATCH"] * old
        bits = sum(1 << int(_member(trt.NetworkDefinitionCreationFlag, name)) for name in flags)
        network = self.builder.create_network(bits)
        parser = trt.OnnxParser(network, self.logger)
        portable = "VERSION_COMPATIBLE" in config["builder_flags"]
        if old and (portable or "hardware_compatibility_level" in config["builder_settings"]):
            parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)  # As trtexec does. Later, it is the default.
        try:
            parsed = _parse_file(parser, model)
        except Exception as error:
            raise Failed("parse_error", self.logger.reason(error)) from error
        if not parsed:
            raise self._parse_failure(parser, network)
        return network

    def configure(self, network: Any, config: dict, timings: bytes | None = None) -> Any:
        """The builder's config, with the types of layers and tensors set in the network."""
        trt, settings = self.trt, self.builder.create_builder_config()
        for name, on in config["builder_flags"].items():
            (settings.set_flag if on else settings.clear_flag)(_member(trt.BuilderFlag, name))
        for name, size in config["memory_pools"].items():
            settings.set_memory_pool_limit(_member(trt.MemoryPoolType, name), size)
        for name, value in config["builder_settings"].items():
            if name != "set_timing_cache":
                self._set(settings, name, value)
        if timings is not None:
            # TensorRT 8.6 logs of every cache that it "will not be used", and then uses it. One from another GPU or
            # version really is refused, and then the kernels are timed afresh.
            with self.logger.set_aside():
                if (cache := settings.create_timing_cache(timings)) is not None:
                    settings.set_timing_cache(cache, False)
        _set_types(trt, network, config)
        return settings

    def build(self, network: Any, settings: Any, bounds: dict, samples: Sequence[Mapping[str, np.ndarray]]) -> Any:
        """The serialized engine. An input with no `bounds` gets those of the samples, with the last as the optimum."""
        profile = self.builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            arrays = [feed_for(sample, tensor.name) for sample in samples]
            if arrays[-1].ndim != len(tensor.shape):
                advice = "TensorRT takes an input with no declared shape for a scalar. Declare one in the model for"
                raise Failed("environment", f"{advice} {tensor.name!r}.")
            if tensor.is_shape_tensor:
                values = [array.astype(tensor.dtype.name.lower()).ravel() for array in arrays]
                profile.set_shape_input(tensor.name, *(bounds.get(tensor.name) or _spanning(values)))
            elif -1 in tuple(tensor.shape) or arrays[-1].size > 1:  # A static scalar or empty tensor has no bounds.
                profile.set_shape(tensor.name, *(bounds.get(tensor.name) or _spanning([a.shape for a in arrays])))
        # Static inputs need one too: without it, TensorRT 8.6 cannot run NonZero or NonMaxSuppression.
        settings.add_optimization_profile(profile)
        plan = self.builder.build_serialized_network(network, settings)
        if plan is None:
            raise Failed("build_error", self.logger.reason("The builder gave no engine."), shapes=_shapes(network))
        return plan

    def load(self, plan: Any, config: dict, prebuilt: bool = False) -> tuple[Any, Any]:
        """The engine and a context for it."""
        trt = self.trt
        runtime = trt.Runtime(self.logger)
        if prebuilt or "VERSION_COMPATIBLE" in config["builder_flags"]:
            runtime.engine_host_code_allowed = True
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise Failed("bad_engine" if prebuilt else "run_error", self.logger.reason("The engine did not load."))
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            # TensorRT-RTX would run fallback kernels while it compiles those that a program ends on.
            runtime_config = engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
            context = engine.create_execution_context(runtime_config)
        else:
            context = engine.create_execution_context()
        if context is None:
            raise Failed("run_error", self.logger.reason("The engine gave no execution context."))
        return engine, context

    def _set(self, settings: Any, name: str, value: Any) -> None:
        trt = self.trt
        if name == "set_tactic_sources":
            for source, on in value.items():
                bit = 1 << int(_member(trt.TacticSource, source))
                settings.set_tactic_sources(settings.get_tactic_sources() & ~bit | bit * on)
        elif name == "set_preview_feature":
            for feature, on in value.items():
                settings.set_preview_feature(_member(trt.PreviewFeature, feature), on)
        elif name in ("set_compute_capability", "num_compute_capabilities"):
            targets = ["CURRENT"] if value is True else [f"SM{number}" for number in value]
            settings.num_compute_capabilities = len(targets)
            for index, target in enumerate(targets):
                settings.set_compute_capability(_member(trt.ComputeCapability, target), index)
        elif name == "algorithm_selector":
            settings.algorithm_selector = self._selector = _make_selector(trt, value)
        else:
            with self.logger.set_aside() as reasons:
                if hasattr(kind := type(getattr(settings, name)), "__members__"):
                    value = kind(value) if isinstance(value, int) else _member(kind, value.upper())
                setattr(settings, name, value)
                taken = str(getattr(settings, name)).split() == str(value).split()
            if not taken:  # The setters drop TensorRT's refusal.
                raise Failed("environment", " ".join([f"This TensorRT does not take {name} = {value}.", *reasons]))

    def _parse_failure(self, parser: Any, network: Any) -> Failed:
        if not parser.num_errors:
            return Failed("parse_error", self.logger.reason("The parser gave no reason."))
        error = parser.get_error(0)
        message = self.logger.denoised(error.desc())
        if message.removeprefix("Assertion failed: ") == "false":
            message = f"{error.code().name}: the operator is not supported"
        # TensorRT 8 gives the reason only to the log, and follows it there with a dump of the node.
        reasons = [line for line in self.logger.errors if "Error Code" in line and line not in error.desc()]
        if "Error Code" not in message and reasons:
            message = self.logger.denoised(f"{message}\n{reasons[0]}")
        name = error.node_name() if hasattr(error, "node_name") else None
        return Failed("parse_error", message, node=error.node(), node_name=name, shapes=_shapes(network))


def feed_for(sample: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """The parser puts two underscores before the name of an input that is also an output."""
    found = sample.get(name, sample.get(name.removeprefix("__")))
    if found is None:
        raise Failed("other_model", f"The engine has an input that the model lacks: {name}")
    return found


def is_float(tensor: Any) -> bool:
    return tensor.dtype.name in _FLOATS


def _member(enum: Any, name: str) -> Any:
    if not hasattr(enum, name):
        raise Failed("environment", f"The build needs {enum.__name__}.{name}, which this version of TensorRT lacks.")
    return getattr(enum, name)


def _spanning(rows: Sequence[Any]) -> list[list[int]]:
    table = np.array(rows).astype(int)
    return [table.min(0).tolist(), table[-1].tolist(), table.max(0).tolist()]


def _parse_file(parser: Any, model: Path) -> bool:
    """On Windows the parser can open only ASCII paths. It finds external data beside the path that it is told."""
    if str(model).isascii():
        return bool(parser.parse_from_file(str(model)))
    previous = Path.cwd()
    os.chdir(model.parent)
    try:
        return bool(parser.parse(Path(model.name).read_bytes(), "./model.onnx"))
    finally:
        os.chdir(previous)


def _set_types(trt: Any, network: Any, config: dict) -> None:
    def data_type(kind: str) -> Any:
        return _member(trt.DataType, {"fp32": "FLOAT", "fp16": "HALF"}.get(kind, kind.upper()))

    for layer in network if config["layers"] else ():
        if kind := _layer_type(layer, config["layers"].get("precision", {})):
            layer.precision = data_type(kind)
        if kind := _layer_type(layer, config["layers"].get("set_output_type", {})):
            for index, each in zip(range(layer.num_outputs), kind.split("+") * layer.num_outputs, strict=False):
                layer.set_output_type(index, data_type(each))
    for getter, count in (("get_input", network.num_inputs), ("get_output", network.num_outputs)):
        types = config["io_types"].get(getter, {})
        for tensor in map(getattr(network, getter), range(count)):
            # A type that stays as it is may be one that this version lacks, such as int64.
            if tensor.name in types and (is_float(tensor) or types[tensor.name] == "int32"):
                tensor.dtype = data_type(types[tensor.name])


def _layer_type(layer: Any, types: dict[str, str]) -> str | None:
    """The layer's own entry, or that of the longest pattern. As in trtexec, patterns skip integers and shapes."""
    if layer.name in types:
        return types[layer.name]
    parts = [key.partition("*") for key in types if "*" in key]
    found = [f"{a}*{z}" for a, _, z in parts if layer.name.startswith(a) and layer.name[len(a) :].endswith(z)]
    if not found or not layer.num_outputs:
        return None
    first = layer.get_input(0) if layer.num_inputs else None
    if not is_float(layer.get_output(0)) or (first is not None and first.is_shape_tensor):
        return None
    return types[max(found, key=len)]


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
