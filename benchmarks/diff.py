"""`bisect-trt diff` and `check_export` on trained models. Needs torch, transformers, timm, onnxscript, onnxslim and
scikit-image, and no GPU.

usage: diff.py DIR [PART]...     the parts are forms, edits, precision, time and export; DIR keeps the models
"""

import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from bisect_trt import Options
from bisect_trt.api import bisect_with
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.load import load_model
from bisect_trt.reference.recording import Recording
from bisect_trt.reference.walk import Reference
from bisect_trt.run.commands import execute

TEXTS = [
    "translate English to German: The house is wonderful, and the garden is full of flowers.",
    "It rained all day.",
]
EDITS = 100
# An edit is visible if it moves an output by this relative L2 error.
VISIBLE = 1e-3
SWAPS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Relu": "Identity",
    "Erf": "Tanh",
    "Softmax": "Sigmoid",
}


def photos(size=96):
    from skimage import data, transform

    images = (data.astronaut(), data.coffee(), data.chelsea(), data.rocket())
    return [
        (transform.resize(image, (size, size)).transpose(2, 0, 1)[None].astype("f") - 0.45) / 0.225 for image in images
    ]


def trained(name):
    """The module, and its inputs by name."""
    import timm
    import torch
    import transformers

    if name == "resnet18":
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), {"image": torch.tensor(photos()[0])}

    class Encoder(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    hub, kind = {
        "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
        "t5_small": ("google-t5/t5-small", transformers.T5EncoderModel),
    }[name]
    tokens = transformers.AutoTokenizer.from_pretrained(hub)(TEXTS, padding=True, return_tensors="pt")
    return Encoder(kind.from_pretrained(hub)).eval(), {key: tokens[key] for key in ("input_ids", "attention_mask")}


def exported(folder, name):
    """The file and a sample. T5 takes the newer exporter, and the others the TorchScript one."""
    path, data = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not path.exists():
        import torch

        module, inputs = trained(name)
        axes = {key: {0: "batch", 1: "tokens"} for key in inputs} if name != "resnet18" else None
        settings = {"dynamo": name == "t5_small", "external_data": False, "opset_version": 18, "dynamic_axes": axes}
        with torch.no_grad():
            torch.onnx.export(module, tuple(inputs.values()), path, input_names=list(inputs), **settings)
        np.savez(data, **{key: value.numpy() for key, value in inputs.items()})
    return path, dict(np.load(data))


def diff(good, other, feeds, **options):
    """In this process, so that its time is the work alone."""
    with tempfile.TemporaryDirectory() as folder:
        return bisect_with(execute, other, feeds, folder, Options(**options), None, "diff", good)


def show(title, report):
    print(f"{title}: {report.verdict} in {report.seconds} s. {report.summary}", *report.notices[-1:], flush=True)


def rename(model):
    """Changes every name but those of the inputs and outputs."""
    graph, names = model.graph, {}
    names.update((name, name) for name in ("", *(info.name for info in (*graph.input, *graph.output))))
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"v{len(names)}")
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        del node.metadata_props[:]
        for slots in (node.input, node.output):
            slots[:] = [names.setdefault(name, f"v{len(names)}") for name in slots]
    del graph.value_info[:]
    return model


def forms(folder):
    import onnxslim

    levels, other = onnxruntime.GraphOptimizationLevel, folder / "other.onnx"
    for name in ("minilm", "resnet18", "t5_small"):
        good, feeds = exported(folder, name)
        onnx.save(rename(onnxslim.slim(onnx.load(good))), other)
        show(f"{name}, onnxslim", diff(good, other, feeds))
        for level in (levels.ORT_ENABLE_EXTENDED, levels.ORT_ENABLE_ALL):
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level, options.optimized_model_filepath = level, str(other)
            options.log_severity_level = 3
            onnxruntime.InferenceSession(good, options, ["CPUExecutionProvider"])
            onnx.save(rename(onnx.load(other)), other)
            show(f"{name}, {level.name}", diff(good, other, feeds))


