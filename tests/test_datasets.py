"""Many samples, and a range of shapes, on one engine."""

import contextlib
import resource
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from graphs import normal, parse
from test_agreement import quantized

from bisect_trt import InputError
from bisect_trt.backends import backend_named
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.result import Result
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.data import load_inputs
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.model.spec import TensorSpec
from bisect_trt.probe.prober import PendingResult, Prober
from bisect_trt.probe.request import Request

TEXT = "g (float[batch, length] x) => (float[batch, length] y) { a = Relu(x)  b = Tanh(a)  y = Neg(b) }"
PAIR = "g (float[batch, 4] x, float[%s, 4] z) => (float[batch, 4] y) { a = Add(x, z)  y = Neg(a) }"
SHIFT = {"effect": "shift", "nodes": ["a"]}
RANGE = {"min_shapes": "x:1x4", "max_shapes": "x:40x4", "sweep": True}
X = [TensorSpec("x", np.dtype(np.float32), (None,))]


def lengths(count):
    return [{"x": normal(2, 3 + index, seed=index)} for index in range(count)]


def verdicts(report):
    return [sample.verdict for sample in report.samples]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_hundred_lengths_take_two_builds(run):
    report = run(parse(TEXT), lengths(100))
    assert (report.verdict, report.probes, verdicts(report)) == ("agree", 2, ["agree"] * 100)
    assert [sample.name for sample in report.samples] == [str(index) for index in range(100)]
    assert "cover the data ('x' 2x3 to 2x102)" in report.summary


def test_tensorrt_builds_one_engine_for_all_lengths(run, rtx):
    report = run(parse(TEXT), lengths(20), backend="tensorrt-rtx", build_only=True)
    assert (report.verdict, report.probes) == ("agree", 1)


def test_a_covering_profile_that_cannot_build_is_no_fault(run, monkeypatch):
    """TensorRT 8 refuses a profile whose corners break a Reshape, though each of these samples fits it."""
    real, refusal = Prober.start, PendingResult(lambda: Result("build_error", "reshape would change volume", "build"))
    monkeypatch.setattr(Prober, "start", lambda self, request: refusal if request.profile else real(self, request))
    model = parse("g (float[h, w] x) => (float[12] y) { y = Reshape(x, flat) }", flat=np.array([12]))
    report = run(model, [{"x": normal(*shape)} for shape in ((2, 6), (6, 2), (2, 6))])
    assert (verdicts(report), "were pinned" in report.summary) == (["agree"] * 3, True)
    assert any("each shape got an engine" in notice for notice in report.notices)


def test_each_sample_has_a_verdict_and_the_smallest_failing_one_is_searched(run):
    report = run(parse(TEXT), lengths(8)[::-1], [SHIFT | {"sizes": [1, 6, 9]}])
    assert verdicts(report) == ["agree", *["fault"] * 4, *["agree"] * 3]
    assert [sample.error > 0.1 for sample in report.samples] == [item == "fault" for item in verdicts(report)]
    assert (report.sample, report.findings[0].cause.name) == ("4", "a")
    assert report.notices[0] == "Sample 5 of 8 is the smallest that fails clearly; 4 agree, 4 fail."


def test_one_sample_of_a_kind_is_counted_in_the_singular(run):
    report = run(parse(TEXT), lengths(8)[:2], [SHIFT | {"sizes": [1, 4, 9]}])
    assert report.notices[0].endswith("; 1 agrees, 1 fails.")


def test_samples_of_a_random_model_share_their_engines(run):
    model = parse(TEXT.replace("y = Neg(b)", "r = RandomNormalLike(x)  y = Add(b, r)"))
    few, many = (run(model, lengths(count)) for count in (3, 30))
    assert (verdicts(many), many.probes) == (["agree"] * 30, few.probes)
    assert verdicts(run(model, lengths(4), [SHIFT | {"sizes": [1, 4, 5]}])) == ["agree", "fault", "fault", "agree"]


def test_samples_in_doubt_share_their_engines(run):
    """Rounding scrambles the phase, so only a scan can vouch for a sample."""
    text = "g (float[batch, length] x) => (float[batch, length] y) { phase = Mul(x, rate)  y = Sin(phase) }"
    model = parse(text, rate=np.float32(3e6))
    faults = [{"effect": "shift", "nodes": ["phase"], "by": 0.25}]
    samples = [{"x": 2 + normal(2, 30 + index, scale=0.1)} for index in range(12)]
    few, many = run(model, samples[:3], faults), run(model, samples, faults)
    assert (verdicts(many), many.probes) == (["agree"] * 12, few.probes)
    assert few.probes > 2


