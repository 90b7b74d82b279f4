"""The last resort: engines for what TensorRT takes, and ONNX Runtime for the nodes that nothing repairs."""

from .search import split_workaround

__all__ = ["split_workaround"]
