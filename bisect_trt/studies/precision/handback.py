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
from ...config.values import parse_types
from ...core.results import Measurement, PrecisionReport, Workaround
from ...core.text import scores_text
from ...model.build_config import quantized_formats
from ...model.float_types import FORMAT_NAMES
from ...model.save import lost_defaults, save_model
from ...model.values import FLOAT16
from ...probe.bench import Bench
from .engines import Engine
from .proof import Proof, pinned_products, weakly_typed_config
from .repairs import Proposal, Repairs

MODEL = "workaround.onnx"
PLAN = "the plan"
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
    """The error after is the backend's where its run counts, and otherwise the simulation's. This runs nothing."""
    budget, proposal, name = repairs.simulation.budget, proof.proposal, format_name(repairs)
    metric = next(iter(budget.limits))
    record = PrecisionReport(dict(budget.limits), name, before[metric])
    record.evaluations = round(repairs.simulation.runs / len(repairs.simulation.cases), 1)
    record.measurements = [
        *measured("fp32", proof.fp32),
        Measurement(f"plain {name}", "simulation", repairs.scores),
        *measured(f"plain {name}", as_is),
    ]
    record.ranking = repairs.ranking()
    if proposal is not None:
        ran = proof.engine.scores if proof.engine and proof.checked == "run" else None
        record.error_after = (ran or proposal.scores).get(metric)
        record.kept, record.explanation, record.minimal = proposal.kept, list(proposal.sentences), proposal.minimal
        record.measurements += [Measurement(PLAN, "simulation", proposal.scores), *measured(PLAN, proof.engine)]
        record.headroom = proposal.headroom
        record.files = [name for name in _SETTINGS if (directory / name).exists()]
        if not proposal.minimal:
            record.explanation.append("The search did not try each node singly, so the plan may not be minimal.")
        record.explanation += filter(None, [proof.evidence, _no_gain(proof)])
    return record


def hand_back(directory: Path, bench: Bench, repairs: Repairs, as_is: Engine | None, proof: Proof) -> Workaround:
    """Write the files of a plan that stands."""
    proposal, engine = proof.proposal, proof.engine
    if proposal is None:
        what = f"No plan in {format_name(repairs)}" if repairs.dequantizer else "Nothing short of fp32"
        return Workaround(False, tried=proof.tried or [f"{what} meets the budget of {repairs.simulation.budget}."])
    config = engine.config if engine else bench.config
    save_model(proposal.graph, directory / MODEL)
    if proposal.layers or pinned_products(config, proposal):
        weak = weakly_typed_config(dataclasses.replace(config, strongly_typed=False), repairs, proposal)
        _write_layer_settings(directory, weak, proposal)
    workaround = Workaround(
        proof.checked == "run",
        MODEL,
        changes=[*proposal.changes, *lost_defaults(repairs.simulation.given[0].graph, proposal.graph)],
        tried=proof.tried,
        checked=proof.checked,
    )
    if engine is not None and as_is is not None:
        flags = trtexec_flags(config) if bench.runtime.is_tensorrt else our_flags(config)
        workaround.flags = [shlex.quote(flag) for flag in flags]
        workaround.latency_ms, workaround.original_latency_ms = (
            timed.measurement("").latency_ms for timed in (engine, as_is)
        )
    return workaround


def bf16_advice(repairs: Repairs) -> list[str]:
    if repairs.half == FLOAT16 and repairs.simulation.misses(repairs.scores) and (scores := repairs.bf16_scores()):
        return [
            f"bf16 meets the budget with no node in fp32 ({scores_text(scores)} in simulation). "
            "If your TensorRT and GPU have it, use --bf16."
        ]
    return []


def _no_gain(proof: Proof) -> str | None:
    plan, full = (engine and engine.latency for engine in (proof.engine, proof.fp32))
    if not plan or not full or plan < full:
        return None
    return "On this machine the plan is no faster than fp32. Unless its size matters, build in fp32."


def measured(name: str, engine: Engine | None) -> Sequence[Measurement]:
    return [engine.measurement(name)] if engine and engine.built else []


def _write_layer_settings(directory: Path, config: BuildConfig, proposal: Proposal) -> None:
    line = shlex.join(["trtexec", f"--onnx={MODEL}", *trtexec_flags(config)])
    (directory / _SETTINGS[0]).write_text(f'{line} "$@"\n', encoding="utf-8")
    # A builder makes several layers of some nodes, and the flags name them all.
    held = (name for name, kind in parse_types(config.layer_precisions).items() if kind == "fp32" and "*" not in name)
    layers = list(dict.fromkeys([*proposal.layers, *held]))
    switches = [name.upper() for name in ("fp16", "bf16", "int8", "fp8") if getattr(config, name)]
    flags = [f"set_flag(trt.BuilderFlag.{name})" for name in (*switches, "OBEY_PRECISION_CONSTRAINTS")]
    flags += [] if config.tf32 else ["clear_flag(trt.BuilderFlag.TF32)"]
    script = _SCRIPT.format(
        model=MODEL,
        layers=pprint.pformat(layers, width=110, compact=True),
        products=pprint.pformat(pinned_products(config, proposal), width=100, compact=True),
        half="bfloat16" if config.bf16 else "float16",
        flags="".join(f"    config.{flag}\n" for flag in flags),
    )
    (directory / _SETTINGS[1]).write_text(script, encoding="utf-8")
