"""A report folder of every format version opens, whole. These fixtures are never rewritten."""

import json
import shutil

from faults import FIXTURES

from bisect_trt import load_report
from bisect_trt.report.folder import report_json
from bisect_trt.report.page import write_page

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


def test_version_1_gets_a_page_and_rows_that_name_their_finding(tmp_path):
    report = load_report(shutil.copytree(FOLDER, tmp_path / "copy"))
    assert {row.name: row.finding for row in report.rows if row.status == "cause"} == {"lstm_b": 1}
    assert all(row.finding is None for row in report.rows if row.status == "ok")
    write_page(report)
    assert 'href="#finding-1"' in (report.directory / "report.html").read_text()
