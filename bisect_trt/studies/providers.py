"""Which execution provider ran each node, where ONNX Runtime splits a model between TensorRT and others."""

from __future__ import annotations

from collections.abc import Sequence

from ..backends.result import Result
from ..core.results import Row
from ..core.text import counted, listing

_TENSORRT = "TensorRT"


def mark_providers(rows: Sequence[Row], whole: Result) -> list[str]:
    """Fill in each row's provider, and return a notice if the model was split.

    ONNX Runtime's profile lists the nodes that TensorRT left. Those that it renamed are known only by their operator.
    """
    ran = [(name, op_type, provider.removesuffix("ExecutionProvider")) for name, op_type, provider in whole.providers]
    left = {(name, op_type): provider for name, op_type, provider in ran if provider != "Tensorrt"}
    known = {(row.name, row.op_type) for row in rows}
    renamed = {op_type: provider for (name, op_type), provider in left.items() if (name, op_type) not in known}
    rest = _TENSORRT if len(left) < len(ran) else ""
    for row in rows:
        row.provider = left.get((row.name, row.op_type)) or renamed.get(row.op_type, rest)
    others = [row for row in rows if row.provider not in (_TENSORRT, "")]
    places = listing(dict.fromkeys(f"{row.op_type} on {row.provider}" for row in others))
    return [f"The provider ran {counted(len(others), 'node')} outside TensorRT: {places}."] if others else []
