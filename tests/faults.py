"""The real faults in fixtures/, and the check that a report gives a row's known answer."""

import json
from pathlib import Path

import onnx

from bisect_trt import Options
from bisect_trt.model.graph import nested_nodes

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
CASES = json.loads((FIXTURES / "cases.json").read_text())


def rows(runtime):
    return [row for row in CASES if row["runtime"].split()[0] == runtime]


def row_id(row):
    return "".join([row["case"], *row["flags"]])


def files(case):
    return FIXTURES / case / "model.onnx", FIXTURES / case / "inputs.npz"


def options_of(row, **others):
    return Options(tf32="--no-tf32" not in row["flags"], fp16="--fp16" in row["flags"], **others)


def repro_nodes(path):
    onnx.checker.check_model(str(path), full_check=True)
    return [node for node in nested_nodes(onnx.load(path).graph.node) if node.op_type != "Constant"]


def assert_answer(report, row):
    assert report.verdict == row["verdict"], report.summary
    if row["verdict"] == "agree":
        assert not report.findings
        return
    (finding,) = report.findings
    assert finding.kind in row["kind"]
    assert finding.cause.name in row["cause"]
    assert finding.symptom.name == row.get("symptom", finding.symptom.name)
    assert finding.verified
    assert finding.minimal
    assert len(repro_nodes(report.directory / finding.repro)) <= row["max_repro_nodes"]
