"""The build settings that the backend is tested with, and their spelling on the command line."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import InputError
from .text import quoted

BACKENDS = ("tensorrt", "tensorrt-rtx", "ort:cpu", "ort:cuda", "ort:tensorrt")


@dataclass(frozen=True)
class Settings:
    """The defaults are TensorRT's own. `fp32_nodes` are held in fp32 whatever the other flags allow."""

    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    tf32: bool = True
    opt_level: int | None = None
    workspace: int | None = None
    fp32_nodes: tuple[str, ...] = ()

    def flags(self) -> list[str]:
        switches = {"--fp16": self.fp16, "--bf16": self.bf16, "--int8": self.int8, "--no-tf32": not self.tf32}
        numbers = {"--opt-level": self.opt_level, "--workspace": self.workspace}
        return [flag for flag, on in switches.items() if on] + [
            f"{flag}={number}" for flag, number in numbers.items() if number is not None
        ]


def parse_size(size: str | int, flag: str) -> int:
    """Read a number of bytes, such as 512M or 1.5GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", str(size).strip(), re.IGNORECASE)
    if not match or float(match[1]) == 0:
        raise InputError(f"{flag} cannot be {quoted(str(size))}. Give a size such as 512M or 2G.")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
