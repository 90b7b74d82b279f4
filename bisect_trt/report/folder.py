"""The report folder: claim it without overwriting anything, save a report in it, and open it again."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import DISK_FULL, InputError
from ..core.results import (
    SCHEMA_VERSION,
    Diagnosis,
    Finding,
    KeptNode,
    Measurement,
    NodeRef,
    Part,
    PrecisionReport,
    Report,
    Row,
    SampleResult,
    Steps,
    Workaround,
)
from ..core.text import quoted
from .names import row_name

DEFAULT_NAME = "bisect-trt-report"
PAGE = "report.html"
_MARKER = ".running"

Record = TypeVar("Record")


def claim_folder(wanted: Path | None) -> tuple[Path, bool]:
    """A folder that is this run's alone until `release_folder`, and whether it was made here."""
    names = (Path(DEFAULT_NAME if number == 1 else f"{DEFAULT_NAME}-{number}") for number in itertools.count(1))
    for folder in [wanted] if wanted else names:
        try:
            made = not (wanted and folder.is_dir() and not any(folder.iterdir()))
            if made:
                folder.mkdir(parents=True)
            (folder / _MARKER).touch(exist_ok=False)  # Only one of several runs can create it.
            if len(list(folder.iterdir())) == 1:
                return folder, made
            release_folder(folder, made=False)  # Another run finished here since the folder was seen empty.
        except FileExistsError:
            continue
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            raise InputError(f"Cannot write to {quoted(str(folder))}: {error.strerror}. Choose another -o.") from error
    if (folder / _MARKER).exists():
        raise InputError(
            f"{quoted(str(folder))} is in use by another run. Choose another -o or, if that run was killed, "
            "delete the folder."
        )
    raise InputError(f"{quoted(str(folder))} already exists and is not an empty folder. Choose another -o.")


def release_folder(folder: Path, made: bool) -> None:
    """Remove the claim, and the folder too if this run made it and wrote nothing."""
    with contextlib.suppress(OSError):
        (folder / _MARKER).unlink()
        if made:
            folder.rmdir()


def report_json(report: Report) -> str:
    fields = dataclasses.asdict(dataclasses.replace(report, rows=[]))
    del fields["rows"], fields["directory"]
    return json.dumps(_finite({"schema_version": SCHEMA_VERSION, **fields}), indent=2)


def save_report(report: Report) -> None:
    """Each file is replaced in one step, so a reader or a kill never meets half of one."""
    rows = ",\n".join(_row_json(row) for row in report.rows)
    for name, text in (("table.json", f"[\n{rows}\n]"), ("report.json", report_json(report))):
        draft = report.directory / f".{name}"
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(report.directory / name)


def load_report(directory: str | os.PathLike[str]) -> Report:
    """Open a saved report. It needs no GPU, runtime or model."""
    folder = Path(directory)
    folder = folder.parent if folder.name == "report.json" and folder.is_file() else folder
    name = quoted(str(folder))
    try:
        fields = json.loads((folder / "report.json").read_bytes())
        if fields["schema_version"] > SCHEMA_VERSION:
            raise InputError(f"The report in {name} was written by a later bisect-trt. Upgrade to open it.")
        report = _record(Report, {**fields, "directory": folder})
        report.findings = [_finding(item) for item in fields["findings"]]
        report.diagnoses = [_record(Diagnosis, item) for item in fields["diagnoses"]]
        report.workaround = fields["workaround"] and _workaround(fields["workaround"])
        report.steps = fields.get("steps") and _record(Steps, _with_floats(fields["steps"], "margin"))
        report.samples = [_record(SampleResult, _with_floats(item, "error")) for item in fields.get("samples", [])]
        report.precision = fields.get("precision") and _precision(fields["precision"])
        table = json.loads((folder / "table.json").read_bytes())
        report.rows = [_record(Row, _with_floats(item, "local", "accumulated")) for item in table]
        if table and "finding" not in table[0]:
            _number_rows(report)
    except OSError as error:
        missing = Path(error.filename or "report.json").name
        raise InputError(f"{name} holds no readable {missing}. Give the folder that a run wrote.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"The report in {name} is damaged ({error!r}). Copy it again, or run again.") from error
    return report


def _number_rows(report: Report) -> None:
    """For an earlier version's folder, whose rows do not say which finding they belong to."""
    numbered = list(enumerate(report.findings, 1))[::-1]
    members = {row_name(node): number for number, finding in numbered for node in finding.nodes}
    causes = {row_name(node): number for number, finding in numbered for node in (finding.cause, *finding.also) if node}
    numbers = {"cause": causes, "symptom": members, "involved": members}
    for row in report.rows:
        row.finding = numbers.get(row.status, {}).get(row.name)


def _row_json(row: Row) -> str:
    try:
        return json.dumps(vars(row), allow_nan=False)
    except ValueError:
        return json.dumps(_finite(vars(row)))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are written as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(float(value)) if isinstance(value, float) and not math.isfinite(value) else value


def _record(kind: type[Record], fields: dict[str, Any]) -> Record:
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in fields.items() if name in known})


def _finding(fields: dict[str, Any]) -> Finding:
    single = {name: fields[name] and _record(NodeRef, fields[name]) for name in ("cause", "symptom")}
    several = {name: [_record(NodeRef, item) for item in fields[name]] for name in ("nodes", "also")}
    return _record(Finding, fields | single | several)


def _workaround(fields: dict[str, Any]) -> Workaround:
    return _record(Workaround, fields | {"parts": [_record(Part, item) for item in fields.get("parts", [])]})


def _precision(fields: dict[str, Any]) -> PrecisionReport:
    found = _record(PrecisionReport, _with_floats(fields, "error_before", "error_after"))
    found.kept = [_record(KeptNode, item) for item in fields["kept"]]
    found.ranking = [_record(KeptNode, item) for item in fields.get("ranking", [])]
    found.measurements = [
        _record(Measurement, item | {"scores": _with_floats(item["scores"], *item["scores"])})
        for item in fields["measurements"]
    ]
    return found


def _with_floats(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return fields | {name: float(fields[name]) for name in names if fields[name] is not None}
