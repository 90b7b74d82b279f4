"""Tabulate the time, the builds and the workaround of each real fault in fixtures/, from the tests' reports.

Usage: pytest tests/test_real_faults.py tests/test_gpu.py --basetemp FOLDER; python benchmarks/real_faults.py FOLDER...
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from faults import CASES, row_id

paths = [path for folder in sys.argv[1:] for path in Path(folder).rglob("report.json")]
reports = [(path.parent.name, json.loads(path.read_text())) for path in paths]
ran = repaired = 0
for row in (row for row in CASES if row["verdict"] == "fault"):
    runtime = row["runtime"].replace("onnxruntime", "ort:cpu")
    found = (
        report for name, report in reports if name == row_id(row) and report["backend"].lower().startswith(runtime)
    )
    if report := next(found, None):
        workaround = report["workaround"] or {}
        ran, repaired = ran + 1, repaired + bool(workaround.get("checked"))
        cure = f"{workaround['checked']}: {' '.join(workaround['changes'])}" if workaround.get("checked") else "none"
        print(f"{row['case']} on {runtime}: {report['seconds']:.0f} s, {report['probes']} builds; {cure}")
    else:
        print(f"{row['case']} on {runtime}: not run")
print(f"{repaired} of {ran} repaired")
