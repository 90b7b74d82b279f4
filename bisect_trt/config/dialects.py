"""Values that trtexec or Polygraphy write otherwise than our own flags do, in both directions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence

from ..core.errors import InputError
from ..core.text import quoted
from .values import PREVIEW_FEATURES, TACTIC_SOURCES, TYPE_NAMES, switches_text


def write_mib(size: int) -> str:
    """Every trtexec reads a bare number as MiB. A suffix is ignored by 8.6, and multiplies the MiB in 10.0."""
    return f"{size / 2**20:.20f}".rstrip("0").rstrip(".")


def read_mib(text: str) -> str:
    return f"{text}M" if text[-1:].isdigit() else text


def read_bytes(text: str) -> str:
    """Polygraphy also takes 1e9."""
    with contextlib.suppress(ValueError):
        return f"{float(text):.0f}"
    return text


def write_types(types: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{TYPE_NAMES[kind]}" for name, kind in types.items())


def read_types(text: str) -> str:
    kinds = {name: kind for kind, name in TYPE_NAMES.items()}
    return re.sub(r":(?:trt\.)?(\w+)(?=,|$)", lambda found: f":{kinds.get(found[1], found[1])}", text)


def write_formats(types: Mapping[str, str]) -> str:
    """trtexec goes by position, so `types` must have all the inputs or outputs, in order."""
    return ",".join(f"{kind}:chw" for kind in types.values())


def read_formats(text: str) -> dict[str, str]:
    """One entry is for every tensor, and several are for tensors #0, #1 and so on. TensorRT 11 has only layouts."""
    items = [item.rpartition(":") for item in text.split(",")]
    if any(layout != "chw" for *_, layout in items):
        raise InputError(
            f"The I/O format {quoted(text)} changes the engine, and bisect-trt can feed only the layout chw. "
            "Change it to that, to debug the rest of the build."
        )
    return {f"#{index}" if len(items) > 1 else "*": kind for index, (kind, _, _) in enumerate(items) if kind}


def write_sources(sources: Mapping[str, bool]) -> str:
    return ",".join(name for name, on in sources.items() if on)


def read_sources(text: str) -> dict[str, bool]:
    """Polygraphy turns off every source that is not listed."""
    return dict.fromkeys(TACTIC_SOURCES, False) | dict.fromkeys(filter(None, text.upper().split(",")), True)


def naming(names: Mapping[str, str]) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """Write and read a value for which another tool has the words in `names`."""
    ours = {theirs.lower(): own for own, theirs in names.items()}
    return names.__getitem__, lambda word: ours.get(word.lower(), word)


def write_previews(changes: Mapping[str, bool]) -> str:
    return switches_text({PREVIEW_FEATURES[name]: on for name, on in changes.items()})


def read_previews(text: str) -> str:
    _, read = naming(PREVIEW_FEATURES)
    return ",".join(item[:1] + read(item[1:]) for item in text.split(","))


def read_features(text: str) -> dict[str, bool]:
    return dict.fromkeys(text.upper().split(","), True)


def write_capabilities(numbers: Sequence[str]) -> str:
    return ",".join(f"{number[:-1]}.{number[-1]}" for number in numbers)
