"""What both runtimes' parts of repro.py need."""

from __future__ import annotations

import sys

GONE, REPRODUCED, CANNOT_TELL = 0, 1, 2
STANDBY = sys.argv[1:2] == ["--standby"]

try:
    import numpy as np
except ImportError:
    print("CANNOT TELL: numpy is not installed")
    sys.exit(CANNOT_TELL)


def to_bf16(data: np.ndarray) -> np.ndarray:
    """numpy has no bf16, which is the upper half of an fp32."""
    return np.array(data.view(np.uint32) >> 16, np.uint16)


def from_bf16(data: np.ndarray) -> np.ndarray:
    return np.array(data.astype(np.uint32) << 16, np.uint32).view(np.float32)
