"""The real faults in fixtures/, and the check that a report gives a row's known answer."""

import dataclasses
import json
from pathlib import Path

import onnx
from conftest import bisect

from bisect_trt import Options
from bisect_trt.cli import _parser
from bisect_trt.model.graph import nested_nodes

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
CASES = json.loads((FIXTURES / "cases.json").read_text())


def rows(runtime):
    return [row for row in CASES if row["runtime"].split()[0] == runtime]


def row_id(row):
    return "".join([row["case"], *(flag for flag in row["flags"] if "=" not in flag)])


def files(case):
    return FIXTURES / case / "model.onnx", FIXTURES / case / "inputs.npz"


def options_of(row, **others):
    given = _parser().parse_args(row["flags"])
    return Options(**{field.name: getattr(given, field.name) for field in dataclasses.fields(Options)} | others)


def run_row(row, tmp_path, **options):
    """benchmarks/real_faults.py knows each report by its folder's name."""
    return bisect(*files(row["case"]), tmp_path / row_id(row), options_of(row, workaround=True, **options))


def repro_nodes(path):
    onnx.checker.check_model(str(path), full_check=True)
    return [node for node in nested_nodes(onnx.load(path).graph.node) if node.op_type != "Constant"]


def assert_answer(report, row):
    assert report.verdict == row["verdict"], report.summary
    if row["verdict"] == "agree":
        assert not report.findings
        return
    *earlier, finding = report.findings
    assert [(found.cause.name, found.verified) for found in earlier] == [(name, True) for name in row.get("after", ())]
    assert finding.kind in row["kind"]
    assert finding.cause.name in row["cause"]
    assert finding.symptom.name == row.get("symptom", finding.symptom.name)
    assert finding.verified
    assert finding.minimal
    assert len(repro_nodes(report.directory / finding.repro)) <= row["max_repro_nodes"]
    assert finding.category == row["category"]


def assert_repaired(report, model, checked="run"):
    """The workaround holds, and the user's program needs no other buffers for it."""
    workaround = report.workaround
    assert (workaround.checked, workaround.verified) == (checked, checked == "run"), workaround.tried
    before, after = (onnx.load(path).graph for path in (model, report.directory / (workaround.model or model)))
    for side in ("input", "output"):
        assert [info.name for info in getattr(after, side)] == [info.name for info in getattr(before, side)]
