"""report.html, read back with a parser."""

import base64
import hashlib
import itertools
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from onnx import helper
from reports import HOSTILE, SOURCE, faulty, finding_at, hostile, large, planned, save_repro, widespread

from bisect_trt import NodeRef, Report, Row, Workaround, load_report
from bisect_trt.core.text import printable
from bisect_trt.report.folder import save_report
from bisect_trt.report.page import write_page
from bisect_trt.report.page.diagram import MOST_NODES
from bisect_trt.report.page.table import PAGE_ROWS

FIXTURES = sorted((Path(__file__).parent.parent / "fixtures").glob("*/model.onnx"))


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, {name: value or "" for name, value in attributes})
        if tag in ("meta", "input"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def page_of(report):
    write_page(report)
    parser = Parser()
    parser.feed((report.directory / "report.html").read_text(encoding="utf-8"))
    return parser.tree.close()


def words(element):
    return " ".join(element.itertext())


def name_of(row):
    return next(row[1].itertext())


def boxes(page, kind=None):
    """The lines of each box of the repro's picture."""
    groups = page.findall(".//figure[@class='repro']//g")
    return [[text.text for text in group.iter("text")] for group in groups if kind in (None, group.get("class"))]


def points(page, series):
    path = next(path for path in page.find(".//*[@id='plot']").iter("path") if series in path.get("class", ""))
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path.get("d"))]


def chain(count, op_type="Relu"):
    names = ["x", *(f"t{index}" for index in range(count))]
    return [helper.make_node(op_type, [names[index]], [names[index + 1]], f"n{index}") for index in range(count)]


def test_the_page_tells_all_of_the_report(tmp_path):
    report = faulty(tmp_path)
    text = words(page_of(report).find(".//main"))
    expected = ("Marking every tensor", "Feed it as NCHW.", "Split the fusion.", "against 1.5 ms", "--no-tf32")
    for part in (report.summary, SOURCE, "finding-1.zip", "random", "clamped", "Some GPU", *expected):
        assert part in text


def test_the_table_has_every_row(tmp_path):
    rows = page_of(faulty(tmp_path)).findall(".//*[@id='rows']/tbody/tr")
    assert [name_of(row) for row in rows] == ["conv", "side", "pad", "pool", "add", "log", "top"]
    assert [cell.text for cell in rows[5]] == ["6", "log", "Log", "1x4x6x6", "inf", "inf", "0%", "1%", "overflow", None]
    assert [words(fact) for fact in rows[3].findall(".//details//dd")] == [SOURCE, "kernel_shape = 3, 3"]
    assert [row.find("td/a").get("href") for row in rows[2:4]] == ["#finding-1"] * 2


def test_a_saved_report_gives_the_same_page(tmp_path):
    report = faulty(tmp_path)
    save_report(report)
    assert words(page_of(report)) == words(page_of(load_report(tmp_path)))


def test_the_policy_allows_only_the_pages_own_style_and_script(tmp_path):
    page = page_of(faulty(tmp_path))
    policy = page.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none';")
    for tag in ("style", "script"):
        (element,) = page.iter(tag)
        digest = base64.b64encode(hashlib.sha256(element.text.encode()).digest()).decode()
        assert f"{tag}-src 'sha256-{digest}';" in policy
    assert not re.search(r"https?:|url\(|@import| src=| style=", (tmp_path / "report.html").read_text("utf-8"))


@pytest.mark.parametrize("verdict", ["agree", "inconclusive"])
def test_a_report_without_rows(tmp_path, verdict):
    page = page_of(Report(verdict, "All there is to say.", tmp_path, workaround=Workaround(False, tried=["fp32"])))
    assert words(page.find(".//h1")).split()[0] == verdict
    assert [title.text for title in page.iter("h2")] == ["No workaround was found"]


