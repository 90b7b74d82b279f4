"""A runtime's refusal, and the part of its message that says which one it is. Also a part of repro.py."""

from __future__ import annotations

import re
from typing import Any

# An error on TensorRT 9 and later, though the build goes on. Which tactics are skipped changes with every cut.
SKIPPED_TACTIC = "Skipping tactic"
# Later versions of TensorRT add this to a message that is otherwise the same.
RAISED_AT = re.compile(r" ?\bIn (\S+) at \S+:\d+")


class Failed(Exception):
    """`status` is a kind of finding, or "environment" if the machine is at fault."""

    def __init__(self, status: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details


def headline(message: str) -> str:
    """The first two lines or, where tactics were skipped, the line with which the builder gave up."""
    lines = message.splitlines()
    if SKIPPED_TACTIC in message:
        final = [line for line in lines if "IBuilder::" in line][-1:]
        lines = final or [line for line in lines if SKIPPED_TACTIC not in line] or lines
    return "\n".join(lines[:2])
