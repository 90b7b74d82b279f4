"""ONNX Runtime's own fused operators, written as standard ones."""

from ..rewrite import Rewrite

REWRITES: tuple[Rewrite, ...] = ()
