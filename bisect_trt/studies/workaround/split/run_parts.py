"""Run a model that bisect-trt split between TensorRT and ONNX Runtime. parts.json, beside this file, lists the parts.

    python run_parts.py INPUTS.npz OUTPUTS.npz [--no-engines]

In a program, make one `SplitModel()` and call it with a dict of arrays. It needs numpy, onnxruntime and polygraphy.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).resolve().parent


class Session:
    """A part on ONNX Runtime, with its graph optimisations off, as they were when the split was checked."""

    def __init__(self, part: dict) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        available = ort.get_available_providers()
        providers = [name for name in ("CUDAExecutionProvider", "CPUExecutionProvider") if name in available]
        self.names = list(part["outputs"])
        self.session = ort.InferenceSession(str(FOLDER / part["model"]), options, providers)

    def __call__(self, feeds: dict) -> dict:
        return dict(zip(self.names, self.session.run(self.names, feeds), strict=True))


class Engine:
    """A part on TensorRT. It is built on first use, and again with a wider profile for shapes outside its own."""

    def __init__(self, part: dict) -> None:
        os.environ.update(part["environment"])
        self.trt: Any = importlib.import_module("polygraphy.backend.trt")
        self.tools: Any = importlib.import_module("polygraphy.tools")
        self.part = part
        self.runner: Any = None

    def __call__(self, feeds: dict) -> dict:
        if self.widen(feeds) or self.runner is None:
            if self.runner is not None:
                self.runner.deactivate()
            self.runner = self.trt.TrtRunner(self.trt.engine_from_bytes(self.build().read_bytes()))
            self.runner.activate()
        # TensorRT 8 has no int64, and the runner's arrays are overwritten by its next run.
        wanted = self.runner.get_input_metadata(use_numpy_dtypes=True)
        results = self.runner.infer({name: np.asarray(feeds[name], wanted[name].dtype, "C") for name in wanted})
        return {name: np.array(results[name], dtype) for name, dtype in self.part["outputs"].items()}

    def widen(self, feeds: dict) -> bool:
        """Stretch the profile to these shapes, and say whether it changed."""
        before = self.part["profile"]
        self.part["profile"] = {}
        for name, (low, best, high) in before.items():
            # The bounds of a shape input are on its values.
            sizes = feeds[name].ravel() if name in self.part["shape_inputs"] else feeds[name].shape
            self.part["profile"][name] = [np.minimum(low, sizes).tolist(), best, np.maximum(high, sizes).tolist()]
        return bool(self.part["profile"] != before)

    def build(self) -> Path:
        model, words = FOLDER / self.part["model"], list(self.part["flags"])
        for index, bound in enumerate(("min", "opt", "max") if self.part["profile"] else ()):
            shapes = (f"{name}:{bounds[index]}".replace(", ", ",") for name, bounds in self.part["profile"].items())
            words += [f"--trt-{bound}-shapes", *shapes]
        engine = model.with_suffix(".engine")
        if self.tools.main(["convert", str(model), "-o", str(engine), "--convert-to", "trt", *words]):
            raise RuntimeError(f"{model.name} does not build for the profile {self.part['profile']}.")
        return engine


class SplitModel:
    def __init__(self, engines: bool = True) -> None:
        listed = json.loads((FOLDER / "parts.json").read_bytes())
        self.outputs, self.parts = listed["outputs"], listed["parts"]
        self.runners = [(Engine if engines and "flags" in part else Session)(part) for part in self.parts]

    def __call__(self, feeds: dict) -> dict:
        tensors = dict(feeds)
        for part, run in zip(self.parts, self.runners, strict=True):
            tensors |= run({name: tensors[name] for name in part["inputs"]})
        return {name: tensors[name] for name in self.outputs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run the parts of a split model in turn.")
    parser.add_argument("inputs", help="an .npz file with an array for each input")
    parser.add_argument("outputs", help="the .npz file to write")
    parser.add_argument("--no-engines", action="store_true", help="run every part on ONNX Runtime")
    arguments = parser.parse_args()
    np.savez(arguments.outputs, **SplitModel(not arguments.no_engines)(dict(np.load(arguments.inputs))))
