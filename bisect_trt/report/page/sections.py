"""The page's prose: the verdict, the findings and what goes with them."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.results import Diagnosis, Finding, NodeRef, Report, Workaround
from ...core.text import counted, listing
from ..overview import overview
from ..viewer.rows import cause_name
from ..workaround import is_found, latency_text, leaves_tensorrt, proof_text, runtime_of
from .drawing import repro_figure
from .markup import bullets, code, escaped, facts, file_link, paragraph, section


def verdict(report: Report) -> str:
    sides = report.backend and f"{report.backend} against {report.reference}"
    run = (report.model, sides, " ".join(report.flags), counted(report.probes, "build"), f"{report.seconds:.1f} s")
    word = escaped(report.verdict)
    return (
        f'<header class="{word}"><h1><span class="badge">{word}</span> bisect-trt report</h1>'
        f'<p class="summary">{escaped(report.summary, keep_lines=True)}</p>'
        f'<p class="quiet">{escaped(" · ".join(filter(None, run)))}</p></header>'
    )


def contents(report: Report) -> str:
    items = "".join(f"<dt>{title}</dt><dd>{escaped(text)}</dd>" for title, text in overview(report, 100))
    return items and f"<nav><dl>{items}</dl></nav>"


def findings(report: Report) -> Iterator[str]:
    places = {row.name: index for index, row in enumerate(report.rows)}
    for number, finding in enumerate(report.findings, 1):
        name = cause_name(finding)
        place = None if name is None else places.get(name)
        words = (
            paragraph("" if finding.summary == report.summary else finding.summary),
            _finding_facts(finding, place, "" if place is None else report.rows[place].source),
            bullets(finding.notes),
            _retries(finding),
            finding.message and f"<pre>{escaped(finding.message, keep_lines=True)}</pre>",
            finding.log_tail
            and f"<details><summary>End of the log</summary><pre>{escaped(finding.log_tail, True)}</pre></details>",
        )
        figure = repro_figure(report.directory / finding.repro, finding)
        title = f"Finding {number}: {finding.kind.replace('_', ' ')}"
        yield section(title, f'<div class="finding"><div>{"".join(words)}</div>{figure}</div>')


def diagnosis(found: Diagnosis) -> str:
    return section(f"Diagnosis: {found.kind}", paragraph(found.evidence), facts({"Fix": escaped(found.fix)}))


def workaround(found: Workaround | None) -> str:
    if found is None:
        return ""
    if not is_found(found):
        return section(
            "No workaround was found", paragraph("Tried:" if found.tried else "Nothing applied."), bullets(found.tried)
        )
    files = {
        f"Part {number}": f"{file_link(part.model)} runs on {escaped(runtime_of(part))}"
        for number, part in enumerate(found.parts, 1)
    } or {"Model": file_link(found.model) or "as it is"}
    title = "No workaround on TensorRT: ONNX Runtime runs the whole model" if leaves_tensorrt(found) else "Workaround"
    return section(
        f"{title} ({proof_text(found)})",
        facts(files | {"Build with": code(" ".join(found.flags))}),
        bullets([*found.changes, latency_text(found)]),
    )


def remarks(report: Report) -> str:
    return section("Notes", bullets(report.notices)) + section("The backend's warnings", bullets(report.warnings))


def environment(report: Report) -> str:
    known = {"model": report.model, "inputs": report.sample, "flags": " ".join(report.flags), **report.environment}
    return section("Environment", facts({name: escaped(value) for name, value in known.items()}))


def _path(node: NodeRef) -> str:
    return " > ".join([*node.path, node.name])


def _node(node: NodeRef) -> str:
    return f"{code(_path(node))} ({escaped(node.op_type)})"


def _finding_facts(finding: Finding, place: int | None, source: str) -> str:
    cause = _node(finding.cause) if finding.cause else "not narrowed to one node"
    state = "verified" if finding.verified else "<strong>not verified</strong>"
    size = counted(len(finding.nodes), "node") + ("" if finding.minimal else ", not minimal")
    return facts(
        {
            "Cause": cause + ("" if place is None else f', <a href="#row-{place + 1}">row {place + 1:,}</a>'),
            "Shows at": _node(finding.symptom) if finding.symptom and finding.symptom != finding.cause else "",
            "Source": code(source),
            "Also in": escaped(listing(map(_path, finding.also))),
            "Signal": escaped(finding.signal or ""),
            "Fails in": "" if finding.failure_rate is None else f"{finding.failure_rate:.0%} of runs",
            "Repro": f"{file_link(finding.repro)} ({size}, {state})",
            "To attach": file_link(finding.zip),
        }
    )


def _retries(finding: Finding) -> str:
    lines = "".join(
        "<tr>" + "".join(f"<td>{escaped(retry[key])}</td>" for key in ("python", "runtime", "result")) + "</tr>"
        for retry in finding.retries
    )
    return lines and f"<table><tr><th>interpreter</th><th>runtime</th><th>result</th></tr>{lines}</table>"
