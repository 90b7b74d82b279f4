"""Kernel timings that outlive a build, for one process or in a file that several share."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from .wire import Failed


class TimingCache:
    """The user's file is read before each build and, if it is `writable`, brought up to date after it.

    Polygraphy attaches a cache to each config, and on TensorRT 8.6 one that is attached after that stays empty. So the
    timings go in through Polygraphy, from a copy, since it leaves a lock file beside what it reads.
    """

    def __init__(self, path: str | None, writable: bool) -> None:
        self._path = Path(path) if path else None
        self._writable = writable
        self._copy = Path(tempfile.mkdtemp()) / "timing.cache"
        self._copy.touch()
        self._seen = b""

    def file(self, builder: Any) -> str:
        """For Polygraphy's `load_timing_cache`."""
        if self._path:
            config = builder.create_builder_config()
            cache = config.create_timing_cache(self._copy.read_bytes())
            if self._merge(config, cache, self._path):
                self._copy.write_bytes(_serialized(cache))
        return str(self._copy)

    def update(self, config: Any) -> None:
        """The lock keeps each writer's timings, and the rename keeps the file whole for readers and through a crash."""
        from polygraphy.util import LockFile

        cache = config.get_timing_cache()
        if self._path and self._writable:
            with LockFile(str(self._path)):
                self._merge(config, cache, self._path)
                content = _serialized(cache)
                if content != self._seen:
                    partial = self._path.with_name(f"{self._path.name}.partial")
                    partial.write_bytes(content)
                    partial.replace(self._path)
                    self._seen = content
        self._copy.write_bytes(_serialized(cache))

    def _merge(self, config: Any, cache: Any, path: Path) -> bool:
        """Take in what others have saved. A file that TensorRT refuses may be anything, so it is never replaced."""
        content = path.read_bytes() if path.exists() else b""
        if content in (b"", self._seen):
            return False
        saved = config.create_timing_cache(content)
        # Some versions answer a file that they cannot read with an empty cache, and no error.
        unread = saved is None or _serialized(saved) == _serialized(config.create_timing_cache(b"")) != content
        merged = not unread and bool(cache.combine(saved, False))
        if not merged and self._writable:
            raise Failed(
                "timing_cache",
                f"{str(path)!r} is no timing cache of this TensorRT and GPU, and was left as it is. "
                "Give --timing-cache another file.",
            )
        self._seen = content
        return merged


def _serialized(cache: Any) -> bytes:
    return bytes(memoryview(cache.serialize()))
