"""The zip that gets attached: repro.py, report.md, the other tools' commands, anonymising and hostile names."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from faults import files, repro_nodes
from graphs import chain, normal, parse
from markdown_it import MarkdownIt

from bisect_trt import load_report
from bisect_trt.backends.result import Result
from bisect_trt.backends.script import Script
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.bundle import anonymize, bundle
from bisect_trt.bundle.commands import Repro, trtexec_command
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import OutOfTime
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.outcome import Probe
from bisect_trt.run import findings

FUSION = files("pad_maxpool_fusion")


def unpacked(report, folder):
    zipfile.ZipFile(report.directory / report.findings[0].zip).extractall(folder)
    return folder


def script(python, folder):
    done = subprocess.run([python, folder / "repro.py"], cwd=folder.anchor, capture_output=True, text=True)
    return done.returncode, done.stdout


def command_of(folder, start):
    return re.search(rf"^.*{start} .*repro.onnx.*$", (folder / "report.md").read_text(), re.MULTILINE)[0]


def polygraphy(folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    line, environment = command_of(folder, "polygraphy run"), {**os.environ, "PATH": path, **variables}
    return subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_script_fails_on_the_faulty_runtime_and_passes_on_the_fixed_one(run, old_python, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.32", reason="needs an ONNX Runtime with the fix")
    report = run(*FUSION, python=old_python, retry_with=[old_python, sys.executable])
    folder = unpacked(report, tmp_path / "with space")
    assert subprocess.run([old_python, "-c", "import bisect_trt"], cwd=folder, capture_output=True).returncode
    status, out = script(old_python, folder)
    assert (status, bool(re.search(r"[1-9]\d* of \d+ elements differ", out))) == (1, True), out
    assert script(sys.executable, folder)[0] == 0
    assert [retry["result"] for retry in report.findings[0].retries] == ["still fails", "passes"]
    text = (folder / "report.md").read_text()
    assert re.match(r"# .*MaxPool gives .* with ort:cpu 1.23.2", text)
    assert re.findall("^## (.*)", text, re.MULTILINE) == [
        "Description",
        "Environment",
        "Relevant Files",
        "Steps To Reproduce",
    ]
    assert "| ort:cpu 1.23.2 | still fails |" in text
    assert "MaxPool" in (folder / "build.log").read_text() + text
    # Polygraphy reads our files, and on the fixed runtime finds the outputs within our tolerance.
    done = polygraphy(folder)
    assert (done.returncode, "PASSED" in done.stdout) == (0, True), done.stdout + done.stderr


def test_the_script_and_polygraphy_show_a_real_parser_fault(run, rtx, old_python, tmp_path):
    folder = unpacked(run(*files("concat_shape"), backend="tensorrt-rtx"), tmp_path / "zip")
    assert script(sys.executable, folder)[0] == 1
    assert script(old_python, folder)[0] == 2
    done = polygraphy(folder)
    assert (done.returncode, "concat input tensors" in done.stdout + done.stderr) == (1, True), (
        done.stdout + done.stderr
    )
    assert "[V]" in (folder / "build.log").read_text()


def test_the_script_reports_a_crash(run, planted, tmp_path):
    python = planted({"effect": "crash", "nodes": ["n1"]})
    folder = unpacked(run(chain(3), python=python), tmp_path / "zip")
    assert script(python, folder)[0] == 1
    assert script(sys.executable, folder)[0] == 0


def test_the_trtexec_line_and_its_raw_inputs(run, tmp_path):
    model = parse("g (float[N, 8] x) => (float[N, 8] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "x:0"
    fault = {"effect": "shift", "nodes": ["y"], "dynamic": True}
    options = {"max_shapes": "'x:0':4x8", "tf32": False, "workspace": "1G", "opt_level": 4}
    folder = unpacked(run(model, {"x:0": normal(2, 8)}, [fault], **options), tmp_path / "zip")
    assert shlex.split(command_of(folder, "trtexec")) == [
        "trtexec",
        "--onnx=repro.onnx",
        "--noTF32",
        "--builderOptimizationLevel=4",
        "--memPoolSize=workspace:1024",
        "--minShapes='x:0':2x8",
        "--optShapes='x:0':2x8",
        "--maxShapes='x:0':4x8",
        "--shapes='x:0':2x8",
        "--loadInputs='x:0':input-0.bin",
        "--dumpOutput",
        "--verbose",
    ]
    assert (folder / "input-0.bin").read_bytes() == normal(2, 8).tobytes()


def test_trtexec_gets_the_types_that_tensorrt_8_binds(tmp_path):
    graph = Graph.of_model(parse("g (float16[4] x, int64[2] at) => (float16[2] y) { y = Gather(x, at) }"))
    probe = Probe(Case(graph, {"x": normal(4, dtype=np.float16), "at": np.array([3, 1])}), Result("ran"))
    runtime = TensorRT("8.6.0", members=["BuilderFlag.FP16"], narrows_int64=True)
    line = trtexec_command(Repro(probe, {}, runtime, BuildConfig(fp16=True), [], 1, {}), tmp_path)
    assert "--fp16 --inputIOFormats=fp16:chw,int32:chw --loadInputs=x:input-0.bin,at:input-1.bin" in line
    assert np.fromfile(tmp_path / "input-1.bin", np.int32).tolist() == [3, 1]


def test_a_zip_too_large_for_github_gets_a_warning(run, monkeypatch):
    monkeypatch.setattr(bundle, "GITHUB_ZIP_LIMIT", 1000)
    (finding,) = run(chain(3), None, [{"effect": "zero", "nodes": ["n0"]}]).findings
    assert "over GitHub's limit" in " ".join(finding.notes)


def plant_marker(message):
    """Fill every free-text field, at every depth."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "denotation", "producer_name", "producer_version"):
            setattr(message, field.name, "SECRET")
        elif field.name == "metadata_props":
            message.metadata_props.add(key="SECRET", value="/home/SECRET/net.py")
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                plant_marker(child)
    return message


