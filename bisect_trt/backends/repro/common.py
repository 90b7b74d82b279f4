"""What both runtimes' parts of repro.py need."""

from __future__ import annotations

import sys

GONE, REPRODUCED, CANNOT_TELL = 0, 1, 2
RUNS = 4  # Some faults show only in some runs of an engine.
STANDBY = sys.argv[1:2] == ["--standby"]

try:
    import numpy as np
except ImportError:
    print("CANNOT TELL: numpy is not installed")
    sys.exit(CANNOT_TELL)


class Refused(Exception):
    """The runtime's own error, as opposed to this script's. Its arguments are the kind and the message."""


def to_bf16(data: np.ndarray) -> np.ndarray:
    """numpy has no bf16, which is the upper half of an fp32."""
    return np.array(data.view(np.uint32) >> 16, np.uint16)


def from_bf16(data: np.ndarray) -> np.ndarray:
    return np.array(data.astype(np.uint32) << 16, np.uint32).view(np.float32)
