"""The part of repro.py that runs ONNX Runtime."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..child.ort_setup import TENSORRT, load_libraries, open_session, refusal, session_options
from .common import RUNS, STANDBY, Refused, from_bf16, to_bf16


class Runner:
    def __init__(self, ort: Any) -> None:
        self.ort = ort

    def results(self, config: dict, inputs: dict, stage: Callable[[str], None]) -> Iterator[dict]:
        ort, provider = self.ort, config["provider"][0]
        load_libraries(ort, provider)
        options = session_options(ort, config, config["plugins"])
        options.log_severity_level = 0 if STANDBY else 2
        if provider not in ort.get_available_providers():
            raise RuntimeError(f"this onnxruntime has no {provider}")
        stage("build")
        try:
            session = open_session(ort, "repro.onnx", options, config, config["plugins"], print)
        except Exception as error:
            raise Refused(*refusal(error, "build_error")) from error
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not load")
        outputs = {item.name: item.type for item in session.get_outputs() if item.type.startswith("tensor")}
        # The TensorRT provider puts off building an engine for dynamic shapes until the first run.
        for _ in range(RUNS if config["run"] else provider == TENSORRT):
            stage("run" if config["run"] else "build")
            try:
                values = self.run(session, outputs, inputs)
            except Exception as error:
                raise Refused(*refusal(error, "run_error")) from error
            yield values

    def run(self, session: Any, outputs: dict, inputs: dict) -> dict:
        types, bf16 = {item.name: item.type for item in session.get_inputs()}, "tensor(bfloat16)"
        if bf16 not in (*types.values(), *outputs.values()):
            results = dict(zip(outputs, session.run(list(outputs), inputs), strict=False))
            if unwritten := [name for name in results if results[name] is None]:
                raise RuntimeError(f"The run gave no value for the output {unwritten[0]!r}.")
            return results
        wrap, raw = self.ort.OrtValue, {name: to_bf16(inputs[name]) for name in types if types[name] == bf16}
        feeds = {name: wrap.ortvalue_from_numpy(data) for name, data in inputs.items()}
        feeds |= {name: wrap.ortvalue_from_numpy_with_onnx_type(data, 16) for name, data in raw.items()}
        results = dict(zip(outputs, session.run_with_ort_values(list(outputs), feeds), strict=True))
        for name, value in results.items():
            data = np.empty(value.shape(), np.uint16)
            ctypes.memmove(data.ctypes.data, value.data_ptr(), data.nbytes if outputs[name] == bf16 else 0)
            results[name] = from_bf16(data) if outputs[name] == bf16 else value.numpy()
        return results