SECRET_MODEL = """SECRET_graph (float[SECRET_n, 8] SECRET_x, bool SECRET_flag) => (float[SECRET_n, 8] SECRET_y) {
    SECRET_a = SECRET_domain.SECRET_Block<SECRET_slope = 0.3>(SECRET_x, SECRET_w)
    SECRET_y = If(SECRET_flag) <
        then_branch = SECRET_then () => (float[SECRET_n, 8] SECRET_t)
            <float[8] SECRET_k = {1, 2, 3, 4, 5, 6, 7, 1234.5}> {
            SECRET_u = Mul(SECRET_a, SECRET_k) SECRET_t = Softsign(SECRET_u) },
        else_branch = SECRET_else () => (float[SECRET_n, 8] SECRET_e) { SECRET_e = Abs(SECRET_a) }>
}
<domain: "SECRET_domain", opset_import: ["" : 17]>
SECRET_Block <SECRET_slope> (SECRET_p, SECRET_q) => (SECRET_r) {
    SECRET_c = Constant<value_float = 1234.5>()
    SECRET_m = MatMul(SECRET_p, SECRET_q)  SECRET_s = Div(SECRET_m, SECRET_c)
    SECRET_r = LeakyRelu<alpha: float = @SECRET_slope>(SECRET_s)
}"""


def contents(path):
    """Every name and byte in a zip, and in the archives inside it."""
    archive = zipfile.ZipFile(path)
    for name in archive.namelist():
        yield name.encode() + archive.read(name)
        if name.endswith(".npz"):
            yield from contents(io.BytesIO(archive.read(name)))


