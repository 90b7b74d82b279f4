"""A workaround in words, for the terminal, the page and the viewer alike."""

from __future__ import annotations

from pathlib import Path

from ..core.results import Part, Workaround

_RUNTIMES = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}
_LONGEST_FLAG = 60


def is_found(workaround: Workaround) -> bool:
    """Otherwise it only lists what was tried."""
    return bool(workaround.verified or workaround.model or workaround.parts or workaround.flags)


def leaves_tensorrt(workaround: Workaround) -> bool:
    return bool(workaround.parts) and all(part.runs_on != "tensorrt" for part in workaround.parts)


def runtime_of(part: Part) -> str:
    return _RUNTIMES.get(part.runs_on, part.runs_on)


def workaround_text(workaround: Workaround, folder: Path = Path(), short: bool = False) -> str:
    """What to run, and how far that is proved. A plan's flags fill a screen, so `short` leaves their values out."""
    flags = [
        f"{flag.strip(chr(39)).partition('=')[0]}=..." if short and len(flag) > _LONGEST_FLAG else flag
        for flag in workaround.flags
    ]
    built = f" built with {' '.join(flags)}" if flags else ""
    if leaves_tensorrt(workaround):
        what = "none on TensorRT. The whole model runs on ONNX Runtime instead"
    elif workaround.parts:
        engines = sum(part.runs_on == "tensorrt" for part in workaround.parts)
        what = f"the model split in {len(workaround.parts):,} parts, {engines:,} of them on TensorRT{built}"
    else:
        what = f"{folder / workaround.model if workaround.model else 'the model as it is'}{built}"
    return f"{what} ({proof_text(workaround)})"


def proof_text(workaround: Workaround) -> str:
    if workaround.verified:
        return "verified to build, and not run" if workaround.checked == "build" else "verified"
    return f"not verified: {'it builds, and ' if workaround.checked == 'build' else ''}it holds on the reference"


def latency_text(workaround: Workaround) -> str:
    if workaround.latency_ms is None:
        return "Its latency was not measured."
    before = workaround.original_latency_ms
    return f"One inference takes {workaround.latency_ms:.3g} ms" + (
        "; the original does not run." if before is None else f", against {before:.3g} ms before."
    )
