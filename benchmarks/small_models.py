"""Five small models with the structure of real ones and seeded weights. Each maker returns a model and its inputs."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization


class Builder:
    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.weights, self.channels = [], [], {}

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node. An input that is no tensor's name becomes a weight."""
        name = f"{op_type}_{len(self.nodes)}"
        names = [item if isinstance(item, str) else self.weight(item) for item in inputs]
        results = [f"{name}:{slot}" for slot in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        self.channels[results[0]] = self.channels.get(names[0])
        return results[0] if outputs == 1 else results

    def weight(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, mean=0.0, deviation=1.0):
        return self.random.normal(mean, deviation, shape).astype(np.float32)

    def image(self, batch, size):
        """Patches of several sizes, so that regions differ as in a photograph."""
        self.channels["image"] = 3
        layers = [self.normal(batch, 3, size // n, size // n).repeat(n, 2).repeat(n, 3) for n in (1, 4, 8)]
        return {"image": sum(layers) / 2}

    def conv(self, x, channels, kernel=3, stride=1, group=1, gain=1.4, bias=0.0):
        inputs = self.channels[x] // group
        weight = self.normal(channels, inputs, kernel, kernel, deviation=gain / kernel / inputs**0.5)
        weight -= weight.mean((1, 2, 3), keepdims=True)  # Or the mean of a Relu would drown out the image.
        biases = self.normal(channels, mean=bias, deviation=0.1)
        y = self("Conv", x, weight, biases, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)
        self.channels[y] = channels
        return y

    def batch_norm(self, x):
        statistics = (self.normal(self.channels[x], mean=mean, deviation=0.1) for mean in (1, 0, 0, 1))
        return self("BatchNormalization", x, *statistics)

    def join(self, *maps):
        y = self("Concat", *maps, axis=1)
        self.channels[y] = sum(self.channels[x] for x in maps)
        return y

    def linear(self, x, inputs, outputs):
        product = self("MatMul", x, self.normal(inputs, outputs, deviation=inputs**-0.5))
        return self("Add", product, self.normal(outputs, deviation=0.1))

    def logits(self, x, classes):
        features = self("Flatten", self("GlobalAveragePool", x))
        weight = self.normal(classes, self.channels[x], deviation=self.channels[x] ** -0.5)
        return self("Gemm", features, weight, self.normal(classes, deviation=0.1), transB=1)

    def model(self, feeds, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        graph = helper.make_graph(self.nodes, "model", inputs, [], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        types = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
        model.graph.output.extend(types[name] for name in outputs)
        return model, feeds


def classifier():
    """Residual blocks with batch norm, a depthwise convolution and squeeze-and-excitation, then a softmax."""
    op = Builder()
    feeds = op.image(2, 32)
    x = op("MaxPool", op("Relu", op.batch_norm(op.conv("image", 16))), kernel_shape=[2, 2], strides=[2, 2])
    for channels, stride in ((16, 1), (24, 2), (24, 1), (32, 2)):
        y = op("Relu", op.batch_norm(op.conv(x, channels, stride=stride)))
        y = op("HardSwish", op.conv(y, channels, group=channels))
        squeezed = op("Relu", op.conv(op("GlobalAveragePool", y), 8, 1))
        y = op.conv(op("Mul", y, op("Sigmoid", op.conv(squeezed, channels, 1))), channels, 1, gain=3)
        x = op("Relu", op("Add", y, x if stride == 1 else op.conv(x, channels, 1, stride)))
    return op.model(feeds, op("Softmax", op.logits(x, 10)))


def transformer():
    """Three BERT layers with a padding mask of -1e9. It gives the hidden states and their mean over real tokens."""
    op, length, width = Builder(), 16, 32
    mask = (np.arange(length) < [[13], [7]]).astype(np.int64)
    feeds = {"input_ids": op.random.integers(1, 100, mask.shape) * mask, "attention_mask": mask}

    def norm(x):
        scale, bias = (op.normal(width, mean=mean, deviation=0.1) for mean in (1, 0))
        return op("LayerNormalization", x, scale, bias)

    def heads(x, order):
        return op("Transpose", op("Reshape", x, [0, 0, 4, -1]), perm=order)

    real = op("Cast", "attention_mask", to=TensorProto.FLOAT)
    penalty = op("Mul", op("Sub", 1.0, op("Unsqueeze", real, [1, 2])), -1e9)
    x = norm(op("Add", op("Gather", op.normal(100, width), "input_ids"), op.normal(length, width)))
    for _ in range(3):
        query, key, value = op("Split", op.linear(x, width, 3 * width), axis=-1, outputs=3)
        scores = op("Div", op("MatMul", heads(query, [0, 2, 1, 3]), heads(key, [0, 2, 3, 1])), 8**0.5)
        mixed = op("MatMul", op("Softmax", op("Add", scores, penalty)), heads(value, [0, 2, 1, 3]))
        joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
        x = norm(op("Add", x, op.linear(joined, width, width)))
        hidden = op.linear(x, width, 2 * width)
        gelu = op("Mul", op("Mul", hidden, op("Add", op("Erf", op("Div", hidden, 2**0.5)), 1.0)), 0.5)
        x = norm(op("Add", x, op.linear(gelu, 2 * width, width)))
    total = op("ReduceSum", op("Mul", x, op("Unsqueeze", real, [2])), [1], keepdims=0)
    return op.model(feeds, x, op("Div", total, op("ReduceSum", real, [1])))


def detector():
    """A YOLO with two scales, TopK and NMS. Each row of its output is a box in pixels of 640, a score and a class."""
    op, classes = Builder(), 4
    feeds = op.image(1, 64)

    def block(x, channels, stride=1):
        y = op.conv(x, channels, stride=stride, gain=2)
        return op("Mul", y, op("Sigmoid", y))

    x = block(block("image", 8, 2), 16, 2)
    fine = block(op("Add", x, block(x, 16)), 24, 2)
    coarse = block(fine, 24, 2)
    coarse = block(op.join(coarse, op("MaxPool", coarse, kernel_shape=[3, 3], pads=[1] * 4)), 24)
    fine = block(op.join(fine, op("Resize", coarse, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")), 24)
    heads = [op("Reshape", op.conv(level, 4 + classes, 1, gain=0.3), [1, 4 + classes, -1]) for level in (fine, coarse)]
    cells = op("Transpose", op("Concat", *heads, axis=2), perm=[0, 2, 1])
    offsets, sizes, chances = op("Split", op("Sigmoid", cells), [2, 2, classes], axis=2, outputs=3)
    grid = np.array([(column, row, 640 / n) for n in (8, 4) for row in range(n) for column in range(n)])
    centres = op("Mul", op("Add", offsets, grid[:, :2]), grid[:, 2:])
    halves = op("Mul", op("Pow", sizes, 2.0), 4 * grid[:, 2:])
    boxes = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
    labels = op("Cast", op("ArgMax", chances, axis=2), to=TensorProto.FLOAT)
    scores, best = op("TopK", op("ReduceMax", chances, axes=[2], keepdims=0), [30], outputs=2)
    best = op("Squeeze", best, [0])
    boxes, labels = op("Gather", boxes, best, axis=1), op("Gather", labels, best, axis=1)
    kept = op("NonMaxSuppression", boxes, op("Unsqueeze", scores, [1]), [100], [0.3], [0.6])
    rows = op("Squeeze", op("Concat", boxes, op("Unsqueeze", scores, [2]), labels, axis=2), [0])
    return op.model(feeds, op("Gather", rows, op("Gather", kept, 2, axis=1)))


def segmenter():
    """A U-Net whose only output is the class of each pixel."""
    op = Builder()
    feeds = op.image(1, 32)

    def block(x, channels):
        for _ in range(2):
            x = op("Relu", op.batch_norm(op.conv(x, channels, gain=1.7)))
        return x

    skips = [block("image", 8)]
    for channels in (12, 16, 24):
        skips.append(block(op("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2]), channels))
    x = skips.pop()
    for skip in reversed(skips):
        channels = op.channels[x]
        up = op("ConvTranspose", x, op.normal(channels, channels, 2, 2, deviation=channels**-0.5), strides=[2, 2])
        x = block(op.join(up, skip), op.channels[skip])
    logits = op("Resize", op.conv(x, 5, 1), "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    return op.model(feeds, op("ArgMax", logits, axis=1, keepdims=0))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized():
    """A ResNet of 16 convolutions, with the symmetric int8 Q/DQ nodes that TensorRT takes."""
    op = Builder()
    feeds = op.image(2, 16)
    x = op("Relu", op.conv("image", 16))
    for index in range(7):
        if index == 3:
            x = op("Relu", op.conv(x, 24, stride=2))
        y = op("Relu", op.conv(x, op.channels[x]))
        x = op("Relu", op("Add", x, op.conv(y, op.channels[x], gain=1)))
    model, _ = op.model(feeds, op.logits(x, 20))
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        quantization.quant_pre_process(model, source, skip_optimization=True, skip_symbolic_shape=True)
        quantization.quantize_static(
            source,
            target,
            Calibration([op.image(2, 16) for _ in range(8)]),
            per_channel=True,
            reduce_range=True,  # With 8-bit weights, ONNX Runtime really is wrong on a CPU without VNNI: sums saturate.
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        return onnx.load(target), feeds


MAKERS = {maker.__name__: maker for maker in (classifier, transformer, detector, segmenter, quantized)}
