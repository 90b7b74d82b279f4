"""JSON from `trtexec --exportOutput`, from Polygraphy, or with plain nested lists.

Polygraphy's own loader is not used: it allocates whatever an embedded header declares, and hands embedded torch
tensors to `torch.load`, which unpickles.
"""

from __future__ import annotations

import base64
import io
import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.text import listing, printable, quoted, shape_text
from . import limits
from .npz import NPY_MAGIC, ZIP_MAGIC, npy_entry, npz_entries
from .records import Entry, Part

# trtexec prints values with C++ streams, whose nan, -nan, -nan(ind) and inf are not JSON.
_NAN = re.compile(rb"[ ]-?nan(?:\(\w+\))?(?=\s*[,\]])")
_INFINITY = re.compile(rb"[ ](-?)inf(?=\s*[,\]])")


def read_json(path: Path) -> list[Part]:
    label, origin = str(path), quoted(str(path))
    document = _parse(path, origin)
    if isinstance(document, list) and document and all(_has(item, "name", "dimensions", "values") for item in document):
        limits.check_count(origin, len(document), limits.ARRAYS, "arrays")
        notice = f"trtexec rounded the floating-point values in {origin} to 6 digits."
        return [Part(label, [_trtexec_entry(item, origin) for item in document], notices=[notice])]

    if _has(document, "lst") and _is_polygraphy(document):
        runs = document["lst"]
    else:
        runs = [[None, document if isinstance(document, list) else [document]]]
    if not isinstance(runs, list) or not runs or not all(_is_run(run) for run in runs):
        raise InputError(
            f"{origin} is JSON, but holds no named arrays. Use the file from trtexec --exportOutput or from "
            'Polygraphy\'s --save-inputs or --save-outputs, or write {"name": [values]}.'
        )
    parts = []
    for runner, samples in runs:
        limits.check_count(origin, len(samples), limits.SAMPLES, "samples")
        for number, sample in enumerate(samples, 1):
            arrays = sample["outputs"] if _is_polygraphy(sample) and isinstance(sample.get("outputs"), dict) else sample
            limits.check_count(origin, len(arrays), limits.ARRAYS, "arrays")
            entries = [_entry(key, value, origin) for key, value in arrays.items()]
            parts.append(Part(label if len(samples) == 1 else f"{label}, sample {number}", entries, runner))
    return parts


def _parse(path: Path, origin: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
            raise InputError(f"{origin} holds {listing(repeated)} more than once. Keep one array for each name.")
        return members

    limits.check_size(origin, path.stat().st_size, limits.JSON_BYTES)
    text = _INFINITY.sub(rb" \1Infinity", _NAN.sub(b" NaN", path.read_bytes()))
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise InputError(
            f"{origin} is nested too deeply: the limit is {limits.AXES} axes. Check that it is the right file."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{origin} is truncated or not JSON ({printable(str(error))}). Save or copy it again."
        ) from None


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def _is_polygraphy(value: Any) -> bool:
    return isinstance(value, dict) and any(
        key == "polygraphy_class" or key.startswith("__polygraphy_encoded_") for key in value
    )


def _is_run(run: Any) -> bool:
    match run:
        case [str() | None, [_, *_] as samples]:
            return all(isinstance(sample, dict) for sample in samples)
    return False


def _trtexec_entry(item: dict[str, Any], origin: str) -> Entry:
    key, dimensions = str(item["name"]), str(item["dimensions"])
    what = f"{quoted(key)} in {origin}"
    # Versions differ between 1x3x8 and (1, 3, 8).
    if not re.fullmatch(r"scalar|\(?([0-9]{1,18}((x|, ?)[0-9]{1,18})*)?\)?", dimensions):
        raise InputError(f"{what} has the dimensions {quoted(dimensions[:60])}. Write them as in 1x3x224x224.")
    shape = tuple(int(size) for size in re.findall(r"[0-9]+", dimensions))
    limits.check_count(what, len(shape), limits.AXES, "axes")
    limits.check_size(what, math.prod(size or 1 for size in shape), limits.ARRAY_BYTES)
    values = _from_lists(item["values"], what)
    if values.size != math.prod(shape):
        raise InputError(f"{what} has {values.size:,} values for the shape {shape_text(shape)}. Export it again.")
    return Entry.of(key, origin, values.reshape(shape), text=True)


def _entry(key: str, value: Any, origin: str) -> Entry:
    what = f"{quoted(key)} in {origin}"
    try:
        if not _is_polygraphy(value):
            return Entry.of(key, origin, _from_lists(value, what), text=True)
        if _is_polygraphy(value.get("values")):
            value = value["values"]
        return _embedded_entry(key, value, origin)
    except InputError as error:
        # It may be a key that the model does not need.
        return Entry.refused(key, origin, str(error))


def _embedded_entry(key: str, value: dict[str, Any], origin: str) -> Entry:
    what = f"{quoted(key)} in {origin}"
    if "tensor" in value:
        raise InputError(
            f"{what} is a pickled torch tensor, and loading it could run code. Save numpy arrays: tensor.cpu().numpy()."
        )
    payload = value.get("array")
    if not isinstance(payload, str):
        raise InputError(f"{what} is not an array. Use the file from Polygraphy's --save-inputs or --save-outputs.")
    try:
        # Old versions wrote the bytes as Latin-1 text, and wrapped each array in an npz.
        is_text = payload[:6].encode("latin-1").startswith((NPY_MAGIC, *ZIP_MAGIC))
        data = payload.encode("latin-1") if is_text else base64.b64decode(payload, validate=True)
    except ValueError:
        raise InputError(f"{what} is damaged: it is not Base64. Save or copy it again.") from None
    if data.startswith(ZIP_MAGIC) and (entries := npz_entries(io.BytesIO(data), origin)):
        return replace(entries[0], key=key, position=None)
    return npy_entry(key, origin, lambda: io.BytesIO(data), len(data))


def _from_lists(value: Any, what: str) -> np.ndarray:
    depth, inner = 0, value
    while isinstance(inner, list) and inner:
        depth, inner = depth + 1, inner[0]
    limits.check_count(what, depth, limits.AXES, "axes")
    try:
        # As fixed-width text, one long string among many values would be allocated for each of them.
        array = np.array(value, dtype=object)
        kinds = set(map(type, array.ravel()))
        if kinds == {str}:
            return array
        if kinds <= {bool, int, float} and (numbers := np.array(value)).dtype.kind in "biuf":
            return numbers
    except (ValueError, RuntimeError):
        pass
    raise InputError(f"{what} is not an array: it has rows of unequal length, or values that are not numbers. Fix it.")
