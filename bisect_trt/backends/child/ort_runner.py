"""ONNX Runtime as the backend under test: one provider, with all optimisations on."""

from __future__ import annotations

import contextlib
import ctypes
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .wire import RAW_TYPES, Failed, Tensor

_RAW = {"bfloat16": ("tensor(bfloat16)", 16), "float8_e4m3fn": ("tensor(float8e4m3fn)", 17)}


class OrtRunner:
    def __init__(self, provider: str, plugins: list[str], has_gpu: bool) -> None:
        self.provider = provider
        self.plugins = plugins
        self.on_gpu = provider != "CPUExecutionProvider"
        self.facts: dict[str, Any] = {}
        self.kept: tuple[object, Any] | None = None
        if provider not in ort.get_available_providers():
            raise Failed("missing", f"This onnxruntime has no {provider}.")
        if self.on_gpu:
            if not has_gpu:
                raise Failed("environment", f"{provider} needs an NVIDIA GPU, and none was found. Check nvidia-smi.")
            getattr(ort, "preload_dlls", lambda: None)()
        if provider == "TensorrtExecutionProvider":
            with contextlib.suppress(ImportError):
                import tensorrt  # noqa: F401 - loads the libraries of a pip-installed TensorRT for the provider
        self._options(None)

    def describe(self) -> dict[str, Any]:
        return {"version": ort.__version__}

    def take_warnings(self) -> list[str]:
        return []

    @contextlib.contextmanager
    def prepare(
        self, job: dict[str, Any], feeds: dict[str, Tensor], stage: Callable[[str], None]
    ) -> Iterator[Callable[[], dict[str, Tensor]] | None]:
        key = job["model"], job["config"]
        if job["keep"] and self.kept and self.kept[0] == key:
            stage("reuse")
            yield (lambda session=self.kept[1]: _run(session, feeds)) if job["run"] else None  # type: ignore[misc]
            return
        stage("build")
        options = self._options(job["config"]["graph_level"])
        options.log_severity_level = 3
        options.enable_profiling = self.on_gpu and job["run"]
        options.profile_file_prefix = job["results"]
        try:
            providers = [tuple(job["config"]["provider"])]
            session = ort.InferenceSession(job["model"], options, providers, enable_fallback=0)
        except Exception as error:
            status = "parse_error" if "Load model from" in str(error) else "build_error"
            raise Failed(status, re.sub(r"Load model from .*? failed:", "", str(error))) from error
        session.disable_fallback()
        if session.get_providers()[0] != self.provider:
            raise Failed(
                "environment",
                f"{self.provider} did not load, and ONNX Runtime fell back to {session.get_providers()[0]}. "
                "Run `bisect-trt doctor` to find the missing library.",
            )
        yield (lambda: _run(session, feeds)) if job["run"] else None
        if options.enable_profiling:
            self._refuse_fallback(Path(session.end_profiling()))
        self.kept = (key, session) if job["keep"] else None

    def _options(self, level: int | None) -> Any:
        options = ort.SessionOptions()
        if level is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel(level)
        # The arena keeps its peak for the life of the session, and rounds it up to a power of two.
        options.enable_cpu_mem_arena = False
        for library in self.plugins:
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise Failed("plugin", f"The plugin library {library} cannot be loaded: {error}") from error
        return options

    def _refuse_fallback(self, profile: Path) -> None:
        """Providers leave shape arithmetic to the CPU by design. Anything larger that they leave was not tested."""
        events = [event["args"] for event in json.loads(profile.read_text()) if "provider" in event.get("args", {})]
        profile.unlink()
        elsewhere = [event for event in events if event["provider"] != self.provider]
        left = {
            f"{event['op_name']} on {event['provider']}"
            for event in elsewhere
            if not event["op_name"].startswith("Memcpy")
            and (len(elsewhere) == len(events) or not all(map(_is_shape_like, event.get("output_type_shape", []))))
        }
        if left:
            raise Failed(
                "environment",
                f"{self.provider} fell back, and ran {', '.join(sorted(left))}. Agreement would prove nothing. "
                "Use --backend tensorrt to see what TensorRT says of those nodes.",
            )


def _is_shape_like(output: dict[str, list[int]]) -> bool:
    return all(len(shape) <= 2 and np.prod(shape) <= 16 for shape in output.values())


def _run(session: Any, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
    outputs = [output for output in session.get_outputs() if output.type.startswith("tensor")]
    names = [output.name for output in outputs]
    raw = {spelt: name for name, (spelt, _) in _RAW.items()}
    try:
        if not any(item.type in raw for item in (*outputs, *session.get_inputs())):
            arrays = session.run(names, {name: array for name, (array, _) in feeds.items()})
            if unwritten := [name for name, array in zip(names, arrays, strict=False) if array is None]:
                raise RuntimeError(f"The run gave no value for the output {unwritten[0]!r}.")
            return {name: (array, array.dtype.name) for name, array in zip(names, arrays, strict=False) if names}
        values = session.run_with_ort_values(names, {name: _ort_value(*tensor) for name, tensor in feeds.items()})
    except Exception as error:
        raise Failed("run_error", str(error)) from error
    results = {}
    for output, value in zip(outputs, values, strict=True):
        if output.type in raw:
            array = np.empty(value.shape(), RAW_TYPES[raw[output.type]])
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        else:
            array = value.numpy()
        results[output.name] = array, raw.get(output.type, array.dtype.name)
    return results


def _ort_value(array: np.ndarray, type_name: str) -> Any:
    if type_name in _RAW:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _RAW[type_name][1])
    return ort.OrtValue.ortvalue_from_numpy(array)
