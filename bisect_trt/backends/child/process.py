"""The life and death of a process that hosts a runtime. Also a part of repro.py."""

from __future__ import annotations

import ctypes
import signal
import sys

_WINDOWS_CRASHES = {
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",
}


def die_with_parent() -> None:
    """Native code cannot be interrupted, so let the kernel end this process if its parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def crash_name(status: int) -> str | None:
    """The signal or the Windows exception behind an exit status."""
    if status >= 0x80000000:
        return _WINDOWS_CRASHES.get(status, f"EXCEPTION_{status:X}")
    # A wrapper script that does not exec reports its child's signal as 128 plus the number.
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if number in set(signal.Signals) else None