@pytest.mark.parametrize(
    "fault",
    [
        {"effect": "shift", "ops": ["MatMul"]},
        {"effect": "shift", "ops": ["MatMul", "Div", "LeakyRelu"], "inside": True, "dynamic": True},
        {"effect": "zero", "ops": ["Mul", "Softsign"], "inside": True},
        {"effect": "crash", "ops": ["MatMul"]},
    ],
    ids=str,
)
def test_nothing_private_reaches_the_zip(planted, command, tmp_path, fault):
    weight = normal(8, 8)
    home = tmp_path / "SECRET home"
    home.mkdir()
    onnx.save(plant_marker(parse(SECRET_MODEL, domains=["SECRET_domain"], SECRET_w=weight)), home / "SECRET.onnx")
    np.savez(home / "SECRET.npz", SECRET_x=normal(4, 8, seed=3), SECRET_flag=True)
    python = planted(fault).rename(home / "python")
    flags = ["--backend", "ort:cpu", "--python", python, "--retry-with", python, "--anonymize", "-o", home / "out"]
    assert command(home / "SECRET.onnx", "--input", home / "SECRET.npz", *flags)[0] == 1
    (finding,) = load_report(home / "out").findings
    assert (finding.verified, "SECRET" in finding.cause.name) == (True, True)
    private = [
        b"SECRET",
        bytes(tmp_path),
        weight[0].tobytes(),
        normal(8, seed=3).tobytes(),
        np.float32(1234.5).tobytes(),
    ]
    everything = b"".join(contents(home / "out" / finding.zip))
    assert [secret for secret in private if secret in everything] == []
    assert finding.cause.name in json.loads((home / "out/finding-1-names.json").read_text()).values()
    assert repro_nodes(home / "out" / finding.repro)


def test_an_unknown_operator_loses_its_name_too(run, rtx):
    model = parse(
        'g (float[8] x) => (float[8] y) { y = SECRET.SECRET_Op<SECRET_key = "SECRET">(x) }', domains=["SECRET"]
    )
    report = run(model, backend="tensorrt-rtx", anonymize=True)
    assert report.findings[0].verified
    assert b"SECRET" not in b"".join(contents(report.directory / report.findings[0].zip))


def test_a_real_number_that_the_fault_needs_is_listed(run):
    bias = normal(8, seed=1)
    bias[5] = 7.25
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = Gemm(x, w, b) }", w=normal(8, 8), b=bias)
    report = run(model, None, [{"effect": "shift", "ops": ["Gemm"], "value": 7.25}], anonymize=True)
    (finding,) = report.findings
    weights = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(report.directory / finding.repro).graph.initializer
    }
    (kept,) = [name for name, array in weights.items() if array.shape == (8,)]
    values = np.concatenate([array.ravel() for array in weights.values()])
    assert finding.verified
    assert finding.real_values[1:] == [f"{kept}[5] = 7.25"]
    assert values[np.isin(values, [*normal(64), *bias])].tolist() == [7.25]
    assert kept in (report.directory / "finding-1/report.md").read_text().split("What remains")[1]


HOSTILE = [
    "[bold red]x[/] \x1b[2J\x07\u202e",
    "<script>alert(1)</script> [a](http://x.example) **b** ``` @someone\n# title",
    "../../up'; touch PWNED; \"$(touch PWNED)`touch PWNED`",
]


