"""Integer products that are computed in floats give the very same integers."""

import numpy as np
import pytest
from rewriting import seeds, single

from bisect_trt.remedies.quantization.quantize_in_float import quantize_in_float

pytest_plugins = ["rewriting"]


def operands(random, product):
    """Bytes that are far from their zero points, so that long sums pass 2**24."""
    terms = random.pick(1, 5, 700, 3000)
    shapes = [(1, terms, 4, 3), (2, terms, 2, 2)] if product == "Conv" else [(2, 3, terms), (terms, 2)]
    x, w = (random.integers(random.pick(0, 200), 256, shape, np.uint8) for shape in shapes)
    attributes = {"pads": random.sizes(4, 0, 2), "strides": random.sizes(2, 1, 3)} if product == "Conv" else {}
    return x, w, terms, attributes | {"opset": random.pick(10, 13, 21)}


@seeds(10)
@pytest.mark.parametrize("product", ["Conv", "MatMul"])
def test_integer_products(equal, random, product):
    x, w, _, attributes = operands(random, product)
    zeros = {"x_zero": np.uint8(3), "w_zero": random.integers(0, 9, 2 if product == "MatMul" else (), np.uint8)}
    feeds, weights = random.pick(({"x": x}, {"w": w}), ({"x": x, "w": w}, {}))
    equal(quantize_in_float, *single(f"{product}Integer", feeds, weights | random.pick({}, zeros), **attributes))


@seeds(10)
@pytest.mark.parametrize("product", ["Conv", "MatMul"])
def test_requantized_products(equal, random, product):
    x, w, terms, attributes = operands(random, product)
    channels = random.pick((), (2,))
    weights = {
        "x_scale": np.float32(random.pick(0.5, 0.013)),
        "x_zero": np.uint8(100),
        "w": w,
        "w_scale": np.float32(random.choice([0.25, 0.07], channels)),
        "w_zero": np.full(channels, 128, np.uint8),
        "scale": np.float32(4 * terms),
        "zero": np.uint8(60),
    }
    weights |= {"bias": random.integers(-999, 999, 2, np.int32)} if product == "Conv" else {}
    equal(quantize_in_float, *single(f"QLinear{product}", {"x": x}, weights, **attributes))
