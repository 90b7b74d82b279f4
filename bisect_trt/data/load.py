"""Gather sources into samples that fit the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from ..core.errors import InputError, SetupError
from ..core.text import counted, listing, printable, quoted
from ..model.spec import TensorSpec
from . import limits
from .fit import fit_input, fit_output
from .names import match_names
from .random_data import random_sample
from .records import Entry, Part, Role, Sample, Source
from .sources import read_source


@dataclass
class Draft:
    """A sample whose arrays are matched to names but not yet loaded."""

    labels: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    in_memory: bool = True

    @property
    def label(self) -> str:
        more = f" and {len(self.labels) - 4:,} more" if len(self.labels) > 4 else ""
        return printable(" + ".join(self.labels[:4])) + more


class StoredSample(NamedTuple):
    """`name` is the sample's file, or its index if it has none."""

    name: str
    read: Callable[[], Sample]


def find_inputs(
    sources: Sequence[Source | list[Part]],
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
    defaults: Sequence[TensorSpec] = (),
) -> list[StoredSample]:
    """One sample for each complete set of inputs, or one of random data when there are no sources. None is read yet.

    `shapes` size the data that has no shape of its own: raw bytes and random values. `defaults` are the inputs that
    a sample may leave out.
    """
    _require_tensors(specs, "input")
    with _reading_files():
        if not sources:
            sample = random_sample(specs, shapes) if specs else Sample("no inputs", {})
            return [StoredSample(sample.label, lambda: sample)]
        drafts = _gather(sources, specs, "input", {spec.name for spec in defaults})
    for draft in drafts:
        _require_complete(draft, specs)
        _check_sizes(draft)
    return [
        StoredSample(str(index) if draft.in_memory else draft.label, partial(_read, draft, [*specs, *defaults], shapes))
        for index, draft in enumerate(drafts)
    ]


def load_inputs(
    sources: Sequence[Source],
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
) -> list[Sample]:
    return [stored.read() for stored in find_inputs(sources, specs, shapes)]


def _read(draft: Draft, specs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]]) -> Sample:
    sample = Sample(draft.label, {}, list(draft.notices))
    specs = [spec for spec in specs if spec.name in draft.entries]
    with _reading_files():
        for spec in specs:
            sample.arrays[spec.name] = fit_input(draft.entries[spec.name], spec, shapes.get(spec.name), sample.notices)
    _note_unequal_sizes(sample, specs)
    return sample


def find_outputs(source: Source | Sequence[Source], specs: Sequence[TensorSpec]) -> list[Draft]:
    """One draft for each sample whose outputs `source` holds."""
    with _reading_files():
        return _gather([source] if isinstance(source, str | os.PathLike | Mapping) else source, specs, "output")


def read_outputs(drafts: list[Draft], specs: Sequence[TensorSpec], sample_index: int, lenient: bool) -> Sample:
    """Some or all of the outputs of one sample. `specs` carry the reference's concrete shapes.

    When `lenient`, an array of the wrong shape or type comes back as it is, and raw data of the wrong length as
    flat uint8.
    """
    with _reading_files():
        if not 0 <= sample_index < len(drafts):
            raise InputError(
                f"The outputs of sample {sample_index + 1} are needed, but the data holds "
                f"{counted(len(drafts), 'sample')}. Give one set of outputs for each set of inputs, in the same order."
            )
        draft = drafts[sample_index]
        given = [spec for spec in specs if spec.name in draft.entries]
        _require_tensors(given, "output")
        _check_sizes(draft)
        arrays = {spec.name: fit_output(draft.entries[spec.name], spec, lenient, draft.notices) for spec in given}
    absent = [spec.name for spec in specs if spec.name not in arrays]
    if absent:
        draft.notices.append(
            f"{quoted(draft.label)} has no values for {listing(absent)}, so only the rest is compared."
        )
    return Sample(draft.label, arrays, draft.notices)


@contextmanager
def _reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = quoted(str(error.filename)) if error.filename else "the data"
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    except MemoryError:
        raise SetupError(
            "The data does not fit in this machine's memory. Use fewer samples or a smaller batch."
        ) from None