def plant(model, node, random):
    """Edits a node in one of five ways. Returns the way and the wrong node, or None if the way does not suit."""
    graph = model.graph
    weights = [tensor for tensor in graph.initializer if tensor.name in node.input and tensor.data_type == 1]
    way = str(random.choice(["weight", "operator", "attribute", "wiring", "insertion"]))
    if way == "weight" and weights:
        tensor = weights[random.integers(len(weights))]
        array = numpy_helper.to_array(tensor)
        array = np.roll(array, 1) if array.size > 1 and random.random() < 0.5 else array * np.float32(1.05)
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), "edited"))
        node.input[list(node.input).index(tensor.name)] = "edited"
    elif way == "operator" and node.op_type in SWAPS:
        node.op_type = SWAPS[node.op_type]
        del node.attribute[:]
    elif way == "attribute" and (found := [a for a in node.attribute if a.name in ("epsilon", "axis", "perm", "pads")]):
        attribute = found[0]
        if attribute.name == "epsilon":
            attribute.f = 1e-2
        elif attribute.name == "axis":
            attribute.i = attribute.i - 1 if attribute.i else 1
        elif attribute.name == "perm":
            attribute.ints[:] = sorted(attribute.ints)
        else:
            attribute.ints[:] = [attribute.ints[0] * 2, attribute.ints[1] * 2, 0, 0]
    elif way == "wiring" and node.op_type in ("Add", "Mul", "Div", "Sub") and not weights:
        node.input[1] = node.input[0]
    elif way == "insertion" and node.op_type != "Constant":
        result, node.output[0] = node.output[0], "inserted"
        graph.initializer.append(numpy_helper.from_array(np.float32(0.9), "gain"))
        node = graph.node.add(op_type="Mul", name="insertion", input=["inserted", "gain"], output=[result])
    else:
        return None
    return way, node.name


def edits(folder):
    tally, other, random = Counter(), folder / "other.onnx", np.random.default_rng(0)
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name in ("minilm", "resnet18"):
        good, feeds = exported(folder, name)
        content = rename(onnx.load(good)).SerializeToString()
        (expected,) = onnxruntime.InferenceSession(good, options).run(None, feeds)
        done, model = 0, None
        while done < EDITS // 2:
            model = model or onnx.ModelProto.FromString(content)
            if (edit := plant(model, model.graph.node[random.integers(len(model.graph.node))], random)) is None:
                continue
            onnx.save(model, other)
            model = None
            try:
                (actual,) = onnxruntime.InferenceSession(other, options).run(None, feeds)
            except Exception:
                continue  # An edit that leaves no valid model is no silent fault.
            if actual.shape == expected.shape and np.linalg.norm(actual - expected) < VISIBLE * np.linalg.norm(
                expected
            ):
                continue
            report, done = diff(good, other, feeds), done + 1
            causes = [finding.cause.name for finding in report.findings]
            outcome = "placed" if causes == [edit[1]] else "misplaced" if causes else "missed"
            tally[outcome] += 1
            if outcome != "placed":
                show(f"{name}, {edit} {outcome} at {causes}", report)
    print(f"{EDITS} visible edits with all names changed: {dict(tally)}")


def precision(folder):
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    other = folder / "other.onnx"
    for name in ("minilm", "t5_small"):
        good, feeds = exported(folder, name)
        onnx.save(convert_float_to_float16(onnx.load(good), keep_io_types=True), other)
        show(f"{name}, fp16", diff(good, other, feeds))

    class Photos(quantization.CalibrationDataReader):
        images = iter(photos())

        def get_next(self):
            return next(({"image": image} for image in self.images), None)

    good, feeds = exported(folder, "resnet18")
    quantization.quantize_static(good, other, Photos())
    show("resnet18, INT8", diff(good, other, feeds))
    report = diff(good, other, feeds, accuracy=["l2=1e-2"])
    show("resnet18, INT8 with a budget", report)
    for finding in report.findings[1:]:
        print(" ", finding.summary, *finding.notes, sep="\n  ")


