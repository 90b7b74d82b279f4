"""The built wheel works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from faults import files

ROOT = Path(__file__).resolve().parents[1]


def test_the_wheel_runs_the_main_job_and_installs_no_runtime_of_its_own(rtx, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "bisect_trt", source / "bisect_trt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    needs = next((tmp_path / "site").glob("*/METADATA")).read_text().splitlines()
    assert [line for line in needs if line.startswith("Requires-Dist: onnxruntime;")] == [
        'Requires-Dist: onnxruntime; extra == "rtx"',
        'Requires-Dist: onnxruntime; extra == "cpu"',
    ]
    model, inputs = files("concat_shape")
    words = [sys.executable, "-m", "bisect_trt", model, "--input", inputs, "--backend", "tensorrt-rtx", "--json"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["cause"]["name"]) == (1, "pool"), done.stderr
    assert "pool" in (tmp_path / "bisect-trt-report" / "report.html").read_text()
