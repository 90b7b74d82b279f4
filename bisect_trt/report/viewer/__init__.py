"""The interactive divergence table. It needs no GPU, model, runtime or onnx."""

from ...core.results import Report


def view(report: Report) -> None:
    from .app import Viewer  # Only a user who opens the viewer should wait for Textual.

    Viewer(report).run()
