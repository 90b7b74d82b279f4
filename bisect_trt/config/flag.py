"""One row of the table of build flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A template, in which {} is the value and a space separates words, or a function from the value to the words.
Spelling = str | Callable[[Any], list[str]]


@dataclass(frozen=True)
class Flag:
    """A runtime has the flag if it has the `builder` member, or if `providers` names its execution provider.

    `parse` turns what the user gave into the value, and gives a value back unchanged. A flag without it is a switch.
    `create_config` is the keyword of Polygraphy's CreateConfig, or a function from the value to such keywords.
    `builder` is the member of TensorRT's API that repro.py sets, with {} for the value in capitals.
    """

    ours: str
    help: str
    trtexec: Spelling
    polygraphy: Spelling
    builder: str
    create_config: str | Callable[[Any], dict[str, Any]] | None = None
    providers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metavar: str | None = None
    parse: Callable[[Any, str], Any] | None = None
    text: Callable[[Any], str] = str


def flag(default: object, *row: Any, **columns: Any) -> Any:
    """A field of BuildConfig."""
    return dataclasses.field(default=default, metadata={"flag": Flag(*row, **columns)})
