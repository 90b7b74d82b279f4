"""The part of repro.py that runs TensorRT or TensorRT-RTX."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..child.trt_setup import configure, create_context, create_network, load_plugin
from .common import RUNS, STANDBY, Refused, from_bf16, to_bf16


class Runner:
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
            load_plugin(trt, plugin)
        for flag, on in config["builder_flags"].items():
            if hasattr(trt.BuilderFlag, flag):
                (settings.set_flag if on else settings.clear_flag)(getattr(trt.BuilderFlag, flag))
            elif on:
                raise RuntimeError(f"the failure needs BuilderFlag.{flag}, which this version lacks")
        for name, value in config["builder_settings"].items():
            if name == "set_timing_cache":
                # A cache from another GPU or version is refused, and then the kernels are timed afresh.
                if (cache := settings.create_timing_cache(Path(value).read_bytes())) is not None:
                    settings.set_timing_cache(cache, False)
                self.errors.clear()
            elif not name.startswith("set_"):  # The others are left to configure().
                setattr(settings, name, value)
        for pool, size in config["memory_pools"].items():
            settings.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), size)
        # The parser puts two underscores before the name of an input that is also an output.
        inputs = {f"__{name}": data for name, data in inputs.items()} | inputs

        stage("parse")
        network = create_network(trt, self.builder, config)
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
        configure(trt, network, settings, config)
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
        context = None if engine is None else create_context(trt, engine)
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
