"""Decide which stored array is which of the model's tensors. A doubtful match is refused, never guessed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ..core.errors import InputError
from ..core.text import counted, listing, quoted
from ..model.spec import TensorSpec
from .records import Entry, Part, Role
from .shapes import fits


def match_names(part: Part, specs: Sequence[TensorSpec], role: Role) -> tuple[dict[str, Entry], list[Entry], list[str]]:
    """The entries by the model's names, the entries that are left over, and notices."""
    label = quoted(part.label)
    names = dict.fromkeys(spec.name for spec in specs)
    repeated = [key for key, count in Counter(entry.key for entry in part.entries).items() if count > 1]
    if repeated:
        raise InputError(f"{label} holds {listing(repeated)} more than once. Keep one array for each name.")

    matched = {entry.key: entry for entry in part.entries if entry.key in names}
    rest = [entry for entry in part.entries if entry.key not in names]
    guessed = _by_spelling(rest, [name for name in names if name not in matched], label)
    notices = [f"Took {quoted(entry.key)} in {label} for the {role} {quoted(name)}." for name, entry in guessed.items()]
    matched |= guessed

    taken = {entry.key for entry in matched.values()}
    rest = [entry for entry in rest if entry.key not in taken]
    for entry in rest:
        if entry.slot is not None and entry.slot < len(specs):
            name = specs[entry.slot].name
            if matched.setdefault(name, entry) is entry:
                notices.append(f"Took {entry.origin} by its number, for the {role} {quoted(name)}.")
                taken.add(entry.key)
    rest = [entry for entry in rest if entry.key not in taken]
    unfilled = [spec for spec in specs if spec.name not in matched]
    if unfilled and len(part.entries) == len(rest) == 1 and rest[0].loose and rest[0].slot is None:
        spec = _by_shape(rest[0], unfilled, role)
        if len(specs) > 1:
            notices.append(f"Took {label} for the {role} {quoted(spec.name)}, the only one of that shape.")
        return {spec.name: rest[0]}, [], notices

    numbered = sorted((entry for entry in rest if entry.position is not None), key=lambda entry: entry.position or 0)
    if numbered and unfilled:
        placed = _by_position(numbered, unfilled, label, role)
        notices.append(
            f"Took {listing(entry.key for entry in numbered)} in {label} by position, for {listing(placed)}."
        )
        matched |= placed
        rest = [entry for entry in rest if entry.position is None]
    return matched, rest, notices


def _by_spelling(entries: list[Entry], names: list[str], label: str) -> dict[str, Entry]:
    """TensorFlow calls a tensor 'x:0' in the model and 'x' nearly everywhere else, and a file cannot be named 'a/b'."""
    by_suffix: dict[str, list[str]] = {}
    by_file_name: dict[str, list[str]] = {}
    for name in names:
        stem = re.sub(r":[0-9]+$", "", name)
        by_suffix.setdefault(f"{name}:0" if stem == name else stem, []).append(name)
        by_file_name.setdefault(_file_name(name), []).append(name)

    matched: dict[str, Entry] = {}
    for entry in entries:
        candidates = by_suffix.get(entry.key, [])
        if len(candidates) == 1 and not (candidates[0].endswith(":0") or entry.key.endswith(":0")):
            candidates = []
        if entry.loose and not candidates:
            candidates = by_file_name.get(_file_name(entry.key), [])
        if len(candidates) > 1:
            raise InputError(
                f"{quoted(entry.key)} in {label} is ambiguous: it could be any of {listing(candidates)}. "
                "Save it under the full name, or give it as NAME=FILE."
            )
        if candidates and matched.setdefault(candidates[0], entry) is not entry:
            raise InputError(
                f"{label} is ambiguous: both {quoted(matched[candidates[0]].key)} and {quoted(entry.key)} could be "
                f"{quoted(candidates[0])}. Remove one of them."
            )
    return matched


def _file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.,-]", "_", name)


def _by_position(entries: list[Entry], specs: list[TensorSpec], label: str, role: Role) -> dict[str, Entry]:
    if len(entries) != len(specs):
        for entry in entries:
            if entry.shape is None:
                entry.load()  # A dictionary passed to np.savez becomes one pickled arr_0, and that is the real cause.
        raise InputError(
            f"{label} has {counted(len(entries), 'unnamed array')} for {counted(len(specs), role)} "
            f"({listing(spec.name for spec in specs)}), so matching by position is ambiguous. "
            "Save them by name, as in np.savez(path, **{name: array})."
        )
    return {spec.name: entry for spec, entry in zip(specs, entries, strict=True)}


def _by_shape(entry: Entry, specs: list[TensorSpec], role: Role) -> TensorSpec:
    if len(specs) == 1:
        return specs[0]
    fitting = [spec for spec in specs if entry.shape is not None and fits(entry.shape, spec)]
    if len(fitting) != 1:
        raise InputError(
            f"It is ambiguous which {role} {entry.origin} is: the model has {listing(spec.name for spec in specs)}. "
            "Give it as NAME=FILE."
        )
    return fitting[0]
