"""Kernel timings that outlive a build, in memory or in a file that several processes share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .wire import Failed


class TimingCache:
    """The file is read before each build and, if it is `writable`, brought up to date after it."""

    def __init__(self, path: str | None, writable: bool) -> None:
        self._path = path
        self._writable = writable
        self._cache: Any = None
        self._seen = b""

    @contextlib.contextmanager
    def attached(self, config: Any) -> Iterator[None]:
        if self._cache is None:
            self._cache = config.create_timing_cache(b"")
        if self._path:
            self._merge(config, Path(self._path))
        config.set_timing_cache(self._cache, False)
        yield
        if self._path and self._writable:
            self._save(config, Path(self._path))

    def _merge(self, config: Any, path: Path) -> None:
        """Take in what others have saved. A file that TensorRT refuses may be anything, so it is never replaced."""
        content = path.read_bytes() if path.exists() else b""
        if content in (b"", self._seen):
            return
        saved = config.create_timing_cache(content)
        # Some versions answer a file that they cannot read with an empty cache, and no error.
        unread = saved is None or _serialized(saved) == _serialized(config.create_timing_cache(b"")) != content
        if (unread or not self._cache.combine(saved, False)) and self._writable:
            raise Failed(
                "timing_cache",
                f"{str(path)!r} is no timing cache of this TensorRT and GPU, and was left as it is. "
                "Give --timing-cache another file.",
            )
        self._seen = content

    def _save(self, config: Any, path: Path) -> None:
        """The lock keeps each writer's timings, and the rename keeps the file whole for readers and through a crash."""
        from polygraphy.util import LockFile

        with LockFile(str(path)):
            self._merge(config, path)
            content = _serialized(self._cache)
            if content != self._seen:
                partial = path.with_name(f"{path.name}.partial")
                partial.write_bytes(content)
                partial.replace(path)
                self._seen = content


def _serialized(cache: Any) -> bytes:
    return bytes(memoryview(cache.serialize()))
