"""Kernel timings that outlive a build, for one process or in a file that several share."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from .refusal import Failed

_MAGIC_BYTES = 4


class TimingCache:
    """The timings of one process."""

    def __init__(self) -> None:
        self._timings = b""

    def read(self) -> bytes:
        return self._timings

    def update(self, config: Any) -> None:
        self._timings = _serialized(config.get_timing_cache())


class SharedTimingCache(TimingCache):
    """The user's file is read before each build and, if it is `writable`, brought up to date after it.

    TensorRT declines the cache of another version or GPU. That only costs time, so it is a warning, and such a file is
    never replaced.
    """

    def __init__(self, path: str, writable: bool, builder: Any, logger: Any) -> None:
        super().__init__()
        self._path = Path(path)
        self._writable = writable
        self._builder = builder
        self._logger = logger
        self._seen = b""

    def read(self) -> bytes:
        if (content := self._saved_by_others()) and self._load(content) is not None:
            self._timings = self._seen = content
        return self._timings

    def update(self, config: Any) -> None:
        """The lock keeps each writer's timings, and the rename keeps the file whole for readers and through a crash."""
        from polygraphy.util import LockFile

        cache = config.get_timing_cache()
        with LockFile(str(self._path)) if self._writable else contextlib.nullcontext():
            replaceable = self._writable and self._merge_into(cache)
            self._timings = content = _serialized(cache)
            if replaceable and content != self._seen:
                partial = self._path.with_name(f"{self._path.name}.partial")
                partial.write_bytes(content)
                partial.replace(self._path)
                self._seen = content

    def _saved_by_others(self) -> bytes:
        content = self._path.read_bytes() if self._path.exists() else b""
        return b"" if content == self._seen else content

    def _merge_into(self, cache: Any) -> bool:
        """Whether `cache` now has all that the file has."""
        if not (content := self._saved_by_others()):
            return True
        saved = self._load(content)
        if saved is None:
            return False
        with self._logger.set_aside():
            cache.combine(saved, False)  # TensorRT 8.6 merges the layers' timings, and then always answers False.
        self._seen = content
        return True

    def _load(self, content: bytes) -> Any:
        """The cache, or None if TensorRT would not build with it."""
        config = self._builder.create_builder_config()
        with self._logger.set_aside() as reasons:
            empty = _serialized(config.create_timing_cache(b""))
            saved = config.create_timing_cache(content)
            # Some versions answer what they cannot read with an empty cache.
            read = saved is not None and (content == empty or _serialized(saved) != empty)
            if read and config.set_timing_cache(saved, False):
                return saved
        if self._writable and not content.startswith(empty[:_MAGIC_BYTES]):
            raise Failed(
                "timing_cache",
                f"{str(self._path)!r} is no timing cache of this TensorRT, and was left as it is. "
                "Give --timing-cache another file.",
            )
        reason = " ".join(reasons) or "It gave no reason."
        # First, since the terminal shows only the first few warnings.
        self._logger.warnings.insert(0, f"The timing cache {self._path.name!r} was not used. TensorRT: {reason}")
        return None


def _serialized(cache: Any) -> bytes:
    return bytes(memoryview(cache.serialize()))
