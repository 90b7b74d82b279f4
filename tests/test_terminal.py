"""What a run prints: its progress, and a result that leads with what is wrong, where, and what to do."""

import dataclasses
import io

import pytest
from reports import HOSTILE, SOURCE, faulty, finding_at, hostile, planned, widespread
from rich.console import Console

from bisect_trt import Row, Workaround, load_report
from bisect_trt.core.count import report_count
from bisect_trt.core.results import Part, Steps
from bisect_trt.report.folder import save_report
from bisect_trt.report.overview import next_step
from bisect_trt.report.terminal import print_report, progress_line
from bisect_trt.run.ledger import Ledger


def printed(report, width=200):
    stream = io.StringIO()
    print_report(report, Console(file=stream, width=width, markup=False, emoji=False))
    return stream.getvalue()


def lead(report):
    """What stands above the table."""
    return printed(report, 400).partition("\n\n")[0]


def test_it_leads_with_what_where_and_the_next_step(tmp_path):
    report = faulty(tmp_path)
    report.findings[0].cause.module = "stem.pool"
    assert lead(report).splitlines() == [
        f"FAULT: {report.summary}",
        f"Where: `stem.pool`, {SOURCE}",
        f"Next: Use {tmp_path / 'workaround.onnx'} built with --no-tf32 (verified).",
    ]


@pytest.mark.parametrize(
    ("changes", "finding", "step"),
    [
        ({}, {}, "Run again with --workaround"),
        ({"complete": False}, {}, "Run again, and let the search end."),
        ({}, {"counterpart": "t7"}, "See how the conversion wrote 'pool': it should give 't7'."),
        ({"workaround": Workaround(False, "w.onnx", checked="build")}, {}, "Try w.onnx (not verified: it builds"),
        ({"workaround": Workaround(False)}, {"category": "bug"}, "Attach finding-1.zip"),
        ({"workaround": Workaround(False)}, {"category": "limit"}, "Change 'pool' in the model"),
        ({"workaround": Workaround(False)}, {"blame": "overflow"}, "Rescale the input of 'pool'"),
        ({"workaround": Workaround(False)}, {"cause": None, "zip": None}, "Run again on finding-1/repro.onnx"),
        ({"workaround": Workaround(True, parts=[Part("part-1.onnx", "onnxruntime")])}, {}, "No part of the model"),
        ({"findings": []}, {}, "Feed it as NCHW."),
    ],
)
def test_the_next_step(tmp_path, changes, finding, step):
    report = faulty(tmp_path)
    report.findings, report.workaround = [dataclasses.replace(report.findings[0], **finding)], None
    report = dataclasses.replace(report, **changes)
    assert next_step(report).startswith(step)
    assert ("--workaround" in printed(report)) == ("--workaround" in step)


def test_the_next_step_is_the_recommended_model(tmp_path):
    report = planned(tmp_path)
    assert next_step(report).startswith("Use workaround.onnx built with")
    report.precision.recommended, report.precision.measurements[0].file = "plain fp16", "fp16.onnx"
    assert next_step(report).startswith("Use plain fp16 (fp16.onnx)")


def test_a_stop_is_told_once_and_above_the_table(tmp_path):
    report = faulty(tmp_path)
    Ledger(report, list).close("The time limit ran out.")
    assert "Incomplete: There may be more faults. The time limit ran out." in lead(report)
    assert printed(report).count("time limit") == 1


def test_a_killed_run_says_so_and_offers_no_page(tmp_path):
    report = dataclasses.replace(faulty(tmp_path), complete=False, workaround=None)
    report.findings[0].confirmed = False
    save_report(report)
    text = printed(load_report(tmp_path))
    assert "The run was stopped" in lead(report)
    assert ("not yet confirmed in the untouched model" in text, "report.html" in text) == (True, False)


def test_rows_that_were_not_compared_make_no_table(tmp_path):
    report = faulty(tmp_path)
    report.rows = [Row(row.name, row.op_type, [], []) for row in report.rows]
    report.rows[3].status = "cause"
    assert not {"unchecked", "operator"} & set(printed(report).split())


def test_a_fault_in_many_places_keeps_the_table_short(tmp_path):
    text = printed(widespread(tmp_path), 120)
    rows = {line.split()[0]: line.split()[7:] for line in text.splitlines() if line.startswith("node_")}
    assert len(rows) == 6
    assert rows["node_3"] == ["cause", "[1]", "layers.0.softmax"]
    assert rows["node_700"][:2] == ["involved", "[2]"]
    sentences = " ".join(text.split())
    for part in ("in a group of 3 nodes", "and 11 more places", "'node_43' in `layers.10.softmax`", "cause: the node"):
        assert part in sentences
    assert text.count("To attach") == 1


def test_it_says_that_the_headline_is_the_repros_but_not_in_a_diff(tmp_path):
    report = faulty(tmp_path)
    assert "shapes and errors of its repro" in printed(report, 400)
    report.findings = [finding_at("pool", counterpart="t7")]
    text = printed(report, 400)
    assert ("of its repro" in text, "builds" in text, "'t7' of the good model" in text) == (False, False, True)


def test_a_warning_is_told_once_and_on_one_line(tmp_path):
    report = faulty(tmp_path)
    report.warnings = [f"Importer.cpp:1071: Make sure input {name} has Int64 binding." for name in ("ids", "mask", "x")]
    report.warnings += ["Weights were clamped.", "Weights were dropped."]
    report.notices = report.findings[0].notes = ["It said:\nno."]
    text = printed(report)
    assert (text.count("Int64"), text.count("Weights were"), text.count("It said: no.")) == (1, 2, 2)
    assert "input ids has Int64 binding. The same for mask, x." in text


@pytest.mark.parametrize(
    ("steps", "line"),
    [
        (Steps(64), "Loop: 64 steps, with no difference."),
        (Steps(64, 12, 0.0031), "The first difference is at step 12, where the best two tokens are 0.0031 apart."),
    ],
)
def test_a_loop_says_where_it_first_differs(tmp_path, steps, line):
    assert line in lead(dataclasses.replace(faulty(tmp_path), steps=steps))


@pytest.mark.parametrize("text", HOSTILE)
def test_names_cannot_drive_the_terminal(tmp_path, text):
    assert printed(hostile(tmp_path, text)).replace("\n", "").isprintable()


def test_a_pipe_gets_a_count_every_five_seconds_and_each_other_phase():
    stream, seconds = io.StringIO(), 0
    with progress_line(Console(file=stream), lambda: seconds) as progress:
        progress("Loading", 0)
        for seconds in range(12):
            report_count(lambda phase: progress(phase, 0), "Ranking", seconds, 12)
        progress("Proving", 1)
    phases = [line.partition("] ")[2] for line in stream.getvalue().splitlines()]
    assert phases == ["Loading", "Ranking: 5 of 12", "Ranking: 10 of 12", "Proving"]


def test_a_terminal_gets_a_bar():
    stream = io.StringIO()
    console = Console(file=stream, force_terminal=True, force_interactive=True, no_color=True, _environ={})
    with progress_line(console) as progress:
        report_count(lambda phase: progress(phase, 0), "Ranking", 3, 4)
    assert f"Ranking: 3 of 4 {'━' * 15} " in stream.getvalue()
