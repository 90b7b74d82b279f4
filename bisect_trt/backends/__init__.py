"""The runtimes under test, what each can do, and the worker processes that they run in."""

from .onnxruntime import OrtCpu, OrtCuda, OrtTensorRT
from .runtime import Runtime
from .tensorrt import AnyTensorRT, TensorRT, TensorRTRTX

BACKENDS: dict[str, type[Runtime]] = {kind.name: kind for kind in (TensorRT, TensorRTRTX, OrtCpu, OrtCuda, OrtTensorRT)}


def backend_named(name: str | None) -> type[Runtime]:
    return BACKENDS[name] if name else AnyTensorRT
