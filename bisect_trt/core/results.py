"""What a run found, as plain records. `report.json` and `table.json` hold these fields; see docs/report.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SCHEMA_VERSION = 1

Verdict = Literal["agree", "fault", "inconclusive"]
Kind = Literal["mismatch", "zero", "nonfinite", "shape", "parse_error", "build_error", "run_error", "crash", "timeout"]
Blame = Literal["backend", "overflow", "underflow"]
Category = Literal["unsupported", "limit", "export", "precision", "bug"]
Checked = Literal["run", "build", "simulation"]
Status = Literal[
    "cause", "symptom", "involved", "suspect", "overflow", "underflow", "inherited", "ok", "unchecked", "folded"
]


@dataclass
class NodeRef:
    """A node of the user's model. `path` lists the If, Loop, Scan and function calls around it, outermost first.

    `module` is the innermost PyTorch module that it came from, and `source` that module's own file and line.
    """

    name: str
    op_type: str
    outputs: list[str] = field(default_factory=list)
    path: list[str] = field(default_factory=list)
    module: str = ""
    source: str = ""


@dataclass
class Finding:
    """One independent fault. `cause` is None when the search ended before any one node could be blamed.

    It is not `confirmed` while the untouched model has yet to fail too. In a diff, `counterpart` is the tensor of the
    good file that the cause was compared with.
    """

    kind: Kind
    cause: NodeRef | None
    symptom: NodeRef | None
    summary: str
    repro: str
    verified: bool
    minimal: bool = True
    blame: Blame = "backend"
    notes: list[str] = field(default_factory=list)
    message: str = ""
    log_tail: str = ""
    signal: str | None = None
    nodes: list[NodeRef] = field(default_factory=list)
    also: list[NodeRef] = field(default_factory=list)
    hidden_by_marking: bool = False
    failure_rate: float | None = None
    zip: str | None = None
    real_values: list[str] | None = None
    retries: list[dict[str, str]] = field(default_factory=list)
    category: Category | None = None
    optimizers: list[str] = field(default_factory=list)
    engine_layers: list[dict[str, Any]] = field(default_factory=list)
    confirmed: bool = True
    counterpart: str | None = None


@dataclass
class Diagnosis:
    """A fault outside the model's nodes: in the user's program, engine or export."""

    kind: str
    evidence: str
    fix: str = ""


@dataclass
class Part:
    """One file of a split model. Tensors pass between the parts by name."""

    model: str
    runs_on: Literal["tensorrt", "onnxruntime"]


@dataclass
class Workaround:
    """A verified way around the findings or, when `verified` is false, only the list of what was tried.

    One that could not be run still has its `model`, and `checked` says how far its proof goes.
    """

    verified: bool
    model: str | None = None
    flags: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    latency_ms: float | None = None
    original_latency_ms: float | None = None
    checked: Checked | None = None
    parts: list[Part] = field(default_factory=list)


@dataclass
class KeptNode(NodeRef):
    """A node held in fp32, or a quantiser taken out. `reason` starts with its kind and a colon."""

    reason: str = ""


@dataclass
class Measurement:
    """One variant of the model. `source` says where its figures come from, and `scores` has a value for each metric."""

    name: str
    source: Checked
    scores: dict[str, float]
    engine_bytes: int | None = None
    latency_ms: float | None = None
    weight_bytes: int | None = None
    file: str | None = None


@dataclass
class PrecisionReport:
    """The errors are in the budget's first metric. `files` have the plan's settings for weakly typed builders.

    `evaluations` counts the reference's runs, in passes over all the samples.
    """

    budget: dict[str, float]
    format: str
    error_before: float
    error_after: float | None = None
    kept: list[KeptNode] = field(default_factory=list)
    minimal: bool = True
    evaluations: float = 0.0
    headroom: float | None = None
    explanation: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    recommended: str | None = None
    ranking: list[KeptNode] = field(default_factory=list)


@dataclass
class SampleResult:
    """`error` is the largest relative L2 error of an output, or None for a sample that was not compared."""

    name: str
    verdict: Verdict
    error: float | None = None


@dataclass
class Steps:
    """A loop that feeds outputs back. For tokens, `margin` lies between the best two at the `first_difference`."""

    count: int
    first_difference: int | None = None
    margin: float | None = None


@dataclass
class Row:
    """One node of the divergence table, described by its worst output.

    `local` and `accumulated` are relative L2 errors, infinite when shapes or NaN patterns differ. `zeros` and
    `nonfinite` are shares of the backend's elements. All four are None for a node that was not compared.
    A "folded" node is arithmetic on constants and shapes, which the builder does. `finding` counts from 1.
    `provider` is where ONNX Runtime ran the node, on the backend ort:tensorrt.
    With `simulated`, the errors come from 16 bits simulated on the reference. `peak` and `median` are magnitudes in
    fp32, and `kept` is the reason for which a plan holds the node in higher precision.
    """

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    shape: list[int] | None = None
    dtype: str = ""
    status: Status = "unchecked"
    kind: Kind | None = None
    local: float | None = None
    accumulated: float | None = None
    zeros: float | None = None
    nonfinite: float | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    source: str = ""
    detail: dict[str, Any] = field(default_factory=dict)
    provider: str = ""
    simulated: bool = False
    peak: float | None = None
    median: float | None = None
    kept: str = ""
    module: str = ""
    finding: int | None = None


@dataclass
class Report:
    """The outcome of one run. Paths in it are relative to `directory`.

    It is not `complete` while the run goes on, nor after the run was stopped or killed.
    """

    verdict: Verdict
    summary: str
    directory: Path
    probes: int = 0
    whole_model_builds: int = 0
    seconds: float = 0.0
    model: str = ""
    sample: str = ""
    findings: list[Finding] = field(default_factory=list)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    workaround: Workaround | None = None
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    backend: str = ""
    reference: str = ""
    flags: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list, repr=False)
    caveats: list[str] = field(default_factory=list)
    samples: list[SampleResult] = field(default_factory=list)
    precision: PrecisionReport | None = None
    steps: Steps | None = None
    complete: bool = True

    @property
    def exit_status(self) -> int:
        return {"agree": 0, "fault": 1, "inconclusive": 3}[self.verdict]


@dataclass
class Checkup:
    """What `bisect-trt doctor` found."""

    machine: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    runtimes: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
