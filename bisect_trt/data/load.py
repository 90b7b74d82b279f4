"""Gather sources into samples that fit the model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType

from ..core.errors import InputError, SetupError
from ..core.text import counted, listing, printable, quoted
from ..model.spec import TensorSpec
from . import limits
from .fit import fit_input, fit_output
from .names import match_names
from .random_data import random_sample
from .records import Entry, Role, Sample, Source
from .sources import read_source


@dataclass
class _Draft:
    """A sample whose arrays are matched to names but not yet loaded."""

    labels: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        more = f" and {len(self.labels) - 4:,} more" if len(self.labels) > 4 else ""
        return printable(" + ".join(self.labels[:4])) + more


def load_inputs(
    sources: Sequence[Source],
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
) -> list[Sample]:
    """One sample for each complete set of inputs, or one of random data when there are no sources.

    `shapes` size the data that has no shape of its own: raw bytes and random values.
    """
    _require_tensors(specs, "input")
    with _reading_files():
        if not sources:
            return [random_sample(specs, shapes) if specs else Sample("no inputs", {})]
        drafts = _gather(sources, specs, "input")
        for draft in drafts:
            _require_complete(draft, specs)
        _check_sizes(drafts)
        samples = []
        for draft in drafts:
            arrays = {
                spec.name: fit_input(draft.entries[spec.name], spec, shapes.get(spec.name), draft.notices)
                for spec in specs
            }
            samples.append(Sample(draft.label, arrays, draft.notices))
            _note_unequal_sizes(samples[-1], specs)
        return samples


def count_outputs(source: Source | Sequence[Source], specs: Sequence[TensorSpec]) -> int:
    """The number of samples whose outputs `source` holds."""
    return len(_gather_outputs(source, specs))


def load_outputs(
    source: Source | Sequence[Source], specs: Sequence[TensorSpec], sample_index: int = 0, lenient: bool = False
) -> Sample:
    """Some or all of the outputs of one sample. `specs` carry the reference's concrete shapes.

    When `lenient`, an array of the wrong shape or type comes back as it is, and raw data of the wrong length as
    flat uint8.
    """
    drafts = _gather_outputs(source, specs)
    with _reading_files():
        if not 0 <= sample_index < len(drafts):
            raise InputError(
                f"The outputs of sample {sample_index + 1} are needed, but the data holds "
                f"{counted(len(drafts), 'sample')}. Give one set of outputs for each set of inputs, in the same order."
            )
        draft = drafts[sample_index]
        given = [spec for spec in specs if spec.name in draft.entries]
        _require_tensors(given, "output")
        _check_sizes([draft])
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


def _gather_outputs(source: Source | Sequence[Source], specs: Sequence[TensorSpec]) -> list[_Draft]:
    with _reading_files():
        return _gather([source] if isinstance(source, str | os.PathLike | Mapping) else source, specs, "output")


def _gather(sources: Sequence[Source], specs: Sequence[TensorSpec], role: Role) -> list[_Draft]:
    """Merge parts in order. A name that comes again starts the next sample."""
    drafts: list[_Draft] = []
    for source in sources:
        for index, part in enumerate(read_source(source, role)):
            entries, unused, notices = match_names(part, specs, role)
            keys = [entry.key for entry in unused]
            if specs and not entries:
                raise InputError(
                    f"{quoted(part.label)} holds {listing(keys) or 'no arrays'}, but the model's {role}s are "
                    f"{listing((spec.name for spec in specs), 32)}. Use those names, or give each array as NAME=FILE."
                )
            if keys:
                notices.append(f"Ignored {listing(keys)} in {quoted(part.label)}: the model has no such {role}.")
            if not drafts or index or entries.keys() & drafts[-1].entries.keys():
                drafts.append(_Draft())
                limits.check_count("The data", len(drafts), limits.SAMPLES, "samples or more")
            drafts[-1].labels.append(part.label)
            drafts[-1].entries |= entries
            drafts[-1].unused += keys
            drafts[-1].notices += part.notices + notices
    return drafts


def _require_tensors(specs: Sequence[TensorSpec], role: Role) -> None:
    others = [spec.name for spec in specs if spec.dtype is None]
    if others:
        raise InputError(
            f"Only tensors are supported, but the model has a sequence, map, optional or untyped value for the {role}"
            f"{'s' * (len(others) > 1)} {listing(others)}. Export the model with plain tensors as its {role}s."
        )


def _require_complete(draft: _Draft, specs: Sequence[TensorSpec]) -> None:
    missing = [spec.name for spec in specs if spec.name not in draft.entries]
    if missing:
        unused = f" It also holds {listing(draft.unused)}, which the model does not have." if draft.unused else ""
        raise InputError(
            f"{quoted(draft.label)} is missing {listing(missing)}: the model's inputs are "
            f"{listing((spec.name for spec in specs), 32)}.{unused} Add what is missing to the file or with "
            "--input NAME=FILE, and give all of one sample before the next."
        )


def _check_sizes(drafts: list[_Draft]) -> None:
    total = 0
    for draft in drafts:
        for name, entry in draft.entries.items():
            limits.check_size(f"{quoted(name)} in {entry.origin}", entry.size_in_bytes, limits.ARRAY_BYTES)
            total += entry.size_in_bytes
    limits.check_size("The data", total, limits.TOTAL_BYTES)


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
