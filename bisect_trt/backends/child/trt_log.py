"""What TensorRT logs, kept for the message of a failure. Also a part of repro.py."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from .refusal import SKIPPED_TACTIC

# With no GPU, TensorRT-RTX adds this complaint to every unrelated error.
_NO_DRIVER_NOISE = re.compile(r"^.*catchCudaError.*$\n?", re.MULTILINE)
_MOST_SKIPPED_TACTICS = 3


def make_logger(trt: Any, has_gpu: bool = True, verbose: bool = False) -> Any:
    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: list[str] = []
            self.quiet = False

        def log(self, severity: Any, message: str) -> None:
            rank = int(severity)
            if rank <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif rank == int(trt.ILogger.WARNING):
                self.warnings.append(message)
            elif not verbose:
                return
            if not self.quiet:
                with contextlib.suppress(OSError, UnicodeError):
                    print(f"[{'FEWIV'[rank]}] {message}", file=sys.stderr, flush=True)

        def reason(self, fallback: object) -> str:
            """The errors so far. Skipped tactics come in hundreds, so only the last few follow the others."""
            skipped = [error for error in self.errors if SKIPPED_TACTIC in error][-_MOST_SKIPPED_TACTICS:]
            others = [error for error in self.errors if SKIPPED_TACTIC not in error]
            return self.denoised("\n".join(others + skipped)) or str(fallback)

        def denoised(self, message: str) -> str:
            return ((not has_gpu and _NO_DRIVER_NOISE.sub("", message)) or message).strip()

        @contextlib.contextmanager
        def set_aside(self) -> Iterator[list[str]]:
            """Collect messages apart, so that they become no part of a build's failure or its log."""
            kept = self.errors, self.warnings, self.quiet
            self.errors = self.warnings = []
            self.quiet = True
            try:
                yield self.errors
            finally:
                self.errors, self.warnings, self.quiet = kept

    return Logger()
