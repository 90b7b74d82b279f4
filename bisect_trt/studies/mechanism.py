"""Name what a fault sits in: the engine's fused layers and tactics, or ONNX Runtime's optimiser passes."""

from __future__ import annotations

import re
from typing import Any

from ..core.text import listing, quoted
from ..model.graph import Graph, Node
from ..probe.bench import Bench
from ..probe.fault import Fault, compute_nodes
from ..probe.request import Request
from ..probe.retries import builds
from ..remedies.settings import disabling, has_tactic
from .locate.investigation import Investigation
from .locate.reducer import delta_debug

_MOST_LAYERS_NAMED = 4
# The log names every pass but these, which run inside "Level1_RuleBasedTransformer". Unknown names do no harm.
_RULES = (
    "CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion "
    "EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip GemmSumFusion "
    "GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion "
    "Pad_Fusion PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination"
)


def with_mechanism(fault: Fault, investigation: Investigation) -> Fault:
    layers = investigation.whole.result.layers if investigation.whole else []
    return fault.but(
        engine_layers=engine_layers(fault, investigation.recording.graph, layers),
        optimizers=_guilty_optimizers(
            fault, investigation.bench.with_config(fault.config or investigation.bench.config)
        ),
    )


def mechanism_notes(fault: Fault) -> list[str]:
    if fault.optimizers:
        return [
            f"It needs the optimiser's {listing(fault.optimizers)}: disabled_optimizers={fault.optimizers} cures it."
        ]
    parts = [
        f"{layer['type']} layer {quoted(layer['name'])}".lstrip()
        + (f" (tactic {layer['kernel'] or layer['tactic']})" if layer["kernel"] or has_tactic(layer) else "")
        for layer in fault.engine_layers
    ]
    shown = "; ".join(parts[:_MOST_LAYERS_NAMED] + ["and others"] * (len(parts) > _MOST_LAYERS_NAMED))
    return [f"In the model's engine, this is in the {shown}."] if parts else []


def engine_layers(fault: Fault, graph: Graph, layers: list[Any]) -> list[dict[str, Any]]:
    """`layers` are the inspector's, for the whole model's engine."""
    positions = {node.position[0] for node in compute_nodes(fault.cut.graph.nodes)}
    members = [node for node in graph.nodes if node.position[0] in positions]
    found = []
    for layer in layers:
        held = _held(layer, graph, members) if isinstance(layer, dict) else []
        if held:
            tactic = {"tactic": layer.get("TacticValue", ""), "kernel": layer.get("TacticName", "")}
            found.append({"name": layer["Name"], "type": layer.get("LayerType", ""), **tactic, "nodes": held})
    return found


def _held(layer: dict[str, Any], graph: Graph, members: list[Node]) -> list[str]:
    """A layer names its nodes, unless it has many. Then they are those between its inputs and its outputs."""
    if layer.get("LayerType") in ("Reformat", "NoOp") and "Reformatting" in layer["Name"]:
        return []
    text = f"{layer['Name']} {layer.get('Metadata', '')}"
    inputs, outputs = ({tensor["Name"] for tensor in layer.get(side, ())} for side in ("Inputs", "Outputs"))
    traceable = inputs <= {*graph.producer, *graph.consumers} and "ForeignNode" in text
    between = graph.ancestors(outputs, stop=inputs.__contains__) if traceable else []
    return [
        node.name
        for node in members
        if node in between or re.search(rf"(?<![\w/]){re.escape(node.name)}(?![\w/])", text)
    ]


def _guilty_optimizers(fault: Fault, bench: Bench) -> list[str]:
    """The fewest passes that `disabled_optimizers` needs to cure the fault's nodes. Empty if none do."""
    if bench.runtime.is_tensorrt or fault.blame != "backend" or fault.kind in ("parse_error", "timeout"):
        return []
    log = bench.subject.run(Request.of(fault.cut, bench.config, until="build", inspect=True)).log
    passes = list(dict.fromkeys(re.findall(r"GraphTransformer (\w+) modified", log)))
    fewest: list[str] = []

    def cures(names: list[str]) -> list[str] | None:
        other = bench.with_config(disabling(bench.config, "disabled_optimizers", names))
        if not all(probe.passed for probe in builds(other, fault.cut, fault.tries)):
            return None
        fewest[:] = names
        return names

    # A pass that only makes way for the faulty one cures it too. So the narrow rules, and later passes, go first.
    candidates = [*_RULES.split(), *reversed(passes)]
    if passes and cures(candidates):
        delta_debug(candidates, cures)
    return sorted(fewest)
