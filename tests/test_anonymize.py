"""What an anonymised zip may hold: no name, no free text, and at most 16 real numbers."""

import dataclasses
import zipfile

import numpy as np
import onnx
import pytest
from graphs import normal, parse

from bisect_trt.bundle import anonymize, bundle, markdown
from bisect_trt.bundle.scrub import Scrubbed
from bisect_trt.core.results import Finding
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph

SECRET = "g (float[SECRET_n, 8] SECRET_x) => (float[SECRET_n, 8] SECRET_y) { SECRET_y = Neg(SECRET_x) }"
WRONG = {"effect": "zero", "ops": ["Neg"]}


def with_origin(model):
    node = model.graph.node[0]
    node.name = "/SECRET_block/Neg"
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "SECRET.py", line 41, in forward\n  -x')
    onnx.helper.set_model_props(model, {"names": "SECRET_classes"})
    return model


def sections(report):
    with zipfile.ZipFile(report.directory / report.findings[0].zip) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 300])
def test_the_search_ends_on_just_the_numbers_that_are_needed(count):
    sizes = {"a": 1000, "b": 1, "c": 77}
    every = [(name, index) for name, size in sizes.items() for index in range(size)]
    needed = {every[at] for at in np.random.default_rng(count).choice(len(every), count, replace=False)}
    passed, tries = [], []

    def survives(real):
        tries.append({(name, index) for name, indices in real for index in indices})
        passed.extend(tries[-1:] * (needed <= tries[-1]))
        return needed <= tries[-1]

    found = anonymize._few_suffice([(name, range(size)) for name, size in sizes.items()], survives)
    assert (found, passed[-1] == needed if found else len(tries) < 200) == (count <= 16, True)


def test_only_operands_that_act_as_attributes_stay():
    text = """g (float[2, 4] x, float[2, 4] e, int64[4] ids) => (float[?, ?] y, float[4, 9] hot) {
        a = Pow(x, e)  b = Pow(a, two)  c = Gather<axis = 1>(b, picks)  n = Shape<end = 1>(c)
        shape = Concat<axis = 0>(n, rest)  y = Reshape(c, shape)  hot = OneHot(ids, depth, levels) }"""
    weights = {"two": np.float32(2), "picks": [3, 3, 3], "rest": [-1], "depth": 9, "levels": normal(2)}
    feeds = {"x": normal(2, 4), "e": normal(2, 4, seed=1), "ids": np.array([7, 5, 7, 6])}
    scrubbed = Scrubbed(Case(Graph.of_model(parse(text, **weights)), feeds), {})
    arrays = scrubbed.case.feeds | scrubbed.case.graph.weights
    same = {old for old, array in (feeds | weights).items() if np.array_equal(array, arrays[scrubbed.names["t", old]])}
    assert (same, len(scrubbed.kept[1:])) == ({"two", "rest", "depth"}, 3)


def test_earlier_samples_are_replaced_too():
    first, second = normal(2, 8), normal(3, 8, seed=1)
    case = Case(Graph.of_model(parse(SECRET)), {"SECRET_x": second}, before=[{"SECRET_x": first}])
    (name,) = Scrubbed(case, {}).case.feeds
    scrubbed = Scrubbed(case, {f"{name} in before-1": np.array([9])})
    assert np.argwhere(scrubbed.case.before[0][name] == first).tolist() == [[1, 1]]
    assert scrubbed.kept[1:] == [f"{name} in before-1[1, 1] = {first[1, 1]!s}"]


def test_a_fault_that_needs_a_whole_tensor_gets_no_zip(run, monkeypatch):
    x, failing = normal(4, 8), anonymize.Reducer.failing

    def needs_all(self, case, lifted=False):
        anonymous = case is not None and "SECRET_x" not in case.feeds
        return None if anonymous and not np.isin(x, *case.feeds.values()).all() else failing(self, case, lifted)

    monkeypatch.setattr(anonymize.Reducer, "failing", needs_all)
    report = run(parse(SECRET), {"SECRET_x": x}, [WRONG | {"sizes": [0, 4, 4]}], anonymize=True)
    (finding,) = report.findings
    assert (finding.zip, finding.verified, list(report.directory.glob("*.zip"))) == (None, False, [])
    assert "more than 16 real numbers" in " ".join(finding.notes)
    assert not np.isin(x, *np.load(report.directory / "finding-1/inputs.npz").values()).any()


def test_no_flag_and_no_note_brings_a_name_into_any_section(run, monkeypatch, tmp_path):
    finish = bundle.Bundle.finish

    def with_words(self, environment):
        evidence = self._evidence
        evidence.fault = dataclasses.replace(evidence.fault, notes=[*evidence.fault.notes, "SECRET note"])
        evidence.notes, evidence.clause = ["SECRET remark"], "as if SECRET"
        return finish(self, environment)

    monkeypatch.setattr(bundle.Bundle, "finish", with_words)
    options = {
        "sweep": True,
        "workaround": True,
        "min_shapes": "SECRET_x:1x8",
        "max_shapes": "SECRET_x:32x8",
        "fp16": True,
        "layer_precisions": "/SECRET_block/Neg:fp16,SECRET_other:fp32",
        "layer_output_types": "/SECRET*:fp16",
        "input_types": "SECRET_x:fp16",
        "output_types": "SECRET_y:fp16",
        "timing_cache": tmp_path / "SECRET.cache",
        "compiler_flags": "-peep:a=off -dump=/tmp/SECRET",
        "junit": tmp_path / "SECRET.xml",
    }
    fault = WRONG | {"dynamic": True, "sizes": [0, 8, 32]}
    report = run(with_origin(parse(SECRET)), None, [fault], anonymize=True, **options)
    assert report.findings[0].verified
    assert {"SECRET note", "SECRET remark"} <= set(report.findings[0].notes)
    assert [name for name, content in sections(report).items() if b"SECRET" in content] == []


def test_a_plain_zip_names_the_source_line_and_has_no_metadata(run):
    found = sections(run(with_origin(parse(SECRET)), None, [WRONG]))
    assert b"SECRET.py:41" in found["report.md"]
    assert b"SECRET_classes" not in found["repro.onnx"] + found["report.md"]


@pytest.mark.parametrize(
    ("kind", "shown"), [("mismatch", ["[E] other"]), ("crash", ["[V] a", "[E] told", "[E] other", "[V] b"])]
)
def test_the_report_has_only_the_log_that_concerns_the_fault(kind, shown):
    finding = Finding(kind, None, None, "", "", True, message="told")
    assert markdown._log_excerpt(finding, "[V] a\n[E] told\n[E] other\n[V] b").splitlines()[3:-1] == shown
    assert markdown._log_excerpt(dataclasses.replace(finding, kind="zero"), "[V] a") == ""


def test_a_group_with_no_cause_gets_no_zip(run, monkeypatch):
    start = bundle.Bundle.__init__

    def unnarrowed(self, folder, evidence, *others):
        evidence.fault = dataclasses.replace(evidence.fault, cause=None)
        start(self, folder, evidence, *others)

    monkeypatch.setattr(bundle.Bundle, "__init__", unnarrowed)
    report = run(parse(SECRET), None, [WRONG])
    assert (report.findings[0].zip, list(report.directory.glob("*.zip"))) == (None, [])
    assert (report.directory / report.findings[0].repro).is_file()
