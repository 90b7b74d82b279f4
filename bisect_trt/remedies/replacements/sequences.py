"""Matches sequences, which TensorRT has no type for. It follows each from where it is made to where it is read.

One of a known length becomes that many tensors, in bodies too. One that a Loop appends to, or that is a tensor's rows,
becomes a tensor with one more axis, whatever its length. So does one that is an output of the model.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ...core.text import listing
from ...model.graph import Graph, Node, nested_nodes
from ...model.save import tensor_info
from ..builder import Builder
from ..rewrite import Tensors, is_breakdown, rewrite
from .body_edits import edit_body, value_of


class _Stack(NamedTuple):
    """The items lie along the first axis."""

    tensor: gs.Variable


class _Chunks(NamedTuple):
    """The items are slices of `size` along an axis, and their number may vary."""

    tensor: gs.Variable
    axis: int
    size: gs.Variable


_Sequence = list[gs.Variable] | _Stack | _Chunks


class _Unknown(Exception):
    """The sequence has no form as tensors."""


def _described(before: Graph, after: Graph) -> str:
    text = "Replaced the sequences of {} with tensors."
    if changed := [old.name for old, new in zip(before.outputs, after.outputs, strict=True) if old != new]:
        return f"The output {listing(changed)} is now one tensor, with the items along its first axis. {text}"
    return text


@rewrite(_described, suits=is_breakdown, reach="model")
def sequences_as_tensors(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    def involved(node: Node) -> bool:
        nested = any("Sequence" in proto.op_type.replace("ReverseSequence", "") for proto in nested_nodes([node.proto]))
        return nested or any(tensors.shape(name) is None for name in (*node.inputs, *node.outputs))

    if not any(map(involved, nodes)):
        return None
    lowering = _Lowering(Builder(graph, tensors))
    try:
        result = lowering.b.replace(list(filter(involved, graph.nodes)), lowering.at_top_level)
    except _Unknown:
        return None
    if result is None:
        return None
    # Items of different shapes cannot be stacked, which only running them shows.
    stacked = [name for name in graph.output_names if name in lowering.sequences]
    if (values := tensors.evaluate(result, stacked, {})) is None:
        return None
    infos = {
        name: tensor_info(name, tensors.dtype(name), (None,) * value.ndim)
        for name, value in zip(stacked, values, strict=True)
    }
    declared = {name: info for name, info in result.declared.items() if name not in lowering.sequences}
    return dataclasses.replace(result, outputs=[infos.get(it.name, it) for it in graph.outputs], declared=declared)


class _Lowering:
    """Each method named after an operator gives the node's results: tensors, or what stands for a sequence."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.sequences: dict[str, _Sequence] = {}

    def at_top_level(self, node: gs.Node, b: Builder) -> list[gs.Variable] | None:
        # A replacement needs a node. This one is pruned.
        b.Identity(b.constant(0))
        outputs = list(node.outputs)
        if (results := self.lowered(node)) is None:
            raise _Unknown
        for slot, old in enumerate(outputs):
            if results[slot] is None and old.name in b.graph.output_names:
                results[slot] = b.Identity(self.stacked(self.sequences[old.name]))
        node.outputs = [old for old, new in zip(outputs, results, strict=True) if new is not None]
        return [new for new in results if new is not None]

    def lowered(self, node: gs.Node) -> list[Any] | None:
        """None for a node that has nothing to do with sequences, and among its results for each that is one."""
        reads = any(tensor.name in self.sequences for tensor in node.inputs)
        if node.op == "Identity" and not reads:
            return None
        if node.domain or (method := getattr(self, node.op, None)) is None:
            if reads:
                raise _Unknown
            return None
        names, results = [tensor.name for tensor in node.outputs], method(node)
        for name, result in zip(names, results, strict=False):
            if not isinstance(result, gs.Tensor):
                self.sequences[name] = result
        return [result if isinstance(result, gs.Tensor) else None for result in results[: len(names)]]

    def read(self, tensor: gs.Tensor) -> _Sequence:
        if tensor.name not in self.sequences:
            raise _Unknown
        return self.sequences[tensor.name]

    def items(self, tensor: gs.Tensor) -> list[gs.Variable]:
        if not isinstance(sequence := self.read(tensor), list):
            raise _Unknown
        return list(sequence)

    def stacked(self, sequence: _Sequence) -> gs.Variable:
        if isinstance(sequence, _Stack):
            return sequence.tensor
        if isinstance(sequence, _Chunks) or not sequence:
            raise _Unknown
        return self.b.Concat(*(self.b.Unsqueeze(item, axes=[0]) for item in sequence), axis=0)

    def length(self, sequence: _Sequence) -> gs.Variable:
        b = self.b
        if isinstance(sequence, _Chunks):
            return b.Div(b.Add(b.size(sequence.tensor, sequence.axis), b.Sub(sequence.size, 1)), sequence.size)
        return b.size(sequence.tensor, 0) if isinstance(sequence, _Stack) else b.constant(len(sequence), np.int64)

    def position(self, node: gs.Node, slot: int, default: int) -> int:
        given = self.b.inputs(node, slot + 1)[slot]
        if given is None:
            return default
        if (value := value_of(self.b, given)) is None:
            raise _Unknown
        return value.item()

    def Identity(self, node: gs.Node) -> list[Any]:
        return [self.read(node.inputs[0])]

    def SequenceEmpty(self, node: gs.Node) -> list[Any]:
        return [[]]

    def SequenceConstruct(self, node: gs.Node) -> list[Any]:
        return [list(node.inputs)]

    def SequenceLength(self, node: gs.Node) -> list[Any]:
        return [self.length(self.read(node.inputs[0]))]

    def SequenceInsert(self, node: gs.Node) -> list[Any]:
        b, sequence = self.b, self.read(node.inputs[0])
        if isinstance(sequence, _Stack) and b.inputs(node, 3)[2] is None:
            return [_Stack(b.Concat(sequence.tensor, b.Unsqueeze(node.inputs[1], axes=[0]), axis=0))]
        items = self.items(node.inputs[0])
        items.insert(self.position(node, 2, len(items)), node.inputs[1])
        return [items]

    def SequenceErase(self, node: gs.Node) -> list[Any]:
        items = self.items(node.inputs[0])
        if not -len(items) <= (position := self.position(node, 1, -1)) < len(items):
            raise _Unknown
        del items[position]
        return [items]

    def SequenceAt(self, node: gs.Node) -> list[Any]:
        b, sequence, fixed = self.b, self.read(node.inputs[0]), value_of(self.b, node.inputs[1])
        if isinstance(sequence, list) and fixed is not None and -len(sequence) <= fixed.item() < len(sequence):
            return [sequence[fixed.item()]]
        index = b.Gather(b.Reshape(b.cast(node.inputs[1], np.int64), [1]), 0)
        if not isinstance(sequence, _Chunks):
            return [b.Gather(self.stacked(sequence), index)]
        index = b.Where(b.Less(index, 0), b.Add(index, self.length(sequence)), index)
        start = b.Unsqueeze(b.Mul(index, sequence.size), axes=[0])
        return [b.Slice(sequence.tensor, start, b.Add(start, sequence.size), [sequence.axis])]

    def SplitToSequence(self, node: gs.Node) -> list[Any]:
        b, (x, split) = self.b, self.b.inputs(node, 2)
        axis, fixed = node.attrs.get("axis", 0), value_of(b, split)
        if x.shape is None or (split and fixed is None and split.shape is None):
            raise _Unknown
        axis %= len(x.shape)
        size = x.shape[axis] if isinstance(x.shape[axis], int) else None
        # PyTorch writes `unbind` with a split of 1, and ONNX Runtime heeds `keepdims` there too.
        if split is None or (fixed is not None and fixed.tolist() == 1):
            keeps, others = node.attrs.get("keepdims", 1), [item for item in range(len(x.shape)) if item != axis]
            if size is not None:
                return [[b.Gather(x, [index] if keeps else index, axis=axis) for index in range(size)]]
            rows = b.Transpose(x, perm=[axis, *others])
            return [_Stack(b.Unsqueeze(rows, axes=[axis + 1]) if keeps else rows)]
        if fixed is not None and (fixed.ndim or size is not None):
            ends = fixed.cumsum().tolist() if fixed.ndim else [*range(fixed.item(), size or 0, fixed.item()), size]
            return [[b.Slice(x, [start], [end], [axis]) for start, end in zip([0, *ends], ends, strict=False)]]
        if not split.shape:
            return [_Chunks(x, axis, b.cast(split, np.int64))]
        if not isinstance(count := split.shape[0], int) or b.opset < 13:
            raise _Unknown
        return [b.Split(x, b.cast(split, np.int64), outputs=count, axis=axis)]

    def ConcatFromSequence(self, node: gs.Node) -> list[Any]:
        b, sequence, axis = self.b, self.read(node.inputs[0]), node.attrs["axis"]
        new_axis = node.attrs.get("new_axis")
        if isinstance(sequence, list) and sequence:
            return [b.Concat(*(b.Unsqueeze(item, axes=[axis]) if new_axis else item for item in sequence), axis=axis)]
        stack, shape = self.stacked(sequence), node.outputs[0].shape
        if shape is None:
            raise _Unknown
        axis, rank = axis % len(shape), len(shape) + (not new_axis)
        moved = b.Transpose(stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)])
        if new_axis:
            return [moved]
        sizes = [b.size(moved, [number]) for number in range(rank)]
        return [b.Reshape(moved, b.Concat(*sizes[:axis], b.Mul(*sizes[axis : axis + 2]), *sizes[axis + 2 :], axis=0))]

    def If(self, node: gs.Node) -> list[Any]:
        """Each item becomes an output of its own or, if the branches' lengths differ, each stack does."""
        b, branches = self.b, [node.attrs["then_branch"], node.attrs["else_branch"]]
        for branch in branches:
            edit_body(b, branch, self.lowered)
        olds, counts = [list(branch.outputs) for branch in branches], list[int | None]()
        news: list[list[gs.Variable]] = [[], []]
        for pair in zip(*olds, strict=True):
            sequences = [self.sequences.get(tensor.name) for tensor in pair]
            lengths = {len(item) if isinstance(item, list) else None for item in sequences}
            counts.append(count := lengths.pop() if len(lengths) == 1 else None)
            for branch, new, tensor, sequence in zip(branches, news, pair, sequences, strict=True):
                with b.inside(branch.nodes):
                    parts = [tensor] if sequence is None else [self.stacked(sequence)] if count is None else sequence
                    new += parts if sequence is None else [self.body_output(part, tensor) for part in parts]
        for branch, new in zip(branches, news, strict=True):
            branch.outputs = new
        outputs = iter(b.If(node.inputs[0], outputs=len(news[0]), **node.attrs) if news[0] else [])
        results: list[Any] = []
        for tensor, count in zip(olds[0], counts, strict=True):
            if count is None:
                results.append(_Stack(next(outputs)) if tensor.name in self.sequences else next(outputs))
            else:
                results.append([next(outputs) for _ in range(count)])
        return results

    def Loop(self, node: gs.Node) -> list[Any]:
        """A carried sequence to which each trip appends one item becomes a stacked output."""
        b, body = self.b, node.attrs["body"]
        carried = [slot for slot, tensor in enumerate(node.inputs) if tensor.name in self.sequences]
        appended = [_take_appended(body, slot) for slot in carried]
        edit_body(b, body, self.lowered)
        kept = [slot for slot in range(len(body.outputs)) if slot + 1 not in carried]
        if any(body.outputs[slot].name in self.sequences for slot in kept):
            raise _Unknown
        with b.inside(body.nodes):
            items = [self.body_output(item, body.inputs[slot]) for slot, item in zip(carried, appended, strict=True)]
        body.outputs = [*(body.outputs[slot] for slot in kept), *items]
        body.inputs = [tensor for slot, tensor in enumerate(body.inputs) if slot not in carried]
        inputs = [tensor for slot, tensor in enumerate(node.inputs) if slot not in carried]
        results = b.Loop(*inputs, outputs=len(body.outputs) - 1, body=body)
        results, stacks = results[: len(kept) - 1], results[len(kept) - 1 :]
        for slot, stack in zip(carried, stacks, strict=True):
            start = self.read(node.inputs[slot])
            results.insert(slot - 2, _Stack(b.Concat(self.stacked(start), stack, axis=0) if start else stack))
        return results

    def body_output(self, tensor: gs.Variable, sequence: gs.Variable) -> gs.Variable:
        result = self.b.Identity(tensor)
        result.dtype = tensor.dtype or sequence.dtype
        if result.dtype is None:
            raise _Unknown
        return result


def _take_appended(body: gs.Graph, slot: int) -> gs.Variable:
    """Take out of a Loop's body the nodes that pass a carried sequence on, and return the one item that they add."""
    tensor, items = body.inputs[slot], list[gs.Variable]()
    while tensor is not body.outputs[slot - 1]:
        user = tensor.outputs[0] if len(tensor.outputs) == 1 else None
        if user is None or user.op not in ("Identity", "SequenceInsert") or any(it.name for it in user.inputs[2:]):
            raise _Unknown
        body.nodes = [node for node in body.nodes if node is not user]
        tensor, items = user.outputs[0], [*items, *user.inputs[1:2]]
    if len(items) != 1:
        raise _Unknown
    return items[0]
