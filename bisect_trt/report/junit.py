"""The report as JUnit XML, which CI systems show as test results."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree import ElementTree

from ..core.errors import InputError
from ..core.results import Report
from ..core.text import error_text, printable, quoted

_TAGS = {"fault": "failure", "inconclusive": "error"}


def clear_junit(path: Path) -> None:
    """Remove an earlier run's results, which CI would take for this run's if it ended early. Any other file stays."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not (path.is_file() and _is_junit(path)):
            raise InputError(f"{quoted(str(path))} exists and is no JUnit file. Choose another --junit.")
        path.write_bytes(b"")
        path.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {quoted(str(path))}: {error.strerror}. Choose another --junit.") from error


def _is_junit(path: Path) -> bool:
    with path.open("rb") as stream:
        return bool(re.match(rb"\s*(<\?xml[^>]*>\s*)?<testsuite|$", stream.read(256)))


def write_junit(report: Report, path: Path) -> None:
    """One case for each sample, finding and diagnosis. They all pass only if the verdict is "agree"."""
    cases = [
        ("samples", sample.name, sample.verdict, f"Relative L2 error: {error_text(sample.error)}", "")
        for sample in report.samples
    ]
    for number, finding in enumerate(report.findings, 1):
        name = f"finding {number}" + (f": {finding.cause.name}" if finding.cause else "")
        details = "\n".join([*finding.notes, f"Repro: {report.directory / (finding.zip or finding.repro)}"])
        cases.append(("findings", name, "fault", finding.summary, details))
    cases += [("diagnoses", item.kind, "fault", item.evidence, item.fix) for item in report.diagnoses]
    if report.verdict not in {case[2] for case in cases}:
        cases.append(("run", "verdict", report.verdict, report.summary, ""))

    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(report.model), time=str(report.seconds))
    for group, name, verdict, message, details in cases:
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(f"{report.model}.{group}"), name=printable(name)
        )
        if verdict in _TAGS:
            outcome = ElementTree.SubElement(case, _TAGS[verdict], type=verdict, message=printable(message))
            outcome.text = printable(details or report.summary, keep_lines=True)
        else:
            ElementTree.SubElement(case, "system-out").text = printable(message)
    for count, found in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        suite.set(count, str(len(suite.findall(found))))
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