def test_the_plot_is_logarithmic_with_zero_and_infinity_outside_it(tmp_path):
    report = faulty(tmp_path)
    for row, error in zip(report.rows, (0.0, 1e-6, 1e-4, 1e-2, math.inf, math.nan, None), strict=True):
        row.local = error
    page = page_of(report)
    zero, small, middle, big, infinite, nan = (y for _, y in points(page, "local"))
    assert zero > small > middle > big > infinite == nan
    assert small - middle == pytest.approx(middle - big, abs=0.3)
    (mark,) = page.findall(".//a[@class='culprit']")
    assert (mark.get("href"), words(mark)) == ("#row-4", "pool")
    assert mark[0].get("x1") == f"{points(page, 'local')[3][0]}%"


@pytest.mark.parametrize(("error", "plots"), [(None, 0), (0.0, 1), (1.0, 1), (math.inf, 1), (5e-324, 1), (1e308, 1)])
def test_the_plot_of_one_repeated_error(tmp_path, error, plots):
    report = faulty(tmp_path)
    for row in report.rows:
        row.local = row.accumulated = error
    page = page_of(report)
    assert len(page.findall(".//*[@id='plot']")) == plots
    assert not plots or all(0 < y < 300 for _, y in points(page, "accumulated"))


def test_a_large_table_opens_at_the_culprit_and_its_plot_keeps_the_spike(tmp_path):
    page = page_of(large(tmp_path))
    rows = page.findall(".//*[@id='rows']/tbody/tr")
    visible = [row.get("class") for row in rows if row.get("hidden") is None]
    assert (len(rows), len(visible), visible.count("cause")) == (20_000, PAGE_ROWS, 1)
    local = points(page, "local")
    assert len(local) < 500
    assert page.find(".//a[@class='culprit']/line").get("x1") == f"{min(local, key=lambda dot: dot[1])[0]}%"


def test_the_picture_has_operators_weights_and_shapes(tmp_path):
    page = page_of(faulty(tmp_path))
    assert boxes(page) == [
        ["input", "x"],
        ["Pad", "pad", "◆ pads: [0, 0, 1, 1, 0, 0, 1, 1]"],
        ["MaxPool (cause)", "pool", "kernel_shape = 3, 3"],
        ["output", "pool:0"],
    ]
    labels = [label.text for label in page.findall(".//text[@class='label']")]
    assert labels == ["float32 1x4x6x6", "float32 1x4x8x8", "float32 1x4x6x6"]


def test_the_cause_is_found_under_anonymous_names(tmp_path):
    report, nodes = faulty(tmp_path), [NodeRef(name, "Relu", [f"{name}:0"]) for name in ("a", "n0", "c")]
    save_repro(tmp_path, chain(3))
    report.findings = [finding_at("n0", "Relu", nodes=nodes, real_values=[])]
    assert boxes(page_of(report), "cause") == [["Relu (cause)", "n1"]]


def test_a_body_is_indicated_and_marked_for_a_cause_inside_it(tmp_path):
    report = faulty(tmp_path)
    body = helper.make_graph(chain(2, "Neg"), "body", [], [helper.make_empty_tensor_value_info("t1")])
    branch = helper.make_node("If", ["flag"], ["y"], "branch", then_branch=body, else_branch=body)
    save_repro(tmp_path, [branch], {"flag": np.array(True)})
    report.findings = [finding_at("n1", "Neg")]
    page = page_of(report)
    assert "▣ then_branch: 2 nodes (Neg)" in boxes(page, "cause")[0]
    assert ["input", "x"] in boxes(page)


@pytest.mark.parametrize(("cause", "centre"), [("n700", "n700"), (None, "n2999")])
def test_a_large_repro_is_drawn_in_part(tmp_path, cause, centre):
    report = faulty(tmp_path)
    save_repro(tmp_path, chain(3000))
    report.findings = [finding_at(cause, "Relu", minimal=False)]
    page = page_of(report)
    assert len(boxes(page)) == MOST_NODES + 2
    assert centre in [box[1] for box in boxes(page)]
    assert f"{MOST_NODES} of its 3,000 nodes" in words(page)


def test_a_node_with_very_many_inputs_is_capped(tmp_path):
    report = faulty(tmp_path)
    save_repro(tmp_path, [helper.make_node("Concat", [f"in{index}" for index in range(500)], ["y"], "pool", axis=0)])
    page = page_of(report)
    assert len(boxes(page)) == 8
    assert "and 494 more inputs" in boxes(page, "cause")[0]


