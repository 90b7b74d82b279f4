"""Write a repaired model that has been proved, with the flags to build it with."""

from __future__ import annotations

import shlex
from pathlib import Path

from ...config.spellings import our_flags, trtexec_flags
from ...core.results import Workaround
from ...core.text import listing
from ...model.save import lost_defaults, save_model
from ...probe.evaluation import Evaluation
from ...probe.outcome import Probe
from ...probe.variant import Variant


def hand_back(
    cure: Evaluation, original: Variant, proof: Probe, notes: list[str], build_only: bool, directory: Path
) -> Workaround:
    runtime, graph, config = cure.bench.runtime, cure.variant.graph, cure.variant.config
    ran = proof.result.status == "ran"
    changes = [*map(str, cure.variant.changes), *notes, *lost_defaults(original.graph, graph)]
    if proof.blank:
        changes.append(f"This data leaves nothing to compare in {listing(proof.blank)}. Check it with other data.")
    compared = ran and not proof.blank
    workaround = Workaround(compared or build_only, changes=changes, checked="run" if compared else "build")
    if graph is not original.graph or runtime.converts(config):
        workaround.model = "workaround.onnx"
        save_model(cure.bench.subject.as_built(graph, config), directory / workaround.model)
    left = runtime.after_conversion(config)
    workaround.flags = list(map(shlex.quote, (trtexec_flags if runtime.is_tensorrt else our_flags)(left)))
    if optimizers := list(config.disabled_optimizers or ()):
        workaround.flags.append(f"disabled_optimizers={optimizers}")
    seconds = cure.latency() if ran else None
    workaround.latency_ms = seconds and round(seconds * 1000, 4)
    return workaround
