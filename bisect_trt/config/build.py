"""BuildConfig, whose fields are the table of build flags. Options, the command line and repros all come from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .flag import Flag, flag
from .values import TYPE_NAMES, layer_types_text, one_of, parse_layer_types, parse_level, parse_size

_TENSORRT, _CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"


def _precision(name: str, help: str) -> Any:
    spelt = f"--{name}"
    builder, option = f"BuilderFlag.{name.upper()}", {_TENSORRT: f"trt_{name}_enable"}
    return flag(False, spelt, help, spelt, spelt, builder, create_config=name, providers=option)


def _layer_types(ours: str, help: str, trtexec: str, polygraphy: str, builder: str) -> Any:
    def spell(types: Mapping[str, str]) -> list[str]:
        return [polygraphy, *(f"{name}:{TYPE_NAMES[kind]}" for name, kind in types.items())] if polygraphy else []

    return flag(
        None, ours, help, trtexec, spell, builder, metavar="SPEC", parse=parse_layer_types, text=layer_types_text
    )


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """The defaults are TensorRT's own."""

    fp16: bool = _precision("fp16", "allow fp16")
    bf16: bool = _precision("bf16", "allow bf16")
    int8: bool = _precision("int8", "allow int8, for a model with Q/DQ nodes")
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
    workspace: str | int | None = flag(
        None,
        "--workspace",
        "the builder's workspace limit, such as 2G",
        trtexec=lambda size: [f"--memPoolSize=workspace:{size / 2**20:g}"],  # With no suffix, trtexec reads MiB.
        polygraphy="--pool-limit workspace:{}",
        builder="MemoryPoolType.WORKSPACE",
        create_config=lambda size: {"memory_pool_limits": {"trt.MemoryPoolType.WORKSPACE": size}},
        providers={_TENSORRT: "trt_max_workspace_size"},
        metavar="SIZE",
        parse=parse_size,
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
    )
    layer_precisions: str | Mapping[str, str] | None = _layer_types(
        "--layer-precisions",
        "the types that layers compute in, as in conv1:fp32,conv2:fp16",
        trtexec="--layerPrecisions={}",
        polygraphy="--layer-precisions",
        builder="ILayer.precision",
    )
    layer_output_types: str | Mapping[str, str] | None = _layer_types(
        "--layer-output-types",
        "the types of layers' outputs",
        trtexec="--layerOutputTypes={}",
        polygraphy="",
        builder="ILayer.set_output_type",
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
        layer_precisions=parse_layer_types(config.layer_precisions) | held,
        layer_output_types=parse_layer_types(config.layer_output_types) | held,
    )


def held_in_fp32(config: BuildConfig) -> list[str]:
    return [name for name, kind in parse_layer_types(config.layer_precisions).items() if kind == "fp32"]
