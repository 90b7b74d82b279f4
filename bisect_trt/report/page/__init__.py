"""report.html: one file that loads nothing, and reads in full without its script."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from ...core.results import Report
from ..folder import PAGE
from . import sections
from .markup import escaped
from .nodes import NodeLinks
from .plot import plot_section, samples_section
from .ranges import precision_section, range_section
from .table import table_section


def write_page(report: Report) -> None:
    style, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # Should a name ever escape its quoting, the browser still runs nothing but these two and fetches nothing.
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    nodes = NodeLinks(report)
    parts = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escaped(report.model or 'bisect-trt')}: {escaped(report.verdict)}</title>",
        f"<style>{style}</style></head><body><main>",
        sections.verdict(report),
        sections.contents(report),
        *sections.findings(report, nodes),
        *sections.diagnoses(report),
        precision_section(report, nodes),
        sections.workaround(report.workaround),
        samples_section(report),
        plot_section(report),
        range_section(report.rows),
        table_section(report),
        sections.remarks(report),
        sections.environment(report),
        f"</main><script>{script}</script></body></html>\n",
    )
    (report.directory / PAGE).write_text("\n".join(filter(None, parts)), encoding="utf-8", newline="\n")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
