"""The part of repro.py that runs TensorRT or TensorRT-RTX. It calls the driver itself, so it needs no CUDA package."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..child.refusal import Failed
from ..child.trt_log import make_logger
from ..child.trt_setup import EngineBuilder, feed_for
from .common import STANDBY, from_bf16, to_bf16


class Runner:
    def __init__(self, trt: Any) -> None:
        self.trt, self.logger = trt, make_logger(trt, verbose=STANDBY)
        self.engines = EngineBuilder(trt, self.logger)

    def results(self, config: dict, samples: list[dict], stage: Callable[[str], None]) -> Iterator[dict]:
        """The outputs for the last sample, again and again. Those before it are run once."""
        for plugin in config["plugins"]:
            self.engines.load_plugin(plugin)
        stage("parse")
        try:
            network = self.engines.parse(Path("repro.onnx"), config)
        except Failed as failure:  # Versions differ in which of the reasons they only log.
            raise Failed(failure.status, "\n".join([failure.message, *self.logger.errors])) from failure
        stage("build")
        cache = config["builder_settings"].get("set_timing_cache")
        settings = self.engines.configure(network, config, cache and Path(cache).read_bytes())
        plan = self.engines.build(network, settings, config["profile"], samples)
        if not config["run"]:
            return
        gpu = Gpu()
        stage("load")
        engine, context = self.engines.load(plan, config)
        stage("run")
        outputs = self.bind_outputs(gpu, engine, context)
        for sample in samples[:-1]:
            self.bind_inputs(gpu, engine, context, sample)
            self.run(gpu, engine, context, outputs)
        self.bind_inputs(gpu, engine, context, samples[-1])
        while True:
            yield self.run(gpu, engine, context, outputs)

    def names(self, engine: Any, mode: Any) -> list[str]:
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        return [name for name in names if engine.get_tensor_mode(name) == mode]

    def stored_type(self, engine: Any, name: str) -> Any:
        kind = engine.get_tensor_dtype(name)
        return np.uint16 if kind.name == "BF16" else self.trt.nptype(kind)

    def bind_inputs(self, gpu: Gpu, engine: Any, context: Any, sample: dict) -> None:
        self.held = []  # The context points into these.
        for name in self.names(engine, self.trt.TensorIOMode.INPUT):
            kind, given = self.stored_type(engine, name), feed_for(sample, name)
            data = np.array(to_bf16(given) if kind is np.uint16 else given, kind, order="C")
            self.held.append(data)
            if tuple(context.get_tensor_shape(name)) != data.shape:
                context.set_input_shape(name, data.shape)
            on_host = engine.is_shape_inference_io(name)
            context.set_tensor_address(name, data.ctypes.data if on_host else gpu.upload(name, data))

    def bind_outputs(self, gpu: Gpu, engine: Any, context: Any) -> dict:
        class Output(self.trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output(self, name: str, memory: int, size: int, *_: int) -> int:
                self.address = gpu.upload(name, np.zeros(size, np.uint8))
                return self.address

            reallocate_output_async = reallocate_output

            def notify_shape(self, name: str, shape: Any) -> None:
                self.shape = tuple(shape)

        outputs = {name: Output() for name in self.names(engine, self.trt.TensorIOMode.OUTPUT)}
        for name, output in outputs.items():
            context.set_output_allocator(name, output)
        return outputs

    def run(self, gpu: Gpu, engine: Any, context: Any, outputs: dict) -> dict:
        if not context.execute_async_v3(0):
            raise Failed("run_error", self.logger.reason("Running the engine failed."))
        if status := gpu.cuda.cuCtxSynchronize():
            raise Failed("run_error", "\n".join([*self.logger.errors, f"CUDA Error: {status}."]))
        results = {}
        for name, output in outputs.items():
            data = np.empty(output.shape, self.stored_type(engine, name))
            target, size = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.nbytes)
            if data.size and gpu.cuda.cuMemcpyDtoH_v2(target, ctypes.c_void_p(output.address), size):
                raise RuntimeError(f"{name!a} could not be copied from the GPU")
            results[name] = from_bf16(data) if data.dtype == np.uint16 else data
        return results


class Gpu:
    def __init__(self) -> None:
        self.cuda = cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self.buffers: dict[tuple[str, int], ctypes.c_void_p] = {}
        primary = ctypes.c_void_p()
        if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0) or cuda.cuCtxSetCurrent(primary):
            raise RuntimeError("there is no GPU")

    def upload(self, name: str, array: np.ndarray) -> int:
        """The address of a copy. A tensor keeps its buffer for as long as it keeps its size."""
        address = self.buffers.setdefault((name, array.nbytes), ctypes.c_void_p())
        if not address and self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(array.nbytes + 1)):
            raise MemoryError("the GPU is out of memory")
        self.cuda.cuMemcpyHtoD_v2(address, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
        return address.value or 0
