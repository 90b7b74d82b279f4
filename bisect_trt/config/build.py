"""BuildConfig, whose fields are the table of build flags. Options, the command line and repros all come from it."""

# ruff: noqa: RUF009 - each call gives a dataclass field
from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import dialects
from .flag import Converted, Flag, Spelling, flag
from .values import (
    one_of,
    parse_level,
    parse_path,
    parse_size,
    parse_tactic_sources,
    parse_types,
    tactic_sources_text,
    type_for,
    types_text,
)

_TENSORRT, _CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"
Types = str | Mapping[str, str] | None


def _precision(name: str, help: str, in_provider: bool = True) -> Any:
    spelt, options = f"--{name}", {_TENSORRT: f"trt_{name}_enable"} if in_provider else {}
    return flag(False, spelt, help, spelt, spelt, f"BuilderFlag.{name.upper()}", name, options, weak=True)


def _types(ours: str, help: str, trtexec: Spelling, polygraphy: str, builder: str) -> Any:
    spelling = polygraphy and Converted(f"{polygraphy} {{}}", dialects.write_types, dialects.read_types)
    return flag(
        None, ours, help, trtexec, spelling, builder, metavar="SPEC", parse=parse_types, text=types_text, weak=True
    )


def _pool(ours: str, help: str, trtexec: str, pool: str, providers: Mapping[str, str]) -> Any:
    return flag(
        None,
        ours,
        help,
        trtexec=Converted(f"--memPoolSize={trtexec}:{{}}", dialects.write_mib, dialects.read_mib),
        polygraphy=Converted(f"--pool-limit {pool.lower()}:{{}}", str, dialects.read_bytes),
        builder=f"MemoryPoolType.{pool}",
        create_config=lambda size: {"memory_pool_limits": {f"trt.MemoryPoolType.{pool}": size}},
        providers=providers,
        metavar="SIZE",
        parse=parse_size,
    )


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """The defaults are TensorRT's own."""

    fp16: bool = _precision("fp16", "allow fp16")
    bf16: bool = _precision("bf16", "allow bf16")
    int8: bool = _precision("int8", "allow int8, for a model with Q/DQ nodes")
    fp8: bool = _precision("fp8", "allow fp8, for a model with Q/DQ nodes", in_provider=False)
    strongly_typed: bool = flag(
        False,
        "--strongly-typed",
        "take every type from the model, as TensorRT 11 and TensorRT-RTX always do",
        trtexec="--stronglyTyped",
        polygraphy="--strongly-typed",
        builder="NetworkDefinitionCreationFlag.STRONGLY_TYPED",
    )
    tf32: bool = flag(
        True,
        "--no-tf32",
        "turn TF32 off",
        trtexec="--noTF32",
        polygraphy="--tf32",
        builder="BuilderFlag.TF32",
        create_config="tf32",
        providers={_CUDA: "use_tf32"},
    )
    opt_level: int | None = flag(
        None,
        "--opt-level",
        "the builder's optimisation level, 0 to 5",
        trtexec="--builderOptimizationLevel={}",
        polygraphy="--builder-optimization-level {}",
        builder="IBuilderConfig.builder_optimization_level",
        create_config="builder_optimization_level",
        providers={_TENSORRT: "trt_builder_optimization_level"},
        metavar="N",
        parse=parse_level,
    )
    workspace: str | int | None = _pool(
        "--workspace",
        "the builder's workspace limit, such as 2G",
        trtexec="workspace",
        pool="WORKSPACE",
        providers={_TENSORRT: "trt_max_workspace_size"},
    )
    tactic_shared_memory: str | int | None = _pool(
        "--tactic-shared-memory",
        "the shared memory that a kernel may use, such as 48K",
        trtexec="tacticSharedMem",
        pool="TACTIC_SHARED_MEMORY",
        providers={},
    )
    precision_constraints: str | None = flag(
        None,
        "--precision-constraints",
        "whether the builder should prefer or must obey the layers' types",
        trtexec="--precisionConstraints={}",
        polygraphy="--precision-constraints {}",
        builder="BuilderFlag.{}_PRECISION_CONSTRAINTS",
        create_config="precision_constraints",
        metavar="prefer|obey",
        parse=one_of("prefer", "obey"),
        weak=True,
    )
    layer_precisions: Types = _types(
        "--layer-precisions",
        "the types that layers compute in, as in conv1:fp32,/head/*:fp32",
        trtexec="--layerPrecisions={}",
        polygraphy="--layer-precisions",
        builder="ILayer.precision",
    )
    layer_output_types: Types = _types(
        "--layer-output-types",
        "the types of layers' outputs",
        trtexec="--layerOutputTypes={}",
        polygraphy="",
        builder="ILayer.set_output_type",
    )
    input_types: Types = _types(
        "--input-types",
        "the types of the engine's inputs, where they are not the model's, as in x:fp16",
        trtexec=Converted("--inputIOFormats={}", dialects.write_formats, dialects.read_formats),
        polygraphy="--tensor-dtypes",
        builder="INetworkDefinition.get_input",
    )
    output_types: Types = _types(
        "--output-types",
        "the types of the engine's outputs",
        trtexec=Converted("--outputIOFormats={}", dialects.write_formats, dialects.read_formats),
        polygraphy="--tensor-dtypes",
        builder="INetworkDefinition.get_output",
    )
    sparsity: bool = flag(
        False,
        "--sparsity",
        "allow kernels for 2:4 sparse weights",
        trtexec="--sparsity=enable",
        polygraphy="--sparse-weights",
        builder="BuilderFlag.SPARSE_WEIGHTS",
        create_config="sparse_weights",
        providers={_TENSORRT: "trt_sparsity_enable"},
    )
    tactic_sources: str | Mapping[str, bool] | None = flag(
        None,
        "--tactic-sources",
        "changes to the default tactic sources, as in --tactic-sources=-CUDNN,+CUBLAS",
        trtexec="--tacticSources={}",
        polygraphy=Converted("--tactic-sources {}", dialects.write_sources, dialects.read_sources),
        builder="IBuilderConfig.set_tactic_sources",
        providers={_TENSORRT: "trt_tactic_sources"},
        metavar="LIST",
        parse=parse_tactic_sources,
        text=tactic_sources_text,
    )
    timing_cache: str | os.PathLike[str] | None = flag(
        None,
        "--timing-cache",
        "read kernel timings from this file, and add the new ones to it",
        trtexec="--timingCacheFile={}",
        polygraphy="--load-timing-cache {}",
        builder="IBuilderConfig.set_timing_cache",
        metavar="FILE",
        parse=parse_path,
    )
    use_gpu: bool = flag(
        False,
        "--use-gpu",
        "on TensorRT-RTX, build for this GPU alone",
        trtexec="--useGpu",
        polygraphy="--use-gpu",
        builder="IBuilderConfig.set_compute_capability",
    )


