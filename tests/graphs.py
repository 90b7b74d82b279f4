"""Small models for tests."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper


def parse(text, opset=17, domains=(), **weights):
    """A model from ONNX's text format. Each node without a name is named after its first output."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            node.name = node.name or node.output[0]
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return model


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def build(nodes, inputs, outputs, weights=None, opset=17):
    """`inputs` and `outputs` map names to the shapes of fp32 tensors."""
    infos = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in group.items()]
        for group in (inputs, outputs)
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", *infos, tensors)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def random_graph(seed, size=24):
    """A branching graph of nodes n0, n1, ... in which an error in any node reaches an output."""
    random = np.random.default_rng(seed)
    nodes, weights, tensors = [], {}, ["x"]
    for index in range(size):
        op_type = str(random.choice(["MatMul", "Add", "Softsign", "LeakyRelu", "Neg", "Mul"]))
        inputs = [tensors[-int(random.integers(1, min(3, len(tensors)) + 1))]]
        if op_type == "MatMul":
            weights[f"w{index}"] = np.linalg.qr(random.standard_normal((8, 8)))[0].astype(np.float32)
        elif op_type == "Mul":
            weights[f"w{index}"] = random.uniform(0.7, 1.4, 8).astype(np.float32)
        elif op_type == "Add":
            weights[f"w{index}"] = random.standard_normal(8).astype(np.float32)
        attributes = {"alpha": 0.5} if op_type == "LeakyRelu" else {}
        inputs += [f"w{index}"] if f"w{index}" in weights else []
        if op_type == "Add" and index % 2:
            del weights[inputs[1]]
            # The first input counts twice, so that a branch and its negation cannot cancel.
            op_type, inputs = "Sum", [inputs[0], str(random.choice(tensors)), inputs[0]]
        nodes.append(helper.make_node(op_type, inputs, [f"t{index}"], f"n{index}", **attributes))
        tensors.append(f"t{index}")
    read = {name for node in nodes for name in node.input}
    return build(nodes, {"x": [4, 8]}, {name: [4, 8] for name in tensors[1:] if name not in read}, weights)


def chain(size, width=8):
    """A line of nodes n0, n1, ... that keeps its values in range at any length."""
    nodes = [
        helper.make_node(
            ("Add", "Neg", "Mul")[index % 3],
            [f"t{index - 1}" if index else "x", *(("bias",), (), ("gain",))[index % 3]],
            [f"t{index}"],
            f"n{index}",
        )
        for index in range(size)
    ]
    weights = {"bias": normal(width, seed=1), "gain": np.ones(width, np.float32)}
    return build(nodes, {"x": [2, width]}, {f"t{size - 1}": [2, width]}, weights)


AWKWARD = """g (float[N, 6] x, int64[2] shape, bool[N, 6] mask, float scale, float[0, 6] none, float16[3] half)
    => (float[?, ?] y, float total, float16[3] twice) {
    masked = Where(mask, x, scale)  joined = Concat<axis = 0>(masked, none)  clipped = Clip(joined, , scale)
    y = Reshape(clipped, shape)  total = ReduceSum<keepdims = 0>(clipped)  twice = Add(half, half)
}"""


def awkward():
    """A model and inputs with a shape tensor, a bool, a scalar, an empty tensor, fp16 and an omitted input."""
    inputs = {
        "x": normal(4, 6),
        "shape": np.array([3, 8]),
        "mask": normal(4, 6, seed=1) > 0,
        "scale": np.array(0.5, np.float32),
        "none": np.zeros((0, 6), np.float32),
        "half": normal(3, dtype=np.float16),
    }
    return parse(AWKWARD), inputs
