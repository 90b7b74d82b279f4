"""The part of repro.py that runs ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..child.ort_setup import TENSORRT, load_libraries, open_session, run_session, session_options
from .common import STANDBY, from_bf16, to_bf16


class Runner:
    def __init__(self, ort: Any) -> None:
        self.ort = ort

    def results(self, config: dict, samples: list[dict], stage: Callable[[str], None]) -> Iterator[dict]:
        """The outputs for the last sample, again and again. Those before it are run once."""
        ort, provider = self.ort, config["provider"][0]
        load_libraries(ort, provider)
        options = session_options(ort, config, config["plugins"])
        options.log_severity_level = 0 if STANDBY else 2
        if provider not in ort.get_available_providers():
            raise RuntimeError(f"this onnxruntime has no {provider}")
        stage("build")
        session = open_session(ort, "repro.onnx", options, config, config["plugins"], print)
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not load")
        if not config["run"]:
            if provider == TENSORRT:  # It puts off building an engine for dynamic shapes until the first run.
                self.run(session, samples[-1])
            return
        for sample in samples[:-1]:
            stage("run")
            self.run(session, sample)
        while True:
            stage("run")
            yield self.run(session, samples[-1])

    def run(self, session: Any, sample: dict) -> dict:
        bf16 = {item.name for item in session.get_inputs() if item.type == "tensor(bfloat16)"}
        feeds = {name: (to_bf16(data), "bfloat16") if name in bf16 else (data, "") for name, data in sample.items()}
        outputs = run_session(self.ort, session, feeds)
        return {name: from_bf16(data) if kind == "bfloat16" else data for name, (data, kind) in outputs.items()}
