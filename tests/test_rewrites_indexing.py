"""Operators that index, work on bits or multiply many elements equal their replacements."""

import numpy as np
import onnx
import pytest
from graphs import parse
from rewriting import operators, results, seeds, single, spoiled

from bisect_trt.remedies.replacements import indexing
from bisect_trt.remedies.replacements.integers import bitwise_by_arithmetic
from bisect_trt.remedies.replacements.products import cumulative_product_as_loop, determinant_by_elimination

pytest_plugins = ["rewriting"]


def needs(op_type):
    return pytest.mark.skipif(not onnx.defs.has(op_type), reason=f"this onnx has no {op_type}")


@seeds(12)
def test_one_hot(equal, random):
    shape, depth = random.sizes(random.pick(1, 2)), random.pick(1, 4, 7)
    arrays = {"indices": random.integers(-depth - 2, depth + 2, shape), "depth": np.array(depth)}
    weights = {name: array for name, array in arrays.items() if random.pick(True, name == "depth")}
    feeds = {name: array for name, array in arrays.items() if name not in weights} | {
        "values": np.float32([-np.inf, 2])
    }
    axis = int(random.integers(-len(shape) - 1, len(shape) + 1))
    case = single("OneHot", feeds, weights, ["indices", "depth", "values"], axis=axis)
    assert "OneHot" not in operators(equal(indexing.one_hot_by_gather, *case))


def test_repeat_interleave(equal, random):
    model = parse(
        """g (float[1, 1, 3] x, float[N] like) => (float[?, ?, ?] y) {
            count = Shape(like)  values = Concat<axis = 0>(one, count)  hot = OneHot(one, three, values)
            repeats = Reshape(hot, flat)  y = Tile(x, repeats)
        }""",
        one=[1],
        three=np.int64(3),
        flat=[-1],
    )
    samples = [{"x": random.floats(1, 1, 3), "like": random.floats(count)} for count in (2, 5)]
    assert not {"OneHot", "Equal"} & operators(equal(indexing.one_hot_by_gather, model, *samples))


@seeds(8)
def test_gather_nd(equal, random):
    shape = random.sizes(random.pick(1, 2, 4), 2)
    sizes = np.array(shape[: random.integers(1, len(shape) + 1)])
    indices = random.integers(-sizes, sizes, [*random.sizes(random.pick(1, 2)), len(sizes)])
    case = single("GatherND", {"x": random.floats(*shape), "indices": indices})
    assert "GatherND" not in operators(equal(indexing.gather_nd_by_gather, *case))


@seeds(6)
def test_a_boolean_index(equal, random):
    depth = random.pick(1, 2, 3)
    model = parse(
        f"g (float[N, 4, 3] x, bool[{', '.join('N43'[:depth])}] mask) => (float[{', '.join('?' * (4 - depth))}] y)"
        "{ found = NonZero(mask)  rows = Transpose(found)  y = GatherND(x, rows) }"
    )
    samples = [
        {"x": random.floats(size, 4, 3), "mask": random.floats(*(size, 4, 3)[:depth]) > limit}
        for size, limit in ((3, 0), (2, 9), (5, -9))
    ]
    assert not {"GatherND", "Transpose"} & operators(equal(indexing.mask_by_gather, model, *samples, builds=False))


@seeds(6)
def test_compress(equal, random):
    feeds, condition = {"x": random.floats(4, 5)}, {"condition": np.append(random.floats(3) > 0, True)}
    fixed, attributes = random.pick(True, False), random.pick({}, {"axis": 0}, {"axis": -1})
    case = single("Compress", *((feeds, condition) if fixed else (feeds | condition, {})), **attributes)
    equal(indexing.compress_by_gather, *case, builds=fixed)


@seeds(8)
def test_max_unpool(equal, random):
    rank = random.pick(1, 2, 3)
    kernel, strides, count = random.sizes(rank, 2, 4), random.sizes(rank, 1, 4), random.sizes(rank, 2, 4)
    x = random.floats(2, 3, *(np.subtract(count, 1) * strides + kernel))
    attributes = {"kernel_shape": kernel, "strides": strides}
    pooled, indices = results(*single("MaxPool", {"x": x}, outputs=2, **attributes))
    weights = random.pick({}, {"shape": np.int64(x.shape)})
    equal(indexing.unpool_by_scatter, *single("MaxUnpool", {"x": pooled, "indices": indices}, weights, **attributes))


@needs("TensorScatter")
@seeds(8)
def test_tensor_scatter(equal, random):
    shape, axis, mode = random.sizes(4, 4), random.pick(1, 2, -1), random.pick("linear", "circular")
    update = random.floats(*shape).take([0, 1], axis)
    feeds = {"cache": spoiled(random, random.floats(*shape)), "update": update}
    feeds |= random.pick({}, {"starts": random.integers(0, 3 if mode == "linear" else 20, shape[0])})
    equal(indexing.cache_update_by_scatter, *single("TensorScatter", feeds, opset=24, axis=axis, mode=mode))


def integers(random, dtype, *shape):
    limits = np.iinfo(dtype)
    array = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    array.flat[:3] = limits.min, limits.max, 0
    return array


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.int8, np.uint8, np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("kind", ["And", "Or", "Xor", "Not"])
def test_bitwise(equal, random, kind, dtype):
    feeds = {"x": integers(random, dtype, 3, 5)} | ({} if kind == "Not" else {"z": integers(random, dtype, 5)[::-1]})
    equal(bitwise_by_arithmetic, *single(f"Bitwise{kind}", feeds), builds=dtype is np.int32)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift(equal, random, direction, dtype):
    width = np.iinfo(dtype).bits
    feeds = {"x": integers(random, dtype, 4, width), "by": np.arange(width, dtype=dtype)}
    equal(bitwise_by_arithmetic, *single("BitShift", feeds, direction=direction), builds=False)


@needs("CumProd")
@seeds(8)
def test_cumulative_product(equal, random):
    x = spoiled(random, random.floats(*random.sizes(random.pick(1, 2, 3), 3)))
    attributes = {"reverse": random.pick(0, 1), "exclusive": random.pick(0, 1)}
    case = single("CumProd", {"x": x}, {"axis": np.int64(random.integers(-x.ndim, x.ndim))}, opset=26, **attributes)
    equal(cumulative_product_as_loop, *case, atol=1e-5)


@seeds(10)
def test_determinant(equal, random):
    size = random.pick(1, 2, 3, 5)
    x = random.floats(*random.sizes(random.pick(0, 1, 2)), size, size)
    x[..., 0, 0] = 0
    singular = x * (np.arange(size) > 0).astype(np.float32)
    equal(determinant_by_elimination, *single("Det", {"x": x}), {"x": singular}, atol=1e-4)
