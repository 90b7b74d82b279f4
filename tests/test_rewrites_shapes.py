"""What rewrites may assume of shapes holds for every input, and so do the rewrites that rest on it."""

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from rewriting import operators, results, seeds, single

from bisect_trt.remedies.spellings.pad_explicitly import pad_explicitly
from bisect_trt.remedies.spellings.take_branch import (
    flatten_branches,
    force_branch,
    keep_squeezed_axis,
    take_constant_branch,
)

pytest_plugins = ["rewriting"]

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "rest": [-1], "end": [2**63 - 1], "trips": 2}
LOOP = "y = Loop(trips, , x) <body = b (int64 i, bool c, float[2, 6, 8] a) => (bool d, float[2, 6, 8] e) { %s }>"


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("front = Slice(s, zero, two)  t = Concat<axis = 0>(front, rest, four)  y = Reshape(x, t)", (None, None, 2, 4)),
        ("n = Mul(batch, length)  t = Concat<axis = 0>(n, rest)  y = Reshape(x, t)", (None, 8)),
        ("t = Concat<axis = 0>(batch, rest)  y = Reshape(x, t)", (None, None)),
        ("width = Gather(s, two)  half = Div(width, two)  y = Slice(x, half, end, two)", (None, None, 4)),
        ("n = Sub(length, one)  y = Slice(x, zero, n, one)", (None, None, 8)),
        ("y = Slice(x, zero, four, one)", (None, None, 8)),
        (
            "t = Concat<axis = 0>(four, batch, rest, rest)  e = Equal(t, rest)  u = Where(e, one, t)  y = Expand(x, u)",
            (4, None, None, 8),
        ),
        ("y = NonZero(x)", (3, None)),
        (
            "y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],"
            " body = b (float[2, 8] row) => (float[2, 8] out) { out = Neg(row) }>(x)",
            (None, 8, None),
        ),
        (LOOP % "d = Identity(c)  e = Neg(a)", (None, None, 8)),
        (LOOP % "d = Identity(c)  e = Concat<axis = 2>(a, a)", (None, None, None)),
    ],
)
def test_a_size_is_known_just_when_it_is_fixed(tensors_of, nodes, shape):
    text = "g (float[B, T, 8] x) => (y) { s = Shape(x)  batch = Gather(s, zero)  length = Gather(s, one) %s }"
    assert tensors_of(parse(text % nodes, **NUMBERS), {"x": normal(2, 6, 8)}).shape("y") == shape


def test_the_shapes_that_were_traced_are_not_believed(tensors_of):
    model = parse("g (float[N, 4] x) => (float[2, 4] y) <float[2, 4] a> { a = Neg(x)  y = Abs(a) }")
    tensors = tensors_of(model, {"x": normal(2, 4)})
    assert tensors.shape("a") == tensors.shape("y") == (None, 4)


def test_axes_that_are_fed_fix_no_shape_in_a_static_model(tensors_of):
    model = parse("g (float[2, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }")
    assert tensors_of(model, {"x": normal(2, 3), "axes": normal(1).astype(int)}).shape("y") == (None, None)


@seeds(16)
def test_padding_is_explicit_only_where_it_suits_every_size(equal, rewritten, random):
    stride, same = random.pick(1, 2, 3), random.pick(True, False)
    more = {"auto_pad": random.pick("SAME_UPPER", "SAME_LOWER")} if same else {"ceil_mode": 1, "pads": [1, 1]}
    samples = [{"x": random.floats(1, 2, size)} for size in range(6, 10)]
    model, _ = single(random.pick("MaxPool", "AveragePool"), samples[0], kernel_shape=[3], strides=[stride], **more)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "T"
    if stride <= (1 if same else 2):
        equal(pad_explicitly, model, *samples, atol=1e-6)
    else:
        assert rewritten(pad_explicitly, model, *samples) is None


