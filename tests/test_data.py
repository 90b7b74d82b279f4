"""npz files, names, types, shapes and random data."""

import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from data_files import load_outputs

from bisect_trt.core.errors import InputError
from bisect_trt.data import load_inputs, write_npz
from bisect_trt.model.spec import TensorSpec


def spec(name, dtype, shape):
    return TensorSpec(name, np.dtype(dtype), shape)


IMAGE = np.random.default_rng(0).random((1, 3, 4, 5), np.float32)
IDS = np.array([[3, 1, 2]], np.int64)
SPECS = [spec("image", np.float32, ("batch", 3, 4, 5)), spec("ids", np.int64, ("batch", 3))]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_clean(sample):
    assert list(sample.arrays) == ["image", "ids"]
    for got, wanted in zip(sample.arrays.values(), (IMAGE, IDS), strict=True):
        assert (got.dtype, got.shape, got.tobytes("A")) == (wanted.dtype, wanted.shape, wanted.tobytes())


def test_clean_npz_needs_no_notice():
    np.savez("in.npz", ids=IDS, image=IMAGE)
    (sample,) = load_inputs(["in.npz"], SPECS)
    assert_clean(sample)
    assert (sample.label, sample.notices) == ("in.npz", [])


@pytest.mark.parametrize(
    ("arrays", "notice"),
    [
        ({"image": IMAGE.astype(np.float64), "ids": IDS}, "from float64 to float32"),
        ({"image": IMAGE, "ids": IDS.astype(np.uint16)}, "from uint16 to int64"),
        ({"image": IMAGE, "ids": IDS.astype(np.float32)}, "from float32 to int64"),
        ({"image": np.asfortranarray(IMAGE), "ids": IDS}, "Fortran order"),
        ({"image": IMAGE.astype(">f4"), "ids": IDS}, "big-endian"),
        ({"image": IMAGE, "ids": IDS, "meta": np.array({"a": 1})}, "Ignored 'meta'"),
        ({"image:0": IMAGE, "ids": IDS}, "Took 'image:0'"),
        ({"arr_1": IDS, "arr_0": IMAGE}, "by position"),
        ({"arr_0": IDS, "image": IMAGE}, "by position"),
    ],
)
def test_untidy_data_gives_the_clean_arrays_and_one_notice(arrays, notice):
    np.savez("in.npz", **arrays)
    (sample,) = load_inputs(["in.npz"], SPECS)
    assert_clean(sample)
    assert len(sample.notices) == 1
    assert notice in sample.notices[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGE}, "holds 'x', but the model's inputs are 'image', 'ids'"),
        ({"image": IMAGE, "id": IDS}, "missing 'ids'.*also holds 'id'"),
        ({}, "no arrays"),
        ({"arr_0": IMAGE}, "by position is ambiguous"),
        ({"arr_0": np.array({"image": IMAGE})}, "pickled"),
        ({"image": np.array([IMAGE, None], object), "ids": IDS}, "pickled"),
        ({"image": IMAGE.transpose(0, 2, 3, 1), "ids": IDS}, r"looks like NHWC.*transpose\(0, 3, 1, 2\)"),
        ({"image": IMAGE[0], "ids": IDS}, "batch axis"),
        ({"image": IMAGE[0].transpose(1, 2, 0), "ids": IDS}, "NHWC.*batch axis"),
        ({"image": IMAGE[None], "ids": IDS}, "extra leading axis"),
        ({"image": IMAGE[..., :2], "ids": IDS}, "1x3x4x2, but the model has batchx3x4x5"),
        ({"image": IMAGE.astype(str), "ids": IDS}, "holds string values"),
        ({"image": IMAGE + 1j, "ids": IDS}, "holds complex64 values"),
        ({"\x1b[2J": IMAGE}, r"'\\x1b\[2J'"),
    ],
)
def test_wrong_data_is_refused_with_its_cause(arrays, message):
    np.savez("in.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_inputs(["in.npz"], SPECS)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(2**31), np.int32),
        (np.int64(-1), np.uint64),
        (np.uint64(2**63), np.int64),
        (np.int64(2**24 + 1), np.float32),
        (np.int64(2**53 + 1), np.float64),
        (np.float64(1.5), np.int64),
        (np.float64(2.0**63), np.int64),
        (np.float32("nan"), np.int32),
        (np.int8(2), np.bool_),
        (np.int8(8), ml_dtypes.int4),
        (np.float32(1e6), np.float16),
    ],
)
def test_a_conversion_that_changes_values_is_refused(value, dtype):
    with pytest.raises(InputError, match="would change 1 of its values"):
        load_inputs([{"x": value}], [spec("x", dtype, ())])