@pytest.mark.parametrize("name", HOSTILE, ids=["terminal", "markdown", "shell"])
def test_hostile_names_stay_text(command, planted, saved, tmp_path, name):
    model = parse("g (float[8] x) => (float[8] y) { y = Neg(x) }")
    node = model.graph.node[0]
    node.name = node.output[0] = model.graph.output[0].name = name
    node.input[0] = model.graph.input[0].name = f"-{name}"
    path = saved(model)
    status, out, err = command(path, "--backend", "ort:cpu", "--python", planted({"effect": "zero", "ops": ["Neg"]}))
    report = load_report(tmp_path / "bisect-trt-report")
    assert (status, report.findings[0].cause.name, report.findings[0].verified) == (1, name, True)
    assert not set(out + err) & set("\x1b\x07\u202e")
    assert name.split()[0] in out
    folder = unpacked(report, tmp_path / "zip")
    page = MarkdownIt("commonmark").enable("table").render((folder / "report.md").read_text())
    assert set(re.findall(r"<(\w+)", page)) <= {
        "h1",
        "h2",
        "p",
        "code",
        "pre",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert polygraphy(folder).returncode == 0
    assert not list(tmp_path.rglob("PWNED"))
    inner = zipfile.ZipFile(folder / "inputs.npz").namelist()
    assert all(re.fullmatch(r"[\w.-]+", item) for item in (*inner, *(file.name for file in folder.iterdir())))


@pytest.mark.parametrize("effect", ["shift", "shape", "crash"])
def test_a_fault_that_does_not_survive_anonymising_is_reported_as_unverified(run, effect):
    model = parse("g (float[4, 8] x) => (float[?, 8] y) { secret = Neg(x)  y = Abs(secret) }")
    report = run(model, None, [{"effect": effect, "nodes": ["secret"]}], anonymize=True)
    (finding,) = report.findings
    assert (finding.cause.name, finding.verified) == ("secret", False)
    with zipfile.ZipFile(report.directory / finding.zip) as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OutOfTime])
@pytest.mark.parametrize(
    ("owner", "step"),
    [(anonymize, "_runs"), (bundle, "save_model"), (Script, "run"), (findings, "why"), (bundle, "_zip")],
    ids=["anonymising", "saving", "verifying", "explaining", "zipping"],
)
def test_stopping_while_a_finding_is_written_keeps_it_and_keeps_it_private(run, monkeypatch, stop, owner, step):
    def interrupt(*_):
        monkeypatch.undo()
        raise stop

    monkeypatch.setattr(owner, step, interrupt)
    model = parse("g (float[8] SECRET_x) => (float[8] SECRET_y) { SECRET_y = Neg(SECRET_x) }")
    report = load_report(run(model, None, [{"effect": "zero", "ops": ["Neg"]}], anonymize=True).directory)
    (finding,) = report.findings
    assert (report.exit_status, finding.cause.name, finding.verified) == (1, "SECRET_y", step == "why")
    assert "report.md" in zipfile.ZipFile(report.directory / finding.zip).namelist()
    loose = [file.read_bytes() for file in (report.directory / "finding-1").iterdir()]
    assert b"SECRET" not in b"".join([*contents(report.directory / finding.zip), *loose])


def test_weights_and_labels_in_attributes_are_replaced(run):
    text = """g (float[4, 2] x) => (string[4] label, float[4, 2] y) {
        label, y = ai.onnx.ml.LinearClassifier<coefficients = [1234.5, 2.5, -3.5, 4.5], intercepts = [4321.5, 1.5],
            classlabels_strings = ["SECRET_a", "SECRET_b"]>(x) }"""
    fault = {"effect": "crash", "ops": ["LinearClassifier"]}
    report = run(parse(text, domains=["ai.onnx.ml"]), None, [fault], anonymize=True)
    (finding,) = report.findings
    assert (finding.verified, finding.real_values[1:]) == (True, [])
    everything = b"".join(contents(report.directory / finding.zip))
    for secret in (b"SECRET", b"1234.5", np.float32(1234.5).tobytes(), np.float32(4321.5).tobytes()):
        assert secret not in everything


def test_a_tree_keeps_only_its_structure_and_says_so(run):
    text = """g (float[4, 2] x) => (float[4, 1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1,
        nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.125, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
        target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.25, 7.25]>(x) }"""
    model = parse(text, domains=["ai.onnx.ml"])
    report = run(model, None, [{"effect": "shift", "ops": ["TreeEnsembleRegressor"]}], anonymize=True)
    (finding,) = report.findings
    (node,) = onnx.load(report.directory / finding.repro).graph.node
    kept = {item.name for item in node.attribute if item in model.graph.node[0].attribute} - {"n_targets"}
    assert finding.verified
    assert not kept & {"nodes_values", "target_weights"}
    assert {re.search("'(.*?)'", item)[1] for item in finding.real_values[1:]} == kept
