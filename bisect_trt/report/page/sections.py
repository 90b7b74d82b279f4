"""The page's prose: the verdict, the findings and what goes with them."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.results import Finding, Report, Workaround
from ...core.text import counted
from ..overview import UNCONFIRMED, next_step, overview, own_summary, run_text, stop_text
from ..remarks import notices, warning_texts
from ..rows import source_of
from ..workaround import is_found, latency_text, leaves_tensorrt, proof_text, runtime_of
from .drawing import repro_figure
from .markup import bullets, code, escaped, facts, file_link, filter_link, link, paragraph, prose, section
from .nodes import NodeLinks
from .table import has_table


def verdict(report: Report) -> str:
    run = (report.model, " ".join(report.flags), run_text(report))
    word, stop, step = escaped(report.verdict), stop_text(report), next_step(report)
    parts = (
        f'<h1><span class="badge">{word}</span> bisect-trt report</h1>',
        f'<p class="summary">{prose(report.summary)}</p>',
        stop and f'<p class="stopped"><strong>Incomplete:</strong> {prose(stop)}</p>',
        step and f'<p class="next"><strong>Next:</strong> {prose(step)}</p>',
        f'<p class="quiet">{escaped(" · ".join(filter(None, run)))}</p>',
    )
    return f'<header class="{word}">{"".join(parts)}</header>'


def contents(report: Report) -> str:
    entries = [(link(anchor, title), escaped(text)) for title, text, anchor in overview(report, 100)]
    if has_table(report):
        entries.append((link("filter", "Table"), counted(len(report.rows), "node")))
    items = "".join(f"<dt>{title}</dt><dd>{text}</dd>" for title, text in entries)
    return items and f"<nav><dl>{items}</dl></nav>"


def findings(report: Report, nodes: NodeLinks) -> Iterator[str]:
    for number, finding in enumerate(report.findings, 1):
        words = (
            paragraph(own_summary(report, finding)),
            _finding_facts(report, number, finding, nodes),
            bullets(finding.notes),
            _retries(finding),
            finding.message and f"<pre>{escaped(finding.message, keep_lines=True)}</pre>",
            finding.log_tail
            and f"<details><summary>End of the log</summary><pre>{escaped(finding.log_tail, True)}</pre></details>",
        )
        figure = repro_figure(report.directory / finding.repro, finding)
        title = f"Finding {number}: {finding.kind.replace('_', ' ')}"
        yield section(
            title, f'<div class="finding"><div>{"".join(words)}</div>{figure}</div>', anchor=f"finding-{number}"
        )


def diagnoses(report: Report) -> Iterator[str]:
    for number, found in enumerate(report.diagnoses, 1):
        parts = paragraph(found.evidence), facts({"Fix": prose(found.fix)})
        yield section(f"Diagnosis: {found.kind}", *parts, anchor=f"diagnosis-{number}")


def workaround(found: Workaround | None) -> str:
    if found is None:
        return ""
    if not is_found(found):
        tried = paragraph("Tried:" if found.tried else "Nothing applied."), bullets(found.tried)
        return section("No workaround was found", *tried, anchor="workaround")
    files = {
        f"Part {number}": f"{file_link(part.model)} runs on {escaped(runtime_of(part))}"
        for number, part in enumerate(found.parts, 1)
    } or {"Model": file_link(found.model) or "as it is"}
    title = "No workaround on TensorRT: ONNX Runtime runs the whole model" if leaves_tensorrt(found) else "Workaround"
    return section(
        f"{title} ({proof_text(found)})",
        facts(files | {"Build with": code(" ".join(found.flags))}),
        bullets([*found.changes, latency_text(found)]),
        anchor="workaround",
    )


def remarks(report: Report) -> str:
    warnings = section("The backend's warnings", bullets(warning_texts(report)))
    return section("Notes", bullets(notices(report))) + warnings


def environment(report: Report) -> str:
    known = {"model": report.model, "inputs": report.sample, "flags": " ".join(report.flags), **report.environment}
    return section("Environment", facts({name: escaped(value) for name, value in known.items()}))


def _finding_facts(report: Report, number: int, finding: Finding, nodes: NodeLinks) -> str:
    cause, symptom = finding.cause, finding.symptom
    states = [counted(len(finding.nodes), "node"), *([] if finding.minimal else ["not minimal"])]
    states.append("verified" if finding.verified else "<strong>not verified</strong>")
    states += [] if finding.confirmed else [f"<strong>{UNCONFIRMED}</strong>"]
    rows = sum(row.finding == number for row in report.rows)
    return facts(
        {
            "Cause": nodes.one(cause) if cause else "not narrowed to one node",
            "Source": code(source_of(report, cause)) if cause else "",
            "Among": "" if cause else nodes.several(finding.nodes),
            "Shows at": nodes.one(symptom) if symptom and symptom != cause else "",
            "Compared with": "" if finding.counterpart is None else f"{code(finding.counterpart)} of the good model",
            "Also in": nodes.several(finding.also),
            "In the table": filter_link(f"finding:{number}", counted(rows, "row")) if rows > 1 else "",
            "Signal": escaped(finding.signal or ""),
            "Fails in": "" if finding.failure_rate is None else f"{finding.failure_rate:.0%} of runs",
            "Repro": f"{file_link(finding.repro)} ({', '.join(states)})",
            "To attach": file_link(finding.zip),
        }
    )


def _retries(finding: Finding) -> str:
    lines = "".join(
        "<tr>" + "".join(f"<td>{prose(retry[key])}</td>" for key in ("python", "runtime", "result")) + "</tr>"
        for retry in finding.retries
    )
    return lines and f"<table><tr><th>interpreter</th><th>runtime</th><th>result</th></tr>{lines}</table>"
