"""Check each TensorRT name that the code uses against NVIDIA's own bindings. Needs Linux, gcc, nm and pip, and no GPU.

    python tests/check_bindings.py [VERSION...]

The bindings install without TensorRT's libraries, and import against a stand-in that only has the symbols. So this
checks names, and not behaviour.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bisect_trt.config.build import FLAGS

VERSIONS = ("10.0.1", "10.16.1.11", "11.4.0.106")
BACKENDS = Path(__file__).resolve().parents[1] / "bisect_trt" / "backends"
# The class of each variable, and of each call's result, by its name in the code. The module itself is "".
CLASSES = {
    "": "trt",
    "Builder": "builder",
    "IBuilderConfig": "config settings create_builder_config",
    "ICudaEngine": "engine",
    "EngineInspector": "create_engine_inspector",
    "IExecutionContext": "context",
    "ILayer": "layer",
    "INetworkDefinition": "network",
    "IOptimizationProfile": "profile",
    "IPluginRegistry": "get_plugin_registry",
    "IRuntimeConfig": "runtime_config",
    "ITensor": "tensor first get_input get_output",
    "ITimingCache": "cache saved",
    "OnnxParser": "parser",
    "ParserError": "error",
    "Runtime": "runtime",
}
# Names that the code overrides or puts together.
INDIRECT = [
    "ILogger.log",
    "OnnxParserFlag.NATIVE_INSTANCENORM",
    *(f"LayerType.{name}" for name in ("CAST", "IDENTITY")),
    *(f"DataType.{name}" for name in ("FLOAT", "HALF", "BF16", "FP8", "BOOL", "INT8", "UINT8", "INT32", "INT64")),
]
# A runtime is asked for each of these before it is used, so it is enough that some version has it.
OPTIONAL = {
    *(row.builder.format(value) for row in FLAGS.values() if row.builder for value in ("PREFER", "OBEY")),
    "IBuilderConfig.all_build_routes",
    "IAlgorithmSelector",
    "INetworkDefinition.mark_unfused_tensors_as_debug_tensors",
    "IExecutionContext.unfused_tensors_debug_state",
}
# IOutputAllocator looks these up in a subclass, so they show only as text in the binary.
CALLBACKS = ("reallocate_output", "reallocate_output_async", "notify_shape")
# What none of these versions has: TensorRT-RTX's own API, and a flag of TensorRT 8.
ELSEWHERE = ("ENABLE_TACTIC_HEURISTIC", "Capabilit", "capabilit", "Specialization", "runtime_config", "IRuntimeConfig")
MISSING = """
import json, operator, sys, tensorrt_bindings as trt
def has(name):
    try:
        return operator.attrgetter(name)(trt) is not None
    except AttributeError:
        return False
print(json.dumps([name for name in sys.argv[1:] if not has(name)]))
"""


def used_names():
    owners = {name: owner for owner, names in CLASSES.items() for name in names.split()}

    def path(node):
        """The name in TensorRT's module that an expression's attributes belong to, or None."""
        if isinstance(node, ast.Attribute) and node.attr not in owners:
            owner = path(node.value)
            # Only a class or an enum of the module has further names: `layer.name.startswith` is a string's.
            return node.attr if owner == "" else None
        named = node.func if isinstance(node, ast.Call) else node
        return owners.get(getattr(named, "id", None) or getattr(named, "attr", None))

    files = [*BACKENDS.glob("child/t*.py"), BACKENDS / "repro" / "on_tensorrt.py"]
    nodes = (
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)
    )
    found = {f"{owner}.{node.attr}".lstrip(".") for node in nodes if (owner := path(node.value)) is not None}
    return sorted({*found, *INDIRECT, *OPTIONAL})


def missing_names(version, names, folder):
    install = ["pip", "install", "-q", "--no-deps", "--target", folder, f"tensorrt-cu12-bindings=={version}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    module = folder / "tensorrt_bindings" / "tensorrt.so"
    wanted = subprocess.check_output(["nm", "-Duj", module], text=True).split()
    source = "".join(
        f"void {name}(void) {{}}\n" for name in wanted if name.startswith(("create", "get", "init")) and "@" not in name
    )
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        target = folder / f"lib{library}.so.{version.partition('.')[0]}"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", target], input=source, text=True, check=True)
    environment = {**os.environ, "PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    missing = json.loads(subprocess.check_output([sys.executable, "-c", MISSING, *names], env=environment))
    return missing + [name for name in CALLBACKS if f"{name}\0".encode() not in module.read_bytes()]


def main():
    names = [name for name in used_names() if not any(part in name for part in ELSEWHERE)]
    nowhere, failed = set() if sys.argv[1:] else set(names), False
    for version in sys.argv[1:] or VERSIONS:
        with tempfile.TemporaryDirectory() as folder:
            missing = set(missing_names(version, names, Path(folder)))
        absent, needed = missing & OPTIONAL, sorted(missing - OPTIONAL)
        print(f"{version}: {len(names)} names, {len(absent)} optional ones absent, missing: {needed}")
        nowhere &= missing
        failed |= bool(needed)
    if nowhere:
        print(f"No version has {sorted(nowhere)}")
    return int(failed or bool(nowhere))


if __name__ == "__main__":
    sys.exit(main())