def test_suffix_is_added_unless_that_is_ambiguous():
    (sample,) = load_inputs([{"x": IDS}], [spec("x:0", np.int64, None)])
    assert list(sample.arrays) == ["x:0"]
    with pytest.raises(InputError, match="ambiguous"):
        load_inputs([{"x": IDS}], [spec("x:0", np.int64, None), spec("x:1", np.int64, None)])


def test_positions_are_in_numeric_order():
    np.savez("in.npz", *np.arange(12))
    (sample,) = load_inputs(["in.npz"], [spec(f"x{index}", np.int64, ()) for index in range(12)])
    assert [int(value) for value in sample.arrays.values()] == list(range(12))


def test_every_truncation_and_flipped_byte_is_refused_or_harmless(tmp_path):
    write_npz("in.npz", {"image": IMAGE, "ids": IDS})
    whole = (tmp_path / "in.npz").read_bytes()
    for length in range(0, len(whole), 13):
        (tmp_path / "cut.npz").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"truncated|empty"):
            load_inputs(["cut.npz"], SPECS)
    for index in range(len(whole)):
        (tmp_path / "bad.npz").write_bytes(whole[:index] + bytes([whole[index] ^ 0x55]) + whole[index + 1 :])
        try:
            samples = load_inputs(["bad.npz"], SPECS)
        except InputError:
            continue
        assert_clean(samples[0])


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "in.npz").write_bytes(pickle.dumps(Trap()))
    np.save("in.npy", np.array(Trap()))
    for name in ("in.npz", "in.npy"):
        with pytest.raises(InputError, match="pickle"):
            load_inputs([name], SPECS[:1])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**40,), "limit is 8.0 GiB"), ((10**200, 10**200), "limit is"), ((2**28,), "truncated"), ((1,) * 40, "40 axes")],
)
def test_the_declared_size_is_checked_before_loading(shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match=message):
        load_inputs(["in.npz"], [spec("x", np.float32, None)])


def test_parts_merge_and_complete_sets_are_samples():
    np.savez("whole.npz", image=IMAGE, ids=IDS)
    np.savez("a.npz", image=IMAGE)
    np.savez("b.npz", ids=IDS)
    samples = load_inputs(["b.npz", "a.npz", "whole.npz"], SPECS)
    assert [sample.label for sample in samples] == ["b.npz + a.npz", "whole.npz"]
    assert_clean(samples[0])
    with pytest.raises(InputError, match="missing 'ids'"):
        load_inputs(["a.npz", "a.npz", "b.npz"], SPECS)


def test_unequal_sizes_of_one_name_get_a_notice():
    (sample,) = load_inputs([{"image": IMAGE, "ids": np.vstack([IDS, IDS])}], SPECS)
    assert "'batch' is both 1 and 2" in sample.notices[0]


def test_written_npz_is_plain_and_reads_back_the_same():
    arrays = {
        "file": np.array(1.5, np.float32),
        "allow_pickle": np.zeros((0, 3), np.float16),
        "a/b:0": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "/x": np.array([0.5, -2], ml_dtypes.float8_e4m3fn),
        "../y": np.array([-8, 7], ml_dtypes.int4),
        "arr_0": np.array([15], ml_dtypes.uint4),
        "e5m2": np.array(2, ml_dtypes.float8_e5m2),
        "名前": np.array([["é", ""]], object),
        "blank": np.array("", object),
        "flag": np.array(True),
    }
    write_npz("data", arrays)
    with np.load("data") as plain:
        assert [plain[name].dtype.kind for name in arrays] == list("ffffiufUUb")
        assert list(plain) == list(arrays)
    (sample,) = load_inputs(["data"], [spec(name, array.dtype, array.shape) for name, array in arrays.items()])
    assert sample.notices == []
    assert repr(sample.arrays) == repr(arrays)


