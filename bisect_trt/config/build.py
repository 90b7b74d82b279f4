"""BuildConfig, whose fields are the table of build flags. Options, the command line and repros all come from it."""

# ruff: noqa: RUF009 - each call gives a dataclass field
from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import InputError
from . import dialects
from .flag import Converted, Flag, Spelling, flag
from .values import (
    PREVIEW_FEATURES,
    TACTIC_SOURCES,
    one_of,
    parse_capabilities,
    parse_count,
    parse_level,
    parse_names,
    parse_path,
    parse_route,
    parse_size,
    parse_tactics,
    parse_text,
    parse_types,
    switches,
    switches_text,
    type_for,
    types_text,
)

_TENSORRT, _CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"
Types = str | Mapping[str, str] | None


def _precision(name: str, help: str, everyday: bool = True) -> Any:
    spelt, options = f"--{name}", {_TENSORRT: f"trt_{name}_enable"} if everyday else {}
    return flag(False, spelt, help, spelt, spelt, f"BuilderFlag.{name.upper()}", options, weak=True, everyday=everyday)


def _switch(ours: str, help: str, trtexec: str, polygraphy: str, member: str, **columns: Any) -> Any:
    return flag(False, ours, help, trtexec, polygraphy, f"BuilderFlag.{member}", **columns)


def _setting(ours: str, help: str, trtexec: Spelling, polygraphy: Spelling, member: str, **columns: Any) -> Any:
    columns = {"metavar": "N", "parse": parse_count} | columns
    return flag(None, ours, help, trtexec, polygraphy, f"IBuilderConfig.{member}", **columns)