def test_tensorrt_builds_again_for_another_value_of_a_shape_input(run, rtx):
    model = parse("g (float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    samples = [{"x": normal(12), "shape": np.array(shape)} for shape in ((2, 6), (2, 6), (3, 4))]
    assert run(model, samples[:2], backend="tensorrt-rtx", build_only=True).probes == 1
    assert run(model, samples, backend="tensorrt-rtx", build_only=True).probes > 1


def test_a_kept_engine_with_a_shape_input_makes_way_for_another_model(rtx, tmp_path):
    reshape = parse("g (float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    cases = [
        Case(Graph.of_model(reshape), {"x": normal(12), "shape": np.array([2, 6])}),
        Case(Graph.of_model(parse("g (float[12] x) => (float[12] y) { y = Relu(x) }")), {"x": normal(12)}),
    ]
    with contextlib.closing(Prober(Pool(backend_named("tensorrt-rtx"), BuildConfig(), tmp_path, Clock()))) as prober:
        results = [prober.run(Request.of(case, BuildConfig(), until="build", keep=True)) for case in cases]
    assert [result.status for result in results] == ["built", "built"]


def test_a_quantized_model_is_checked_on_every_sample(run):
    report = run(quantized(6), [{"t0": normal(16, 64, seed=seed)} for seed in range(6)])
    assert verdicts(report) == ["agree"] * 6


def test_a_sample_that_fails_once_is_no_agreement(run, monkeypatch):
    real, calls = Prober.start, []

    def wrong_at_first(self, request):
        pending = real(self, request)
        calls.append(request)
        wrong = Result("ran", variants=[({"y": pending.result.outputs["y"] + 1}, 1)]) if len(calls) == 1 else None
        return PendingResult(lambda: wrong) if wrong else pending

    monkeypatch.setattr(Prober, "start", wrong_at_first)
    report = run(parse(TEXT), lengths(3))
    assert (report.verdict, verdicts(report)) == ("inconclusive", ["inconclusive", "agree", "agree"])


def test_a_sample_that_the_reference_rejects_is_named(run):
    model = parse("g (int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=normal(4))
    np.save("far.npy", np.array([9]))
    with pytest.raises(InputError, match=r"on sample 2 \(far.npy\)"):
        run(model, [{"i": np.array([1])}, "far.npy"])


def test_memory_does_not_grow_with_the_samples(run, tmp_path):
    peaks = []
    for count in (2, 40):
        for index in range(count):
            np.save(f"s{index}.npy", normal(256, 256, seed=index))
        tracemalloc.start()
        assert len(run(parse(TEXT), "s*.npy").samples) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4 * 256**2 * 4


@pytest.mark.parametrize("source", ["set", "set/*.npy", "x=set", "x=set/*.npy", "**/s*.npy"])
def test_a_folder_or_glob_has_one_sample_a_file(source, tmp_path):
    (tmp_path / "set").mkdir()
    for index in range(12):
        np.save(f"set/s{index}.npy", np.float32([index]))
    assert [(item.label, item.arrays["x"][0]) for item in load_inputs([source], X)] == [
        (f"set/s{index}.npy", index) for index in range(12)
    ]


def test_globs_for_several_inputs_are_paired():
    for index in range(3):
        np.save(f"x{index}.npy", np.float32([index]))
        np.save(f"z{index}.npy", np.float32([-index]))
    specs = [*X, TensorSpec("z", X[0].dtype, (None,))]
    for sources in (["x=x*.npy", "z=z*.npy"], ["x=x*.npy,z=z*.npy"]):
        assert [(item.arrays["x"][0], item.arrays["z"][0]) for item in load_inputs(sources, specs)] == [
            (index, -index) for index in range(3)
        ]
    with pytest.raises(InputError, match="is missing 'z'"):
        load_inputs(["x=x*.npy", "z=z[01].npy"], specs)
    with pytest.raises(InputError, match="No file matches"):
        load_inputs(["none*.npy"], X)


def test_more_files_than_may_be_open():
    for index in range(300):
        np.savez(f"s{index}.npz", x=np.float32([index]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert len(load_inputs(["."], X)) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("source", ["cat.JPG", ".", "*.JPG"])
def test_an_image_points_at_the_loader_script(source, tmp_path):
    (tmp_path / "cat.JPG").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"an image.*--data-loader-script"):
        load_inputs([source], X)


def test_a_glob_that_the_shell_expanded_gets_a_hint(command, saved, capsys):
    np.save("b.npy", normal(2, 2))
    with pytest.raises(SystemExit):
        command(saved(parse(TEXT)), "--input", "a.npy", "b.npy")
    assert "Put a glob in quotes" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["code/loader.py", "code/loader.py:other"])
def test_a_loader_script_gives_the_samples(run, tmp_path, given):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/sizes_beside_it.py").write_text("SIZES = (3, 9, 5)")
    (tmp_path / "code/loader.py").write_text(
        "import numpy as np\n"
        "def load_data():\n"
        "    from sizes_beside_it import SIZES\n"
        "    buffer = np.ones((1, 9))\n"
        "    for size in SIZES:\n"
        "        buffer += 1\n"
        "        yield {'x': buffer[:, :size]}\n"
        "other = load_data\n"
        "if __name__ == '__main__': raise SystemExit\n"
    )
    report = run(parse(TEXT), None, [SHIFT | {"sizes": [1, 5, 5]}], data_loader_script=given)
    assert [(item.name, item.verdict) for item in report.samples] == [("0", "agree"), ("1", "agree"), ("2", "fault")]
    assert (np.load(report.directory / "finding-1/inputs.npz")["x"] == 4).all()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "has no function load_data"),
        ("def load_data(:", "SyntaxError"),
        ("def load_data():\n    yield 1 / 0", "at line 2: ZeroDivisionError"),
        ("import sys\nsys.exit(1)", "SystemExit"),
        ("def load_data(): return []", "no samples"),
        ("def load_data(): return {'x': [[1]]}", "gave a str as a sample"),
        ("def load_data(): return [{'q': [[1]]}]", "inputs are 'x'"),
    ],
)
def test_a_bad_loader_script_is_named(run, tmp_path, code, message):
    (tmp_path / "loader.py").write_text(code)
    with pytest.raises(InputError, match=message):
        run(parse(TEXT), data_loader_script="loader.py")


