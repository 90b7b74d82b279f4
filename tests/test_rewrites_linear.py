"""Operators that move or linearly combine their input are found by probing, and no other is taken for one."""

import numpy as np
import pytest
from graphs import normal, parse
from rewriting import operators, results, seeds, single, spoiled

from bisect_trt.remedies.replacements import probing
from bisect_trt.remedies.replacements.linear import linear_by_constants
from bisect_trt.remedies.replacements.windows import (
    deform_by_grid_sample,
    fold_by_gather,
    pool_by_convolution,
    stft_by_product,
)

pytest_plugins = ["rewriting"]


def window(random, rank):
    """Attributes of a sliding window, and its kernel."""
    attributes = {"strides": random.sizes(rank, 1, 3), "dilations": random.sizes(rank, 1, 3)}
    return attributes | {"pads": random.sizes(2 * rank, 0, 2)}, random.sizes(rank, 2, 4)


def positions(sizes, kernel, strides, dilations, pads):
    reach = np.subtract(kernel, 1) * dilations + 1
    return ((np.reshape(pads, (2, -1)).sum(0) + sizes - reach) // strides + 1).tolist()


def col2im(random, sizes, batch=2):
    attributes, kernel = window(random, len(sizes))
    x = random.floats(batch, 3 * np.prod(kernel), np.prod(positions(sizes, kernel, **attributes)))
    return single("Col2Im", {"x": x}, {"image": sizes, "block": kernel}, **attributes)


@seeds(10)
def test_col2im_with_inf_and_nan(equal, random):
    model, feeds = col2im(random, random.sizes(random.pick(2, 2, 3), 5, 7))
    new = equal(linear_by_constants, model, feeds, {"x": spoiled(random, feeds["x"])}, atol=1e-5)
    assert not {"Col2Im", "MatMul"} & operators(new)


@seeds(10)
def test_col2im_of_any_size(equal, random):
    rank = random.pick(1, 2, 2, 3)
    (attributes, kernel), free = window(random, rank), ", ".join("ABC"[:rank])
    attributes |= {} if rank == 2 else {"dilations": [1] * rank}
    text = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    model = parse(
        f"g (float[N, {2 * np.prod(kernel)}, L] x, float[{free}] like) => (float[N, 2, {free}] y)"
        f"{{ image = Shape(like)  y = Col2Im<{text}>(x, image, block) }}",
        opset=18,
        block=kernel,
    )
    samples = []
    for batch in (1, 3):
        sizes = random.sizes(rank, 5, 10)
        x = random.floats(batch, 2 * np.prod(kernel), np.prod(positions(sizes, kernel, **attributes)))
        samples.append({"x": spoiled(random, x), "like": random.floats(*sizes)})
    assert "Col2Im" not in operators(equal(fold_by_gather, model, *samples, atol=1e-5))


@seeds(4)
def test_a_large_core_is_read_with_combs(equal, random, monkeypatch):
    monkeypatch.setattr(probing, "MOST_CONSTANTS", 2**16)
    model, feeds = col2im(random, [40, 50])
    equal(linear_by_constants, model, feeds, {"x": spoiled(random, feeds["x"])}, atol=1e-5)


def test_too_many_constants_are_refused(rewritten, monkeypatch):
    monkeypatch.setattr(probing, "MOST_CONSTANTS", 2**10)
    assert rewritten(linear_by_constants, *single("DFT", {"x": normal(1, 64, 1)}, opset=17)) is None


@seeds(12)
def test_dft(equal, random):
    parts, shape = random.pick(1, 2), random.sizes(random.pick(2, 3), 4, 10)
    attributes = random.pick({}, {"onesided": 1} if parts == 1 else {"inverse": 1})
    weights = {"length": np.int64(random.integers(3, 12)), "axis": np.int64(random.integers(1, len(shape)))}
    case = single("DFT", {"x": random.floats(*shape, parts)}, weights, opset=20, **attributes)
    assert "DFT" not in operators(equal(linear_by_constants, *case, atol=1e-4))


@seeds(6)
def test_affine_grid(equal, random):
    rank, batch = random.pick(2, 3), random.pick(1, 2, 3)
    size, theta = np.int64([batch, 3, *random.sizes(rank, 2)]), random.floats(batch, rank, rank + 1)
    case = single("AffineGrid", {"theta": theta}, {"size": size}, opset=20, align_corners=random.pick(0, 1))
    equal(linear_by_constants, *case, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("CenterCropPad<axes = [1, 2]>(x, sizes)", np.float32),
        ("CenterCropPad<axes = [1, 2]>(x, sizes)", np.int32),
        ("CumSum(x, one)", np.float32),
        ("Trilu(x)", np.float32),
        ("Pad(x, pads, low)", np.float32),
        ('Pad<mode = "wrap">(x, pads)', np.float16),
    ],
)
def test_operators_that_it_was_not_written_for(equal, random, call, dtype):
    x = (random.floats(2, 6, 5) * 9).astype(dtype)
    x = spoiled(random, x) if x.dtype.kind == "f" else x
    kind = x.dtype.name.replace("float32", "float")
    weights = {"sizes": [3, 8], "one": np.int64(1), "pads": [0, 1, 2, 0, 2, 0], "low": np.float32(-np.inf)}
    model = parse(f"g ({kind}[2, 6, 5] x) => ({kind}[?, ?, ?] y) {{ y = {call} }}", 19, **weights)
    equal(linear_by_constants, model, {"x": x}, atol=1e-5, builds=False)


