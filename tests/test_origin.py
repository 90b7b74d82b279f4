"""Nodes are named as their author would name them."""

import pytest
from onnx import helper

from bisect_trt import NodeRef
from bisect_trt.model.origin import modules_text, node_text, origin_of

STACK = """File "/home/a/torch/export.py", line 23, in forward
    return self.call(self.model, *args)
  File "/home/a/torch/lib/site-packages/transformers/modeling_t5.py", line 66, in forward
    variance = states.pow(2).mean(-1, keepdim=True)
  File "/home/a/torch/lib/site-packages/torch/_tensor.py", line 9, in wrapped
    return f(*args)"""


@pytest.mark.parametrize(
    ("scopes", "module"),
    [
        (["", "encoder", "encoder.layers.3", "encoder.layers.3.act", "gelu_3"], "encoder.layers.3.act"),
        (["", "add"], ""),
        (["add"], ""),
    ],
)
def test_the_dynamo_exporter_records_the_module_and_its_line(scopes, module):
    proto = helper.make_node("Pow", ["x", "two"], ["y"], "node_pow")
    proto.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    proto.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=STACK)
    file = "/home/a/torch/lib/site-packages/transformers/modeling_t5.py"
    assert origin_of(proto) == (module, f"{file}:66: variance = states.pow(2).mean(-1, keepdim=True)")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/layer1/layer1.0/downsample/downsample.0/Conv", "layer1.0.downsample.0"),
        ("/features/features.1/features.1.0/Conv_2", "features.1.0"),
        ("/encoder/layer.0/output/LayerNorm/Add_1", "encoder.layer.0.output.LayerNorm"),
        ("/fc/MatMul/MatMulAddFusion", "fc"),
        ("/conv1/Conv_output_0_QuantizeLinear", "conv1"),
        ("/head/MyPlugin", "head"),
        ("/Add", ""),
        ("/", ""),
        ("model/dense/MatMul", ""),
    ],
)
def test_the_legacy_exporter_has_the_module_in_the_name(name, module):
    assert origin_of(helper.make_node("Relu", ["x"], ["y"], name)) == (module, "")


@pytest.mark.parametrize("source", ["/src/net.py:41: y = a / b[:2]", r"C:\src\net.py(41): forward"])
def test_a_node_is_worded_with_its_module_and_line(source):
    node = NodeRef("div", "Div", module="block\x1b", source=source)
    assert node_text(node) == r"'div' (Div) in `block\x1b` (net.py:41)"
    assert node_text(NodeRef("div", "Div", path=["loop"])) == "'div' (Div) inside 'loop'"


def test_the_modules_of_repeated_layers_are_counted():
    modules = ["head", "", *(f"block.{layer}.layer_norm" for layer in range(12) for _ in "ab"), "final_layer_norm"]
    nodes = [NodeRef(f"n{index}", "Pow", module=module) for index, module in enumerate(modules)]
    assert modules_text(nodes) == "the 13 `layer_norm` modules, `head`, 'n1'"


def test_size_arithmetic_that_the_exporter_adds_has_no_author():
    proto = helper.make_node("Shape", ["x"], ["y"], "node_Shape_0")
    scopes = ["_empty_nn_module_stack_from_metadata_hook", "sym_size_int"]
    proto.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    proto.metadata_props.add(
        key="pkg.torch.onnx.stack_trace", value='File "torch/fx/passes/runtime_assert.py", line 24'
    )
    assert origin_of(proto) == ("", "")
