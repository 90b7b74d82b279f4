"""What the page and the viewer open with, and the names that they shorten."""

import io
import random

import pytest
from reports import faulty, finding_at, large
from rich.cells import cell_len
from rich.console import Console
from test_page import page_of, words
from test_viewer import drive

from bisect_trt.core.results import Part, SampleResult, Workaround
from bisect_trt.report.names import short_names
from bisect_trt.report.terminal import print_report

LAYER = "/model/encoder/layers.{}/self_attention/output_projection/dense/MatMul"


def test_short_names_keep_what_differs():
    names = [LAYER.format(3), LAYER.format(11), "/model/decoder/final_layer/Add", "short"]
    assert list(short_names(names, 16).values()) == [
        "3…n/dense/MatMul",
        "11…/dense/MatMul",
        "…final_layer/Add",
        "short",
    ]


@pytest.mark.parametrize("width", [8, 13, 30])
def test_short_names_are_distinct_and_fit(width):
    draw = random.Random(width)
    pieces = ["encoder", "/", "層", ".", "1", "12", "_", "\x1b"]
    names = {
        "".join(draw.choices(pieces, k=draw.randrange(14))) + "/attn/MatMul"[: draw.choice([0, 99])] for _ in range(900)
    }
    labels = short_names(sorted(names), width).values()
    assert (len(set(labels)), max(map(cell_len, labels))) == (len(names), width)


def test_the_tables_tell_layers_apart(tmp_path):
    report = large(tmp_path, 8, 3)
    for index, row in enumerate(report.rows):
        row.name = LAYER.format(index)
    printed = io.StringIO()
    print_report(report, Console(file=printed, width=80), every_row=True)
    (look,) = drive(report, size=(80, 50))
    for text, dots in ((printed.getvalue(), ".."), (look.text, "…")):
        assert all(f"{index}{dots}" in text for index in range(8))


def test_both_views_open_with_the_findings_and_the_workaround(tmp_path):
    report = faulty(tmp_path)
    report.findings += [finding_at("log", "Log")]
    (look,) = drive(report, size=(80, 24))
    header, contents = page_of(report).find(".//main")[:2]
    assert (header.tag, contents.tag) == ("header", "nav")
    for text in (words(contents), "\n".join(look.lines[:6])):
        assert all(
            part in text for part in ("at pool (MaxPool)", "at log (Log)", "workaround.onnx built with --no-tf32")
        )
    report.findings *= 10
    (look,) = drive(report, size=(80, 24))
    assert ("19 more" in look.text, "Workaround:" in look.text, look.cursor) == (True, True, "pool")


def test_the_page_plots_each_sample(tmp_path):
    report = faulty(tmp_path)
    report.samples = [SampleResult("<a>", "agree", 1e-6), SampleResult("b", "fault", 0.5), SampleResult("c", "fault")]
    dots = page_of(report).findall(".//*[@id='samples']/circle")
    assert [(dot.get("class"), words(dot)) for dot in dots[:2]] == [
        ("agree", "Sample 1 (<a>): agree, error 1.0e-06"),
        ("fault", "Sample 2 (b): fault, error 5.0e-01"),
    ]
    heights = [float(dot.get("cy")) for dot in dots]
    assert heights[0] > heights[1] > heights[2]
    report.samples = [SampleResult(str(index), "agree", 0.1) for index in range(9999)] + [
        SampleResult("x", "fault", 0.01)
    ]
    dots = page_of(report).findall(".//*[@id='samples']/circle")
    assert (len(dots) < 500, dots[-1].get("class")) == (True, "fault")


@pytest.mark.parametrize(
    ("first", "lead", "place"),
    [
        ("tensorrt", "the model split in 2 parts, 1 of them on TensorRT", "part-1.onnx runs on TensorRT"),
        ("onnxruntime", "none on TensorRT. The whole model runs on ONNX", "part-1.onnx runs on ONNX Runtime"),
    ],
)
def test_every_view_says_where_the_parts_of_a_split_run(tmp_path, first, lead, place):
    report = faulty(tmp_path)
    report.workaround = Workaround(True, parts=[Part("part-1.onnx", first), Part("part-2.onnx", "onnxruntime")])
    printed = io.StringIO()
    print_report(report, Console(file=printed, width=200))
    viewer = "".join(look.text for look in drive(report, "v", size=(200, 50)))
    for text in (printed.getvalue(), " ".join(words(page_of(report)).split()), viewer):
        assert (lead in text, place in text, "as it is" in text) == (True, True, False)
