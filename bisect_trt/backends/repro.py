"""Run repro.onnx on inputs.npz, and look for the failure that repro.json records. Needs numpy and the runtime.

Exits with 1 for that failure, with 0 once it is gone, and with 2 if it cannot tell.
bisect-trt runs this as `repro.py --standby MODULE`: load the runtime, wait for a line of input, and log verbosely.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

GONE, REPRODUCED, CANNOT_TELL = 0, 1, 2
RUNS = 4  # Some faults show only in some runs of an engine.
STANDBY = sys.argv[1:2] == ["--standby"]

try:
    import numpy as np
except ImportError:
    print("CANNOT TELL: numpy is not installed")
    sys.exit(CANNOT_TELL)


class Refused(Exception):
    """The runtime's own error, as opposed to this script's. Its arguments are the kind and the message."""


class OnnxRuntime:
    def __init__(self, ort: Any) -> None:
        self.ort = ort

    def results(self, config: dict, inputs: dict, stage: Callable[[str], None]) -> Iterator[dict]:
        ort, options, (provider, provider_options) = self.ort, self.ort.SessionOptions(), config["provider"]
        if provider != "CPUExecutionProvider" and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        if provider == "TensorrtExecutionProvider":
            with contextlib.suppress(ImportError):
                importlib.import_module("tensorrt")  # Loads the libraries of a pip-installed TensorRT.
        if config["graph_level"] is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel(config["graph_level"])
        options.log_severity_level = 0 if STANDBY else 2
        for plugin in config["plugins"]:
            options.register_custom_ops_library(plugin)
        if provider not in ort.get_available_providers():
            raise RuntimeError(f"this onnxruntime has no {provider}")
        stage("build")
        try:
            session = ort.InferenceSession("repro.onnx", options, [(provider, provider_options)], enable_fallback=0)
        except Exception as error:
            kind = "parse_error" if "Load model from" in str(error) else "build_error"
            raise Refused(kind, re.sub("Load model from .*? failed:", "", str(error))) from error
        session.disable_fallback()
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not load")
        outputs = {item.name: item.type for item in session.get_outputs() if item.type.startswith("tensor")}
        for _ in range(RUNS if config["run"] else 0):
            stage("run")
            try:
                values = self.run(session, outputs, inputs)
            except Exception as error:
                raise Refused("run_error", str(error)) from error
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


class TensorRT:
    def __init__(self, trt: Any) -> None:
        errors: list[str] = []

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message)
                if STANDBY or int(severity) <= int(trt.ILogger.WARNING):
                    print(f"[{'FEWIV'[int(severity)]}] {message}", file=sys.stderr, flush=True)

        self.trt, self.errors, self.logger = trt, errors, Logger()
        self.builder = trt.Builder(self.logger)
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(self.logger, "")

    def refused(self, kind: str, message: str) -> Refused:
        return Refused(kind, "\n".join([*self.errors, message]))

    def results(self, config: dict, inputs: dict, stage: Callable[[str], None]) -> Iterator[dict]:
        trt, settings = self.trt, self.builder.create_builder_config()
        for plugin in config["plugins"]:
            library = ctypes.CDLL(plugin, ctypes.RTLD_GLOBAL)
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                trt.get_plugin_registry().load_library(plugin)
        for flag, on in config["builder_flags"].items():
            if hasattr(trt.BuilderFlag, flag):
                (settings.set_flag if on else settings.clear_flag)(getattr(trt.BuilderFlag, flag))
            elif on:
                raise RuntimeError(f"the failure needs BuilderFlag.{flag}, which this version lacks")
        for name, value in config["builder_settings"].items():
            setattr(settings, name, value)
        for pool, size in config["memory_pools"].items():
            settings.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), size)
        # The parser puts two underscores before the name of an input that is also an output.
        inputs = {f"__{name}": data for name, data in inputs.items()} | inputs

        stage("parse")
        explicit_batch = config["module"] == "tensorrt" and int(trt.__version__.split(".")[0]) < 10
        network = self.builder.create_network(int(explicit_batch))
        parser = trt.OnnxParser(network, self.logger)
        try:
            parsed = parser.parse_from_file("repro.onnx")
        except Exception as error:
            raise self.refused("parse_error", str(error)) from error
        if not parsed and not parser.num_errors:
            raise self.refused("parse_error", "The parser gave no reason.")
        if not parsed:
            first = parser.get_error(0)
            bare = first.desc().strip().removeprefix("Assertion failed: ") == "false"
            unsupported = f"{first.code().name}: the operator is not supported"
            raise self.refused("parse_error", unsupported if bare else first.desc())

        stage("build")
        for setting, types in config["layers"].items():
            for layer in (layer for layer in network if layer.name in types):
                kind = types[layer.name]
                dtype = getattr(trt.DataType, {"fp32": "FLOAT", "fp16": "HALF"}.get(kind, kind.upper()))
                setattr(layer, setting, dtype) if setting == "precision" else layer.set_output_type(0, dtype)
        profile = self.builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            data, bounds = inputs[tensor.name], config["profile"].get(tensor.name)
            if tensor.is_shape_tensor:
                values = data.astype(trt.nptype(tensor.dtype)).astype(int).ravel().tolist()
                profile.set_shape_input(tensor.name, *(bounds or [values] * 3))
            elif -1 in tuple(tensor.shape) or data.size > 1:
                profile.set_shape(tensor.name, *(bounds or [data.shape] * 3))
        settings.add_optimization_profile(profile)
        plan = self.builder.build_serialized_network(network, settings)
        if plan is None:
            raise self.refused("build_error", "The builder gave no engine.")
        if not config["run"]:
            return

        # The driver's own API, so that no CUDA package is needed.
        cuda, primary = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_void_p()
        if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0) or cuda.cuCtxSetCurrent(primary):
            raise RuntimeError("there is no GPU")
        stage("load")
        runtime = trt.Runtime(self.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        context = None if engine is None else engine.create_execution_context()
        if context is None:
            raise self.refused("run_error", "The engine did not load.")
        stage("run")
        yield from self.runs(cuda, engine, context, inputs)

    def runs(self, cuda: ctypes.CDLL, engine: Any, context: Any, inputs: dict) -> Iterator[dict]:
        def upload(array: np.ndarray) -> int:
            address = ctypes.c_void_p()
            if cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(array.nbytes + 1)):
                raise MemoryError("the GPU is out of memory")
            cuda.cuMemcpyHtoD_v2(address, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
            return address.value or 0

        class Output(self.trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output(self, name: str, memory: int, size: int, *_: int) -> int:
                self.address = upload(np.zeros(size, np.uint8))
                return self.address

            reallocate_output_async = reallocate_output

            def notify_shape(self, name: str, shape: Any) -> None:
                self.shape = tuple(shape)

        outputs, held = {}, []  # The context points into what is held.
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            bf16 = engine.get_tensor_dtype(name).name == "BF16"
            dtype = np.uint16 if bf16 else self.trt.nptype(engine.get_tensor_dtype(name))
            if engine.get_tensor_mode(name) == self.trt.TensorIOMode.INPUT:
                data = np.array(to_bf16(inputs[name]) if bf16 else inputs[name], dtype, order="C")
                held.append(data)
                if tuple(context.get_tensor_shape(name)) != data.shape:
                    context.set_input_shape(name, data.shape)
                on_host = engine.is_shape_inference_io(name)
                context.set_tensor_address(name, data.ctypes.data if on_host else upload(data))
            else:
                outputs[name] = Output(), dtype, bf16
                context.set_output_allocator(name, outputs[name][0])
        for _ in range(RUNS):
            if not context.execute_async_v3(0):
                raise self.refused("run_error", "Running the engine failed.")
            if status := cuda.cuCtxSynchronize():
                raise self.refused("run_error", f"CUDA Error: {status}.")
            results = {}
            for name, (output, dtype, bf16) in outputs.items():
                data = np.empty(output.shape, dtype)
                target, size = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.nbytes)
                if data.size and cuda.cuMemcpyDtoH_v2(target, ctypes.c_void_p(output.address), size):
                    raise RuntimeError(f"{name!a} could not be copied from the GPU")
                results[name] = from_bf16(data) if bf16 else data
            yield results


def to_bf16(data: np.ndarray) -> np.ndarray:
    """numpy has no bf16, which is the upper half of an fp32."""
    return np.array(data.view(np.uint32) >> 16, np.uint16)


def from_bf16(data: np.ndarray) -> np.ndarray:
    return np.array(data.astype(np.uint32) << 16, np.uint32).view(np.float32)


def compare(name: str, expected: np.ndarray, actual: np.ndarray, limits: list[float] | None) -> str | None:
    """The kind of difference, if there is one. With no `limits`, only the shape was wrong when it was recorded."""
    if expected.shape != actual.shape:
        print(f"{name!a}: the shape is {actual.shape}, expected {expected.shape}")
        return "other shape" if limits else "wrong result"
    if limits is None:
        return None
    atol, rtol = limits
    exact = expected.dtype.kind == "U" or (expected.dtype.kind != "f" and not atol and not rtol)
    wrong = expected != actual if exact else ~np.isclose(actual.astype(float), expected.astype(float), rtol, atol, True)
    print(f"{name!a}: {np.count_nonzero(wrong)} of {expected.size} elements differ (atol {atol:.2g}, rtol {rtol:.2g})")
    for index in map(tuple, np.argwhere(wrong)[:5].tolist()):
        print(f"  at {index}: got {actual[index]!s}, expected {expected[index]!s}")
    return "wrong result" if np.any(wrong) else None


def build_and_run(module: str, pipe: Any) -> None:
    """The child process. It sends the name of each stage as it enters it, and then the kind and message of the end."""
    die_with_parent()
    try:
        package = importlib.import_module(module)
        runtime = OnnxRuntime(package) if module == "onnxruntime" else TensorRT(package)
        config = pipe.recv()
        print(module, package.__version__, flush=True)
        Path("repro.onnx").open("rb").close()  # The runtimes would call a missing file a parser error.
        inputs, limits = dict(np.load("inputs.npz")), config["tolerances"]
        expected = dict(np.load("expected.npz")) if limits else {}
        runs = [
            {compare(name, expected[name], actual[name], limits[name]) for name in limits} - {None}
            for actual in runtime.results(config, inputs, pipe.send)
        ]
        kinds = set().union(*runs)
        if kinds and not all(runs):
            print("Only some runs were wrong.")
        end = "wrong result" if "wrong result" in kinds else next(iter(kinds), "passed"), ""
    except Refused as error:
        end = error.args
    except Exception as error:
        traceback.print_exc()
        end = "cannot run", f"{type(error).__name__}: {error}"
    sys.stdout.flush()
    pipe.send(end)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def start(module: str) -> tuple[Any, Any]:
    """The work is done in a child process, so that a crash or a hang can be told like any other failure."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=build_and_run, args=(module, theirs), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def follow(child: Any, pipe: Any, config: dict) -> tuple[str, str]:
    """The kind and the message of the child's end."""
    stage, timeouts = "start", config["timeouts"]
    try:
        with contextlib.suppress(OSError):
            pipe.send(config)
        while pipe.poll(timeouts.get(stage, timeouts["build"])):
            news = pipe.recv()
            if not isinstance(news, str):
                return news
            stage = news
        return "timeout", f"no answer during the {stage}"
    except (EOFError, OSError):
        child.join()
        print(f"The child process died with status {child.exitcode}.")
        how = f"of {signal.Signals(-child.exitcode).name}" if child.exitcode < 0 else "with no signal"
        return "crash", f"the process died {how} during the {stage}"
    finally:
        child.kill()