@pytest.mark.parametrize(
    "call",
    ["Neg(x)", "Relu(x)", "Softmax(x)", "MaxPool<kernel_shape = [2]>(x)", "ReduceL1(x)", "Max(x, far)", "Log(x)"],
)
def test_what_is_not_linear_everywhere_is_left(rewritten, call):
    model = parse(f"g (float[2, 3, 4] x) => (float[?, ?, ?] y) {{ y = {call} }}", far=np.float32([-1e6] * 4))
    assert rewritten(linear_by_constants, model, {"x": normal(2, 3, 4)}) is None


def test_only_a_batch_may_vary(equal, rewritten):
    text = "g (float[%s] x) => (float[?, ?, ?] y) { y = %s }"
    samples = {"x": normal(2, 6, 1)}, {"x": normal(5, 6, 1)}
    equal(linear_by_constants, parse(text % ("N, 6, 1", "DFT(x)")), *samples, atol=1e-4)
    longer = {"x": normal(2, 7, 1)}
    assert rewritten(linear_by_constants, parse(text % ("2, T, 1", "DFT(x)")), samples[0], longer) is None
    clamped = parse(text % ("N, 6, 1", "Slice(x, starts, ends)"), starts=[0, 1], ends=[100, 4])
    assert rewritten(linear_by_constants, clamped, *samples) is None


def test_a_node_in_a_loop(equal):
    model = parse(
        """g (float[N, 1, 10, 1] x, int64 count) => (float[?, 1, 10, 2] y) {
            y = Loop(count, yes) <body = b (int64 i, bool c) => (bool go, float[1, 10, 2] spectrum) {
                row = Gather(x, i)  spectrum = DFT(row)  go = Identity(c)
            }>
        }""",
        yes=np.array(True),
    )
    samples = [{"x": normal(count, 1, 10, 1), "count": np.array(count)} for count in (3, 5)]
    assert {"Loop", "DFT"} & operators(equal(linear_by_constants, model, *samples, atol=1e-4, builds=False)) == {"Loop"}


def loosened(model):
    """With no size of its inputs declared."""
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        dim.Clear()
    return model


@seeds(24)
def test_pools_at_any_size(equal, random):
    rank, op_type = random.pick(1, 2, 3), random.pick("AveragePool", "LpPool")
    attributes, kernel = window(random, rank)
    attributes |= {"p": random.pick(1, 2, 3)} if op_type == "LpPool" else {"count_include_pad": random.pick(0, 1)}
    first, second = ({"x": random.floats(*random.sizes(2, 1, 4), *random.sizes(rank, 6, 10))} for _ in range(2))
    model, _ = single(op_type, first, opset=19, kernel_shape=kernel, ceil_mode=random.pick(0, 1), **attributes)
    second["x"] = spoiled(random, second["x"])
    assert op_type not in operators(equal(pool_by_convolution, loosened(model), first, second, atol=1e-5))


@seeds(10)
def test_stft_of_any_length(equal, random):
    size, windowed = random.pick(8, 10, 16), random.pick(True, False)
    weights = {"step": np.int64(random.pick(1, 3, 8)), "length": np.int64(size)}
    weights |= {"window": np.hanning(size).astype(np.float32)} if windowed else {}
    first, second = ({"x": random.floats(batch, random.integers(16, 50), 1)} for batch in (1, 3))
    slots = ["x", "step", "window" * windowed, "length"]
    model, _ = single("STFT", first, weights, slots, onesided=random.pick(0, 1))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dim.Clear()
    assert "STFT" not in operators(equal(stft_by_product, model, first, second, atol=1e-4))


def test_stft_of_a_complex_signal(rewritten):
    x = normal(1, 12, 2)
    model, feeds = single("STFT", {"x": x}, {"step": np.int64(4), "window": np.ones(8, np.float32)}, onesided=0)
    wanted = np.fft.fft((x @ [1, 1j])[:, [range(8), range(4, 12)]])
    np.testing.assert_allclose(results(rewritten(stft_by_product, model, feeds), feeds)[0] @ [1, 1j], wanted, atol=1e-5)


@seeds(10)
def test_deform_conv(equal, random):
    (attributes, kernel), sizes = window(random, 2), random.sizes(2, 5, 8)
    area, group, shifts = positions(sizes, kernel, **attributes), random.pick(1, 2), random.pick(1, 2, 4)
    taps = shifts * np.prod(kernel)
    feeds = {"x": random.floats(2, 4, *sizes), "offsets": 2 * random.floats(2, 2 * taps, *area)}
    weights = {"w": random.floats(2, 4 // group, *kernel), **random.pick({}, {"b": random.floats(2)})}
    feeds |= random.pick({}, {"mask": random.floats(2, taps, *area)})
    slots = [name if name in feeds | weights else "" for name in ("x", "w", "offsets", "b", "mask")]
    case = single("DeformConv", feeds, weights, slots, opset=19, group=group, offset_group=shifts, **attributes)
    assert "DeformConv" not in operators(equal(deform_by_grid_sample, *case, atol=1e-4))
