"""Wall time and peak memory of a command with all its child processes."""

import contextlib
import subprocess
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    """`parts_mib` has each process's share of the peak, and `lines` the time at which each line was printed.

    `reached` is the time at which the caller's `milestone` first held.
    """

    seconds: float
    peak_mib: int
    status: int
    parts_mib: list[int]
    lines: list[tuple[float, str]]
    reached: float | None


def measure(command, log, milestone=lambda: False, **keywords):
    """Memory is the sum of the processes' resident sets, sampled 20 times a second."""
    started, peak, lines, reached = time.monotonic(), [], [], None
    with log.open("w") as stream, log.open(errors="replace") as printed:
        process = psutil.Popen([str(word) for word in command], stdout=stream, stderr=subprocess.STDOUT, **keywords)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, [member.memory_info().rss for member in (process, *process.children(True))], key=sum)
            lines += [(round(time.monotonic() - started, 1), line.rstrip()) for line in printed.readlines()]
            reached = reached or (round(time.monotonic() - started, 1) if milestone() else None)
            time.sleep(0.05)
    parts = [size >> 20 for size in peak]
    return Cost(time.monotonic() - started, sum(peak) >> 20, process.returncode, parts, lines, reached)
