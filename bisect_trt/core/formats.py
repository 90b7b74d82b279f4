"""The number formats that a build may compute in."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """`unit` is the relative error that one operation is allowed, and `quantum` the smallest step near zero."""

    name: str
    mantissa: int
    unit: float
    quantum: float = 2.0**-126


# A GPU's fp32 kernels reorder sums and approximate functions, so they get 32 times the format's own 2^-24.
FP32 = Format("fp32", 23, 2.0**-19)
TF32 = Format("TF32", 10, 2.0**-11)
FP16 = Format("fp16", 10, 2.0**-11, 2.0**-24)
BF16 = Format("bf16", 7, 2.0**-8)
FP16_MAX = 65504.0


# Injected noise is uniform within GAIN units, which is about REAL_TO_INJECTED times what rounding to nearest gives.
GAIN = 4.0
REAL_TO_INJECTED = 5.5
