"""Measure how bisect-trt scales, on the CPU. Needs the rtx and dev extras, and about 12 GB of free disk.

Usage: python benchmarks/scale.py [linear] [parser] [hidden] [large] [memory] [tensor] [flaky] [samples]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import measure
from onnx import helper

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from graphs import build, chain, normal  # noqa: E402


def run(label, folder, model, *flags, faults=(), seed=0):
    """`faults` are planted with the tests' faulty runtime, whose draws start at `seed`."""
    if model is not None:
        onnx.save(model, folder / "model.onnx")
    output = Path(tempfile.mkdtemp(dir=folder))
    if faults:
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{TESTS}/faulty" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        flags = (*flags, "--python", python)
    Path(f"{output}.count").write_bytes(bytes(seed))
    counter = {"PLANTED_COUNTER": f"{output}.count"}
    command = [sys.executable, "-m", "bisect_trt", folder / "model.onnx", "-o", output, *flags]
    cost = measure(command, folder / "log", env={**os.environ, **counter, "PLANTED_FAULTS": json.dumps(faults)})
    report = json.loads((output / "report.json").read_text())
    found = [([node["name"] for node in item["nodes"]], item["verified"]) for item in report["findings"]]
    print(
        f"{label}: {cost.seconds:.1f} s, {cost.peak_mib:,} MiB, {report['probes']} builds, {report['verdict']} {found}"
    )


def linear(folder):
    # With ONNX Runtime's optimiser off, nearly all the time is bisect-trt's own.
    for size in (2_000, 20_000):
        run(f"healthy, {size:,} nodes", folder, chain(size), "--backend", "ort:cpu", "--opt-level", "0")


def parser(folder):
    model = chain(20_000)
    model.graph.node[10_000].op_type = "Mystery"
    run("a parser fault in 20,000 nodes", folder, model, "--backend", "tensorrt-rtx")


def hidden(folder):
    for size in (100, 1_000, 10_000):
        fault = {"effect": "shift", "nodes": [f"n{size * 3 // 5}", f"n{size * 3 // 5 + 1}"], "fused": True}
        run(
            f"a hidden pair in {size:,} nodes",
            folder,
            chain(size),
            "--backend",
            "ort:cpu",
            "--opt-level",
            "0",
            faults=[fault],
        )


def large(folder):
    width, count = 4096, 36
    nodes = [helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"t{i + 1}"], f"n{i}") for i in range(count)]
    model = build(nodes, {"t0": [2, width]}, {f"t{count}": [2, width]})
    with (folder / "weights").open("wb") as stream:
        for index in range(count):
            tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[width, width], data_location=1)
            for key, value in (("location", "weights"), ("offset", stream.tell()), ("length", 4 * width**2)):
                tensor.external_data.add(key=key, value=str(value))
            stream.write(np.random.default_rng(index).standard_normal((width, width), np.float32) / 64)
    run(f"{count * 4 * width**2 // 2**20:,} MiB of external weights", folder, model, "--backend", "ort:cpu")


def memory(folder):
    count, shape = 640, [1, 16, 256, 256]
    nodes = [
        helper.make_node(("Add", "Neg")[i % 2], [f"t{i}", "bias"][: 2 - i % 2], [f"t{i + 1}"]) for i in range(count)
    ]
    model = build(nodes, {"t0": shape}, {f"t{count}": shape}, {"bias": normal(256)})
    run("the same tool on 3 nodes", folder, chain(3), "--backend", "ort:cpu")
    run("2,560 MiB of activations, 256 MiB budget", folder, model, "--backend", "ort:cpu", "--memory-budget", "256M")


def tensor(folder):
    shape = [1, 25, 1000, 1000]
    nodes = [helper.make_node(op, [f"t{i}"], [f"t{i + 1}"], f"n{i}") for i, op in enumerate(["Tanh", "Neg", "Relu"])]
    model, flags = build(nodes, {"t0": shape}, {"t3": shape}), ("--backend", "ort:cpu", "--memory-budget", "512M")
    run("tensors of 100 MB, 512 MiB budget", folder, model, *flags)
    run("the same with a wrong node", folder, model, *flags, faults=[{"effect": "shift", "nodes": ["n1"]}])


def flaky(folder):
    for label, fault in (("a node", {"nodes": ["n60"]}), ("a hidden pair", {"nodes": ["n60", "n61"], "fused": True})):
        faults = [{"effect": "shift", "rate": 0.6, **fault}]
        flags = ("--backend", "ort:cpu", "--opt-level", "0")
        for seed in range(0, 5000, 1000):
            run(f"{label} in 100 that is wrong in 60% of builds", folder, chain(100), *flags, faults=faults, seed=seed)


def samples(folder):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["a"]), helper.make_node("Softmax", ["a"], ["y"])]
    model = build(nodes, {"x": ["length", 256]}, {"y": ["length", 256]}, {"w": normal(256, 256, scale=0.1)})
    for count in (100, 1_000):
        for index in range(count):
            np.save(folder / f"{index}.npy", normal(200 + index % 100, 256, seed=index))
        run(f"{count:,} samples of 100 lengths", folder, model, "--backend", "ort:cpu", "--input", folder / "*.npy")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("linear", "parser", "hidden", "large", "memory", "tensor", "flaky", "samples"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(scratch))
