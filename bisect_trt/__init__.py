"""Find the first node that TensorRT gets wrong in an ONNX model."""

from .api import bisect
from .errors import BisectError, InputError, SetupError
from .options import Options
from .report.folder import load_report
from .results import Diagnosis, Finding, NodeRef, Report, Row, Workaround
from .version import VERSION as __version__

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
    "load_report",
]
