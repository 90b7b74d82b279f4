"""Tell which form a file or folder has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..core.errors import InputError
from ..core.text import quoted
from . import limits
from .json_forms import read_json
from .npz import NPY_MAGIC, ZIP_MAGIC, npy_entry, npz_entries
from .protobuf import protobuf_entry
from .raw import raw_entry
from .records import Part, Role

# Any bytes can pass for raw values of a dynamic shape, so what is plainly something else must be turned away.
_OTHER_FORMS = {
    "a pickle, and loading one could run code": (".pkl", ".pickle", ".pt", ".pth", ".joblib"),
    "text, which has no shape or type": (".txt", ".csv", ".tsv", ".log", ".yaml", ".yml"),
    "a model, not data": (".onnx", ".engine", ".plan", ".trt"),
    "in a format that is not supported": (".h5", ".hdf5", ".mat", ".safetensors", ".gz", ".tar", ".jsonl"),
    "truncated, or not a NumPy file": (".npz", ".npy"),
}
_MEDIA = {
    "an image": (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    "audio or video": (".wav", ".flac", ".mp3", ".ogg", ".mp4", ".avi"),
}
_TENSOR_SUFFIXES = (".pb", ".npy", ".bin", ".raw", ".dat")


def read_path(path: Path, role: Role) -> list[Part]:
    return _read_folder(path, role) if path.is_dir() else _read_file(path, role)


def _read_file(path: Path, role: Role) -> list[Part]:
    label, origin, suffix = str(path), quoted(str(path)), path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{origin} is not a regular file. Write the data to one first.")
    with path.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(NPY_MAGIC):
        entry = npy_entry(path.stem, origin, lambda: path.open("rb"), path.stat().st_size)
        return [Part(label, [replace(entry, position=None, loose=True)])]
    if head.startswith(ZIP_MAGIC):
        return [Part(label, npz_entries(path, origin))]
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{origin} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.")
    if not head and suffix in (".npz", ".npy", ".json", ".pb"):
        raise InputError(f"{origin} is empty. Save or copy it again.")
    if suffix == ".json" or re.match(rb'\s*(\[\s*)?\{\s*"[ -~]{4}', head):
        return read_json(path)
    if suffix == ".pb":
        return [Part(label, [protobuf_entry(path, role)])]
    if suffix in (".npz", ".npy") and head.startswith(b"\x80"):
        suffix = ".pickle"
    _refuse_media(path)
    for description, suffixes in _OTHER_FORMS.items():
        if suffix in suffixes:
            raise InputError(f"{origin} is {description}. Save the arrays with np.savez(path, name=array).")
    return [Part(label, [raw_entry(path)])]


def _refuse_media(path: Path) -> None:
    for description, suffixes in _MEDIA.items():
        if path.suffix.lower() in suffixes:
            raise InputError(
                f"{quoted(str(path))} is {description}, and only your program knows how to preprocess it. Give that "
                "code with --data-loader-script FILE, where load_data() yields {input name: array} for each sample."
            )


def _read_folder(folder: Path, role: Role, above: tuple[Path, ...] = ()) -> list[Part]:
    """All that a folder holds is read, or named as left out. `above` are the folders that led here."""
    origin, children = quoted(str(folder)), _children(folder, role)
    limits.check_count(origin, len(children), limits.ARRAYS, "files")
    above = (*above, folder.resolve())
    visible = [child for child in children if not child.name.startswith(".")]
    folders = [child for child in visible if child.is_dir() and child.resolve() not in above]
    sets = [child for child in folders if re.fullmatch(r"(test_data_set_)?[0-9]+", child.name)]
    tensors = [child for child in visible if child.suffix.lower() in _TENSOR_SUFFIXES and not child.is_dir()]
    wholes = [child for child in visible if child.suffix.lower() in (".json", ".npz") and not child.is_dir()]
    limits.check_count(origin, len(sets) + len(wholes), limits.SAMPLES, "samples")

    def read(path: Path) -> list[Part]:
        if path != folder:
            return _read_folder(path, role, above) if path.is_dir() else _read_file(path, role)
        files = [part for tensor in tensors for part in _read_file(tensor, role)]
        return [Part(str(folder), [entry for part in files for entry in part.entries], files=files)]

    # The folder itself stands for its files of one tensor each. The first form that is there must be right.
    main = set(sets or [folder] * bool(tensors) or wholes)
    parts, left_out = [], set(children) - {*folders, *tensors, *wholes}
    for path in [folder] * bool(tensors) + in_order([*wholes, *folders]):
        try:
            parts += [replace(part, stray=part.stray or (bool(main) and path not in main)) for part in read(path)]
        except InputError:
            if path in main:
                raise
            left_out.update(tensors if path == folder else [path])
    if not parts:
        for child in children:
            _refuse_media(child)
        raise InputError(
            f"The folder {origin} has no {role} data. It should hold {role}_0.pb and so on, "
            "test_data_set_* folders, NAME.npy or NAME.bin files, or one npy, npz or JSON file for each sample."
        )
    parts[0].left_out = [*parts[0].left_out, *map(str, in_order(left_out))]
    return parts


def _children(folder: Path, role: Role) -> list[Path]:
    """Less what is known to be no sample: ONNX and trtexec keep the model, inputs and outputs side by side."""
    other = "output" if role == "input" else "input"
    foreign = re.compile(rf"{other}_[0-9]+\.pb|.*\.{other}\.[0-9.]*\.\w+\.raw|.*\.onnx|\._.*|\.DS_Store|__MACOSX")
    return in_order(child for child in folder.iterdir() if not foreign.fullmatch(child.name))


def in_order(paths: Iterable[Path]) -> list[Path]:
    """In numeric order, so that set 10 comes after set 9."""
    return sorted(paths, key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path)))
