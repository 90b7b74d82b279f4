"""Limits on data, set well above what real runs bring. docs/data.md lists them."""

from ..core.errors import InputError
from ..core.text import size_text

ARRAY_BYTES = 8 << 30
TOTAL_BYTES = 16 << 30
JSON_BYTES = 2 << 30
PROTOBUF_BYTES = 2 << 30
AXES = 32
ARRAYS = 100_000
SAMPLES = 10_000


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        # A forged shape can multiply out to more than a float holds.
        amount = size_text(size) if size < 1 << 60 else "more than any machine holds"
        raise InputError(
            f"{what} takes {amount}, and the limit is {size_text(limit)}. Use less data, or a smaller batch."
        )


def check_count(what: str, count: int, limit: int, plural: str) -> None:
    if count > limit:
        raise InputError(f"{what} has {count:,} {plural}, and the limit is {limit:,}. Keep only those that you need.")
