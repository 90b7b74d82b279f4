"""What the tests of rewrites share. It is a pytest plugin, for its fixtures."""

import importlib.util
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph, nested_nodes
from bisect_trt.model.save import tensor_info, to_model
from bisect_trt.reference.recording import Recording
from bisect_trt.reference.walk import Reference
from bisect_trt.remedies.tensors import RecordedTensors


class Random(np.random.Generator):
    def pick(self, *choices):
        return choices[self.integers(len(choices))]

    def sizes(self, count, low=1, high=6):
        return self.integers(low, high, count).tolist()

    def floats(self, *shape):
        return self.standard_normal(shape).astype(np.float32)


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


@pytest.fixture
def seed():
    return 0


@pytest.fixture
def random(seed):
    return Random(np.random.PCG64(seed))


def results(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def single(op_type, feeds, weights=None, slots=None, outputs=1, opset=18, **attributes):
    """A model of one node, whose inputs are the feeds and then the weights unless `slots` orders them."""
    weights = weights or {}
    node = helper.make_node(op_type, slots or [*feeds, *weights], [f"y{i}" for i in range(outputs)], "n", **attributes)
    inputs = [tensor_info(name, array.dtype, array.shape) for name, array in feeds.items()]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in node.output], tensors)
    opsets = {"": 18, node.domain: opset}
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid(*it) for it in opsets.items()])
    for info, array in zip(model.graph.output, results(model, feeds), strict=True):
        info.CopyFrom(tensor_info(info.name, array.dtype, [None] * array.ndim))
    return model, feeds


def spoiled(random, array):
    """A copy with an inf in one place and a NaN in another."""
    array = array.copy()
    array.flat[random.integers(array.size, size=2)] = np.inf, np.nan
    return array


def operators(model):
    return {node.op_type for node in nested_nodes(model.graph.node)}


def refusal(model, samples):
    """Why TensorRT-RTX does not build the model for the shapes of these samples. Empty if it does."""
    trt, builder, log = _rtx()
    log.errors.clear()
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, log), builder.create_optimization_profile()
    if parser.parse(model.SerializeToString()):
        for tensor in map(network.get_input, range(network.num_inputs)):
            shapes = [feeds[tensor.name].shape for feeds in samples]
            if -1 in tensor.shape:
                profile.set_shape(tensor.name, np.min(shapes, 0).tolist(), shapes[0], np.max(shapes, 0).tolist())
        config.add_optimization_profile(profile)
        if builder.build_serialized_network(network, config) is not None:
            return ""
    return "\n".join(log.errors) or "no engine"


@cache
def _rtx():
    import tensorrt_rtx as trt

    class Log(trt.ILogger):
        def __init__(self):
            super().__init__()
            self.errors = []

        def log(self, severity, message):
            if severity in (self.Severity.INTERNAL_ERROR, self.Severity.ERROR):
                self.errors.append(message)

    log = Log()
    return trt, trt.Builder(log), log


@pytest.fixture
def tensors_of(tmp_path):
    def record(model, feeds, *others):
        graph, reference = Graph.of_model(model), Reference("cpu", Clock())
        recording = Recording(Case(graph, feeds), reference, tmp_path, 2**30)
        return RecordedTensors(recording, reference)

    return record


@pytest.fixture
def rewritten(tensors_of):
    def apply(rewrite, model, *samples):
        tensors = tensors_of(model, *samples)
        graph = rewrite.apply(tensors.graph, tensors.graph.nodes, tensors)
        if graph is not None:
            assert {node.position[0] for node in graph.nodes} <= {node.position[0] for node in tensors.graph.nodes}
            assert len({node.name for node in graph.nodes}) == len(graph.nodes)
            onnx.checker.check_model(to_model(graph), full_check=True)
        return graph and to_model(graph)

    return apply


@pytest.fixture
def equal(rewritten, seed):
    """Asserts that the rewrite matches and keeps the results. TensorRT-RTX builds the first seeds' models."""

    def check(rewrite, model, *samples, atol=0.0, builds=True):
        new = rewritten(rewrite, model, *samples)
        assert new is not None
        for feeds in samples:
            for got, expected in zip(results(new, feeds), results(model, feeds), strict=True):
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(got, expected, rtol=0, atol=atol)
        if builds and seed == 0 and importlib.util.find_spec("tensorrt_rtx"):
            assert not (message := refusal(new, samples)), message
        return new

    return check
