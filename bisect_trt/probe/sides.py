"""A side is anything that gives a model's outputs: a backend, the reference, or a file that another program wrote."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..backends.result import Result
from ..model.case import Case
from ..model.graph import Graph
from ..reference.kernels import CannotRun
from ..reference.walk import Hook, Reference
from .request import Request
from .variant import with_graph


class Side(Protocol):
    def run(self, request: Request) -> Result:
        """The result for the request's sample. A failure is a result too."""


@dataclass(frozen=True)
class ReferenceSide:
    """ONNX Runtime, node by node. With a `graph`, it answers for that one, whichever form of the model is asked for.

    `hook` makes what each run goes through, such as real 16-bit rounding.
    """

    reference: Reference
    graph: Graph | None = None
    hook: Callable[[], Hook] = Hook

    def run(self, request: Request) -> Result:
        (feeds,) = request.samples
        case = with_graph(Case(request.graph, dict(feeds)), self.graph or request.graph)
        try:
            values = self.reference.outputs(case, self.hook())
        except CannotRun as error:
            return Result("run_error", str(error), "run")
        return Result("ran", variants=[({name: value.data for name, value in values.items() if value.is_tensor}, 1)])
