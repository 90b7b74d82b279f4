"""Each mistake is made for real: a small program with the bug runs on ONNX Runtime, and its outputs are diagnosed."""

import numpy as np
import onnx
import onnxruntime
import pytest
from data_files import load_outputs

from bisect_trt.model.spec import TensorSpec
from bisect_trt.studies.outside.mistakes import explain_observed
from bisect_trt.studies.outside.reruns import MOST_RUNS


def uniform(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def matches(name, wanted, got):
    if wanted.shape != got.shape or wanted.dtype.kind != "f":
        return np.array_equal(wanted, got)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(got, wanted, rtol=0, atol=1e-4 * scale + 1e-30, equal_nan=True)


class Model:
    def __init__(self, text, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> model {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.runs = 0

    def __call__(self, **feeds):
        values = self.session.run(None, {name: np.ascontiguousarray(array) for name, array in feeds.items()})
        return {output.name: value for output, value in zip(self.session.get_outputs(), values, strict=True)}

    def rerun(self, feeds):
        self.runs += 1
        try:
            outputs = self(**feeds)
        except Exception:
            return None
        return {
            name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in outputs.items()
        }

    def explain(self, inputs, observed):
        """By way of the loader, as on the command line."""
        specs = [TensorSpec(name, array.dtype, array.shape) for name, array in self(**inputs).items()]
        loaded = load_outputs(observed, specs, lenient=True).arrays
        return explain_observed(inputs, self.rerun(inputs), loaded, self.rerun, matches)


def assert_only(diagnoses, kind, words):
    assert [diagnosis.kind for diagnosis in diagnoses] == [kind], diagnoses
    assert words in diagnoses[0].evidence
    assert diagnoses[0].fix


def memcpy(source, like):
    return np.frombuffer(source.tobytes()[: like.nbytes].ljust(like.nbytes, b"\0"), like.dtype).reshape(like.shape)


VISION = Model(
    """(float[1,3,8,10] x) => (float[1,5,8,10] map, float[1,12] logits, float[1,12] boxes) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        map = LeakyRelu<alpha=0.3>(c)
        f = Flatten(map)
        logits = MatMul(f, u)
        boxes = MatMul(f, v)
    }""",
    w=uniform(1, 5, 3, 3, 3) - 0.5,
    b=uniform(2, 5) - 0.5,
    u=uniform(3, 400, 12) - 0.5,
    v=uniform(4, 400, 12) - 0.5,
)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 8, 10), np.uint8)
X = PIXELS / np.float32(255)
RIGHT = VISION(x=X)
MEAN, DEVIATION = (np.float32(row).reshape(3, 1, 1) for row in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def normalised(image):
    return (image - MEAN) / DEVIATION


def test_right_outputs_need_no_diagnosis_and_no_rerun():
    VISION.runs = 0
    assert explain_observed({"x": X}, RIGHT, {"map": RIGHT["map"] * np.float32(1 + 1e-6)}, VISION.rerun, matches) == []
    assert VISION.runs == 0


@pytest.mark.parametrize(
    ("meant", "sent", "kind", "words"),
    [
        (X, memcpy(X.transpose(0, 2, 3, 1), X), "input_layout", "NHWC"),
        (X, X.reshape(1, 8, 10, 3).transpose(0, 3, 1, 2), "input_layout", "needless conversion from NHWC"),
        (X, np.asfortranarray(X).ravel("K").reshape(X.shape), "input_layout", "Fortran"),
        (X, memcpy(X.astype(np.float64), X), "input_dtype", "float64 bytes"),
        (X, memcpy(X.astype(np.float16), X), "input_dtype", "float16 bytes"),
        (X, X[:, ::-1], "channel_order", "BGR"),
        (normalised(X), normalised(X[:, ::-1]), "channel_order", "before the ImageNet"),
        (X, PIXELS.astype(np.float32), "input_scale", "0..255 for 0..1"),
        (PIXELS.astype(np.float32), X, "input_scale", "0..1 for 0..255"),
        (X, X * 2 - 1, "input_scale", "-1..1 for 0..1"),
        (X * 2 - 1, X, "input_scale", "0..1 for -1..1"),
        (normalised(X), X, "input_scale", "not normalised"),
        (normalised(X), normalised(X * 255), "input_scale", "as 0..255, not 0..1"),
        (X, normalised(X), "input_scale", "needless ImageNet"),
        (X, X - np.float32(0.5), "shifted", "constant -0.5 "),
        (X * 255 - 114, X * 255, "shifted", "constant +114 "),
        (X, np.roll(X, 1, 3), "shifted", "one pixel right"),
        (X, np.pad(X[:, :, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)]), "shifted", "one pixel up, padded"),
        (X, np.pad(X[..., :-1, :-1], [(0, 0), (0, 0), (1, 0), (1, 0)], "edge"), "shifted", "down and right"),
        (X, np.zeros_like(X), "unwritten_output", "never reached the engine"),
        (X, uniform(9, *X.shape), "unexplained", "None of the usual"),
        (X, X[:, ::-1] * 200 + 3, "unexplained", "relative error"),
    ],
)
def test_mistakes_before_the_engine(meant, sent, kind, words):
    diagnoses = VISION.explain({"x": meant}, VISION(x=sent))
    assert_only(diagnoses, kind, words)
    assert "equally" not in diagnoses[0].evidence


MAP = RIGHT["map"]


@pytest.mark.parametrize(
    ("spoilt", "kind", "words"),
    [
        ({name: np.zeros_like(array) for name, array in RIGHT.items()}, "unwritten_output", "all zeros"),
        ({"boxes": np.zeros((1, 12), np.float32)}, "unwritten_output", "if 'boxes' was never"),
        ({"map": (MAP - MAP.mean()) * 0}, "unwritten_output", "all zeros"),
        ({"map": np.frombuffer(b"\xcd" * MAP.nbytes, np.float32)}, "unwritten_output", "0xCD"),
        ({"map": memcpy(MAP.ravel()[:100], MAP)}, "unwritten_output", "first 100 of the 400"),
        ({"boxes": memcpy(X, RIGHT["boxes"])}, "unwritten_output", "holds the input 'x'"),
        ({"logits": RIGHT["boxes"], "boxes": RIGHT["logits"]}, "output_order", "'boxes' holds the values of 'logits'"),
        ({"logits": MAP, "map": RIGHT["logits"]}, "output_order", "'logits' holds the values of 'map'"),
        ({"map": MAP.transpose(0, 2, 3, 1)}, "output_layout", "NHWC"),
        ({"map": MAP.transpose(0, 2, 3, 1).ravel()}, "output_layout", "NHWC"),
        ({"map": MAP.reshape(1, 8, 10, 5).transpose(0, 3, 1, 2)}, "output_layout", "as if it were in NHWC"),
        ({"map": MAP.reshape(1, 8, 10, 5)}, "output_layout", "shape 1x8x10x5"),
        ({"map": memcpy(MAP, MAP.astype(np.float16))}, "output_layout", "float32 bytes of 'map' were read as float16"),
        ({"map": MAP.view(np.int32)}, "output_layout", "read as int32"),
        ({"map": MAP + 1}, "shifted", "constant +1."),
        ({"map": np.roll(MAP, -1, 2)}, "shifted", "one pixel up"),
        ({"logits": np.roll(RIGHT["logits"], 1)}, "shifted", "one place forward"),
        ({"map": MAP * 1.1}, "unexplained", "1.0e-01"),
        ({"map": MAP * np.nan}, "unexplained", "NaN"),
        ({"map": MAP[..., :3]}, "unexplained", "has shape 1x5x8x3"),
    ],
)
def test_mistakes_after_the_engine(spoilt, kind, words):
    assert_only(VISION.explain({"x": X}, RIGHT | spoilt), kind, words)


def test_swapped_raw_files_of_different_sizes(tmp_path):
    MAP.tofile(tmp_path / "logits.bin")
    RIGHT["logits"].tofile(tmp_path / "map.bin")
    assert_only(VISION.explain({"x": X}, tmp_path), "output_order", "'map' holds the values of 'logits'")


def test_two_mistakes_at_once():
    observed = VISION(x=X[:, ::-1]) | {"boxes": np.zeros((1, 12), np.float32)}
    assert [item.kind for item in VISION.explain({"x": X}, observed)] == ["channel_order", "unwritten_output"]


def test_a_right_output_rules_out_a_wrong_input():
    observed = RIGHT | {"logits": VISION(x=X[:, ::-1])["logits"]}
    assert_only(VISION.explain({"x": X}, observed), "unexplained", "'logits'")


def test_channels_first_data_in_a_channels_last_half_model():
    model = Model(
        """(float16[1,8,10,3] x) => (float16[1,12] y) {
            wide = Cast<to=1>(x)  f = Flatten(wide)  p = MatMul(f, w)  y = Cast<to=10>(p)
        }""",
        w=uniform(1, 240, 12) - 0.5,
    )
    x = np.ascontiguousarray(X.transpose(0, 2, 3, 1), np.float16)
    assert_only(model.explain({"x": x}, model(x=memcpy(X.astype(np.float16), x))), "input_layout", "NCHW")
    assert_only(model.explain({"x": x}, model(x=x[..., ::-1])), "channel_order", "BGR")
    as_float = memcpy(model(x=x)["y"], np.empty((1, 12), np.float32))
    assert_only(model.explain({"x": x}, {"y": as_float}), "output_layout", "float16 bytes of 'y' were read as float32")


def text_model(integer):
    return Model(
        f"""({integer}[1,8] ids, {integer}[1,8] types, {integer}[1,8] places) => (float[1,8,6] y, int64[1,8] best) {{
            a = Gather(p, ids)  b = Gather(q, types)  c = Gather(r, places)  y = Sum(a, b, c)
            best = ArgMax<axis=2, keepdims=0>(y)
        }}""",
        **{name: uniform(seed, 20, 6) for seed, name in enumerate("pqr")},
    )


def text_inputs(integer):
    rows = {"ids": [5, 9, 3, 17, 2, 11, 7, 4], "types": [0, 0, 0, 1, 1, 1, 1, 1], "places": range(8)}
    return {name: np.array([row], integer) for name, row in rows.items()}


@pytest.mark.parametrize(
    ("order", "words"),
    [(("types", "ids", "places"), "'ids' and 'types' are swapped"), (("types", "places", "ids"), "in that order")],
)
def test_inputs_in_the_wrong_order(order, words):
    model, inputs = text_model("int64"), text_inputs("int64")
    observed = model(**{name: inputs[source] for name, source in zip(inputs, order, strict=True)})
    assert_only(model.explain(inputs, observed), "input_order", words)


@pytest.mark.parametrize("names", [["ids"], ["ids", "types", "places"]])
def test_int64_bytes_in_int32_inputs(names):
    model, inputs = text_model("int32"), text_inputs("int32")
    sent = inputs | {name: memcpy(inputs[name].astype(np.int64), inputs[name]) for name in names}
    assert_only(model.explain(inputs, model(**sent)), "input_dtype", f"'{names[-1]}' arrived as int64 bytes")


def test_int32_bytes_in_an_int64_input():
    model, inputs = text_model("int64"), text_inputs("int64")
    inputs["types"] = np.array([[1, 0, 1, 0, 1, 0, 1, 0]])
    sent = inputs | {"types": memcpy(inputs["types"].astype(np.int32), inputs["types"])}
    assert_only(model.explain(inputs, model(**sent)), "input_dtype", "'types' arrived as int32 bytes")


def test_an_int64_output_read_as_int32():
    model, inputs = text_model("int64"), text_inputs("int64")
    inputs["ids"] = np.array([[1, 9, 3, 17, 2, 11, 7, 4]])
    best = model(**inputs)["best"]
    assert_only(model.explain(inputs, {"best": best.view(np.int32)}), "output_layout", "read as int32")


def test_mistakes_that_fit_equally_are_all_named():
    model = Model("(float[1,3,8,10] x) => (float[1,3,8,10] y) { y = Sin(x) }")
    diagnoses = model.explain({"x": X}, model(x=memcpy(X.transpose(0, 2, 3, 1), X)))
    assert {item.kind for item in diagnoses} == {"input_layout", "output_layout"}
    assert all("not the only mistake" in item.evidence for item in diagnoses)


def test_a_saturated_model_is_not_diagnosed():
    model = Model("(float[1,3,8,10] x) => (float[1,3,8,10] y) { y = Min(x, one) }", one=np.array(1, np.float32))
    x = X / 2 + 0.25
    assert_only(model.explain({"x": x}, model(x=x * 255)), "unexplained", "255 times too large")


def test_zeros_that_a_wrong_input_also_gives_are_not_just_called_unwritten():
    model = Model("(float[1,3,8,10] x) => (float[1,3,8,10] y) { y = ThresholdedRelu<alpha=100.0>(x) }")
    diagnoses = model.explain({"x": X * 255}, model(x=X))
    assert diagnoses[0].kind == "unwritten_output"
    assert "input_scale" in [item.kind for item in diagnoses]


def test_a_one_hot_softmax_is_called_weak_evidence():
    model = Model(
        "(float[1,3,8,10] x) => (float[1,10] y) { f = Flatten(x)  p = MatMul(f, w)  y = Softmax(p) }",
        w=uniform(1, 240, 10) * 4 - 2,
    )
    x = X / 4
    diagnoses = model.explain({"x": x}, model(x=x * 100))
    assert "input_scale" in [item.kind for item in diagnoses]
    assert all("weak evidence" in item.evidence for item in diagnoses)


def test_one_number_must_match_to_many_digits():
    model = Model(
        "(float[1,3,8,10] x) => (float[1,1] y) { f = Flatten(x)  y = MatMul(f, w) }", w=uniform(1, 240, 1) - 0.5
    )
    swapped = model(x=X[:, ::-1])["y"]
    assert_only(model.explain({"x": X}, {"y": swapped}), "channel_order", "BGR")
    assert_only(model.explain({"x": X}, {"y": swapped * np.float32(1 + 9e-5)}), "unexplained", "too little")


def test_one_class_index_is_no_evidence():
    model = Model(
        "(float[1,3,8,10] x) => (int64[1] y) { f = Flatten(x)  p = MatMul(f, w)  y = ArgMax<axis=1, keepdims=0>(p) }",
        w=uniform(1, 240, 4) - 0.5,
    )
    right = int(model(x=X)["y"][0])
    for label in set(range(4)) - {right}:
        assert_only(model.explain({"x": X}, {"y": np.array([label])}), "unexplained", "1 of its 1 value")


def test_noise_just_past_the_tolerance_is_not_pinned_on_a_harmless_change():
    model = Model(
        "(float[1,3,8,10] x) => (float[1,12] y) { f = Flatten(x)  p = MatMul(f, w)  y = Add(p, b) }",
        w=(uniform(1, 240, 12) - 0.5) * np.float32(1e-5),
        b=uniform(2, 12),
    )
    right, swapped = model(x=X)["y"], model(x=X[:, ::-1])["y"]
    observed = swapped + np.sign(swapped - right) * np.float32(8e-5)
    assert matches("y", swapped, observed)
    assert_only(model.explain({"x": X}, {"y": observed}), "unexplained", "None of")


def test_reruns_are_bounded_however_many_inputs():
    inputs = {f"x{index}": uniform(index, 1, 3, 8, 8) for index in range(30)}
    declared = ", ".join(f"float[1,3,8,8] {name}" for name in inputs)
    model = Model(f"({declared}) => (float[1,3,8,8] y) {{ y = Sum({', '.join(inputs)}) }}")
    assert_only(model.explain(inputs, {"y": uniform(99, 1, 3, 8, 8)}), "unexplained", "too many inputs")
    assert model.runs <= MOST_RUNS + 1


def test_strings_scalars_and_a_reference_that_cannot_rerun():
    inputs = {"word": np.array("a", object), "gain": np.array(2, np.float32), "none": np.zeros((0, 3), np.float32)}
    expected = {"text": np.array(["a"], object), "value": np.array(1.5, np.float32), "empty": np.zeros(0, np.int64)}
    observed = {"text": np.array(["b"], object), "value": np.array(2.5, np.float32), "empty": np.ones(2, np.int64)}
    diagnoses = explain_observed(inputs, expected, observed, lambda feeds: None, matches)
    assert_only(diagnoses, "unexplained", "'value', 'empty' are wrong too")
