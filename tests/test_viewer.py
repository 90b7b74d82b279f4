"""The viewer, driven by its keys and read from its screen."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from reports import HOSTILE, SOURCE, compared, faulty, finding_at, hostile, large, planned, widespread
from textual import events

from bisect_trt import Report, load_report
from bisect_trt.core.text import printable
from bisect_trt.report.folder import save_report
from bisect_trt.report.remarks import flowed
from bisect_trt.report.rows import RowIndex, culprit
from bisect_trt.report.viewer.app import Viewer
from bisect_trt.report.viewer.detail import describe_row


class Look:
    """What the viewer shows at one moment."""

    def __init__(self, app: Viewer) -> None:
        self.lines = [strip.text for strip in app.screen._compositor.render_strips()]
        self.text = "\n".join(self.lines)
        self.names = [app.report.rows[index].name for index in app.table.shown]
        cursors = [line[1:].split() for line in self.lines if line.startswith(">")]
        self.cursor = cursors[0][1] if cursors else None


def drive(report, *steps, size=(100, 40)):
    """A look at the start and after each step, which is keys with spaces between them, or a function of the pilot."""

    async def run():
        app = Viewer(report)
        async with app.run_test(size=size) as pilot:
            looks = []
            for step in ("", *steps):
                await (step(pilot) if callable(step) else pilot.press(*step.split()))
                await pilot.pause()
                await pilot.pause()
                looks.append(Look(app))
            return looks

    return asyncio.run(run())


@pytest.fixture
def report(tmp_path):
    save_report(faulty(tmp_path))
    return load_report(tmp_path)


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
def test_opens_at_the_culprit_under_the_verdict(report, size):
    (look,) = drive(report, size=size)
    assert look.cursor == "pool"
    for text in ("FAULT", report.summary, SOURCE, "kernel_shape=3, 3", "[0,2,5,3]", "q quit"):
        assert text in look.text


def test_enlarged_detail_fits_a_small_terminal_after_scrolling(report):
    _, enlarged, scrolled = drive(report, "enter", "tab end", size=(80, 24))
    assert enlarged.cursor == "pool"
    assert "Histogram" in enlarged.text
    assert "Marking every tensor hides it." in scrolled.text


def test_detail_shows_the_worst_element_and_its_place(report):
    lines = [line.split() for line in describe_row(report, report.rows[3], 40).plain.splitlines()]
    assert ["[0,2,5,3]", "-7.25", "0", "7.2e+00"] in lines
    assert ["axis", "1", "(4)", "··▇·"] in lines
    assert ["axis", "2", "(6)", "·····▇"] in lines
    assert next(line for line in lines if line[:1] == ["min"])[1] == "-7.25"


def test_detail_is_the_same_before_and_after_saving_a_nan(report, tmp_path):
    fresh = faulty(tmp_path)
    text = describe_row(report, report.rows[5], 80).plain
    assert text == describe_row(fresh, fresh.rows[5], 80).plain
    assert "nan" in text
    assert "! is NaN or inf" in text


@pytest.mark.parametrize(
    ("expected", "actual", "shown"),
    [
        (np.array([2**60]), np.array([2**60 + 1]), str(2**60 + 1)),
        (np.float32([1]), np.nextafter(np.float32([1]), np.float32(2)), "1.0000001"),
        (np.array([True, False]), np.array([True, True]), "False"),
        (np.ones((2, 3)), np.ones((3, 2)), "3x2 from the backend, 2x3 expected"),
        (np.array(1.0), np.array(2.0), "scalar"),
        (np.ones(3), np.full(3, np.inf), "!!!"),
        (np.zeros(3), np.zeros(3), "Every element is equal."),
    ],
)
def test_detail_of_unusual_tensors(report, expected, actual, shown):
    assert shown in describe_row(report, compared("node", "Op", [], expected, actual), 80).plain


def test_any_key_of_the_detail_may_be_absent(report):
    row, whole = report.rows[3], report.rows[3].detail
    for key in whole:
        for row.detail in ({key: whole[key]}, {name: value for name, value in whole.items() if name != key}):
            assert SOURCE in describe_row(report, row, 80).plain


def test_detail_warns_when_the_table_cannot_show_the_fault(report):
    report.findings = [finding_at("pool", hidden_by_marking=True)]
    assert ["may not show it" in describe_row(report, row, 80).plain for row in report.rows[2:4]] == [False, True]


def test_suspects_wrap_around_in_both_directions(report):
    looks = drive(report, "]", "]", "[", "home", "[", "x")
    assert [look.cursor for look in looks] == ["pool", "log", "pad", "log", "conv", "log", "pool"]


def test_producers_and_consumers_cycle_from_the_largest_error(report):
    looks = drive(report, "c", "p", "a", "a", "b", "home c", "a", "home p")
    assert [look.cursor for look in looks[1:]] == ["add", "pool", "side", "pool", "add", "pad", "side", "conv"]
    assert "producer 2 of 2 of #5" in looks[3].text
    assert "no producer" in looks[-1].text


def test_a_jump_to_a_hidden_row_drops_the_filter(report):
    _, filtered, jumped = drive(report, "o", "c")
    assert filtered.names == ["pad", "pool", "log"]
    assert (jumped.cursor, len(jumped.names)) == ("add", 7)


def test_sorting_puts_the_worst_first_and_the_unchecked_last(report):
    _, by_local, reverse, graph = drive(report, "s", "r", "x S")
    assert by_local.names[:2] + by_local.names[-1:] == ["log", "pool", "top"]
    assert by_local.cursor == "log"
    assert reverse.names[-3:] == ["pool", "log", "top"]
    assert (graph.names, graph.cursor) == ([row.name for row in report.rows], "pool")


def test_the_mouse_sorts_and_selects(report):
    def click(x, y):
        return lambda pilot: pilot.click("Table", offset=(x, y))

    _, by_name, picked = drive(report, click(5, 0), click(5, 3))
    assert by_name.names == sorted(by_name.names)
    assert picked.cursor == "log"


def test_search_follows_the_typing_and_escape_returns(report):
    looks = drive(report, "/ a d", "enter n", "N", "/ q j", "escape")
    assert [look.cursor for look in looks[1:]] == ["add", "pad", "add", "add", "add"]
    assert "no match" in looks[4].text
    assert "qj" not in looks[5].text


def test_keys_in_one_burst_reach_the_query(report):
    async def burst(pilot):
        for key, character in [("f", "f"), *zip("log", "log", strict=True), ("enter", "\r"), ("x", "x")]:
            pilot.app.post_message(events.Key(key, character))

    assert drive(report, burst, "b")[-1].cursor == "log"


def test_a_filter_that_matches_nothing_leaves_every_key_safe(report):
    _, one, none, cleared = drive(report, "f p o o", "z enter ] [ p c a s S down end", "escape")
    assert (one.names, none.names, len(cleared.names)) == (["pool"], [], 7)
    assert "No node matches" in none.text


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("op:pad", ["pad"]),
        ("status:inh", ["add"]),
        ("local>1e-3", ["pool", "log"]),
        ("accum>1e-3 local<1e-3", ["add"]),
        ("zeros>4% MAXPOOL", ["pool"]),
        ("nan>0", ["log"]),
        ("net.py:41", ["pool"]),
        ("finding:1", ["pad", "pool"]),
        ("top:1", ["top"]),
        ("local>1e", []),
        ("(.*", []),
    ],
)
def test_queries(report, query, names):
    assert [report.rows[index].name for index in RowIndex(report.rows).matching(query, range(7))] == names


def test_the_culprit_is_the_row_most_to_blame(report):
    assert [culprit(report.rows[start:]) for start in (0, 4, 6)] == [3, 1, None]


def test_the_findings_and_the_keys_open_and_close(report):
    _, findings, _, keys, closed = drive(report, "v", "escape", "?", "] q")
    for text in ("Marking every tensor", "Feed it as NCHW.", "Split the fusion.", "random", "clamped", "Some GPU"):
        assert text in findings.text
    assert "previous suspect" in keys.text
    assert closed.cursor == "pool"


def test_a_report_without_rows_opens_at_its_findings(tmp_path):
    report = Report("inconclusive", "No GPU.", tmp_path, notices=["Install a driver."])
    opened, table = drive(report, "escape ] x p c a b s o n z enter end")
    assert "Install a driver." in opened.text
    assert "There is no table." in table.text


def test_twenty_thousand_rows(tmp_path):
    looks = drive(large(tmp_path), "end", "s", "f 4 9 9 9 enter", size=(120, 30))
    assert [look.cursor.split("/")[2] for look in looks[:3]] == ["layers.3086", "layers.4999", "layers.3086"]
    assert len(looks[3].names) == 6


def test_wide_characters_and_long_names_keep_the_columns_in_line(report):
    report.rows[0].name, report.rows[1].name = "層" * 90 + "末", "long/" * 2000 + "tail"
    (look,) = drive(report, size=(80, 30))
    lines = [line.replace("層", "..").replace("末", "..") for line in look.lines if "…" in line]
    assert len(lines) == 2
    assert "tail" in lines[1]
    assert lines[0].index(" ok") == lines[1].index(" ok")


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_is_shown_as_it_is(tmp_path, text):
    async def paste(pilot):
        pilot.app.post_message(events.Paste(text))

    opened, findings, _, searched = drive(hostile(tmp_path, text), "v", "escape /", paste, size=(420, 70))
    shown = printable(text)
    assert opened.text.count(shown) >= 8
    assert sum(map(findings.text.count, {shown, flowed(text)})) >= 15
    assert f"search: {shown}" in searched.text
    assert all(line.isprintable() for look in (opened, findings, searched) for line in look.lines)


def test_the_cursor_and_the_status_need_no_colour(report, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    (look,) = drive(report)
    assert look.cursor == "pool"
    assert "cause: mismatch" in look.text


def test_the_viewer_imports_no_runtime():
    script = "import sys, bisect_trt.report.viewer.app; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "textual" in loaded
    assert not {"onnx", "onnxruntime", "tensorrt", "tensorrt_rtx", "polygraphy", "numpy"} & set(loaded)


def test_g_opens_the_ranges_at_once(tmp_path):
    opened, ranges, findings = drive(planned(tmp_path), "g", "escape v")
    assert ("Range along the graph" in ranges.text, "Recommended: the plan" in opened.text) == (True, True)
    assert "What loses most" in findings.text


def test_digits_go_to_the_findings_and_rows_name_their_finding_and_module(tmp_path):
    async def paste(pilot):
        pilot.app.post_message(events.Paste("module:layers.10."))

    looks = drive(widespread(tmp_path), "2", "3", "1 ?", "escape f", paste, size=(130, 50))
    opened, second, missing, keys, _, filtered = looks
    cursor = next(line for line in opened.lines if line.startswith(">"))
    assert cursor.split()[9:12] == ["cause", "[1]", "layers.0.softmax"]
    assert "module: layers.0.softmax" in opened.text and "Next: Run again with --workaround" in opened.text
    assert (second.cursor, "involved, finding 2" in second.text) == ("node_700", True)
    assert (missing.cursor, "no finding 3" in missing.text) == ("node_700", True)
    assert "which the builder does" in keys.text
    assert filtered.names == ["node_40", "node_41", "node_42", "node_43"]


def test_a_diff_has_a_good_and_an_other_side(report):
    report.findings = [finding_at("pool", summary="They part here.", counterpart="t7")]
    text = describe_row(report, report.rows[3], 40).plain
    assert ["Values", "good", "other"] in [line.split() for line in text.splitlines()]
    assert ("compared with: t7" in text, "backend" in text) == (True, False)
