"""ONNX Runtime as the backend under test: one provider, with all optimisations on."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from . import ort_setup
from .refusal import Failed
from .wire import Job, Reply, Run, Sample, Stage


class OrtRunner:
    def __init__(self, provider: str, plugins: Sequence[str], has_gpu: bool) -> None:
        self.provider = provider
        self.plugins = plugins
        self.on_gpu = provider != "CPUExecutionProvider"
        self.facts: Reply = {}
        self.warnings: list[str] = []
        self.timing_folder = ""
        self.last_session: Any = None
        self.kept: dict[str, tuple[object, Any, Reply]] = {}
        if provider not in ort.get_available_providers():
            raise Failed("missing", f"This onnxruntime has no {provider}.")
        if self.on_gpu and not has_gpu:
            raise Failed("environment", f"{provider} needs an NVIDIA GPU, and none was found. Check nvidia-smi.")
        ort_setup.load_libraries(ort, provider)
        for library in plugins:
            try:
                ort_setup.session_options(ort, {"provider": (provider, {}), "graph_level": None}, [library])
            except Exception as error:
                raise Failed("plugin", f"The plugin library {library} cannot be loaded: {error}") from error

    def describe(self) -> dict[str, Any]:
        return {"version": ort.__version__}

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings

    @contextlib.contextmanager
    def prepare(self, job: Job, samples: Sequence[Sample], stage: Stage) -> Iterator[Run | None]:
        key = job.model, job.config
        kept = self.kept.get(job.slot) if job.keep else None
        if kept and kept[0] == key:
            stage("reuse")
            _, session, self.facts = kept
            yield _after_earlier(session, samples, stage) if job.run else None
            return
        stage("build")
        self.facts = {}
        self.kept = self.kept if job.keep else {}  # Each session holds a copy of the weights.
        session = self._session(job)
        if self.provider == ort_setup.TENSORRT:
            # TensorRT unloads its kernel library with the last builder, and takes seconds to load it again.
            self.last_session = session
        if session.get_providers()[0] != self.provider:
            raise Failed(
                "environment",
                f"{self.provider} did not load, and ONNX Runtime fell back to {session.get_providers()[0]}. "
                "Run `bisect-trt doctor` to find the missing library.",
            )
        yield _after_earlier(session, samples, stage) if job.run else None
        if self.on_gpu:
            if not job.run:  # Only a run shows where the nodes went, and builds an engine for dynamic shapes.
                ort_setup.run_session(ort, session, samples[-1])
            self._note_providers(Path(session.end_profiling()), job.run)
        if job.keep:
            self.kept[job.slot] = key, session, self.facts

    def _session(self, job: Job) -> Any:
        config, (_, given) = job.config, job.config["provider"]
        if job.cached and self.provider == ort_setup.TENSORRT:
            self.timing_folder = self.timing_folder or tempfile.mkdtemp()
            cache = {"trt_timing_cache_enable": True, "trt_timing_cache_path": self.timing_folder}
            config = config | {"provider": (self.provider, given | cache)}
        options = ort_setup.session_options(ort, config, self.plugins)
        # The arena keeps its peak for the life of the session, and rounds it up to a power of two.
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 1 if job.inspect else 3
        options.enable_profiling = self.on_gpu
        options.profile_file_prefix = job.results
        return ort_setup.open_session(ort, job.model, options, config, self.plugins, self.warnings.append)

    def _note_providers(self, profile: Path, judged: bool) -> None:
        """Providers leave shape arithmetic to the CPU by design. Anything larger that they leave was not tested."""
        events = [event for event in json.loads(profile.read_bytes()) if "provider" in event.get("args", {})]
        profile.unlink()
        nodes = {event["name"].removesuffix("_kernel_time"): event["args"] for event in events}
        nodes = {name: node for name, node in nodes.items() if not node["op_name"].startswith("Memcpy")}
        self.facts = {"providers": [(name, node["op_name"], node["provider"]) for name, node in nodes.items()]}
        elsewhere = [node for node in nodes.values() if node["provider"] != self.provider]
        unused = len(elsewhere) == len(nodes)
        left = {
            f"{node['op_name']} on {node['provider']}"
            for node in elsewhere
            if unused or not all(map(_is_shape_like, node.get("output_type_shape", [])))
        }
        doubt = (
            f"{self.provider} fell back, and ran {', '.join(sorted(left))}. "
            f"{'Agreement' if judged else 'A build'} would prove nothing. "
            "Use --backend tensorrt to see what TensorRT says of those nodes."
        )
        # The TensorRT provider splits most real models, so such a run is judged as it is.
        if left and not (judged and self.provider == ort_setup.TENSORRT):
            raise Failed("environment", doubt, fell_back=True)
        if left and unused:
            self.facts["message"] = doubt


def _is_shape_like(output: dict[str, list[int]]) -> bool:
    return all(len(shape) <= 2 and np.prod(shape) <= 16 for shape in output.values())


def _after_earlier(session: Any, samples: Sequence[Sample], stage: Stage) -> Run:
    """Run all the samples but the last, and return what runs that one."""
    for sample in samples[:-1]:
        stage("run")
        ort_setup.run_session(ort, session, sample)
    return partial(ort_setup.run_session, ort, session, samples[-1])
