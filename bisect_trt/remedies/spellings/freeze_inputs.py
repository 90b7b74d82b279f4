"""Matches a small input that TensorRT needs at build time: a float that decides a shape, or a setting such as axes."""

import dataclasses

from ...core.text import printable, quoted
from ...model.graph import Graph, Node
from ...model.operators import READS_SHAPE
from ..inference import Fact, InferredTensors
from ..rewrite import Tensors, is_breakdown, rewrite, shape_operands
from .fold_constants import folded
from .forms import REDUCTIONS

# TensorRT's largest shape tensor.
_MOST_ELEMENTS = 64
# The first of the inputs that a parser reads as constants.
_SETTINGS = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 0),
    **dict.fromkeys((*REDUCTIONS, "AffineGrid", "CenterCropPad", "Col2Im", "CumProd", "CumSum", "DFT"), 1),
    **dict.fromkeys(("Dropout", "ReduceSum", "Squeeze", "Unsqueeze"), 1),
    **dict.fromkeys(("Pad", "Slice"), 3),
}


def float_shape_inputs(tensors: Tensors) -> list[str]:
    names = _small_inputs({name for node in tensors.graph.nodes for name in shape_operands(node)}, tensors)
    return [name for name in names if tensors.dtype(name).kind == "f"]


def _small_inputs(deciding: set[str], tensors: Tensors) -> list[str]:
    """Those whose values reach these tensors."""
    for node in reversed(tensors.graph.nodes):
        if node.op_type not in READS_SHAPE and not deciding.isdisjoint(node.outputs):
            deciding.update(node.inputs)
    names = [info.name for info in tensors.graph.inputs if info.name in deciding]
    return [name for name in names if tensors.sample(name).ndim < 2 and tensors.sample(name).size <= _MOST_ELEMENTS]


def _frozen(before: Graph, after: Graph) -> str:
    names = [info.name for info in before.inputs if info.name in after.weights]
    listed = " and ".join(f"{quoted(name)} at {printable(str(after.weights[name]))}" for name in names)
    return f"Froze the input {listed}, since TensorRT needs it at build time. The model no longer takes that input."


@rewrite(_frozen, suits=is_breakdown, reach="model", costly=True)
def freeze_inputs(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    names = _small_inputs(
        {n for node in nodes for n in node.slots[_SETTINGS.get(node.op_type, len(node.slots)) :]}, tensors
    )
    if not all(tensors.follows_shapes(name) for node in nodes for name in shape_operands(node)):
        names += float_shape_inputs(tensors)
    values = {name: tensors.sample(name) for name in names}
    inputs = [info for info in graph.inputs if info.name not in values]
    if not values or len(inputs) + len(values) != len(graph.inputs):
        return None
    frozen = dataclasses.replace(graph, inputs=inputs, weights=graph.weights | values)
    # A refused operator stays refused on constants, so it is folded at once.
    known = InferredTensors(frozen, frozen.nodes, tensors, {name: Fact.of(array) for name, array in values.items()})
    result = folded(frozen, nodes, known) or frozen
    return dataclasses.replace(result, weights=result.weights | values)
