"""What a PyTorch module computed, as plain arrays under the names that an export gives them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from ..core.errors import InputError
from ..core.text import first_few, listing, shape_text
from ..model.graph import Graph
from ..model.spec import TensorSpec
from .shapes import fits

Arrays = dict[str, np.ndarray]


@dataclass
class Call:
    """One call of the whole module. `inner` has the submodules' tensors, in the order in which they were made.

    `modules` says in whose `forward` each of those was made, and `inputs` are known by their argument's name.
    `readings` has the Python values that each module made from the data, such as the condition of an `if`.
    """

    inputs: list[tuple[str, np.ndarray]]
    outputs: list[np.ndarray] = field(default_factory=list)
    inner: Arrays = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    readings: dict[str, list[str]] = field(default_factory=dict)

    def read(self, module: str, value: object) -> None:
        self.readings.setdefault(module, []).append(repr(value))

    def add(self, module: str, label: str, array: np.ndarray) -> None:
        key, number = label, 1
        while key in self.inner:
            number += 1
            key = f"{label} ({number})"
        self.inner[key], self.modules[key] = array, module

    def feeds(self, graph: Graph) -> Arrays:
        """An exporter keeps the order of the arguments, but may rename them, and drops those that go unused."""
        specs, by_name = [TensorSpec.of(info) for info in graph.inputs], dict(self.inputs)
        if len(by_name) == len(self.inputs) and all(spec.name in by_name for spec in specs):
            return {spec.name: by_name[spec.name] for spec in specs}
        feeds = _in_order([array for _, array in self.inputs], specs)
        if len(feeds) < len(specs):
            raise InputError(
                f"The export takes {listing(spec.name for spec in specs)}, but the arguments hold tensors of shape "
                f"{_shapes(array for _, array in self.inputs)}. Give the arguments that the model was exported with."
            )
        return feeds

    def tensors(self, graph: Graph) -> Arrays:
        """The inner tensors and then the outputs. A submodule that is named like an output gives way to it."""
        outputs = _in_order(self.outputs, [TensorSpec.of(info) for info in graph.outputs])
        if len(outputs) < len(graph.output_names):
            raise InputError(
                f"The export gives {listing(graph.output_names)}, but the module returns tensors of shape "
                f"{_shapes(self.outputs)}. Give the module that was exported, with any wrapper around it."
            )
        return {key: array for key, array in self.inner.items() if key not in outputs} | outputs

    def culprit(self, node_module: str, tensor: np.ndarray) -> str:
        """The innermost module that holds both the export's node and what the module computed in its place.

        Where a trace took another branch, the two are in different children of the module that chose.
        """
        made_in = next((self.modules[key] for key, array in self.inner.items() if array is tensor), "")
        if not node_module:
            return made_in
        # The TorchScript exporter numbers a module's later calls.
        ours, theirs = made_in.split("."), node_module.split(".")
        common = 0
        while common < min(len(ours), len(theirs)) and re.fullmatch(
            rf"{re.escape(ours[common])}(_\d+)?", theirs[common]
        ):
            common += 1
        return ".".join(ours[:common])


@dataclass(frozen=True)
class Eager:
    """A call for each sample. On a GPU, PyTorch may have used `tf32`. The export may be known to be `traced`."""

    calls: Sequence[Call]
    tf32: bool = False
    traced: bool = False

    def unvaried(self) -> list[str]:
        """The modules that make a Python value from the data which came out the same in every call."""
        return [
            module
            for module in self.calls[0].readings
            if any(len(set(values)) == 1 for values in zip_longest(*(c.readings.get(module, ()) for c in self.calls)))
        ]


def _in_order(arrays: Sequence[np.ndarray], specs: Sequence[TensorSpec]) -> Arrays:
    if len(arrays) == len(specs):
        return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    rest = iter(arrays)
    found = {spec.name: next((array for array in rest if fits(array.shape, spec)), None) for spec in specs}
    return {name: array for name, array in found.items() if array is not None}


def _shapes(arrays: Iterable[np.ndarray]) -> str:
    return first_few([shape_text(array.shape) for array in arrays], 8) or "none"
