"""Open an ONNX Runtime session as a user's program would. Also a part of repro.py."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import re
from collections.abc import Callable
from typing import Any

TENSORRT = "TensorrtExecutionProvider"


def load_libraries(ort: Any, provider: str) -> None:
    """Those of CUDA and TensorRT, where pip installed them."""
    if provider != "CPUExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt")


def session_options(ort: Any, config: dict, plugins: list[str]) -> Any:
    options = ort.SessionOptions()
    if config["graph_level"] is not None:
        options.graph_optimization_level = ort.GraphOptimizationLevel(config["graph_level"])
    for path in plugins:
        if not is_tensorrt_plugin(path, config):
            options.register_custom_ops_library(path)
    return options


def is_tensorrt_plugin(path: str, config: dict) -> bool:
    return config["provider"][0] == TENSORRT and not hasattr(ctypes.CDLL(path), "RegisterCustomOps")


def open_session(ort: Any, model: str, options: Any, config: dict, plugins: list[str], warn: Callable) -> Any:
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


def refusal(error: Exception, kind: str) -> tuple[str, str]:
    """The kind and the message of an error. The TensorRT provider may build its engine during a run."""
    if "Load model from" in str(error):
        return "parse_error", re.sub(r"Load model from .*? failed:", "", str(error))
    return "build_error" if re.search("(?i)failed to (build|create) engine", str(error)) else kind, str(error)
