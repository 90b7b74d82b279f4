"""Quantisation in a form that TensorRT takes. Those that keep INT8's speed come first."""

from ..spellings.fold_constants import dequantize_weights
from .quantize_in_float import quantize_in_float
from .quantize_symmetrically import quantize_symmetrically

REWRITES = (quantize_symmetrically, dequantize_weights, quantize_in_float)