def _gather(
    sources: Sequence[Source | list[Part]], specs: Sequence[TensorSpec], role: Role, optional: Collection[str] = ()
) -> list[Draft]:
    """A source completes the last samples if it has as many, and only names that they lack. Else it adds its own."""
    drafts: list[Draft] = []
    left_out: list[str] = []
    for source in sources:
        found = []
        for part in source if isinstance(source, list) else read_source(source, role):
            left_out += part.left_out
            try:
                found += _drafts(part, specs, role, optional)
            except InputError:
                if not part.stray:
                    raise
                left_out.append(part.label)
        pairs = list(zip(drafts[-len(found) :], found, strict=False))
        if len(pairs) < len(found) or any(draft.entries.keys() & new.entries.keys() for draft, new in pairs):
            drafts += found
            limits.check_count("The data", len(drafts), limits.SAMPLES, "samples or more")
            continue
        for draft, new in pairs:
            draft.labels += new.labels
            draft.entries |= new.entries
            draft.unused += new.unused
            draft.notices += new.notices
            draft.in_memory &= new.in_memory
    _note_everywhere(drafts, left_out, role)
    return drafts


def _note_everywhere(drafts: list[Draft], left_out: list[str], role: Role) -> None:
    """A report shows the notices of one sample, so each tells of all that was not used."""
    unused = dict.fromkeys(key for draft in drafts for key in draft.unused)
    for draft in drafts:
        if left_out:
            draft.notices.append(f"Left out {listing(left_out)}: not readable as the model's {role}s.")
        if others := [key for key in unused if key not in draft.unused]:
            draft.notices.append(f"Ignored {listing(others)} in other samples: the model has no such {role}.")


def _drafts(part: Part, specs: Sequence[TensorSpec], role: Role, optional: Collection[str]) -> list[Draft]:
    """One draft, or one for each file of a folder in which none is named after a tensor."""
    named = any(entry.key in optional for entry in part.entries) or match_names(part, specs, role)[0]
    return [_matched(each, specs, role, optional) for each in ([part] if named else part.files or [part])]


def _matched(part: Part, specs: Sequence[TensorSpec], role: Role, optional: Collection[str]) -> Draft:
    overrides = {entry.key: entry for entry in part.entries if entry.key in optional}
    rest = replace(part, entries=[entry for entry in part.entries if entry.key not in optional])
    entries, unused, notices = match_names(rest, specs, role)
    entries |= overrides
    keys = [entry.key for entry in unused]
    if specs and not entries:
        raise InputError(
            f"{quoted(part.label)} holds {listing(keys) or 'no arrays'}, but the model's {role}s are "
            f"{listing((spec.name for spec in specs), 32)}. Use those names, or give each array as NAME=FILE."
        )
    if keys:
        notices.append(f"Ignored {listing(keys)} in {quoted(part.label)}: the model has no such {role}.")
    return Draft([part.label], entries, keys, part.notices + notices, part.in_memory)


def _require_tensors(specs: Sequence[TensorSpec], role: Role) -> None:
    others = [spec.name for spec in specs if spec.dtype is None]
    if others:
        raise InputError(
            f"Only tensors are supported, but the model has a sequence, map, optional or untyped value for the {role}"
            f"{'s' * (len(others) > 1)} {listing(others)}. Export the model with plain tensors as its {role}s."
        )


def _require_complete(draft: Draft, specs: Sequence[TensorSpec]) -> None:
    missing = [spec.name for spec in specs if spec.name not in draft.entries]
    if missing:
        unused = f" It also holds {listing(draft.unused)}, which the model does not have." if draft.unused else ""
        raise InputError(
            f"{quoted(draft.label)} is missing {listing(missing)}: the model's inputs are "
            f"{listing((spec.name for spec in specs), 32)}.{unused} Add what is missing to the file or with "
            "--input NAME=FILE, and give all of one sample before the next."
        )


def _check_sizes(draft: Draft) -> None:
    for name, entry in draft.entries.items():
        limits.check_size(f"{quoted(name)} in {entry.origin}", entry.size_in_bytes, limits.ARRAY_BYTES)
    limits.check_size("The data", sum(entry.size_in_bytes for entry in draft.entries.values()), limits.TOTAL_BYTES)


def _note_unequal_sizes(sample: Sample, specs: Sequence[TensorSpec]) -> None:
    """No refusal: exporters reuse a name for sizes that are unrelated, and ONNX Runtime runs such models."""
    sizes: dict[str, set[int]] = {}
    for spec in specs:
        for name, size in zip(spec.shape or (), sample.arrays[spec.name].shape, strict=False):
            if isinstance(name, str):
                sizes.setdefault(name, set()).add(size)
    for name, found in sizes.items():
        if len(found) > 1:
            sample.notices.append(
                f"The size {quoted(name)} is both {min(found):,} and {max(found):,} in {quoted(sample.label)}. "
                "TensorRT may take sizes of the same name to be equal."
            )
