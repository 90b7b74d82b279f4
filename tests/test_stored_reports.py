"""A report folder of every format version opens, whole. These fixtures are never rewritten."""

import json

from faults import FIXTURES

from bisect_trt import load_report
from bisect_trt.report.folder import report_json

FOLDER = FIXTURES / "report-v1"


def without_new_fields(value, stored):
    if isinstance(stored, dict):
        return {key: without_new_fields(value[key], item) for key, item in stored.items()}
    if isinstance(stored, list):
        return [without_new_fields(*pair) for pair in zip(value, stored, strict=True)]
    return value


def test_version_1_opens_with_every_field():
    report = load_report(FOLDER)
    stored = json.loads((FOLDER / "report.json").read_text())
    assert without_new_fields(json.loads(report_json(report)), stored) == stored
    for stored, row in zip(json.loads((FOLDER / "table.json").read_text()), report.rows, strict=True):
        assert stored.items() <= vars(row).items()
    assert (report.exit_status, report.findings[0].cause.name) == (1, "lstm_b")


def test_version_1_prints(command):
    status, out, _ = command("view", FOLDER)
    assert (status, "lstm_b      LSTM      12x1x2x16  6.5e-02  6.5e-02     0%   0%  cause" in out) == (0, True)