FLAGS: dict[str, Flag] = {field.name: field.metadata["flag"] for field in dataclasses.fields(BuildConfig)}


def parsed(given: BuildConfig) -> BuildConfig:
    """The build settings among the user's options, checked and with their values read."""
    values = {name: row.parse(value, row.ours) if row.parse else bool(value) for name, row, value in changed(given)}
    return BuildConfig(**values)  # type: ignore[arg-type]


def changed(config: BuildConfig) -> Iterator[tuple[str, Flag, Any]]:
    """The name, row and value of each flag that is not at its default."""
    for name, row in FLAGS.items():
        if getattr(config, name) != getattr(BuildConfig, name):
            yield name, row, getattr(config, name)


def holding_in_fp32(config: BuildConfig, nodes: Iterable[str]) -> BuildConfig:
    """The config with these nodes held in fp32, whatever its other flags allow."""
    held = dict.fromkeys(nodes, "fp32")
    return dataclasses.replace(
        config,
        precision_constraints="obey",
        layer_precisions=parse_types(config.layer_precisions) | held,
        layer_output_types=parse_types(config.layer_output_types) | held,
    )


def held_in_fp32(config: BuildConfig, nodes: Iterable[str] = ()) -> list[str]:
    """The layers that the config names as fp32, and those of `nodes` that its wildcards stand for."""
    types = parse_types(config.layer_precisions)
    return [name for name in (*types, *nodes) if type_for(name, types) == "fp32"] if types else []
