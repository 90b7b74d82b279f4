"""Read the values of flags."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import InputError
from ..core.text import listing, quoted

# trtexec's names for types, and Polygraphy's.
TYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int32": "int32", "int8": "int8"}


def parse_size(size: str | int, flag: str) -> int:
    """Read a number of bytes, such as 512M or 1.5GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", str(size).strip(), re.IGNORECASE)
    if not match or float(match[1]) == 0:
        raise InputError(f"{flag} cannot be {quoted(str(size))}. Give a size such as 512M or 2G.")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def parse_level(level: str | int, flag: str) -> int:
    if str(level) not in tuple("012345"):
        raise InputError(f"{flag} cannot be {level}. Give a level from 0 to 5.")
    return int(level)


def one_of(*choices: str) -> Callable[[Any, str], str]:
    def parse(value: str, flag: str) -> str:
        if value not in choices:
            raise InputError(f"{flag} cannot be {quoted(str(value))}. Choose from {listing(choices)}.")
        return value

    return parse


def parse_layer_types(spec: str | Mapping[str, str] | None, flag: str = "") -> dict[str, str]:
    """Read layers and their types, as in trtexec's `conv1:fp32,conv2:fp16`."""
    if not isinstance(spec, str):
        return dict(spec or {})
    pairs = [item.strip().rpartition(":") for item in spec.split(",")]
    if not all(name and kind in TYPE_NAMES for name, _, kind in pairs):
        raise InputError(f"{flag} cannot be {quoted(spec)}. Write it as name:fp32,other:fp16.")
    return {name.strip("'"): kind for name, _, kind in pairs}


def layer_types_text(types: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{kind}" for name, kind in types.items())
