"""Makes one result of a node wrong by adding nodes after it. That works for any size and type of tensor, so the fault
stays with its node in a cut, a shrunk repro and a model that was converted to fp16.

A corruption is a dict with `slot`, the index of the node's output, and a `kind`:

zeros     every element is 0
element   `by` is added to one element, the share `at` of the way through the tensor
plus_one  every value is off by one
shifted   every position is off by one, in row-major order
swapped   the elements are laid out as by a transpose with `perm`, in the right shape
reversed  the rows along the first axis come in reverse order
scale     every element is multiplied by `by`
"""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession  # The real one: sitecustomize.py replaces it after this import.

KINDS = ("zeros", "element", "plus_one", "shifted", "swapped", "scale")


def exposing(model, names):
    """An unoptimised session of the model with these tensors as its outputs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return InferenceSession(copy.SerializeToString(), options, ["CPUExecutionProvider"])


class Rewiring:
    """Puts new nodes between one output of a top-level node and its readers."""

    def __init__(self, model, node, slot):
        self.graph = model.graph
        self.position = next(index for index, other in enumerate(self.graph.node) if other.output == node.output)
        self.result = node.output[slot]
        node.output[slot] = self.original = f"{self.result}~original"

    def __call__(self, op_type, *inputs, **attributes):
        names = [
            item if isinstance(item, str) else self("Constant", value=numpy_helper.from_array(np.asarray(item)))
            for item in inputs
        ]
        self.position += 1
        output = f"{self.result}~{self.position}"
        self.graph.node.insert(self.position, helper.make_node(op_type, names, [output], **attributes))
        return output

    def finish(self):
        """The last node that was added now gives the result."""
        self.graph.node[self.position].output[0] = self.result


def corrupt_output(model, node, corruption):
    slot, kind = corruption["slot"], corruption["kind"]
    if slot >= len(node.output) or not node.output[slot]:
        return
    spelt = exposing(model, [node.output[slot]]).get_outputs()[0].type
    element_type = TensorProto.DataType.Value(spelt.removeprefix("tensor(").removesuffix(")").upper())
    opset = next(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))

    op = Rewiring(model, node, slot)
    x = op("Cast", op.original, to=TensorProto.DOUBLE)
    shape = op("Shape", x)
    if kind == "reversed":
        x = op("Slice", x, [-1], [-(2**62)], [0], [-1])
    x = op("Reshape", op("Transpose", x, perm=corruption["perm"]) if kind == "swapped" else x, [-1])
    size = op("Size", x)
    if kind == "zeros":
        x = op("Expand", 0.0, op("Shape", x))
    elif kind == "element":
        share = op("Mul", op("Cast", size, to=TensorProto.DOUBLE), corruption["at"])
        chosen = op("Equal", op("Range", 0, size, 1), op("Cast", share, to=TensorProto.INT64))
        x = op("Add", x, op("Mul", op("Cast", chosen, to=TensorProto.DOUBLE), float(corruption["by"])))
    elif kind == "plus_one":
        x = op("Add", x, 1.0)
    elif kind == "shifted":
        x = op("Gather", x, op("Sub", op("Range", 0, size, 1), 1))
    elif kind == "scale":
        x = op("Mul", x, float(corruption["by"]))
    if "int8" in spelt:  # A cast from outside the range is undefined.
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(element_type))
        x = op("Clip", op("Cast", x, to=TensorProto.FLOAT), np.float32(limits.min), np.float32(limits.max))
    op("Cast", op("Reshape", x, shape, **({"allowzero": 1} if opset >= 14 else {})), to=element_type)
    op.finish()
