"""Read the values of flags."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..core.errors import InputError
from ..core.text import listing, quoted

# trtexec's names for types, and Polygraphy's.
TYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"} | {
    name: name for name in ("fp8", "int8", "uint8", "int32", "int64", "bool")
}
TACTIC_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
# By their names in TensorRT's API, with trtexec's.
PREVIEW_FEATURES = {
    "ALIASED_PLUGIN_IO_10_03": "aliasedPluginIO1003",
    "RUNTIME_ACTIVATION_RESIZE_10_10": "runtimeActivationResize",
    "FASTER_DYNAMIC_SHAPES_0805": "fasterDynamicShapes0805",
    "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805": "disableExternalTacticSourcesForCore0805",
    "PROFILE_SHARING_0806": "profileSharing0806",
}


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


def parse_path(path: str | os.PathLike[str], flag: str) -> str:
    return os.fsdecode(path)


def parse_types(spec: str | Mapping[str, str] | None, flag: str = "") -> dict[str, str]:
    """Read names and their types, as in trtexec's `conv1:fp32,conv2:fp16`. A layer's outputs may be `fp32+int32`."""
    if isinstance(spec, str):
        spec = dict(item.strip().replace("'", "").rpartition(":")[::2] for item in spec.split(","))
    types = dict(spec or {})
    if not all(name and set(kind.split("+")) <= TYPE_NAMES.keys() for name, kind in types.items()):
        raise InputError(f"{flag} cannot be {quoted(types_text(types).strip(':'))}. Write it as name:fp32,other:fp16.")
    return types


def types_text(types: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{kind}" for name, kind in types.items())


def matches(pattern: str, name: str) -> bool:
    """As in trtexec, the first * stands for any text."""
    start, star, end = pattern.partition("*")
    return name.startswith(start) and name[len(start) :].endswith(end) if star else name == pattern


def type_for(name: str, types: Mapping[str, str]) -> str | None:
    """The name's own entry, or else that of the longest pattern that matches it."""
    if name in types:
        return types[name]
    return types.get(max((key for key in types if "*" in key and matches(key, name)), key=len, default=""))


def switches(names: Collection[str]) -> Callable[[str | Mapping[str, bool], str], dict[str, bool]]:
    """A reader of changes to the defaults, as in trtexec's `+CUBLAS,-CUDNN`."""

    def parse(spec: str | Mapping[str, bool], flag: str) -> dict[str, bool]:
        text = spec if isinstance(spec, str) else switches_text(spec)
        items = text.upper().replace("CUBLASLT", "CUBLAS_LT").replace(" ", "").split(",")
        if not all(item[1:] in names and item[0] in "+-" for item in items):
            raise InputError(f"{flag} cannot be {quoted(text)}. Put + or - before any of {listing(names)}.")
        return {item[1:]: item[0] == "+" for item in items}

    return parse


def switches_text(changes: Mapping[str, bool]) -> str:
    return ",".join("-+"[on] + name for name, on in changes.items())


def parse_count(count: str | int, flag: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", str(count)):
        raise InputError(f"{flag} cannot be {quoted(str(count))}. Give a whole number of 0 or more.")
    return int(count)


def parse_text(text: str, flag: str) -> str:
    return " ".join(text.split())


def parse_route(route: str, flag: str) -> str:
    return " ".join(_items(route.split(), r"-[\w:.-]+=\S+", flag, "'-slice_fusion=off -copy_ppg=off'"))


def parse_names(names: str | Sequence[str], flag: str) -> tuple[str, ...]:
    return _items(names, r"\w+", flag, "ConvAddFusion,GemmSumFusion")


def parse_tactics(tactics: str | Sequence[str], flag: str) -> tuple[str, ...]:
    """In the form in which the engine inspector shows them."""
    return tuple(f"0x{int(item, 16):016x}" for item in _items(tactics, "0x[0-9a-fA-F]{1,16}", flag, "0x1f,0x2a"))


def parse_capabilities(numbers: str | Sequence[str], flag: str) -> tuple[str, ...]:
    return tuple(item.replace(".", "") for item in _items(numbers, r"[0-9]{1,2}\.?[0-9]", flag, "75,86,120"))


def _items(given: str | Sequence[str], pattern: str, flag: str, example: str) -> tuple[str, ...]:
    items = tuple(item.strip() for item in (given.split(",") if isinstance(given, str) else map(str, given)))
    if wrong := [item for item in items if not re.fullmatch(pattern, item)]:
        raise InputError(f"{flag} cannot hold {quoted(wrong[0])}. Write it as in {example}.")
    return items
