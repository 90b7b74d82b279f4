"""One row of the table of build flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Converted(NamedTuple):
    """A template whose {} is not the text that our own flag takes. `read` turns it into what `Flag.parse` takes."""

    template: str
    write: Callable[[Any], str]
    read: Callable[[str], Any]


# A template such as "--memPoolSize=workspace:{}". It is empty where the tool has no such flag.
Spelling = str | Converted


@dataclass(frozen=True)
class Flag:
    """A runtime has the flag if it has the `builder` member, or if `providers` names its execution provider.

    `parse` turns what the user gave into the value, and gives a value back unchanged. A flag without it is a switch.
    `builder` is the member of TensorRT's API that is set, with {} for the value in capitals. In its place, a flag can
    be a `variable` of the builder's environment, or a keyword of ONNX Runtime's `session`.
    A `weak` flag means something only where the builder picks the types. With one that is `build_only`, the engine
    cannot run here. Most users need only the `everyday` ones.
    """

    ours: str
    help: str
    trtexec: Spelling = ""
    polygraphy: Spelling = ""
    builder: str = ""
    providers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    variable: str = ""
    session: str = ""
    metavar: str | None = None
    parse: Callable[[Any, str], Any] | None = None
    text: Callable[[Any], str] = str
    weak: bool = False
    build_only: bool = False
    everyday: bool = False


def flag(default: object, *row: Any, **columns: Any) -> Any:
    """A field of BuildConfig."""
    return dataclasses.field(default=default, metadata={"flag": Flag(*row, **columns)})
