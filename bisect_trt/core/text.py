"""Wording helpers. Names come from a model and are untrusted, so whatever shows one passes it through here."""

import math
from collections.abc import Iterable, Mapping, Sequence


def printable(text: str, keep_lines: bool = False) -> str:
    """Spell out control and direction characters, so that text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_lines and char == "\n") else char.encode("unicode_escape").decode()
        for char in text
    )


def quoted(name: str) -> str:
    return f"'{printable(name)}'"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few names and count the rest."""
    return first_few([quoted(name) for name in names], most)


def first_few(items: Sequence[str], most: int) -> str:
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    """Spell a shape as trtexec does."""
    if shape is None:
        return "?"
    return "x".join("?" if size is None else printable(str(size)) for size in shape) or "scalar"


def error_text(error: float | None) -> str:
    if error is None:
        return "-"
    if not math.isfinite(error):
        return "inf"
    return f"{error:.1e}" if error else "0"


class Missed(float):
    """A score that misses its limit, and the outputs in which it does."""

    outputs: Sequence[str]

    def __new__(cls, value: float, outputs: Sequence[str] = ()) -> "Missed":
        score = super().__new__(cls, value)
        score.outputs = outputs
        return score


def budget_text(limits: Mapping[str, float]) -> str:
    return ", ".join(f"{printable(key)}={limit:.10g}" for key, limit in limits.items())


def scores_text(scores: Mapping[str, float]) -> str:
    """The keys are those of a budget, METRIC or OUTPUT:METRIC. A miss names its outputs, unless its key does."""
    formats = {"l2": ".1e", "kl": ".1e", "cosine": ".7g", "psnr": ".1f"}
    texts = []
    for key, value in scores.items():
        pattern, _, metric = key.rpartition(":")
        outputs = value.outputs if isinstance(value, Missed) else ()
        where = f" in {listing(outputs, 3)}" if set(outputs) - {pattern} else ""
        texts.append(f"{printable(key)}={value:{formats.get(metric, '.4g')}}{where}")
    return ", ".join(texts)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.3g} {unit}" if size < 1000 else f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
