"""What a backend is asked to build and run."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..config.build import BuildConfig
from ..model.case import Case, Profile
from ..model.graph import Graph

Feeds = Mapping[str, np.ndarray]
Step = Literal["parse", "build", "run"]


@dataclass(frozen=True)
class Request:
    """One engine, and the samples to run on it. An input with no bounds in `profile` gets those of each sample.

    `file` is given to the backend as it is, in place of a saved `graph`, and `engine` is run in place of a build.
    `until` is the last step to take. The feeds in `before` are run first, once each, in the same context.
    A sample is run four times, and on a new engine that is not `cached` for about a second, to catch results that
    vary or, if `timed`, to time it. `runs` sets another limit.
    `inspect` asks for the engine's layers, the parser's, or ONNX Runtime's log of its passes.
    `unfused` adds to the outputs the inner tensors that TensorRT did not fuse away, as debug tensors.
    A `cached` request may share kernel timings with earlier ones, or get the result of an equal one. That fixes the
    choice of kernels, so it is no proof. `keep` holds on to the engine, for a later `keep` request that can use it.
    Engines that are kept in different `slot`s do not replace each other.
    An `optional` request is given up once its build takes far longer than any before it.
    """

    graph: Graph
    config: BuildConfig
    samples: Iterable[Feeds]
    profile: Profile = field(default_factory=dict)
    file: Path | None = None
    engine: Path | None = None
    until: Step = "run"
    before: Sequence[Feeds] = ()
    runs: int | None = None
    timed: bool = False
    inspect: bool = False
    unfused: bool = False
    cached: bool = False
    keep: bool = False
    slot: str = ""
    optional: bool = False

    @classmethod
    def of(cls, case: Case, config: BuildConfig, **others: Any) -> Request:
        request = cls(case.graph, config, [case.feeds], case.profile, case.file, before=case.before)
        return dataclasses.replace(request, **others)

    def digest(self, feeds: Feeds) -> bytes:
        """Equal for requests that a backend cannot tell apart."""
        graph = self.graph
        digest = hashlib.sha256(
            repr((self.config, self.until, self.runs, self.inspect, self.profile, graph.opsets)).encode()
        )
        messages: list[Any] = [node.proto for node in graph.nodes]
        for message in (*messages, *graph.inputs, *graph.outputs):
            digest.update(message.SerializeToString() + b"\0")
        for name, array in (item for arrays in (graph.weights, *self.before, feeds) for item in arrays.items()):
            digest.update(repr((name, array.dtype, array.shape)).encode())
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        return digest.digest()
