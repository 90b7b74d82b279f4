"""Reports for the tests of the viewer and the page, made without running a backend."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_trt.compare.detail import describe
from bisect_trt.compare.metrics import relative_error
from bisect_trt.core.results import (
    Diagnosis,
    Finding,
    KeptNode,
    Measurement,
    NodeRef,
    PrecisionReport,
    Report,
    Row,
    Workaround,
)

SOURCE = "net.py:41: x = F.max_pool2d(x, 3)"
HOSTILE = [
    "[bold red]loud[/] [/nothing] [@click=app.quit]go[/] $x :smile:\\",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e\r\nnext",
    "</script><script>alert(1)</script><!--",
    "\"'><img src=x onerror=alert(1)></svg></title>&amp;",
    "../../up/{name}%s",
]


def compared(name: str, op_type: str, inputs: list[str], expected: np.ndarray, actual: np.ndarray, **fields) -> Row:
    error = relative_error(expected, actual)
    measures = {"local": error, "accumulated": error, "zeros": float(np.mean(actual == 0)), "status": "ok"}
    measures["nonfinite"] = float(np.mean(~np.isfinite(actual)))
    row = Row(name, op_type, inputs, [f"{name}:0"], list(expected.shape), expected.dtype.name, **measures | fields)
    row.detail = describe(f"{name}:0", expected, actual, in_full=True)
    return row


def finding_at(name: str | None, op_type: str = "MaxPool", **fields) -> Finding:
    cause = None if name is None else NodeRef(name, op_type, [f"{name}:0"])
    defaults = {"summary": "The backend is wrong here.", "nodes": [cause] if cause else [], "verified": True}
    return Finding("mismatch", cause, cause, repro="finding-1/repro.onnx", **defaults | fields)


def save_repro(folder: Path, nodes: list[onnx.NodeProto], weights: dict[str, np.ndarray] | None = None) -> None:
    """The model takes `x`, and gives the last node's output."""
    graph = helper.make_graph(
        nodes,
        "repro",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 4, 6, 6])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    (folder / "finding-1").mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "finding-1/repro.onnx")


def faulty(folder: Path) -> Report:
    """conv feeds pad and side; pad feeds pool, the cause; add joins side and pool; log overflows; top is unchecked."""
    right = np.random.default_rng(0).normal(size=(1, 4, 6, 6)).astype(np.float32)
    close, wrong, broken = right * np.float32(1 + 2e-7), right.copy(), right.copy()
    right[0, 2, 5, 3], close[0, 2, 5, 3], wrong[0, 2, 5], broken[0, 1, 0, 0] = -7.25, -7.25, 0, np.nan
    pool = {"status": "cause", "kind": "mismatch", "source": SOURCE, "attributes": {"kernel_shape": "3, 3"}}
    rows = [
        compared("conv", "Conv", ["image", "weight"], right, close),
        compared("side", "Relu", ["conv:0"], right, right),
        compared("pad", "Pad", ["conv:0"], right, close, status="involved"),
        compared("pool", "MaxPool", ["pad:0"], right, wrong, **pool),
        compared("add", "Add", ["side:0", "pool:0"], right, wrong, status="inherited", local=0.0),
        compared("log", "Log", ["add:0"], right, broken, status="overflow", kind="nonfinite"),
        Row("top", "TopK", ["log:0"], ["top:0", "top:1"]),
    ]
    rows[2].finding = rows[3].finding = 1
    nodes = [
        helper.make_node("Pad", ["x", "pads"], ["pad:0"], "pad"),
        helper.make_node("MaxPool", ["pad:0"], ["pool:0"], "pool", kernel_shape=[3, 3]),
    ]
    save_repro(folder, nodes, {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1])})
    return Report(
        "fault",
        "TensorRT computes wrong values at 'pool' (MaxPool).",
        folder,
        model="model.onnx",
        findings=[finding_at("pool", notes=["Marking every tensor hides it."], zip="finding-1.zip")],
        diagnoses=[Diagnosis("layout", "The input looks transposed.", "Feed it as NCHW.")],
        workaround=Workaround(True, "workaround.onnx", ["--no-tf32"], ["Split the fusion."], [], 2.0, 1.5),
        notices=["The inputs were random."],
        warnings=["Weights were clamped."],
        backend="TensorRT 10.3",
        reference="ONNX Runtime 1.20",
        environment={"gpu": "Some GPU"},
        rows=rows,
    )