SQUEEZE = """g (float[N, %s, 4] x) => (float[?, 4] y) {
    shape = Shape(x)  size = Gather(shape, axis)  is_one = Equal(size, one)
    z = If(is_one) <then_branch = t () => (float[?, 4] a) { a = Squeeze(x, axis) },
                    else_branch = e () => (float[?, ?, 4] b) { b = Identity(x) }>
    %s
}"""
BATCHES = {"x": normal(1, 2, 4)}, {"x": normal(3, 2, 4)}


def squeezing(axis, channels, rest):
    return parse(SQUEEZE % (channels, rest), axis=[axis], one=[1], rows=[-1, 4])


def test_an_if_is_constant_only_if_its_axis_is_fixed(equal, rewritten):
    samples = {"x": normal(1, 1, 4)}, {"x": normal(3, 1, 4)}
    new = equal(take_constant_branch, squeezing(1, 1, "y = Neg(z)"), *samples)
    assert operators(new) == {"Squeeze", "Identity", "Neg"}
    assert rewritten(take_constant_branch, squeezing(1, "C", "y = Neg(z)"), *samples) is None


def test_a_squeeze_that_nothing_depends_on_is_left_out(equal):
    assert "If" not in operators(equal(force_branch, squeezing(0, 2, "n = Neg(z)  y = Reshape(n, rows)"), *BATCHES))


@pytest.mark.parametrize("rest", ["y = Neg(z)", "n = Softmax<axis = 1>(z)  y = Reshape(n, rows)"])
@pytest.mark.parametrize("rewrite", [force_branch, flatten_branches], ids=["force", "flatten"])
def test_a_squeeze_that_matters_stays(rewritten, rewrite, rest):
    assert rewritten(rewrite, squeezing(0, 2, rest), *BATCHES) is None


def test_an_output_that_keeps_its_axis_is_restated(rewritten):
    model = squeezing(0, 2, "y = Neg(z)")
    new = rewritten(keep_squeezed_axis, model, *BATCHES)
    assert [dim.dim_param or dim.dim_value for dim in new.graph.output[0].type.tensor_type.shape.dim] == ["N", 2, 4]
    for feeds in BATCHES:
        assert results(new, feeds)[0].ravel().tolist() == results(model, feeds)[0].ravel().tolist()


def test_an_if_on_odd_lengths_keeps_both_branches(equal, rewritten):
    model = parse(
        """g (float[1, T] x) => (float[1, ?] y) {
            shape = Shape(x)  length = Gather(shape, one)  left = Mod(length, two)  odd = Equal(left, one)
            even = If(odd) <then_branch = t () => (float[?] a) { padded = Pad(x, pads)  a = Squeeze(padded, first) },
                            else_branch = e () => (float[1, ?] b) { b = Identity(x) }>
            y = Reshape(even, row)
        }""",
        one=1,
        two=2,
        pads=[0, 0, 0, 1],
        first=[0],
        row=[1, -1],
    )
    samples = [{"x": normal(1, length)} for length in (4, 7, 64)]
    assert rewritten(take_constant_branch, model, *samples) is rewritten(force_branch, model, *samples) is None
    equal(flatten_branches, model, *samples)


def test_a_rewrite_of_one_operator_reaches_into_bodies(equal):
    model = parse(
        """g (float[N, 1, 7] x, bool c) => (float[N, 1, ?] y) {
            y = If(c) <then_branch = t () => (float[N, 1, ?] a) {
                           a = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x) },
                       else_branch = e () => (float[N, 1, ?] b) { b = Slice(x, three, end, two) }>
        }""",
        **NUMBERS,
        three=[3],
    )
    samples = [{"x": normal(n, 1, 7), "c": np.array(n > 2)} for n in (2, 3)]
    assert "ceil_mode" not in onnx.printer.to_text(equal(pad_explicitly, model, *samples))


def test_an_if_on_data_is_kept(rewritten):
    text = SQUEEZE.replace("size = Gather(shape, axis)", "top = ReduceMax<keepdims = 0>(x)  size = Cast<to = 7>(top)")
    model = parse(text % (1, "y = Neg(z)"), axis=[1], one=[1])
    assert rewritten(take_constant_branch, model, {"x": normal(1, 1, 4) ** 0}) is None