@pytest.mark.parametrize(
    ("sizes", "words", "safe"),
    [
        ((8, 99), "from batch 8 up", "x:7x4"),
        ((22, 99), "from batch 22 up", "x:21x4"),
        ((12, 19), "from batch 12 to 19", "x:40x4"),
        ((40, 40), "from batch 40 up", "x:39x4"),
        ((1, 1), "at batch 1", "x:40x4"),
    ],
)
def test_a_sweep_finds_the_boundary(run, sizes, words, safe):
    report = run(parse(TEXT), {"x": normal(2, 4)}, [SHIFT | {"sizes": [0, *sizes]}], **RANGE)
    (finding,) = report.findings
    assert (finding.cause.name, finding.verified, report.sample) == ("a", True, f"sweep: batch={sizes[0]}")
    assert report.summary.endswith(f"it is wrong {words}.")
    assert any(note.startswith("This profile avoids it") and note.endswith(f"{safe}.") for note in finding.notes)
    assert not any("needs dynamic shapes" in note for note in finding.notes)


def test_a_sweep_finds_where_runs_start_to_fail(run):
    fault = {"effect": "run_error", "nodes": ["a"], "message": "no kernel", "sizes": [0, 11, 99]}
    assert run(parse(TEXT), {"x": normal(2, 4)}, [fault], **RANGE).summary.endswith("wrong from batch 11 up.")


def test_a_sweep_names_only_the_size_that_matters(run):
    options = RANGE | {"max_shapes": "x:8x50"}
    report = run(parse(TEXT), {"x": normal(2, 6)}, [SHIFT | {"sizes": [1, 21, 99]}], **options)
    assert (report.summary.count("shapes tried"), report.summary[-39:]) == (
        1,
        " wrong from length 21 up, with batch 2.",
    )


@pytest.mark.parametrize(("name", "skips"), [("batch", False), ("other", True)])
def test_sizes_of_one_name_move_together_and_rejected_shapes_are_counted(run, name, skips):
    shapes = {"min_shapes": "x:1x4,z:1x4", "max_shapes": "x:9x4,z:9x4", "sweep": True}
    report = run(parse(PAIR % name), {"x": normal(2, 4), "z": normal(2, 4)}, **shapes)
    assert (report.verdict, report.probes) == ("agree", 2)
    (notice,) = (notice for notice in report.notices if notice.startswith("The sweep"))
    assert ("skipped" in notice) if skips else notice == "The sweep ran 8 shapes in batch 1 to 9."


@pytest.mark.parametrize(
    ("text", "message"), [(TEXT, "--max-shapes"), (TEXT.replace("batch, length", "2, 4"), "fixed")]
)
def test_a_sweep_needs_a_range(run, text, message):
    with pytest.raises(InputError, match=message):
        run(parse(text), sweep=True)


def test_junit_has_a_case_for_each_sample_and_finding(run, tmp_path):
    model = parse(TEXT)
    model.graph.node[0].name = name = "<a&\x1b>"
    run(model, lengths(3), [{"effect": "shift", "nodes": [name], "sizes": [1, 4, 4]}], junit="ci/out.xml")
    suite = ElementTree.parse("ci/out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("4", "2", "0")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["1", "finding 1: <a&\\x1b>"]
    run(model, lengths(3), junit="ci/out.xml")
    assert ElementTree.parse("ci/out.xml").find("testsuite").get("failures") == "0"
    run(model, lengths(3), junit="ci/out.xml", time_limit=1e-3)
    assert ElementTree.parse("ci/out.xml").find("testsuite").get("errors") != "0"
    with pytest.raises(InputError):
        run(model, "missing.npz", junit="ci/out.xml")
    assert not (tmp_path / "ci/out.xml").exists()


def test_junit_replaces_no_other_file(run, saved):
    path = saved(parse(TEXT))
    with pytest.raises(InputError, match="no JUnit file"):
        run(path, junit=path)
    assert path.stat().st_size


def test_a_suspect_is_shown_once_before_it_is_verified(command, saved, planted):
    _, _, progress = command(saved(parse(TEXT)), "--backend", "ort:cpu", "--python", planted(SHIFT))
    assert progress.count("Likely at fault, not yet confirmed: 'a' (Relu)") == 1
    assert progress.index("Likely at fault") < progress.index("Verifying")
