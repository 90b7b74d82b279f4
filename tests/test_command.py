"""The command as a user meets it: output, exit statuses and bad input."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from faults import files
from graphs import chain, normal, parse

CPU = ("--backend", "ort:cpu")
MODEL, INPUTS = files("healthy_cnn")


def test_json_is_alone_on_standard_output(command, cold_processes, planted, tmp_path):
    python = planted({"effect": "zero", "nodes": ["relu_4"]})
    status, out, err = command(MODEL, "--input", INPUTS, *CPU, "--python", python, "--json", "-o", "out")
    report = json.loads(out)
    assert (status, report) == (1, json.loads((tmp_path / "out" / "report.json").read_text()))
    assert (report["schema_version"], report["verdict"], type(report["probes"])) == (1, "fault", int)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["repro"], finding["verified"]) == ("zero", "finding-1/repro.onnx", True)
    assert {"name": "relu_4", "op_type": "Relu"}.items() <= finding["cause"].items()
    assert "(CPU)" in report["reference"] or "(CUDA)" in report["reference"]
    assert "Scanning every tensor" in err


def test_the_table_fits_80_columns_among_thousands_of_nodes(command, planted, saved):
    model = chain(2500)
    for node in model.graph.node:
        node.name = f"/encoder/layers.11/self_attention/output/{node.name}"
    python = planted({"effect": "nan", "nodes": [model.graph.node[1200].name]})
    status, out, _ = command(saved(model), *CPU, "--opt-level", "0", "--python", python)
    lines = out.splitlines()
    assert (status, "\x1b" in out) == (1, False)
    assert max(map(len, lines)) <= 80
    assert len(lines) < 30
    assert next(line for line in lines if line.endswith("cause")).split()[1:] == [
        "Add",
        "2x8",
        "inf",
        "inf",
        "0%",
        "100%",
        "cause",
    ]
    assert "random" in out
    assert len(command("view", "bisect-trt-report")[1].splitlines()) > 2500


def test_a_healthy_model_gets_its_table(command):
    status, out, _ = command(MODEL, "--input", INPUTS, *CPU)
    assert (status, out.count(" ok\n")) == (0, 17)


def test_nothing_is_overwritten(command, tmp_path):
    for _ in range(2):
        assert command(MODEL, *CPU)[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bisect-trt-report", "bisect-trt-report-2"]
    before = (tmp_path / "bisect-trt-report" / "report.json").read_bytes()
    for taken in ("bisect-trt-report", "bisect-trt-report/report.json"):
        status, _, err = command(MODEL, *CPU, "-o", taken)
        assert (status, "already exists" in err) == (2, True)
    assert (tmp_path / "bisect-trt-report" / "report.json").read_bytes() == before


def external(folder, location="weights.bin"):
    model = onnx.load(MODEL)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = location if entry.key == "location" else entry.value
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def test_external_data(command, planted, tmp_path):
    external(tmp_path)
    python = planted({"effect": "shift", "nodes": ["conv_3"]})
    assert command("model.onnx", *CPU, "--python", python, "-o", "out")[0] == 1
    repro = onnx.load(tmp_path / "out/finding-1/repro.onnx", load_external_data=False)
    assert [len(tensor.raw_data) > 0 for tensor in repro.graph.initializer] == [True, True]


@pytest.mark.parametrize("backend", ["ort:cpu", "tensorrt-rtx"])
def test_a_model_in_a_hugging_face_cache(run, tmp_path, request, backend):
    if backend == "tensorrt-rtx":
        request.getfixturevalue("rtx")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    external(blobs)
    for name, blob in (("model.onnx", "1f"), ("weights.bin", "2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    report = run(snapshot / "model.onnx", backend=backend, build_only=backend != "ort:cpu")
    assert report.verdict == "agree", report.summary


def test_file_names_that_are_not_utf8(command, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / f"{name}.onnx").write_bytes(MODEL.read_bytes())
    (tmp_path / f"{name}.npz").write_bytes(INPUTS.read_bytes())
    for words in ([f"{name}.onnx"], [MODEL, "-o", name]):
        status, _, err = command(*words, *CPU)
        assert (status, "caf\\xe9" in err, "is not UTF-8" in err) == (2, True, True), err
    assert len(list(tmp_path.iterdir())) == 2
    assert command(MODEL, "--input", f"{name}.npz", *CPU)[0] == 0


def write(content):
    return lambda folder: (folder / "model.onnx").write_bytes(content)


def text(source, **keywords):
    return write(parse(f"g (float[2] x) => (float[2] y) {source}", **keywords).SerializeToString())


BAD_MODELS = {
    "does not exist": lambda folder: None,
    "is a folder": lambda folder: (folder / "model.onnx").mkdir(),
    "is empty": write(b""),
    "truncated": write(MODEL.read_bytes()[:5000]),
    "git lfs pull": write(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"),
    "zip archive": write(INPUTS.read_bytes()),
    ".ort format": write(b"\x14\0\0\0ORTM" + bytes(64)),
    "'gone.bin' is missing": lambda folder: external(folder, "gone.bin"),
    "'../weights.bin' leaves the model's folder": lambda folder: external(folder, "../weights.bin"),
    "weights.bin' leaves": lambda folder: external(folder, str(folder / "weights.bin")),
    "is truncated: 'conv": lambda folder: (external(folder), os.truncate(folder / "weights.bin", 100)),
    "not UTF-8": write(MODEL.read_bytes().replace(b"relu_1", b"rel\xff_1")),
    "cycle": text("{ a = Neg(y) y = Add(x, a) }"),
    "'ghost' is used": text("{ y = Add(x, ghost) }"),
    "cannot run the model on this data": text("{ y = Add(x, w) }", w=normal(3)),
    "'y' (Add)": text("{ y = Add(x, w) }", w=np.arange(2)),
    "(Reshape): [ONNXRuntimeError]": text("{ y = Reshape(x, long) }", long=np.array([3] + [1] * 30)),
    "calls itself": text(
        '{ y = local.F(x) } <domain: "local", opset_import: ["local" : 1]> F (p) => (r) { r = local.F(p) }',
        domains=["local"],
    ),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model(command, tmp_path, cause):
    BAD_MODELS[cause](tmp_path)
    status, out, err = command("model.onnx", *CPU)
    assert (status, out) == (2, "")
    assert cause in err
    assert not (tmp_path / "bisect-trt-report").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"picture": normal(2), "label": normal(3)}, "'image'"),
        ({"image": normal(1, 12, 12, 32)}, "NHWC"),
        ({"image": normal(32, 12, 12)}, "batch"),
        ({"image": np.array([{}])}, "pickle"),
    ],
)
def test_bad_data(command, tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    status, _, err = command(MODEL, "--input", "data.npz", *CPU)
    assert (status, cause in err) == (2, True), err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--time-limit 0", "above zero"),
        ("--atol nan", "--atol"),
        ("--workspace lots", "512M"),
        ("--opt-level 9", "0 to 5"),
        ("--python /no/such/python", "no program"),
        ("--plugins none.so", "does not exist"),
        ("--min-shapes image=1", "name:1x3"),
        ("--min-shapes picture:1x3", "'image'"),
        ("--max-shapes image:2x32x12x12", "Only its dynamic sizes"),
        ("--int8", "QuantizeLinear"),
        ("--bf16", "cannot compute in bf16"),
    ],
)
def test_a_bad_flag(command, flags, cause):
    status, _, err = command(MODEL, *CPU, *flags.split())
    assert (status, cause in err) == (2, True), err


@pytest.mark.parametrize(
    ("backend", "hint"),
    [
        ([], "pip install tensorrt polygraphy"),
        (["--backend", "tensorrt-rtx"], "pip install tensorrt-rtx"),
        (["--backend", "ort:cuda"], "onnxruntime-gpu"),
    ],
)
def test_a_missing_runtime_gets_the_command_that_installs_it(command, old_python, backend, hint):
    status, out, err = command(MODEL, *backend, "--python", old_python, "--json")
    assert (status, json.loads(out)["verdict"], hint in err) == (3, "inconclusive", True), err


def test_raw_bytes_that_fit_through_a_dynamic_axis_name_the_other_types(run, tmp_path):
    model = parse("g (float[N,60] x) => (float[N,60] y) { y = Tanh(x) }")
    np.ones((1, 60)).tofile(tmp_path / "x.bin")
    notice = " ".join(run(model, tmp_path / "x.bin").notices)
    assert "float32 values of shape 2x60. That assumes" in notice
    assert "1x60 float64 or 4x60 float16 or 8x60 uint8" in notice
    assert "float64" not in " ".join(run(model, tmp_path / "x.bin", opt_shapes="x:2x60").notices)


def test_the_first_failing_sample_is_searched(run):
    model = parse("g (float[8] x) => (float[8] y) { a = Relu(x) y = Neg(a) }")
    samples = [{"x": -np.ones(8, np.float32)}, {"x": np.ones(8, np.float32)}, {"x": normal(8)}]
    report = run(model, samples, [{"effect": "zero", "nodes": ["a"]}])
    assert report.notices[0].startswith("Sample 2 of 3")
    np.testing.assert_array_equal(np.load(report.directory / "finding-1/inputs.npz")["x"], np.ones(8))
    assert run(model, samples).verdict == "agree"


def test_out_of_time_before_any_fault_is_inconclusive(run):
    report = run(chain(6), None, [{"effect": "hang", "nodes": ["n1"]}], time_limit=2)
    assert (report.verdict, report.findings, "time limit" in report.summary) == ("inconclusive", [], True)


def test_a_small_memory_budget_gives_the_same_answer(run):
    fault = [{"effect": "shift", "nodes": ["n20"]}]
    roomy, tight = (run(chain(30, width=512), None, fault, memory_budget=budget) for budget in ("1G", "128K"))
    assert tight.probes > roomy.probes
    assert tight.findings[0].cause == roomy.findings[0].cause
    assert [(row.status, row.accumulated) for row in tight.rows] == [
        (row.status, row.accumulated) for row in roomy.rows
    ]


def test_a_full_disk_gets_a_clear_error(saved, tmp_path):
    """A limit on file size fails a write as a full disk does."""
    words = [sys.executable, "-m", "bisect_trt", saved(chain(30, width=2**15)), *CPU, "-o", tmp_path / "out"]
    done = subprocess.run(
        ["sh", "-c", 'ulimit -f 2048; exec "$@"', "sh", *map(str, words)], capture_output=True, text=True
    )
    assert (done.returncode, "The disk is full" in done.stderr) == (3, True), done.stderr


def test_a_disk_that_is_full_from_the_start(saved, tmp_path):
    words = [sys.executable, "-m", "bisect_trt", saved(chain(3)), *CPU, "-o", tmp_path / "out"]
    done = subprocess.run(
        ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *map(str, words)], capture_output=True, text=True
    )
    assert (done.returncode, "The disk is full" in done.stderr) == (3, True), done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("output", "cause"), [("pipe", "pipe was closed"), ("/dev/full", "No space left"), ("pipe for both", "")]
)
def test_output_that_cannot_be_written_still_leaves_the_report(saved, tmp_path, output, cause):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "bisect_trt", saved(chain(3)), *CPU, "-o", tmp_path / "out"]
    with os.fdopen(writer, "w") as pipe, Path("/dev/full").open("w") as full:
        stdout = full if output == "/dev/full" else pipe
        done = subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE if cause else pipe, text=True)
    assert (done.returncode, cause in (done.stderr or "")) == (3, True), done.stderr
    assert json.loads((tmp_path / "out" / "report.json").read_text())["verdict"] == "agree"


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no readable"), ("{", "damaged"), ('{"schema_version": 2}', "later")]
)
def test_view_refuses_what_is_no_report(command, tmp_path, content, cause):
    if content:
        (tmp_path / "report.json").write_text(content)
    status, _, err = command("view", tmp_path)
    assert (status, cause in err) == (2, True)


@pytest.mark.parametrize(
    ("field", "stack", "line"),
    [
        (
            "pkg.torch.onnx.stack_trace",
            'File "net.py", line 30, in forward\n    return self.block(x)\n  File "net.py", line 12, in forward\n'
            '    y = self.act(x)\n  File "/site/torch/nn/modules/activation.py", line 9, in forward\n    return f(x)',
            "net.py:12: y = self.act(x)",
        ),
        (
            None,
            "/site/torch/nn/functional.py(1471): relu\nnet.py(12): forward\nnet.py(30): forward\n",
            "net.py(12): forward",
        ),
    ],
    ids=["dynamo", "torchscript"],
)
def test_a_row_has_the_users_own_source_line(run, field, stack, line):
    model = chain(1)
    if field:
        model.graph.node[0].metadata_props.add(key=field, value=stack)
    else:
        model.graph.node[0].doc_string = stack
    assert run(model).rows[0].source == line