def layers(nodes, width=256, rows=64):
    """A residual network of this many nodes, with weights of its own in each layer."""
    random, protos, weights = np.random.default_rng(0), [], []
    for at in range(nodes // 5):
        shapes = {f"w{at}": (width, width), f"b{at}": (width,)}
        weights += [numpy_helper.from_array(random.standard_normal(s, "f") / 16, key) for key, s in shapes.items()]
        protos += [
            helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"m{at}"]),
            helper.make_node("Add", [f"m{at}", f"b{at}"], [f"a{at}"]),
            helper.make_node("Tanh", [f"a{at}"], [f"t{at}"]),
            helper.make_node("Add", [f"t{at}", f"x{at}"], [f"s{at}"]),
            helper.make_node("LayerNormalization", [f"s{at}", "ones"], [f"x{at + 1}"]),
        ]
    weights.append(numpy_helper.from_array(np.ones(width, "f"), "ones"))
    ends = [[helper.make_tensor_value_info(f"x{at}", 1, [rows, width])] for at in (0, nodes // 5)]
    graph = helper.make_graph(protos, "layers", *ends, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def cpu_seconds(work):
    """The least of three, in this process's own time, which other work on the machine does not change much."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def timing(folder):
    def record():
        reference = Reference("cpu", Clock())
        for path in (good, other):
            Recording(Case(load_model(path), feeds), reference, folder, 2**29)

    other = folder / "other.onnx"
    models = [exported(folder, name) for name in ("minilm", "t5_small")]
    for nodes in (300, 3000):
        onnx.save(layers(nodes), folder / f"layers-{nodes}.onnx")
        models.append(
            (folder / f"layers-{nodes}.onnx", {"x0": np.random.default_rng(1).standard_normal((64, 256), "f")})
        )
    for (good, feeds), edited in itertools.product(models, (False, True)):
        model = rename(onnx.load(good))
        adds = [node for node in model.graph.node if node.op_type == "Add"]
        adds[len(adds) // 2].op_type = "Sub" if edited else "Add"
        onnx.save(model, other)
        both, whole = cpu_seconds(record), cpu_seconds(lambda: diff(good, other, feeds))  # noqa: B023
        print(
            f"{good.stem}, {len(model.graph.node):,} nodes{', edited' * edited}: {whole:.2f} s, "
            f"{whole / both:.1f} times the {both:.2f} s of reading and recording both",
            flush=True,
        )


def export(folder):
    import torch

    from bisect_trt import check_export

    class Frozen(torch.nn.Module):
        def forward(self, x):
            return x / float(x.abs().max())

    class Branch(torch.nn.Module):
        """The first two photographs take different sides."""

        def __init__(self):
            super().__init__()
            module, means = trained("resnet18")[0], []
            module.layer2[1].act1.register_forward_pre_hook(lambda _, args: means.append(args[0].mean().item()))
            for photo in photos()[:2]:
                module(torch.tensor(photo))
            self.middle = sum(means) / 2

        def forward(self, x):
            return x.relu() if x.mean() > self.middle else x.tanh()

    for name in ("minilm", "resnet18", "t5_small"):
        module, inputs = trained(name)
        with tempfile.TemporaryDirectory() as out:
            show(name, check_export(module, tuple(inputs.values()), exported(folder, name)[0], out))
    for fault in (Frozen(), Branch()):
        module, inputs = trained("resnet18")
        module.layer2[1].act1 = fault
        traced, example = folder / "other.onnx", tuple(inputs.values())
        torch.onnx.export(module, example, traced, dynamo=False)
        for args, file, how in ((example, None, "its own export"), (torch.tensor(photos()[1]), traced, "traced")):
            with tempfile.TemporaryDirectory() as out:
                show(f"resnet18, layer2.1.act1 is {fault}, {how}", check_export(module, args, file, out))


PARTS = {"forms": forms, "edits": edits, "precision": precision, "time": timing, "export": export}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
