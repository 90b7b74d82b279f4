"""Open and run an ONNX Runtime session as a user's program would. Also a part of repro.py."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .refusal import Failed

TENSORRT = "TensorrtExecutionProvider"
# The types that numpy lacks: their names in ONNX Runtime and here, their numbers in ONNX, and what holds their bits.
_RAW = {"tensor(bfloat16)": ("bfloat16", 16, "uint16"), "tensor(float8e4m3fn)": ("float8_e4m3fn", 17, "uint8")}


def load_libraries(ort: Any, provider: str) -> None:
    """Those of CUDA and TensorRT, where pip installed them."""
    if provider != "CPUExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt")


def session_options(ort: Any, config: dict, plugins: Sequence[str]) -> Any:
    options = ort.SessionOptions()
    if config["graph_level"] is not None:
        options.graph_optimization_level = ort.GraphOptimizationLevel(config["graph_level"])
    for path in plugins:
        if not is_tensorrt_plugin(path, config):
            options.register_custom_ops_library(path)
    return options


def is_tensorrt_plugin(path: str, config: dict) -> bool:
    return config["provider"][0] == TENSORRT and not hasattr(ctypes.CDLL(path), "RegisterCustomOps")


def open_session(ort: Any, model: str, options: Any, config: dict, plugins: Sequence[str], warn: Callable) -> Any:
    try:
        return _open(ort, model, options, config, plugins, warn)
    except Exception as error:
        raise _refusal(error, "build_error") from error


def run_session(ort: Any, session: Any, feeds: dict[str, tuple[np.ndarray, str]]) -> dict[str, tuple[np.ndarray, str]]:
    """Each array comes with the name of its real type."""
    outputs = [output for output in session.get_outputs() if output.type.startswith("tensor")]
    names = [output.name for output in outputs]
    try:
        if not any(item.type in _RAW for item in (*outputs, *session.get_inputs())):
            arrays = session.run(names, {name: array for name, (array, _) in feeds.items()})
            if unwritten := [name for name, array in zip(names, arrays, strict=False) if array is None]:
                raise RuntimeError(f"The run gave no value for the output {unwritten[0]!r}.")
            return {name: (array, array.dtype.name) for name, array in zip(names, arrays, strict=False)}
        values = session.run_with_ort_values(names, {name: _ort_value(ort, *tensor) for name, tensor in feeds.items()})
    except Exception as error:
        raise _refusal(error, "run_error") from error
    results = {}
    for output, value in zip(outputs, values, strict=True):
        if output.type in _RAW:
            type_name, _, stored = _RAW[output.type]
            array = np.empty(value.shape(), stored)
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        else:
            array = value.numpy()
            type_name = array.dtype.name
        results[output.name] = array, type_name
    return results


def _ort_value(ort: Any, array: np.ndarray, type_name: str) -> Any:
    for name, number, _ in _RAW.values():
        if name == type_name:
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, number)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _open(ort: Any, model: str, options: Any, config: dict, plugins: Sequence[str], warn: Callable) -> Any:
    provider, given = config["provider"]
    if libraries := [path for path in plugins if is_tensorrt_plugin(path, config)]:
        given = given | {"trt_extra_plugin_lib_paths": ";".join(libraries)}
    cuda = provider == TENSORRT and "CUDAExecutionProvider" in ort.get_available_providers()
    others: list[tuple[str, dict]] = [("CUDAExecutionProvider", {})] if cuda else []
    keywords = {"enable_fallback": 0, "disabled_optimizers": config.get("disabled_optimizers")}
    try:
        session = ort.InferenceSession(model, options, [(provider, given), *others], **keywords)
    except Exception as error:
        # With any profile, the provider wants one for each dynamic tensor at which it splits the model, too.
        if "no associated shape profiles" not in str(error):
            raise
        warn(f"The provider took its shapes from the data, since it refused the profile: {error}")
        given = {name: value for name, value in given.items() if not name.startswith("trt_profile_")}
        session = ort.InferenceSession(model, options, [(provider, given), *others], **keywords)
    session.disable_fallback()
    return session


def _refusal(error: Exception, status: str) -> Failed:
    """The TensorRT provider may build its engine during a run."""
    if "Load model from" in str(error):
        return Failed("parse_error", re.sub(r"Load model from .*? failed:", "", str(error)))
    return Failed("build_error" if re.search("(?i)failed to (build|create) engine", str(error)) else status, str(error))
