"""Every form of data besides npz, written by its real writer where that runs without a GPU."""

import base64
import inspect
import io
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from data_files import load_outputs
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.json import save_json

from bisect_trt.core.errors import InputError
from bisect_trt.data import limits, load_inputs
from bisect_trt.model.spec import TensorSpec


def spec(name, dtype, shape):
    return TensorSpec(name, np.dtype(dtype), shape)


IMAGE = np.random.default_rng(0).random((1, 3, 4, 5), np.float32)
IDS = np.array([[3, 1, 2]], np.int64)
CLEAN = {"image": IMAGE, "ids": IDS}
SPECS = [spec(name, array.dtype, array.shape) for name, array in CLEAN.items()]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in CLEAN.items():
        np.save(f"{name}.npy", array)
        array.tofile(f"{name}.bin")


def contents(arrays):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()]


def save_tensor(path, array, name=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


def export_as_trtexec(*outputs):
    """The layout of exportJSONOutput in TensorRT's samples/common/sampleReporting.cpp."""
    items = [
        f'{{ "name" : "{name}"\n  , "dimensions" : "{sizes}"\n  , "values" : [ {", ".join(values)} ]\n  }}\n'
        for name, sizes, values in outputs
    ]
    Path("out.json").write_text(f"[\n  {', '.join(items)}]\n")


@pytest.mark.parametrize(
    "sources",
    [
        ["ids.npy", Path("image.npy")],
        ["ids.bin", "image.bin"],
        ["image=image.npy", "ids=ids.bin"],
        ["image=image.npy,ids=ids.bin"],
        ["'image':image.bin,ids:ids.bin"],
        [{"ids": IDS.tolist()}, "image.bin"],
    ],
)
def test_one_file_for_each_input(sources):
    (sample,) = load_inputs(sources, SPECS)
    assert contents(sample.arrays) == contents(CLEAN)


def test_names_and_paths_may_hold_separators():
    IDS.tofile("lr=0.1,a:b.bin")
    for source in ("lr=0.1,a:b.bin", "x:0=lr=0.1,a:b.bin", "'x:0':ids.bin", "x:0:ids.bin", "x=ids.bin"):
        (sample,) = load_inputs([source], [spec("x:0", np.int64, (1, 3))])
        assert contents(sample.arrays) == contents({"x:0": IDS})


def test_an_unnamed_file_goes_to_the_only_input_that_fits():
    np.save("a.npy", IDS)
    (sample,) = load_inputs(["a.npy", "image.npy"], SPECS)
    assert contents(sample.arrays) == contents(CLEAN)
    with pytest.raises(InputError, match=r"ambiguous.*NAME=FILE"):
        load_inputs(["a.npy"], [*SPECS, spec("mask", np.int64, (1, 3))])


def test_raw_bytes_get_dynamic_sizes_from_their_length_or_a_hint():
    (sample,) = load_inputs(["image.bin"], [spec("x", np.float32, (1, 3, "height", 5))])
    assert contents(sample.arrays) == contents({"x": IMAGE})
    open_ended = [spec("x", np.float32, (1, 3, "height", "width"))]
    with pytest.raises(InputError, match=r"ambiguous.*--opt-shapes"):
        load_inputs(["image.bin"], open_ended)
    assert contents(load_inputs(["image.bin"], open_ended, {"x": IMAGE.shape})[0].arrays) == contents({"x": IMAGE})


def test_raw_bytes_of_another_width():
    IDS.astype(np.int32).tofile("ids.bin")
    (sample,) = load_inputs(["ids.bin", "image.bin"], SPECS)
    assert contents(sample.arrays) == contents(CLEAN)
    assert "from int32 to int64" in sample.notices[-1]

    IMAGE.astype(np.float64).tofile("image.bin")
    with pytest.raises(InputError, match=r"480 raw bytes.*takes 240.*8 bytes a value"):
        load_inputs(["ids.bin", "image.bin"], SPECS)
    observed = load_outputs("image.bin", SPECS, lenient=True).arrays["image"]
    assert (observed.dtype, observed.tobytes()) == (np.uint8, IMAGE.astype(np.float64).tobytes())


def test_raw_four_bit_values_are_packed():
    Path("x.bin").write_bytes(b"\xf1\x07")
    (sample,) = load_inputs(["x.bin"], [spec("x", ml_dtypes.int4, (3,))])
    assert sample.arrays["x"].tolist() == [1, -1, 7]


def test_a_folder_of_trtexec_raw_dumps():
    Path("dump").mkdir()
    IMAGE.tofile("dump/_net_x_0.input.1.3.4.5.fp32.raw")
    IDS.astype(np.int32).tofile("dump/ids.output.1.3.int32.raw")
    (sample,) = load_inputs(["dump"], [spec("/net/x:0", np.float32, (None,) * 4)])
    assert contents(sample.arrays) == contents({"/net/x:0": IMAGE})
    assert contents(load_outputs("dump", SPECS).arrays) == contents({"ids": IDS})


@pytest.mark.parametrize("sizes", ["1x3x4x5", "(1, 3, 4, 5)"])
def test_trtexec_output(sizes):
    export_as_trtexec(("ids", "1x3", "312"), ("image", sizes, [f"{value:g}" for value in IMAGE.flat]))
    arrays = load_outputs("out.json", SPECS).arrays
    assert contents(arrays)[1] == contents(CLEAN)[1]
    assert arrays["image"].dtype == np.float32
    np.testing.assert_allclose(arrays["image"], IMAGE, rtol=6e-6)


def test_trtexec_output_with_nan_scalars_and_empty_tensors():
    export_as_trtexec(("inf", "5", ["nan", "-nan", "-nan(ind)", "inf", "-inf"]), ("b", "", "1"), ("e", "0x2", []))
    specs = [spec("inf", np.float16, (5,)), spec("b", np.bool_, ()), spec("e", np.int64, (0, 2))]
    arrays = load_outputs("out.json", specs).arrays
    np.testing.assert_array_equal(arrays["inf"], [np.nan, np.nan, np.nan, np.inf, -np.inf])
    assert (arrays["b"].tolist(), arrays["e"].shape) == (True, (0, 2))


def test_polygraphy_inputs_are_samples():
    save_json([CLEAN, {"image": IMAGE, "ids": IDS + 1}], "in.json")
    first, second = load_inputs(["in.json"], SPECS)
    assert contents(first.arrays) == contents(CLEAN)
    assert (second.label, second.arrays["ids"].tolist()) == ("in.json, sample 2", [[4, 2, 3]])


def test_polygraphy_results_need_a_choice_of_runner():
    results = RunResults()
    results.append(("trt-runner-N0-12:00:00", [IterationResult({"ids": IDS + step}) for step in (0, 1)]))
    results.save("one.json")
    results.append(("onnxrt-runner-N0", [IterationResult({"ids": IDS * 2})]))
    results.save("two.json")
    assert load_outputs("one.json", SPECS, 1).arrays["ids"].tolist() == [[4, 2, 3]]
    assert load_outputs("onnxrt=two.json", SPECS).arrays["ids"].tolist() == [[6, 2, 4]]
    with pytest.raises(InputError, match=r"ambiguous.*trt=FILE"):
        load_outputs("two.json", SPECS)


@pytest.mark.parametrize("suffix", [".json", ""])
def test_what_a_polygraphy_run_saves(suffix):
    if "save_input_blob_path" not in inspect.signature(Comparator.run).parameters:
        pytest.skip("this version of Polygraphy cannot save folders")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> model (int64[1,3] ids) => (int64[1,3] y) { y = Neg(ids) }'
    )
    Comparator.run(
        [OnnxrtRunner(SessionFromOnnx(model.SerializeToString()))],
        data_loader=[{"ids": IDS}, {"ids": IDS + 1}],
        save_inputs_path=f"in{suffix}",
        save_outputs_path=f"out{suffix}",
        save_input_blob_path="blobs",
    )
    for source in (f"in{suffix}", "blobs"):
        assert [sample.arrays["ids"].tolist() for sample in load_inputs([source], SPECS[1:])] == [
            [[3, 1, 2]],
            [[4, 2, 3]],
        ]
    assert load_outputs(f"out{suffix}", [spec("y", np.int64, (1, 3))], 1).arrays["y"].tolist() == [[-4, -2, -3]]


