"""Write a plan out: the typed model, the settings for builders that pick types themselves, and the report's records."""

from __future__ import annotations

import dataclasses
import pprint
import shlex
from collections.abc import Sequence
from pathlib import Path

from ...compare.accuracy import Scores
from ...config.build import BuildConfig
from ...config.spellings import our_flags, trtexec_flags
from ...core.results import Measurement, PrecisionReport, Report, Workaround
from ...core.text import listing, scores_text
from ...model.build_config import quantized_formats
from ...model.float_types import FORMAT_NAMES
from ...model.operators import DEQUANTIZERS, PRODUCTS, QUANTIZERS
from ...model.save import save_model
from ...model.values import FLOAT16
from ...probe.bench import Bench
from .engines import Engine
from .proof import Proof, pinned_products, weakly_typed_config
from .repairs import Proposal, Repairs

MODEL = "workaround.onnx"
_SETTINGS = ("weakly_typed.sh", "weakly_typed.py")
_SCRIPT = '''"""For TensorRT 8 and 10. Parse {model}, then call hold_in_fp32 before you build."""

import tensorrt as trt

LAYERS = {layers}
PRODUCTS_IN_16_BITS = {products}


def hold_in_fp32(network, config):
{flags}    for layer in network:
        if layer.name in LAYERS:
            layer.precision = trt.float32
            for index in range(layer.num_outputs):
                layer.set_output_type(index, trt.float32)
        elif layer.name in PRODUCTS_IN_16_BITS:
            layer.precision = trt.{half}
'''


def format_name(repairs: Repairs) -> str:
    names = quantized_formats(repairs.model) if repairs.dequantizer else []
    names += [] if repairs.half is None else [FORMAT_NAMES[repairs.half]]
    return " and ".join(names) or "fp32"


def precision_record(
    repairs: Repairs, as_is: Engine | None, proof: Proof, before: Scores, directory: Path
) -> PrecisionReport:
    """The error after is the backend's where its run counts, and otherwise the simulation's."""
    budget, proposal, name = repairs.simulation.budget, proof.proposal, format_name(repairs)
    metric = next(iter(budget.limits))
    record = PrecisionReport(dict(budget.limits), name, before[metric])
    record.evaluations = round(repairs.simulation.runs / len(repairs.simulation.cases), 1)
    record.measurements = [
        *_measured("fp32", proof.fp32),
        Measurement(f"plain {name}", "simulation", repairs.scores),
        *_measured(f"plain {name}", as_is),
    ]
    if proposal is not None:
        ran = proof.engine.scores if proof.engine and proof.checked == "run" else None
        record.error_after = (ran or proposal.scores)[metric]
        record.kept, record.explanation, record.minimal = proposal.kept, list(proposal.sentences), proposal.minimal
        record.measurements += [Measurement("the plan", "simulation", proposal.scores)]
        record.measurements += _measured("the plan", proof.engine)
        if repairs.half is not None:
            products = sum(node.op_type in PRODUCTS for node in proposal.kept)
            record.explanation.append(f"Matrix products and convolutions in fp32: {products or 'none'}.")
        if repairs.half == FLOAT16:
            record.headroom = proposal.margin.headroom
            record.explanation.append(
                f"fp16 ends at 65,504. "
                f"The plan still holds if the values that it leaves in fp16 grow {record.headroom:g} times."
            )
        record.files = [name for name in _SETTINGS if (directory / name).exists()]
        if not proposal.minimal:
            record.explanation.append("The model is too slow to try each node singly, so the plan may not be minimal.")
        record.explanation += filter(None, [proof.evidence, _no_gain(proof)])
    if repairs.half == FLOAT16 and budget.spent(repairs.scores) > 1 and (scores := repairs.bf16_scores()):
        record.explanation.append(
            f"bf16 meets the budget with no node in fp32 ({scores_text(scores)} in simulation). "
            "If your TensorRT and GPU have it, use --bf16."
        )
    return record


def hand_back(report: Report, bench: Bench, repairs: Repairs, as_is: Engine | None, proof: Proof) -> Workaround:
    """Write the files of a plan that stands."""
    proposal, engine = proof.proposal, proof.engine
    if proposal is None:
        nothing = [f"Nothing short of fp32 meets the budget of {repairs.simulation.budget}."]
        return Workaround(False, tried=proof.tried or nothing)
    config = engine.request.config if engine else bench.config
    save_model(proposal.graph, report.directory / MODEL)
    if proposal.layers or pinned_products(config, proposal):
        weak = weakly_typed_config(dataclasses.replace(config, strongly_typed=False), repairs, proposal)
        _write_layer_settings(report, weak, proposal)
    workaround = Workaround(
        proof.checked == "run",
        MODEL,
        changes=_changes(repairs, proposal),
        tried=proof.tried,
        checked=proof.checked,
    )
    if engine is not None and as_is is not None:
        flags = trtexec_flags(config) if bench.runtime.is_tensorrt else our_flags(config)
        workaround.flags = [shlex.quote(flag) for flag in flags]
        workaround.latency_ms, workaround.original_latency_ms = (
            measured.measurement("").latency_ms for measured in (engine, as_is)
        )
    return workaround


def _no_gain(proof: Proof) -> str | None:
    plan, full = (engine and engine.latency for engine in (proof.engine, proof.fp32))
    if not plan or not full or plan < full:
        return None
    return "On this machine the plan is no faster than fp32. Unless its size matters, build in fp32."


def _measured(name: str, engine: Engine | None) -> Sequence[Measurement]:
    return [engine.measurement(name)] if engine and engine.built else []


def _changes(repairs: Repairs, proposal: Proposal) -> list[str]:
    pairs = [node.name for node in proposal.kept if node.op_type in QUANTIZERS | DEQUANTIZERS and repairs.dequantizer]
    nodes = [node.name for node in proposal.kept if node.name not in pairs]
    changes = [f"Took out the Q/DQ pairs of {listing(pairs)}."] if pairs else []
    if nodes:
        changes.append(f"Kept {listing(nodes)} in fp32 with explicit casts.")
    elif repairs.half is not None:
        changes.append("Gave each node its type explicitly.")
    return changes


def _write_layer_settings(report: Report, config: BuildConfig, proposal: Proposal) -> None:
    line = shlex.join(["trtexec", f"--onnx={MODEL}", *trtexec_flags(config)])
    (report.directory / _SETTINGS[0]).write_text(f'{line} "$@"\n', encoding="utf-8")
    switches = [name.upper() for name in ("fp16", "bf16", "int8", "fp8") if getattr(config, name)]
    flags = [f"set_flag(trt.BuilderFlag.{name})" for name in (*switches, "OBEY_PRECISION_CONSTRAINTS")]
    flags += [] if config.tf32 else ["clear_flag(trt.BuilderFlag.TF32)"]
    script = _SCRIPT.format(
        model=MODEL,
        layers=pprint.pformat(proposal.layers, width=110, compact=True),
        products=pprint.pformat(pinned_products(config, proposal), width=100, compact=True),
        half="bfloat16" if config.bf16 else "float16",
        flags="".join(f"    config.{flag}\n" for flag in flags),
    )
    (report.directory / _SETTINGS[1]).write_text(script, encoding="utf-8")
