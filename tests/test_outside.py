"""--observed, --expected, --engine, --plugins and doctor, end to end."""

import numpy as np
import onnxruntime
import pytest
from faults import files
from graphs import normal, parse

from bisect_trt import InputError
from bisect_trt.studies.doctor import conflicts
from bisect_trt.studies.outside.check import why_unloadable

MODEL, INPUTS = files("resize_antialias")
IMAGE = np.load(INPUTS)["image"]


def outputs_for(image):
    return {"sigmoid_9:0": onnxruntime.InferenceSession(MODEL).run(None, {"image": np.ascontiguousarray(image)})[0]}


@pytest.mark.parametrize(
    ("observed", "kinds"),
    [
        (lambda: outputs_for(IMAGE), []),
        (lambda: {"sigmoid_9:0": np.zeros((1, 8, 32, 32), np.float32)}, ["unwritten_output"]),
        (lambda: outputs_for(IMAGE[:, ::-1]), ["channel_order"]),
        (lambda: outputs_for(IMAGE.transpose(0, 2, 3, 1).reshape(IMAGE.shape)), ["input_layout"]),
        (lambda: outputs_for(IMAGE * 255), ["input_scale"]),
        (lambda: outputs_for(normal(*IMAGE.shape, seed=5)), ["unexplained"]),
    ],
)
def test_the_users_program_is_diagnosed(run, observed, kinds):
    report = run(MODEL, INPUTS, observed=observed())
    assert [diagnosis.kind for diagnosis in report.diagnoses] == kinds
    assert (report.verdict, report.findings) == ("fault" if kinds else "agree", [])


def test_the_program_is_not_blamed_when_the_backend_is_wrong(run):
    zeros = {"sigmoid_9:0": np.zeros((1, 8, 32, 32), np.float32)}
    report = run(MODEL, INPUTS, [{"effect": "zero", "nodes": ["sigmoid_9"]}], observed=zeros)
    assert ([finding.kind for finding in report.findings], report.diagnoses) == (["zero"], [])


def test_the_export_is_checked(run):
    assert run(MODEL, INPUTS, expected=outputs_for(IMAGE)).verdict == "agree"
    report = run(MODEL, INPUTS, expected=outputs_for(IMAGE + 0.3))
    assert (report.verdict, [diagnosis.kind for diagnosis in report.diagnoses]) == ("fault", ["export"])


def test_a_plugin_node_is_unchecked_and_the_rest_is_checked(run):
    library = pytest.importorskip("onnxruntime_extensions", reason="needs the dev extra").get_library_path()
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] y) {
            a = Neg(x)  below, above = ai.onnx.contrib.NegPos(a)  b = Sub(above, below)  y = Softsign(b)
        }""",
        domains=["ai.onnx.contrib"],
    )
    report = run(model, {"x": normal(4, 8)}, plugins=[library])
    assert (report.verdict, [row.status for row in report.rows]) == ("agree", ["ok", "unchecked", "ok", "ok"])
    report = run(model, {"x": normal(4, 8)}, [{"effect": "shift", "nodes": ["y"]}], plugins=[library])
    assert (report.findings[0].cause.name, report.findings[0].verified) == ("y", True)
    np.testing.assert_array_equal(np.load(report.directory / "finding-1/inputs.npz")["b"], np.abs(normal(4, 8)))
    assert run(model, {"x": normal(4, 8)}).findings[0].cause.op_type == "NegPos"


@pytest.mark.parametrize("backend", ["ort:cpu", "tensorrt-rtx"])
def test_a_file_that_is_no_plugin_is_refused(run, rtx, backend):
    with pytest.raises(InputError, match="cannot be loaded"):
        run(MODEL, INPUTS, backend=backend, plugins=[MODEL])


def test_the_backends_warnings_are_in_the_report(run, rtx):
    report = run(*files("int64_hash"), backend="tensorrt-rtx", build_only=True)
    assert any("Int64" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Version tag does not match. Note: Current Version: 236, Serialized Engine Version: 232", "another version"),
        (
            "The engine plan file is generated on an incompatible device, expecting compute 8.6 got compute 7.5",
            "another GPU",
        ),
        ("getPluginCreator could not find plugin Foo version 1", "--plugins"),
        ("Magic tag does not match", "damaged"),
    ],
)
def test_an_engine_that_does_not_load_gets_its_cause(message, cause):
    assert cause in why_unloadable(message, "TensorRT 10.3")


def test_doctor_runs_each_installed_runtime(command, old_python):
    status, out, _ = command("doctor", "--python", old_python)
    words = " ".join(out.split())
    assert status == 0
    assert "ort:cpu 1.23.2, builds and runs a tiny model" in words
    assert "tensorrt-rtx not installed" in words


@pytest.mark.parametrize(
    ("machine", "packages", "warnings", "problem"),
    [
        ({}, {"onnxruntime": "1.20", "onnxruntime-gpu": "1.20"}, [], "both installed"),
        ({}, {"tensorrt-cu13": "10.13", "nvidia-cudnn-cu12": "9.1"}, [], "several CUDA majors"),
        ({"driver_cuda": "12.4"}, {"tensorrt-cu13": "10.13"}, [], "supports only 12.4"),
        ({"gpu": "GTX 1080", "compute_capability": "6.1"}, {"tensorrt": "10.5"}, [], "does not support the GTX 1080"),
        ({"gpu": "H100", "compute_capability": "9.0"}, {"tensorrt-rtx": "1.7"}, [], "does not support the H100"),
        ({}, {}, ["TensorRT was linked against cuDNN 8.9.0 but loaded cuDNN 8.5.0"], "library path"),
    ],
)
def test_doctor_flags_known_conflicts(machine, packages, warnings, problem):
    (found,) = conflicts(machine, packages, warnings)
    assert problem in found
    healthy = {"gpu": "L4", "compute_capability": "8.9", "driver_cuda": "12.4"}
    assert not list(conflicts(healthy, {"tensorrt-cu12": "10.5", "onnxruntime-gpu": "1.20"}, []))
