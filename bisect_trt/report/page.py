"""report.html."""

from ..results import Report


def write_page(report: Report) -> None:
    (report.directory / "report.html").write_text("")
