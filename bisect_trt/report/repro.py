"""Run repro.onnx on inputs.npz, and compare the result with expected.npz, which ONNX Runtime gave.

Needs only numpy and the runtime named in repro.json. Exits with 1 while the fault is there, with 0 once it is
fixed, and with 2 if the runtime or a GPU is missing.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
FIXED, CANNOT_RUN = 0, 77

Arrays = dict[str, np.ndarray]


def cannot_run(reason: object) -> None:
    print(f"Cannot run here: {reason}")
    sys.exit(CANNOT_RUN)


def run_onnxruntime(ort: Any, config: dict[str, Any], inputs: Arrays) -> Arrays:
    options = ort.SessionOptions()
    provider, provider_options = config["provider"]
    if config["opt_level"] in (0, 1, 2) and provider != "TensorrtExecutionProvider":
        options.graph_optimization_level = ort.GraphOptimizationLevel(config["opt_level"])
    for plugin in config["plugins"]:
        options.register_custom_ops_library(plugin)
    if provider != "CPUExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    session = ort.InferenceSession(str(HERE / "repro.onnx"), options, [(provider, provider_options)])
    if session.get_providers()[0] != provider:
        cannot_run(f"{provider} did not load")
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def run_tensorrt(trt: Any, config: dict[str, Any], inputs: Arrays) -> Arrays:
    logger = trt.Logger(trt.Logger.WARNING)
    for plugin in config["plugins"]:
        ctypes.CDLL(plugin)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(int(trt.__version__.startswith("8.")))  # TensorRT 8 needs EXPLICIT_BATCH.
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(HERE / "repro.onnx")):
        sys.exit(f"The parser failed: {parser.get_error(0)}")
    settings = builder.create_builder_config()
    for flag, on in config["builder_flags"].items():
        if hasattr(trt.BuilderFlag, flag):
            (settings.set_flag if on else settings.clear_flag)(getattr(trt.BuilderFlag, flag))
    if config["opt_level"] is not None:
        settings.builder_optimization_level = config["opt_level"]
    if config["workspace"] is not None:
        settings.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, config["workspace"])
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        data, bounds = inputs[tensor.name], config["profile"].get(tensor.name)
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *(bounds or [data.ravel().tolist()] * 3))
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *(bounds or [data.shape] * 3))
    settings.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, settings)
    if plan is None:
        sys.exit("The build failed.")
    if not config["run"]:
        return {}
    cuda = load_cuda()
    runtime = trt.Runtime(logger)
    return infer(trt, cuda, runtime.deserialize_cuda_engine(plan), inputs)


def load_cuda() -> ctypes.CDLL:
    """The driver's own API, so that no CUDA package is needed."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        cannot_run(error)
    context = ctypes.c_void_p()
    if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context):
        cannot_run("there is no GPU")
    return cuda


def infer(trt: Any, cuda: ctypes.CDLL, engine: Any, inputs: Arrays) -> Arrays:
    def upload(array: np.ndarray) -> int:
        address = ctypes.c_void_p()
        cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(array.nbytes + 1))
        cuda.cuMemcpyHtoD_v2(address, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
        return address.value or 0

    class Output(trt.IOutputAllocator):
        def reallocate_output(self, name: str, memory: int, size: int, *_: int) -> int:
            self.address = upload(np.zeros(size, np.uint8))
            return self.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    context, outputs, held = engine.create_execution_context(), {}, []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        # numpy has no bf16, which is the upper half of an fp32.
        bf16 = engine.get_tensor_dtype(name).name == "BF16"
        dtype = np.uint16 if bf16 else trt.nptype(engine.get_tensor_dtype(name))
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            data = np.array(inputs[name].view(np.uint32) >> 16 if bf16 else inputs[name], dtype, order="C")
            held.append(data)
            context.set_input_shape(name, data.shape)
            context.set_tensor_address(name, data.ctypes.data if engine.is_shape_inference_io(name) else upload(data))
        else:
            outputs[name] = Output(), dtype, bf16
            context.set_output_allocator(name, outputs[name][0])
    if not context.execute_async_v3(0) or cuda.cuCtxSynchronize():
        sys.exit("Running the engine failed.")
    results = {}
    for name, (output, dtype, bf16) in outputs.items():
        data = np.empty(output.shape, dtype)
        cuda.cuMemcpyDtoH_v2(
            ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(output.address), ctypes.c_size_t(data.nbytes)
        )
        results[name] = (data.astype(np.uint32) << 16).view(np.float32) if bf16 else data
    return results


def differs(name: str, expected: np.ndarray, actual: np.ndarray, atol: float, rtol: float) -> bool:
    if expected.shape != actual.shape:
        print(f"{name!a}: the shape is {actual.shape}, expected {expected.shape}")
        return True
    exact = expected.dtype.kind != "f" and not atol
    wrong = expected != actual if exact else ~np.isclose(actual.astype(float), expected, rtol, atol, equal_nan=True)
    print(f"{name!a}: {np.count_nonzero(wrong)} of {expected.size} elements differ (atol {atol:.2g}, rtol {rtol:.2g})")
    for index in map(tuple, np.argwhere(wrong)[:5].tolist()):
        print(f"  at {index}: got {actual[index]}, expected {expected[index]}")
    return bool(wrong.any())


def attempt(config: dict[str, Any]) -> None:
    try:
        runtime = importlib.import_module(config["module"])
    except ImportError as error:
        cannot_run(error)
    print(config["module"], runtime.__version__, flush=True)
    run = run_onnxruntime if config["module"] == "onnxruntime" else run_tensorrt
    actual = run(runtime, config, dict(np.load(HERE / "inputs.npz")))
    limits = config["tolerances"]
    expected = np.load(HERE / "expected.npz") if limits else {}
    sys.exit(sum(differs(name, expected[name], actual[name], *limits[name]) for name in limits) > 0)


def main() -> int:
    """The work is done in a child process, so that a crash or a hang is reported like any other fault."""
    config = json.loads((HERE / "repro.json").read_text(encoding="utf-8"))
    if sys.argv[1:] == ["--once"]:
        attempt(config)
    for _ in range(config["tries"]):
        try:
            status = subprocess.run([sys.executable, __file__, "--once"], timeout=config["timeout"]).returncode
        except subprocess.TimeoutExpired:
            print(f"FAULT: no answer in {config['timeout']:g} s")
            return 1
        if status == CANNOT_RUN:
            return 2
        if status != FIXED:
            print("FAULT: reproduced" if status == 1 else f"FAULT: the process died with status {status}")
            return 1
    print("OK: the fault is gone")
    return 0


if __name__ == "__main__":
    sys.exit(main())
