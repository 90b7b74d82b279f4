"""The interactive divergence table. It needs no GPU, model, runtime or onnx."""

from ...core.results import Report


def view(report: Report) -> None:
    from .app import Viewer  # report.html shares `rows` with the viewer, and a run should not pay for Textual.

    Viewer(report).run()
