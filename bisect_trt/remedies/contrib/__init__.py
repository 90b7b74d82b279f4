"""ONNX Runtime's own fused operators, written as standard ones."""

from .unfuse import is_fused, unfuse

REWRITES = (unfuse,)

__all__ = ["REWRITES", "is_fused"]