def _choice(ours: str, help: str, trtexec: str, polygraphy: str, names: dict[str, str], **columns: Any) -> Any:
    """A setting of an enum. `names` maps its members to trtexec's words for them."""
    write, read = dialects.naming(names)
    spellings = Converted(f"{trtexec}={{}}", write, read), Converted(f"{polygraphy} {{}}", str, str.lower)
    member = polygraphy[2:].replace("-", "_")
    return _setting(ours, help, *spellings, member, metavar="|".join(names), parse=one_of(*names), **columns)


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
    fp8: bool = _precision("fp8", "allow fp8, for a model with Q/DQ nodes", everyday=False)
    int4: bool = _switch("--int4", "allow int4, for a model with such weights", "--int4", "", "INT4", weak=True)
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
        providers={_CUDA: "use_tf32"},
        everyday=True,
    )
    opt_level: int | None = flag(
        None,
        "--opt-level",
        "the builder's optimisation level, 0 to 5",
        trtexec="--builderOptimizationLevel={}",
        polygraphy="--builder-optimization-level {}",
        builder="IBuilderConfig.builder_optimization_level",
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
        parse=switches(TACTIC_SOURCES),
        text=switches_text,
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
    compute_capabilities: str | Sequence[str] | None = _setting(
        "--compute-capabilities",
        "on TensorRT-RTX, build for these GPUs, as in 75,86,120",
        "--computeCapabilities={}",
        Converted("--compute-capabilities {}", dialects.write_capabilities, str),
        "num_compute_capabilities",
        metavar="LIST",
        parse=parse_capabilities,
        text=",".join,
    )
    hardware_compatibility: str | None = _choice(
        "--hardware-compatibility",
        "build an engine that runs on other GPUs too",
        "--hardwareCompatibilityLevel",
        "--hardware-compatibility-level",
        {"ampere_plus": "ampere+", "same_compute_capability": "sameComputeCapability"},
    )
    runtime_platform: str | None = _choice(
        "--runtime-platform",
        "build an engine for another system",
        "--runtimePlatform",
        "--runtime-platform",
        {"windows_amd64": "WindowsAMD64"},
        build_only=True,
    )
    tiling_level: str | None = _choice(
        "--tiling-level",
        "how hard the builder searches for tilings",
        "--tilingOptimizationLevel",
        "--tiling-optimization-level",
        {"fast": "1", "moderate": "2", "full": "3"},
    )
    tiling_l2_limit: str | int | None = _setting(
        "--tiling-l2-limit",
        "the bytes of L2 cache that tiling may use",
        "--l2LimitForTiling={}",
        "",
        "l2_limit_for_tiling",
    )
    max_aux_streams: str | int | None = _setting(
        "--max-aux-streams",
        "the streams that an engine may use beside its own",
        "--maxAuxStreams={}",
        "--max-aux-streams {}",
        "max_aux_streams",
        providers={_TENSORRT: "trt_auxiliary_streams"},
    )
    max_tactics: str | int | None = _setting(
        "--max-tactics", "the most tactics that are timed for a layer", "--maxTactics={}", "", "max_num_tactics"
    )
    preview: str | Mapping[str, bool] | None = _setting(
        "--preview-features",
        "preview features to turn on or off, as in +ALIASED_PLUGIN_IO_10_03",
        Converted("--preview={}", dialects.write_previews, dialects.read_previews),
        Converted("--preview-features {}", dialects.write_sources, dialects.read_features),
        "set_preview_feature",
        metavar="LIST",
        parse=switches(PREVIEW_FEATURES),
        text=switches_text,
    )
    build_route: str | None = _setting(
        "--build-route",
        "settings of the compiler in TensorRT 11.1 and later, as in --build-route='-slice_fusion=off'",
        "--setBuildRoute={}",
        "",
        "build_route",
        metavar="ROUTE",
        parse=parse_route,
    )
    compiler_flags: str | None = flag(
        None,
        "--compiler-flags",
        "the value of __LUNOWUD, which TensorRT's compiler reads",
        variable="__LUNOWUD",
        metavar="FLAGS",
        parse=parse_text,
    )
    version_compatible: bool = _switch(
        "--version-compatible",
        "build an engine that later versions can run",
        "--versionCompatible",
        "--version-compatible",
        "VERSION_COMPATIBLE",
    )
    exclude_lean_runtime: bool = _switch(
        "--exclude-lean-runtime",
        "leave the runtime out of such an engine",
        "--excludeLeanRuntime",
        "--exclude-lean-runtime",
        "EXCLUDE_LEAN_RUNTIME",
    )
    weight_streaming: bool = _switch(
        "--weight-streaming",
        "allow weight streaming",
        "--allowWeightStreaming",
        "--weight-streaming",
        "WEIGHT_STREAMING",
    )
    refit: bool = _switch(
        "--refit", "build an engine whose weights can be replaced", "--refit", "--refittable", "REFIT"
    )
    strip_weights: bool = _switch(
        "--strip-weights", "leave out the weights", "--stripWeights", "--strip-plan", "STRIP_PLAN", build_only=True
    )
    direct_io: bool = _switch(
        "--direct-io", "forbid reformatting at the ends", "--directIO", "--direct-io", "DIRECT_IO"
    )
    distributive_independence: bool = _switch(
        "--distributive-independence",
        "give equal results for equal rows",
        "--distributiveIndependence",
        "",
        "DISTRIBUTIVE_INDEPENDENCE",
    )
    restricted: bool = _switch(
        "--restricted", "check the safety scope", "--restricted", "--trt-safety-restricted", "SAFETY_SCOPE"
    )
    heuristic: bool = _switch(
        "--heuristic", "on TensorRT 8, pick tactics by heuristics", "--heuristic", "", "ENABLE_TACTIC_HEURISTIC"
    )
    disabled_tactics: str | Sequence[str] | None = flag(
        None,
        "--disabled-tactics",
        "before TensorRT 11, tactics that the builder may not pick, in hex",
        builder="IBuilderConfig.algorithm_selector",
        metavar="LIST",
        parse=parse_tactics,
        text=",".join,
    )
    disabled_optimizers: str | Sequence[str] | None = flag(
        None,
        "--disabled-optimizers",
        "passes of ONNX Runtime's optimiser to leave out",
        session="disabled_optimizers",
        metavar="LIST",
        parse=parse_names,
        text=",".join,
    )


FLAGS: dict[str, Flag] = {field.name: field.metadata["flag"] for field in dataclasses.fields(BuildConfig)}


def parsed(given: BuildConfig) -> BuildConfig:
    """The build settings among the user's options, checked and with their values read."""
    values = {name: row.parse(value, row.ours) if row.parse else bool(value) for name, row, value in changed(given)}
    unrunnable = [row.ours for _, row, _ in changed(given) if row.build_only]
    if unrunnable and not getattr(given, "build_only", True):
        raise InputError(f"An engine built with {unrunnable[0]} cannot run here. Drop that flag, or add --build-only.")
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
