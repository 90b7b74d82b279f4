"""Write a split model: its parts, the script that runs them, and what tells the user how."""

from __future__ import annotations

import dataclasses
import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....config.build import BuildConfig
from ....config.spellings import our_flags, trtexec_flags
from ....config.values import matches, parse_types
from ....core.results import Part, Workaround
from ....core.text import counted, listing, printable
from ....model.case import Profile
from ....model.graph import Graph, Node
from ....model.save import save_model
from ....model.spec import TensorSpec
from ....probe.bench import Bench
from ....probe.variant import Variant

_SCRIPT = Path(__file__).with_name("run_parts.py")
_UNSPLIT = "unsplit.onnx"


class PartModel(NamedTuple):
    graph: Graph
    is_engine: bool
    profile: Profile


def config_of(graph: Graph, config: BuildConfig) -> BuildConfig:
    """The config without the types of layers and tensors that lie in other parts."""
    layers = [node.name for node in graph.nodes]
    named = {
        "layer_precisions": layers,
        "layer_output_types": layers,
        "input_types": [info.name for info in graph.inputs],
        "output_types": graph.output_names,
    }
    kept: dict[str, Any] = {}
    for field, names in named.items():
        types = parse_types(getattr(config, field)).items()
        kept[field] = {key: kind for key, kind in types if any(matches(key, name) for name in names)} or None
    return dataclasses.replace(config, **kept)


def hand_back(
    bench: Bench,
    variant: Variant,
    parts: Sequence[PartModel],
    left_out: Sequence[Node],
    directory: Path,
    repaired: bool,
) -> Workaround:
    runtime, config = bench.runtime, variant.config
    entries = [_write(bench, part, directory / f"part-{number}.onnx") for number, part in enumerate(parts, 1)]
    listed = {"outputs": variant.graph.output_names, "parts": entries}
    (directory / "parts.json").write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")
    shutil.copyfile(_SCRIPT, directory / _SCRIPT.name)
    workaround = Workaround(False, changes=[*variant.changes, _summary(parts, left_out)])
    workaround.parts = [Part(entry["model"], entry["runs_on"]) for entry in entries]
    if any(part.is_engine for part in parts):
        spell = trtexec_flags if runtime.is_tensorrt else our_flags
        workaround.flags = list(map(shlex.quote, spell(runtime.after_conversion(config))))
        if repaired:
            save_model(variant.graph, directory / _UNSPLIT)
        excluded = printable(",".join(dict.fromkeys(node.op_type for node in left_out)))
        workaround.changes += [
            f"{_SCRIPT.name} runs the parts in turn. parts.json has each engine's profile, which covers the shapes "
            "that were checked. For others, the script builds a wider engine.",
            f"Or let ONNX Runtime split {_UNSPLIT if repaired else 'your model'}: give its TensorRT provider the "
            f"option trt_op_types_to_exclude={excluded} (nv_op_types_to_exclude for TensorRT-RTX). That was not run.",
        ]
    return workaround


def _write(bench: Bench, part: PartModel, path: Path) -> dict[str, Any]:
    """Save the part, and return its entry in parts.json."""
    graph, config = part.graph, config_of(part.graph, bench.config)
    save_model(bench.subject.as_built(graph, config) if part.is_engine else graph, path)
    entry: dict[str, Any] = {"model": path.name, "runs_on": "tensorrt" if part.is_engine else "onnxruntime"}
    entry["inputs"] = [info.name for info in graph.inputs]
    entry["outputs"] = {spec.name: getattr(spec.dtype, "name", None) for spec in map(TensorSpec.of, graph.outputs)}
    if part.is_engine and bench.runtime.is_tensorrt:
        words = bench.runtime.polygraphy_line(bench.runtime.after_conversion(config), {}, bench.subject.plugins)
        entry["environment"] = dict(word.split("=", 1) for word in words[: words.index("polygraphy")])
        entry["flags"] = words[words.index("--trt") + 1 :]
        entry["profile"] = part.profile
        ranging = [spec for spec in map(TensorSpec.of, graph.inputs) if spec.name in part.profile]
        entry["shape_inputs"] = [spec.name for spec in ranging if not spec.dynamic]
    return entry


def _summary(parts: Sequence[PartModel], left_out: Sequence[Node]) -> str:
    names = listing(node.name for node in left_out)
    engines = [part for part in parts if part.is_engine]
    if not engines:
        return f"No part is left for TensorRT: nothing repairs {names}, so the whole model runs on ONNX Runtime."
    inside, every = (
        {node for part in group for node in part.graph.nodes if node.op_type != "Constant"}
        for group in (engines, parts)
    )
    return (
        f"Split the model into {counted(len(parts), 'part')}, since nothing repairs {names}. {len(inside):,} of its "
        f"{counted(len(every), 'node')} run in {counted(len(engines), 'engine')}, and the rest on ONNX Runtime."
    )