def test_bfloat16_saved_by_numpy_is_recovered():
    values = np.array([1.5, -3], ml_dtypes.bfloat16)
    np.savez("in.npz", x=values)
    (sample,) = load_inputs(["in.npz"], [spec("x", values.dtype, (2,))])
    assert sample.arrays["x"].tolist() == [1.5, -3]


def test_random_data_is_seeded_sized_and_safe():
    specs = [
        spec("image", ml_dtypes.bfloat16, ("batch", 3, "height", None)),
        spec("ids", np.int64, ("batch", "length")),
        spec("attention_mask", np.int32, ("batch", "length")),
        spec("scalar", np.float16, ()),
        spec("word", object, ()),
        spec("empty", np.bool_, (0, 2)),
    ]
    (sample,) = load_inputs([], specs, {"ids": (2, 50)})
    assert [array.shape for array in sample.arrays.values()] == [(2, 3, 32, 32), (2, 50), (2, 50), (), (), (0, 2)]
    assert [array.dtype for array in sample.arrays.values()] == [item.dtype for item in specs]
    assert set(sample.arrays["ids"].flat) == {0, 1}
    assert sample.arrays["attention_mask"].all()
    assert "random" in sample.notices[0]
    assert repr(load_inputs([], specs, {"ids": (2, 50)})) == repr([sample])


def test_a_model_without_inputs_needs_no_data():
    (sample,) = load_inputs([], [])
    assert (sample.arrays, sample.notices) == ({}, [])


@pytest.mark.parametrize(
    ("sources", "declared", "message"),
    [
        ([], TensorSpec("x", None, None), "sequence, map"),
        ([], spec("x", np.float32, None), "--opt-shapes"),
        ([], spec("x", np.float32, (2**20, 2**20)), "limit"),
        (["absent.npz"], SPECS[0], "'absent.npz' does not exist"),
        (["image=absent.npy"], SPECS[0], "'absent.npy' does not exist"),
        ([IMAGE], SPECS[0], "mapping from names"),
    ],
)
def test_impossible_requests_are_refused(sources, declared, message):
    with pytest.raises(InputError, match=message):
        load_inputs(sources, [declared])


OUTPUTS = [spec("y", np.float32, IMAGE.shape), spec("z", np.int64, IDS.shape)]


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("stored", [IMAGE.ravel(), IMAGE[0], IMAGE.astype(np.float64)])
def test_outputs_may_be_a_subset_flat_or_squeezed(stored, lenient):
    sample = load_outputs({"y": stored}, OUTPUTS, lenient=lenient)
    assert repr(sample.arrays) == repr({"y": IMAGE})
    assert "no values for 'z'" in sample.notices[-1]


@pytest.mark.parametrize("arrays", [{"y": IMAGE.transpose(0, 2, 3, 1)}, {"y": IDS, "z": IMAGE}, {"z": IDS / 2}])
def test_only_lenient_loading_lets_a_mistake_through(arrays):
    with pytest.raises(InputError):
        load_outputs(arrays, OUTPUTS)
    assert repr(load_outputs(arrays, OUTPUTS, lenient=True).arrays) == repr(arrays)


def test_outputs_are_never_taken_from_another_sample():
    assert load_outputs([{"z": IDS}, {"z": IDS + 1}], OUTPUTS, 1).arrays["z"].tolist() == [[4, 2, 3]]
    with pytest.raises(InputError, match=r"sample 2 are needed.*holds 1 sample"):
        load_outputs({"z": IDS}, OUTPUTS, 1)