def words(line: str) -> tuple[str, ...]:
    """A line of an error without its names, numbers, paths and source locations."""
    line = re.sub(r"\{.*\}|\[[^][]*\]|(?<!\w)'[^']*'|\S*[\d/\\]\S*", " ", line)
    return tuple(re.findall("[A-Za-z]+", line))


def main() -> int:
    os.chdir(Path(__file__).resolve().parent)
    early = None
    if STANDBY:
        die_with_parent()
        early = start(sys.argv[2])
        input()
    config = json.loads(Path("repro.json").read_text(encoding="utf-8"))
    os.environ.update(config["environment"])
    recorded = config["failure"]
    if recorded is None:
        print("CANNOT TELL: the failure was not seen with these files, so none is recorded")
        return CANNOT_TELL
    for number in range(1, config["tries"] + 1):
        print(f"Build {number} of at most {config['tries']}", flush=True)
        kind, message = follow(*(early or start(config["module"])), config)
        early = None
        if kind == "passed":
            continue
        print(message)
        lines = set(map(words, message.splitlines()))
        if kind == recorded["kind"] and all(words(line) in lines for line in recorded["message"].splitlines()):
            print(f"FAULT: reproduced ({kind})")
            return REPRODUCED
        print(f"CANNOT TELL: this ({kind}) is not the recorded failure ({recorded['kind']})")
        return CANNOT_TELL
    print("OK: the fault is gone")
    return GONE


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:  # Python's own status for an exception is 1, which would claim the fault.
        traceback.print_exc()
        print("CANNOT TELL: the script itself failed")
        sys.exit(CANNOT_TELL)