def hostile(folder: Path, text: str) -> Report:
    """`text` is in every field that a model or a backend can fill."""
    report, node = faulty(folder), NodeRef(text, text, [text], [text], text, text)
    row = report.rows[3]
    row.name = row.op_type = row.source = row.module = row.kept = row.dtype = row.detail["tensor"] = text
    row.inputs, row.outputs, row.attributes = [text], [text, "other"], {text: text}
    retries = [dict.fromkeys(("python", "runtime", "result"), text)]
    words = dict.fromkeys(("summary", "message", "log_tail", "signal", "zip", "counterpart"), text)
    report.findings = [finding_at(text, text, notes=[text], also=[node], retries=retries, **words)]
    report.summary = report.model = report.sample = report.backend = report.reference = text
    report.notices, report.warnings, report.flags, report.environment = [text], [text], [text], {text: text}
    report.diagnoses, report.workaround = [Diagnosis(text, text, text)], Workaround(True, text, [text], [text])
    proto = helper.make_node(text, ["x", f"w{text}"], [text], text)
    proto.attribute.append(helper.make_attribute(text, text))
    save_repro(folder, [proto], {f"w{text}": np.ones(2, np.float32)})
    return report


def large(folder: Path, count: int = 20_000, cause: int = 12_345) -> Report:
    """A chain whose error grows slowly, and leaps at the cause."""
    report, noise = faulty(folder), np.random.default_rng(0).lognormal(size=count).tolist()
    template, report.rows = report.rows[3], []
    for index in range(count):
        op_type = ("MatMul", "Add", "LayerNormalization", "Softmax")[index % 4]
        row = Row(f"/encoder/layers.{index // 4}/{op_type}", op_type, [f"t{index}"], [f"t{index + 1}"], [1, 128, 768])
        row.status = "ok" if index < cause else "inherited" if index > cause else "cause"
        row.local = 0.4 if index == cause else 1e-7 * noise[index] if index % 4 != 1 else 0.0
        row.accumulated = 1e-7 * (index + 1) ** 0.5 if index < cause else 0.4
        row.zeros, row.nonfinite, row.dtype, row.detail = 0.0, 0.0, "float32", {}
        report.rows.append(row)
    report.rows[cause].detail = template.detail | {"backend_shape": [1, 128, 768]}
    return report


def widespread(folder: Path) -> Report:
    """One fault is in the softmax of 12 layers, and another in a group of three nodes that was not narrowed."""
    report = large(folder, 1000, 3)
    nodes = []
    for index, row in enumerate(report.rows):
        row.name, row.module = f"node_{index}", f"layers.{index // 4}.{row.op_type.lower()}"
        nodes.append(NodeRef(row.name, row.op_type, module=row.module, source=SOURCE))
    places, group = range(3, 480, 40), range(700, 703)
    for number, status, indices in ((1, "cause", places), (2, "involved", group)):
        for index in indices:
            report.rows[index].status, report.rows[index].finding = status, number
    first = finding_at("node_3", also=[nodes[index] for index in places[1:]], zip="finding-1.zip", category="bug")
    first.cause = first.symptom = nodes[3]
    report.findings = [first, finding_at(None, nodes=[nodes[index] for index in group], verified=False)]
    report.summary, report.diagnoses, report.workaround = "TensorRT computes wrong values at 'node_3'.", [], None
    return report


def planned(folder: Path) -> Report:
    """A precision study of 300 nodes, of which two stay in fp32."""
    report = large(folder, 300, 250)
    for index, row in enumerate(report.rows):
        row.status, row.simulated, row.peak, row.median = "unchecked", True, 1e5 if index == 250 else 8.0, 0.1
    kept = [KeptNode(row.name, row.op_type, reason="overflow: it reaches 1e+05") for row in report.rows[250:252]]
    for row in report.rows[250:252]:
        row.kept = kept[0].reason
    measurements = [
        Measurement("plain fp16", "simulation", {"l2": 0.4}, weight_bytes=2**20),
        Measurement("the plan", "run", {"l2": 2.5e-4}, 2**21, 1.25, file="workaround.onnx"),
    ]
    report.precision = PrecisionReport({"l2": 0.01}, "fp16", 0.4, 2.5e-4, kept, measurements=measurements)
    report.precision.recommended, report.precision.ranking = "the plan", kept[::-1]
    report.summary, report.findings, report.diagnoses = "In fp16, the model gives l2=4.0e-01.", [], []
    return report
