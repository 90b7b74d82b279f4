"""The scripts in benchmarks/ that depend on the package's or the tests' inner parts, each on a small case."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from faults import row_id, rows, run_row
from test_precision import sentences, transformer

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def script(name, *arguments):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_operator_cases_share_a_worker_and_get_their_own_verdicts(rtx, tmp_path):
    """Pad and Split each have a shape tensor among their inputs, which the other cases lack."""
    only = "^test_(constant_pad|split_variable_parts_2d_opset18|relu|equal_uint64)$"
    script("operator_cases.py", tmp_path / "results.jsonl", "--backend", "tensorrt-rtx", "--only", only)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    found = {row["case"]: (row["truth"], row["verdict"]) for row in results}
    assert found.pop("test_equal_uint64") == ("parse_error", "fault")
    assert list(found.values()) in ([("built", "inconclusive")] * 3, [("right", "agree")] * 3)


def test_precision_measures_the_plan_and_a_peer_on_held_out_samples(rtx, tmp_path):
    folder = tmp_path / "t5"
    folder.mkdir()
    onnx.save(transformer(1), folder / "model.onnx")
    for name, feeds in zip(("sample-0", "heldout-0"), sentences(2), strict=True):
        np.savez(folder / f"{name}.npz", **feeds)
    (folder / "peers.json").write_text(json.dumps({"tool": "the peer", "kept": []}))
    printed = script("precision.py", tmp_path, "t5", "--backend", "tensorrt-rtx")
    plan, peer = re.findall(r"^the \w+: (\d+) nodes in fp32 .* held-out error (\S+)", printed, re.MULTILINE)
    assert (plan[0], peer[0]) == ("3", "0")
    assert float(plan[1]) < 1e-2 < float(peer[1])


def test_real_faults_counts_only_the_cases_that_ran(rtx, tmp_path):
    (row,) = (row for row in rows("tensorrt-rtx") if row_id(row) == "topk_sort")
    report = run_row(row, tmp_path, backend="tensorrt-rtx")
    printed = script("real_faults.py", tmp_path)
    assert re.search(rf"^topk_sort on .* {report.probes} builds; {report.workaround.checked}: ", printed, re.MULTILINE)
    assert printed.endswith("not run\n1 of 1 repaired\n")
