"""Matches any LSTM, GRU or RNN. TensorRT clips an LSTM's cell as well as its gates, and refuses some attributes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@node_rewrite("LSTM GRU RNN", "Wrote {} out as a Loop over its time steps.")
def recurrence_as_loop(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    x, _, recurrent, _, lengths, *initial = b.inputs(node, 7 if node.op == "LSTM" else 6)
    directions, _, hidden = recurrent.shape
    activations = list(_activations(node, b, directions))
    if None in activations or hidden is None or b.opset < 11:
        return None
    if batch_first := node.attrs.get("layout"):
        x, *initial = (tensor and b.Transpose(tensor, perm=[1, 0, 2]) for tensor in (x, *initial))
    zeros = b.Expand(b.constant(0, x.dtype), b.Concat(b.size(x, [1]), [hidden], axis=0))
    steps, passes, each = b.size(x, 0), [], len(_ACTIVATIONS[node.op])
    for direction in range(directions):
        backwards = direction == 1 or node.attrs.get("direction") == "reverse"
        cell = _cell(node, b, x, direction, activations[direction * each :][:each])

        def step(time: gs.Variable, *state: gs.Variable, cell: Callable = cell, backwards: bool = backwards) -> list:
            time = b.Sub(b.Sub(steps, 1), time) if backwards else time
            new = cell(time, *state)
            if lengths is None:
                return [*new, new[0]]
            going = b.Unsqueeze(b.Less(time, b.cast(lengths, np.int64)), axes=[1])
            return [*map(partial(b.Where, going), new, state), b.Where(going, new[0], 0)]

        *last, stacked = b.loop(steps, [b.Gather(tensor, direction) if tensor else zeros for tensor in initial], step)
        stacked = b.Gather(stacked, b.Range(b.Sub(steps, 1), -1, -1)) if backwards else stacked
        passes.append([b.Unsqueeze(stacked, axes=[1]), *(b.Unsqueeze(tensor, axes=[0]) for tensor in last)])
    y, *states = (b.Concat(*parts, axis=int(slot == 0)) for slot, parts in enumerate(zip(*passes, strict=True)))
    if batch_first:
        return [b.Transpose(y, perm=[2, 0, 1, 3]), *(b.Transpose(tensor, perm=[1, 0, 2]) for tensor in states)]
    return [y, *states]


def _cell(node: gs.Node, b: Builder, x: gs.Variable, direction: int, activations: list) -> Callable[..., list]:
    """The function from a time step and a state to the next state."""
    _, w, r, bias, _, _, _, peepholes = b.inputs(node, 8)
    hidden, limit, count = r.shape[2], node.attrs.get("clip"), _GATES[node.op]

    def gates(tensor: gs.Variable, count: int, axis: int = 0) -> list[gs.Variable]:
        return [b.Slice(tensor, [gate * hidden], [(gate + 1) * hidden], [axis]) for gate in range(count)]

    def clip(tensor: gs.Variable) -> gs.Variable:
        return tensor if limit is None else b.Min(b.Max(tensor, -limit), limit)

    w, r = (gates(b.Transpose(b.Gather(tensor, direction)), count, axis=1) for tensor in (w, r))
    bias = gates(b.Gather(bias, direction), 2 * count) if bias else [0] * 2 * count
    peepholes = gates(b.Gather(peepholes, direction), 3) if peepholes else None
    projected = [b.Add(b.MatMul(x, w[gate]), bias[gate]) for gate in range(count)]
    f, g, h = (activations * 3)[:3]

    def cell(time: gs.Variable, state: gs.Variable, memory: gs.Variable | None = None) -> list[gs.Variable]:
        def gate(index: int, state: gs.Variable = state, peek: object = None, reset: object = None) -> gs.Variable:
            past = b.Add(b.MatMul(state, r[index]), bias[count + index])
            total = b.Add(b.Gather(projected[index], time), b.Mul(past, reset) if reset else past)
            return clip(b.Add(total, b.Mul(peek, peepholes[index])) if peek and peepholes else total)

        if node.op == "RNN":
            return [f(gate(0))]
        if node.op == "GRU":
            update, reset = f(gate(0)), f(gate(1))
            new = g(gate(2, reset=reset) if node.attrs.get("linear_before_reset") else gate(2, b.Mul(reset, state)))
            return [b.Add(b.Mul(b.Sub(1, update), new), b.Mul(update, state))]
        admit = f(gate(0, peek=memory))
        keep = b.Sub(1, admit) if node.attrs.get("input_forget") else f(gate(2, peek=memory))
        memory = b.Add(b.Mul(keep, memory), b.Mul(admit, g(gate(3))))
        return [b.Mul(f(gate(1, peek=memory)), h(memory)), memory]

    return cell


def _activations(node: gs.Node, b: Builder, directions: int) -> Iterator[Callable | None]:
    """Each activation takes the next alpha and beta, if it has any. None for one that is no ONNX operator."""
    given = {name: list(node.attrs.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    for name in node.attrs.get("activations") or _ACTIVATIONS[node.op] * directions:
        if name in ("Affine", "ScaledTanh") or not onnx.defs.has(name):
            yield None
        else:
            takes = onnx.defs.get_schema(name).attributes
            yield partial(
                b.add, name, **{key: values.pop(0) for key, values in given.items() if key in takes and values}
            )
