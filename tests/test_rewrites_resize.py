"""A Resize, in each of its other forms, equals the original at any size and on inf and NaN."""

import numpy as np
import pytest
from graphs import normal, parse
from rewriting import operators, results, seeds, single, spoiled

from bisect_trt.model.save import to_model
from bisect_trt.remedies.replacements.resize import resize_by_coordinates, resize_by_gather, resize_half_pixel

pytest_plugins = ["rewriting"]


@seeds(60)
def test_resize_by_gather(equal, random):
    mode, x = random.pick("nearest", "linear", "cubic"), random.floats(2, 3, *random.sizes(2, 4, 12))
    transforms = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
    attributes = {"mode": mode, "coordinate_transformation_mode": (transform := random.pick(*transforms.split()))}
    if mode == "nearest":
        attributes["nearest_mode"] = random.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        attributes |= {"antialias": random.pick(0, 1), "exclude_outside": int(mode == "cubic") * random.pick(0, 1)}
    weights = {"roi": np.float32([0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9])} if "crop" in transform else {}
    slots = ["x", "roi" * bool(weights)]
    if random.pick(True, False):
        weights["scales"], slots = np.float32([1, 1, *random.uniform(0.5, 2.5, 2)]), [*slots, "scales"]
    else:
        weights["sizes"], slots = np.int64([2, 3, *random.sizes(2, 2, 20)]), [*slots, "", "sizes"]
    case = single("Resize", {"x": x}, weights, slots, opset=19, **attributes)
    assert "Resize" not in operators(equal(resize_by_gather, *case, atol=1e-5))


@seeds(40)
def test_resize_by_coordinates_at_sizes_that_it_has_not_seen(equal, random):
    mode = random.pick("nearest", "linear")
    transform = random.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    rounding = random.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}"'
    operands = random.pick("scales", "none, sizes")
    model = parse(
        f"g (float[N, 2, H, W] x, float[N, 2, P, Q] like) => (float[?, ?, ?, ?] y)"
        f"{{ sizes = Shape(like) y = Resize<{attributes}>(x, , {operands}) }}",
        scales=np.float32([1, 1, random.pick(0.25, 0.5, 1, 1.5), random.pick(0.5, 2, 3, 300)]),
        none=np.zeros(0, np.float32),
    )
    samples = [
        {
            "x": random.floats(batch, 2, *random.sizes(2, 4, 12)),
            "like": random.floats(batch, 2, *random.sizes(2, 1, 20)),
        }
        for batch in (1, 2, 3)
    ]
    assert "Resize" not in operators(equal(resize_by_coordinates, model, *samples, atol=1e-5))


@seeds(6)
def test_upsample_by_gather(equal, random):
    x, scales = random.floats(1, 2, *random.sizes(2, 2)), np.float32([1, 1, *random.uniform(1, 3, 2)])
    op_type, opset = random.pick(("Upsample", 9), ("Resize", 10))
    case = single(op_type, {"x": x}, {"s": scales}, opset=opset, mode=random.pick("nearest", "linear"))
    equal(resize_by_gather, *case, atol=1e-5)


def test_only_an_axis_of_fixed_size_is_gathered(equal, rewritten):
    text = 'g (float[N, 1, %s, 4] x) => (float[?, ?, ?, ?] y) { y = Resize<mode = "linear">(x, , s) }'
    first, scales = {"x": normal(1, 1, 3, 4)}, np.float32([1, 1, 2, 2])
    equal(resize_by_gather, parse(text % 3, s=scales), first, {"x": normal(5, 1, 3, 4)}, atol=1e-6)
    assert rewritten(resize_by_gather, parse(text % "H", s=scales), first) is None


@seeds(20)
def test_resize_half_pixel(equal, random):
    empty, x = np.zeros(0, np.float32), random.floats(1, 2, *random.sizes(2, 2, 12))
    weights = {"roi": empty, "scales": empty, "sizes": np.int64([1, 2, *random.sizes(2, 13, 30)])}
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    equal(resize_half_pixel, *single("Resize", {"x": x}, weights, opset=11, **attributes))


@seeds(24)
def test_a_filter_at_sizes_that_it_has_not_seen(equal, random):
    mode, antialias = random.pick(("linear", 1), ("cubic", 1), ("cubic", 0))
    transform = random.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{transform}", antialias = {antialias}'
    attributes += f", exclude_outside = {random.pick(0, 1)}, cubic_coeff_a = {random.pick(-0.5, -0.75)}"
    model = parse(
        f"g (float[N, 2, H, W] x, float[N, 2, P, Q] like) => (float[?, ?, ?, ?] y)"
        f"{{ sizes = Shape(like) y = Resize<{attributes}>(x, , {random.pick('scales', ', sizes')}) }}",
        opset=18,
        scales=np.float32([1, 1, random.pick(0.25, 0.3, 1, 1.5), random.pick(0.5, 0.7, 2)]),
    )
    samples = [
        {"x": random.floats(size, 2, *random.sizes(2, 4, 30)), "like": random.floats(size, 2, *random.sizes(2, 1, 20))}
        for size in (1, 2, 3)
    ]
    assert "Resize" not in operators(equal(resize_by_coordinates, model, *samples, atol=2e-5))


@seeds(6)
@pytest.mark.parametrize("rewrite", [resize_by_gather, resize_by_coordinates], ids=["constant", "computed"])
def test_inf_and_nan_go_where_they_went(equal, random, rewrite):
    x, scales = spoiled(random, random.floats(1, 1, 16, 16)), np.float32([1, 1, *random.pick((0.3, 0.3), (0.7, 1.7))])
    attributes = {"mode": "linear", "antialias": random.pick(0, 1)}
    equal(rewrite, *single("Resize", {"x": x}, {"s": scales}, ["x", "", "s"], **attributes), atol=1e-5, builds=False)


@seeds(6)
def test_a_crop_past_the_edge_is_filled(equal, random):
    weights = {"roi": np.float32([0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4]), "sizes": np.int64([1, 2, *random.sizes(2, 3, 9)])}
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": random.pick("linear", "nearest")}
    feeds, slots = {"x": random.floats(1, 2, 10, 11)}, ["x", "roi", "", "sizes"]
    equal(resize_by_gather, *single("Resize", feeds, weights, slots, extrapolation_value=10.0, **attributes), atol=1e-5)


def test_a_resize_that_does_nothing_on_the_sample_stays(tensors_of):
    model = parse(
        """g (float[1, 3, H, W] x, float[1, 3, P, Q] like) => (float[1, 3, ?, ?] y) {
            sizes = Shape(like)  y = Resize<mode = "linear", antialias = 1>(x, , , sizes)
        }""",
        opset=18,
    )
    tensors = tensors_of(model, {"x": normal(1, 3, 8, 8), "like": normal(1, 3, 8, 8)})
    assert resize_by_gather.apply(tensors.graph, tensors.graph.nodes, tensors) is None
    new = to_model(resize_by_coordinates.apply(tensors.graph, tensors.graph.nodes, tensors))
    feeds = {"x": normal(1, 3, 16, 5), "like": normal(1, 3, 7, 9)}
    np.testing.assert_allclose(results(new, feeds), results(model, feeds), atol=1e-5)