@pytest.mark.parametrize("model", FIXTURES, ids=lambda path: path.parent.name)
def test_boxes_of_real_models_never_overlap(tmp_path, model):
    report = faulty(tmp_path)
    (tmp_path / "finding-1/repro.onnx").write_bytes(model.read_bytes())
    picture = page_of(report).find(".//figure[@class='repro']//svg")
    frames = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in picture.iter("rect")]
    assert len(frames) >= 3
    for x, y, width, height in frames:
        assert 0 < x < x + width < float(picture.get("width"))
        assert 0 < y < y + height < float(picture.get("height"))
    for one, other in itertools.combinations(frames, 2):
        assert any(one[at] + one[at + 2] < other[at] or other[at] + other[at + 2] < one[at] for at in (0, 1))


@pytest.mark.parametrize("content", [None, b"", b"\xff not a model"])
def test_an_unreadable_repro_costs_only_its_picture(tmp_path, content):
    report, path = faulty(tmp_path), tmp_path / "finding-1/repro.onnx"
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    page = page_of(report)
    assert not boxes(page)
    assert re.search("not drawn|no operators to draw", words(page))
    assert page.find(".//*[@id='rows']") is not None


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_adds_no_markup(tmp_path, text):
    def structure(page):
        return [(element.tag, sorted(element.attrib)) for element in page.iter()]

    harmless = page_of(hostile(tmp_path, "a..b" if ".." in text else "plain"))
    page = page_of(hostile(tmp_path, text))
    assert structure(page) == structure(harmless)
    assert name_of(page.find(".//*[@id='rows']/tbody/tr[@class='cause kept']")) == printable(text)
    assert page.find(".//figure[@class='repro']//g[@class='cause']/title").text.startswith(printable(text))
    assert all(
        re.fullmatch(r"#[a-z]+(-\d+|=\w+:\w+)?|\./(?!.*\.\./)[\w%./-]+", link.get("href")) for link in page.iter("a")
    )
    assert (tmp_path / "report.html").read_text(encoding="utf-8").replace("\n", "").isprintable()


@pytest.mark.parametrize("make", [faulty, widespread, planned])
def test_every_link_within_the_page_has_a_target(tmp_path, make):
    page = page_of(make(tmp_path))
    targets = {f"#{element.get('id')}" for element in page.iter()}
    links = {link.get("href").partition("=")[0] for link in page.iter("a") if link.get("href").startswith("#")}
    assert "#filter" in links and links <= targets


def test_findings_link_to_all_their_rows_and_the_legend_counts_the_statuses(tmp_path):
    report = widespread(tmp_path)
    report.rows[0].status, report.rows[1].status = "folded", "unchecked"
    page = page_of(report)
    first, second = ([link.get("href") for link in page.findall(f".//*[@id='finding-{n}']//a")] for n in (1, 2))
    assert [link for link in first if "row" in link] == [f"#row-{number}" for number in range(4, 480, 40)]
    assert second == ["#row-701", "#row-702", "#row-703", "#filter=finding:2", "./finding-1/repro.onnx"]
    counts = ["".join(term.itertext()) for term in page.findall(".//*[@id='legend']/dt")]
    assert counts == ["cause (12)", "involved (3)", "inherited (982)", "ok (1)", "unchecked (1)", "folded (1)"]


def test_a_run_that_compared_nothing_and_blames_nothing_has_no_table(tmp_path):
    rows = [Row("conv", "Conv", [], [])]
    assert page_of(Report("agree", "It builds.", tmp_path, rows=rows)).find(".//*[@id='rows']") is None


def test_the_header_says_why_the_search_ended_and_prose_keeps_no_escapes(tmp_path):
    report = faulty(tmp_path)
    report.notices, report.warnings = ["There may be more faults. libcudnn.so.8 is missing."], ["One line.\nAnother."]
    page = page_of(report)
    assert "libcudnn" in words(page.find(".//header"))
    text = words(page.find(".//main"))
    assert (text.count("libcudnn"), "\\n" in text) == (1, False)
