"""Failures that say something of the machine or the process, and nothing of the model."""

from __future__ import annotations

import re

from .result import Result

_NO_MEMORY = "Free memory, raise --workspace, or run `bisect-trt doctor` to check the installation."
_ADVICE = {
    r"requires? hardware with \w+ support": "Use a GPU that has this type, or a model and flags that do without it.",
    r"libnvinfer_lean\.|nvinfer_lean_\d+\.dll": "Install TensorRT's lean runtime, or add --exclude-lean-runtime.",
    r"no kernel image is available|unsupported SM\b|GPU SM \d+ is not supported|on an incompatible device": (
        "Use a version of the runtime, and build flags, that support this GPU. `bisect-trt doctor` checks the version."
    ),
    r"out ?of ?memory|bad_alloc|bad allocation|cudaErrorMemoryAllocation|ALLOC_FAILED|failed to allocate|"
    r"CUDA Error: 2\b|no space left on device|insufficient workspace": _NO_MEMORY,
    r"driver version is insufficient|driver/library version mismatch|no CUDA-capable device|"
    r"CUDA initialization failure|cannot open shared object|could not load library|unable to load library|"
    r"SymbolAddress for \w+ could not be loaded|Please install TensorRT libraries": (
        "Run `bisect-trt doctor` to check the installation."
    ),
}
_TACTIC_LACKS_MEMORY = re.compile(r"due to insuff?icient (?:memory|workspace)")
# CUDA's errors 700 and 710 to 719, after which every call in the process fails.
_STICKY = re.compile(
    r"illegal (?:memory access|instruction|address)|misaligned address|unspecified launch failure|device-side assert|"
    r"hardware stack error|invalid program counter|cuda ?error:? \(?7(?:00|1\d)\b",
    re.IGNORECASE,
)


def machine_fault(result: Result) -> str | None:
    """The message and the advice for a failure that is the machine's."""
    log = result.log.strip().splitlines()
    lines = [*result.message.splitlines(), *(log[-3:] if result.status == "crash" else ())]
    found = [(line, advice) for line in lines for sign, advice in _ADVICE.items() if re.search(sign, line, re.I)]
    # Only a warning says that the last way to compute a layer was given up for lack of memory.
    last_skipped = next((line for line in reversed(log) if "Skipping tactic" in line), "")
    if "Could not find any implementation" in result.message and _TACTIC_LACKS_MEMORY.search(last_skipped):
        found.append((last_skipped, _NO_MEMORY))
    return next((f"The machine is at fault, not the model: {line.strip()}\n{advice}" for line, advice in found), None)


def spoils_process(result: Result) -> bool:
    """Whether later jobs in the same process would fail for this one's sake."""
    lacks_library = result.stage == "parse" and "cannot open shared object" in result.message
    failed = result.status == "run_error" or (result.status == "environment" and not lacks_library)
    return failed or bool(_STICKY.search(f"{result.message}\n{result.log}"))
