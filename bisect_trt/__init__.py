"""Find the first node that TensorRT gets wrong in an ONNX model."""

from .api import bisect, check_export, diff, precision
from .core.errors import BisectError, InputError, SetupError
from .core.results import Diagnosis, Finding, NodeRef, Report, Row, Workaround
from .core.version import VERSION as __version__
from .report.folder import load_report
from .run.options import Options

__all__ = [
    "BisectError",
    "Diagnosis",
    "Finding",
    "InputError",
    "NodeRef",
    "Options",
    "Report",
    "Row",
    "SetupError",
    "Workaround",
    "__version__",
    "bisect",
    "check_export",
    "diff",
    "load_report",
    "precision",
]
