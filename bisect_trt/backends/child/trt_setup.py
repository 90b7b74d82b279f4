"""The steps of a TensorRT build that Polygraphy cannot take as trtexec does. Also a part of repro.py."""

from __future__ import annotations

import ctypes
from typing import Any

_FLOATS = ("FLOAT", "HALF", "BF16")


def load_plugin(trt: Any, path: str) -> bool:
    """Older libraries register their creators as they load. Newer ones export them, and for those this is true."""
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    exports = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if exports and not trt.get_plugin_registry().load_library(path):
        raise OSError("TensorRT's plugin registry refused it.")
    return exports


def create_network(trt: Any, builder: Any, config: dict) -> Any:
    names = list(config["network_flags"])
    if trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        names.append("EXPLICIT_BATCH")
    return builder.create_network(sum(1 << int(getattr(trt.NetworkDefinitionCreationFlag, name)) for name in names))


def configure(trt: Any, network: Any, settings: Any, config: dict) -> None:
    def data_type(kind: str) -> Any:
        return getattr(trt.DataType, {"fp32": "FLOAT", "fp16": "HALF"}.get(kind, kind.upper()))

    for layer in network if config["layers"] else ():
        if kind := layer_type(layer, config["layers"].get("precision", {})):
            layer.precision = data_type(kind)
        if kind := layer_type(layer, config["layers"].get("set_output_type", {})):
            for index, each in zip(range(layer.num_outputs), kind.split("+") * layer.num_outputs, strict=False):
                layer.set_output_type(index, data_type(each))
    for getter, count in (("get_input", network.num_inputs), ("get_output", network.num_outputs)):
        types = config["io_types"].get(getter, {})
        for tensor in map(getattr(network, getter), range(count)):
            # A type that stays as it is may be one that this version lacks, such as int64.
            if tensor.name in types and (tensor.dtype.name in _FLOATS or types[tensor.name] == "int32"):
                tensor.dtype = data_type(types[tensor.name])
    for name, on in config["builder_settings"].get("set_tactic_sources", {}).items():
        bit = 1 << int(getattr(trt.TacticSource, name))
        settings.set_tactic_sources(settings.get_tactic_sources() & ~bit | bit * on)
    if config["builder_settings"].get("set_compute_capability"):
        settings.num_compute_capabilities = 1
        settings.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def layer_type(layer: Any, types: dict[str, str]) -> str | None:
    """The layer's own entry, or that of the longest pattern. As in trtexec, patterns skip integers and shapes."""
    if layer.name in types:
        return types[layer.name]
    parts = [key.partition("*") for key in types if "*" in key]
    found = [f"{a}*{z}" for a, _, z in parts if layer.name.startswith(a) and layer.name[len(a) :].endswith(z)]
    if not found or not layer.num_outputs:
        return None
    first, output = layer.get_input(0) if layer.num_inputs else None, layer.get_output(0)
    if output.dtype.name not in _FLOATS or (first is not None and first.is_shape_tensor):
        return None
    return types[max(found, key=len)]


def create_context(trt: Any, engine: Any) -> Any:
    """TensorRT-RTX would run fallback kernels while it compiles those for a dynamic shape, which a program ends on."""
    if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        return engine.create_execution_context()
    runtime_config = engine.create_runtime_config()
    runtime_config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    return engine.create_execution_context(runtime_config)
