"""What `bisect-trt precision` studies: the formats that follow from the flags and the model, or why it cannot."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from ...compare.accuracy import Budget
from ...compare.power import only_nan
from ...config.build import BuildConfig
from ...core.errors import InputError
from ...core.text import listing, quoted
from ...model import operators
from ...model.build_config import quantized_formats
from ...model.case import Case
from ...model.graph import Graph
from ...model.precision import ConversionError, to_fp32
from ...model.values import BFLOAT16, FLOAT16
from ...probe.bench import Bench
from ...reference.kernels import RunFailed, Unsupported
from .calibrate import CalibratedLayers, has_layers
from .dequantize import Dequantizer
from .given_pairs import GivenPairs
from .repairs import Repairs, flagged_half, held_nodes, own_half
from .simulation import Simulation


class Untellable(Exception):
    """The model cannot be held to a budget. The message says why."""


def simulate(bench: Bench, cases: Sequence[Case], budget: Budget, float_model: Graph | None) -> Repairs:
    """With no flag, a model is studied in the types that it has, or else in fp16."""
    graph, config = cases[0].graph, bench.config
    _check_formats(graph, config, float_model)
    if any(proto.op_type in operators.RANDOM for proto in graph.reached(node.proto for node in graph.nodes)):
        raise Untellable("The model draws random numbers, so no two runs agree. Export it with those as inputs.")
    own, flagged, held = own_half(graph), flagged_half(config), held_nodes(config, graph)
    dequantizer: Callable[[Simulation], Dequantizer] | None = None
    if graph.quantized:
        dequantizer = partial(GivenPairs, graph=graph, float_model=float_model)
    elif config.int8:
        _check_calibration(graph, cases, held)
        dequantizer = partial(CalibratedLayers, graph=graph if own is None else to_fp32(graph), held=held)
    half = next((dtype for dtype in (flagged, own) if dtype is not None), None if dequantizer else FLOAT16)
    typed = own is not None and own == half and (graph.quantized or not config.int8)
    bench.progress("Simulating the model")
    try:
        repairs = Repairs(bench.reference, cases, budget, half, held, typed, dequantizer, bench.progress)
    except RunFailed as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on this data, at {error}\n"
            "There is no right answer to compare with. Give real data with --input, or fix the export."
        ) from error
    except Unsupported as error:
        raise Untellable(f"ONNX Runtime cannot run {quoted(str(error))}, so the model cannot be simulated.") from error
    except ConversionError as error:
        raise Untellable(f"The model cannot be converted: {error}. Export it at a later opset.") from error
    _check_truth(repairs)
    return repairs


def config_for(repairs: Repairs, bench: Bench) -> BuildConfig:
    """The flags that build the model as it was simulated."""
    by_flag = not repairs.typed or bench.runtime.picks_types(bench.config)
    flags = {"fp16": by_flag and repairs.half == FLOAT16, "bf16": by_flag and repairs.half == BFLOAT16}
    return dataclasses.replace(bench.config, **flags)  # type: ignore[arg-type]


def _check_formats(graph: Graph, config: BuildConfig, float_model: Graph | None) -> None:
    """An answer for another format than the one that was asked for would be no answer."""
    if float_model is not None and not graph.quantized:
        raise InputError("--float-model is for a model with QuantizeLinear and DequantizeLinear nodes. Drop it.")
    formats = quantized_formats(graph)
    if config.fp8 and "fp8" not in formats:
        raise InputError(
            "--fp8 needs a model with QuantizeLinear and DequantizeLinear nodes in fp8, and this one has none. "
            "Quantise it to fp8 first, or drop --fp8. A float model can be quantised here with --int8."
        )
    if config.int8 and formats and "int8" not in formats:
        raise InputError(f"The model is quantised to {' and '.join(formats)}. Drop --int8, or give the float model.")


def _check_calibration(graph: Graph, cases: Sequence[Case], held: Sequence[str]) -> None:
    if len(cases) < 2:
        raise InputError(
            "--int8 calibrates on half of the samples and checks the result on the rest, so it needs at least two. "
            "Give real data with --input, such as a folder with a few dozen samples."
        )
    if not has_layers(graph, held):
        raise InputError(
            "The model has no Conv, ConvTranspose, Gemm or MatMul outside a body to quantise. Drop --int8."
        )


def _check_truth(repairs: Repairs) -> None:
    found = repairs.dequantizer
    if repairs.half is None and found and not found.removable:
        raise Untellable(
            "The model has no Q/DQ pair on an activation to take out. If only its weights are quantised, give the "
            "original with --float-model. If it uses integer operators, quantise it again in the QDQ format."
        )
    for outputs in repairs.simulation.expected[: len(repairs.simulation.given)]:
        if not outputs or any(only_nan(array) for array in outputs.values()):
            raise Untellable("In fp32 too, an output is all NaN or no tensor. Give data that suits the model.")
    if isinstance(found, GivenPairs) and found.doubtful:
        raise Untellable(
            f"The range of {listing(found.doubtful, 4)} cuts off much of its tensor. Either that is the work of a Clip "
            "which was folded into it, or it was calibrated on other data. Give the original with --float-model."
        )