def test_old_polygraphy_arrays():
    stream = io.BytesIO()
    np.savez(stream, IDS)
    array = {"array": stream.getvalue().decode("latin-1"), "__polygraphy_encoded_ndarray": "x"}
    Path("in.json").write_text(json.dumps([{"ids": array}]))
    assert contents(load_inputs(["in.json"], SPECS[1:])[0].arrays) == contents({"ids": IDS})


def test_polygraphy_json_is_never_unpickled():
    stream = io.BytesIO()
    np.save(stream, np.array([{}]))
    payload = base64.b64encode(stream.getvalue()).decode()
    for value in ({"array": payload, "polygraphy_class": "ndarray"}, {"tensor": payload, "polygraphy_class": "Tensor"}):
        Path("in.json").write_text(json.dumps([{"ids": value}]))
        with pytest.raises(InputError, match="pickled"):
            load_inputs(["in.json"], SPECS[1:])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_json(encoding):
    document = {"image": IMAGE.tolist(), "ids": IDS.tolist(), "meta": {"epoch": None}}
    Path("in.json").write_text(json.dumps(document), encoding=encoding)
    assert contents(load_inputs(["in.json"], SPECS)[0].arrays) == contents(CLEAN)


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data_sets(named):
    for number in range(11):
        save_tensor(f"case/test_data_set_{number}/input_0.pb", IMAGE, "image" if named else None)
        save_tensor(f"case/test_data_set_{number}/input_1.pb", IDS + number, "ids" if named else None)
        save_tensor(f"case/test_data_set_{number}/output_1.pb", IDS - number, "ids" if named else None)
    samples = load_inputs(["case"], SPECS)
    assert [sample.arrays["ids"][0, 0] for sample in samples] == list(range(3, 14))
    assert contents(load_outputs("case", SPECS, 10).arrays) == contents({"ids": IDS - 10})
    for sources in (["case/test_data_set_0"], ["case/test_data_set_0/input_1.pb", "case/test_data_set_0/input_0.pb"]):
        assert contents(load_inputs(sources, SPECS)[0].arrays) == contents(CLEAN)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [1, 3], "data_location": onnx.TensorProto.EXTERNAL}, "another file"),
        ({"dims": [2**40]}, "limit"),
        ({"dims": [1, 3], "raw_data": b"1234"}, "does not hold"),
        ({"dims": [-1]}, "not an ONNX tensor"),
    ],
)
def test_bad_tensor_files(fields, message):
    Path("x.pb").write_bytes(onnx.TensorProto(data_type=onnx.TensorProto.INT64, **fields).SerializeToString())
    with pytest.raises(InputError, match=message):
        load_inputs(["x.pb"], [spec("x", np.int64, None)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npz", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.png", "x" * 24, "an image"),
        ("a.CSV", "x" * 24, "text"),
        ("a.pb", "not a tensor", "not an ONNX tensor"),
        ("a.json", "", "empty"),
        ("a.json", '[{"ids": [1', "truncated"),
        ("a.json", "[1, 2, 3]", "no named arrays"),
        ("a.json", '{"lst": 1, "polygraphy_class": "RunResults"}', "no named arrays"),
        ("a.json", '{"ids": [[1], [2, 3]]}', "unequal length"),
        ("a.json", '{"ids": [[1, null, "3"]]}', "not numbers"),
        ("a.json", '{"ids": 1, "ids": 2}', "more than once"),
        ("a.json", '{"ids": {"array": "!", "polygraphy_class": "ndarray"}}', "damaged"),
        ("a.json", '[{"name": "ids", "dimensions": "1x3", "values": [1]}]', "1 values for the shape 1x3"),
        ("a.json", '[{"name": "ids", "dimensions": "-1x3", "values": [1]}]', "dimensions"),
        pytest.param("a.json", '{"ids": ' + "[" * 40 + "1" + "]" * 40 + "}", "limit is 32", id="many axes"),
        pytest.param("a.json", "[" * 200_000, "nested too deeply", id="deep"),
        pytest.param("a.json", json.dumps([{}] * (limits.SAMPLES + 1)), "limit is 10,000", id="many samples"),
    ],
)
def test_files_that_are_not_data(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_inputs([name], SPECS[1:])


@pytest.mark.parametrize("name", ["huge.bin", "huge.json", "huge.pb"])
def test_huge_files_are_refused_unread(name):
    with Path(name).open("wb") as stream:
        stream.truncate(limits.ARRAY_BYTES + 4)
    with pytest.raises(InputError, match="the limit is"):
        load_inputs([name], [spec("x", np.float32, (None,))])


def test_a_pipe_or_an_empty_folder_is_refused():
    os.mkfifo("pipe")
    Path("folder").mkdir()
    with pytest.raises(InputError, match="not a regular file"):
        load_inputs(["pipe"], SPECS)
    with pytest.raises(InputError, match="no input data"):
        load_inputs(["folder"], SPECS)


def save(name, value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("wb") as stream:
        np.savez(stream, ids=IDS + value) if name.lower().endswith("npz") else np.save(stream, IDS + value)


@pytest.mark.parametrize("source", ["val", "ids=val"])
@pytest.mark.parametrize("first", ["1.npy", "1.npz", "1/ids.npy", "day/1.npy"])
@pytest.mark.parametrize("other", ["3.npz", "3.NPY", "3.NPZ", "night/3.npy", "night/late/3.npz", "3/ids.npy"])
def test_every_sample_in_a_folder_is_read(source, first, other):
    save(f"val/{first}", 10)
    save(f"val/{other}", 20)
    Path("val/again").symlink_to(".")
    assert sorted(sample.arrays["ids"][0, 0] for sample in load_inputs([source], SPECS[1:])) == [13, 23]


@pytest.mark.parametrize("source", ["val", "ids=val"])
def test_each_sample_tells_of_all_that_was_not_used(source):
    save("val/1.npy", 0)
    save("val/2.npy", 1)
    save("val/3.npy.bak", 2)
    save("val/.4.npy", 3)
    Path("val/photos").mkdir()
    for name in ("photos/5.png", "config.json", "model.onnx"):
        Path("val", name).write_text('{"a": 1, "b": 2}')
    for sample in load_inputs([source], SPECS[1:]):
        (notice,) = sample.notices
        assert all(name in notice for name in ("3.npy.bak", ".4.npy", "photos", "config.json")), notice
        assert "model.onnx" not in notice


def test_a_key_that_only_another_sample_has_is_named():
    first, _ = load_inputs([{"ids": IDS}, {"ids": IDS, "mask": IDS}], SPECS[1:])
    assert first.notices == ["Ignored 'mask' in other samples: the model has no such input."]
