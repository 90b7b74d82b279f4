"""Wall time and peak memory of a command with all its child processes."""

import contextlib
import subprocess
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    peak_mib: int
    status: int


def measure(command, log, **keywords):
    """Memory is the sum of the processes' resident sets, sampled 20 times a second."""
    started, peak = time.monotonic(), 0
    with log.open("w") as stream:
        process = psutil.Popen([str(word) for word in command], stdout=stream, stderr=subprocess.STDOUT, **keywords)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(True))))
            time.sleep(0.05)
    return Cost(time.monotonic() - started, peak // 2**20, process.returncode)
