"""From what the user typed to the arrays that it names."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.text import listing, quoted
from . import limits
from .files import in_order, read_path
from .records import Entry, Part, Role, Source


def read_source(source: Source, role: Role) -> list[Part]:
    """One part for each sample in `source`."""
    if isinstance(source, Mapping):
        label = "the given arrays"
        return [Part(label, [_from_memory(str(key), value, label) for key, value in source.items()], in_memory=True)]
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Data must be a path or a mapping from names to arrays, not {type(source).__name__}. Use {{name: array}}."
        )

    text = os.fsdecode(source)
    if paths := _existing(text):
        return _of_one_runner(_read_all(paths, role), text)
    if pair := _split_name(text):
        return _read_named(*pair, role)
    pairs = [pair for item in text.split(",") if (pair := _split_name(item))]
    if len(pairs) != text.count(",") + 1:
        missing = text.partition("=")[2] if text.count("=") == 1 else text
        if "*" in missing:
            raise InputError(f"No file matches {quoted(missing)}. Check the pattern.")
        raise InputError(f"The data file {quoted(missing)} does not exist. Check the path.")
    groups = [_read_named(*pair, role) for pair in pairs]
    if len({len(group) for group in groups}) > 1:
        raise InputError(f"The files in {quoted(text)} hold different numbers of samples. Give each the same number.")
    return [
        Part(
            " + ".join(part.label for part in parts),
            [entry for part in parts for entry in part.entries],
            notices=[notice for part in parts for notice in part.notices],
            left_out=[path for part in parts for path in part.left_out],
        )
        for parts in zip(*groups, strict=True)
    ]


def _from_memory(key: str, value: np.ndarray, label: str) -> Entry:
    try:
        return Entry.of(key, label, np.asarray(value))
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{quoted(key)} in {label} is not an array. Convert it to a numpy array first.") from None


def _existing(text: str) -> list[Path]:
    """The path itself, or else the paths that it matches as a glob."""
    # A shell leaves the tilde in NAME=~/file alone. Unlike Path, os.path answers False for a name that is too long.
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return [Path(path)]
    return in_order(map(Path, glob.glob(path, recursive=True)))  # noqa: PTH207


def _read_all(paths: list[Path], role: Role) -> list[Part]:
    limits.check_count("The pattern", len(paths), limits.SAMPLES, "matches")
    return [part for path in paths for part in read_path(path, role)]


def _split_name(text: str) -> tuple[str, list[Path]] | None:
    """NAME=FILE, or trtexec's NAME:FILE. Either side may hold the separator, so the file's existence decides."""
    for separator in "=:":
        for index, char in enumerate(text):
            if char == separator and index and (paths := _existing(text[index + 1 :])):
                name = text[:index].strip("'")
                # In 'a=x.bin,b=y.bin' the last file exists too, but what stands before it is no name.
                if not ("," in name and ("=" in name or ":" in name)):
                    return name, paths
    return None


def _read_named(name: str, paths: list[Path], role: Role) -> list[Part]:
    parts, label = _read_all(paths, role), str(paths[0])
    of_runner = [part for part in parts if part.runner == name] or [
        part for part in parts if (part.runner or "").startswith(name)
    ]
    if of_runner and not any(entry.key == name for entry in of_runner[0].entries):
        return _of_one_runner(of_runner, label)
    picked, left_out = [], [path for part in parts for path in part.left_out]
    for part in _of_one_runner(parts, label):
        named = any(entry.key == name for entry in part.entries)
        if part.stray and not (named or part.files or len(part.entries) == 1):
            left_out.append(part.label)
            continue
        for each in [part] if named else part.files or [part]:
            entry = _pick(name, each)
            others = [file.label for file in each.files if file.entries[0].origin != entry.origin]
            notices = [f"Took {entry.origin} for {quoted(name)}, and not {listing(others)}."] * bool(others)
            picked.append(Part(each.label, [entry], each.runner, [*each.notices, *notices]))
    picked[0].left_out = left_out
    return picked


def _pick(name: str, part: Part) -> Entry:
    entries = [entry for entry in part.entries if entry.key == name] or part.entries
    if len(entries) != 1:
        raise InputError(
            f"{quoted(part.label)} holds {listing(entry.key for entry in entries) or 'no arrays'}, so it is ambiguous "
            f"which is {quoted(name)}. Save that array under its name, or in a file of its own."
        )
    return replace(entries[0], key=name, position=None, slot=None, loose=False)


def _of_one_runner(parts: list[Part], label: str) -> list[Part]:
    runners = list(dict.fromkeys(part.runner for part in parts if part.runner is not None))
    if len(runners) > 1:
        raise InputError(
            f"{quoted(label)} is ambiguous: it holds the results of the runners {listing(runners)}. "
            "Choose one by the start of its name, as in trt=FILE."
        )
    return parts
