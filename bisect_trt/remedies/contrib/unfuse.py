"""Matches the operators that ONNX Runtime's optimisers write, which no other runtime has.

Each has a function that takes the node's inputs in order and its attributes by name. A node with an input or an
attribute that the function does not take is a form that it does not know, and is left alone.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node, nested_nodes
from ..bodies import in_bodies, scope_of
from ..builder import Builder
from ..inference import Fact, InferredTensors
from ..rewrite import Tensors, replaced, rewrite
from . import activations, attention, grouped_attention, norms, products, rotary
from .steps import UnknownSize

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": attention.attention,
    "BiasGelu": activations.gelu,
    "DynamicQuantizeMatMul": products.dynamic_quantize_matmul,
    "EmbedLayerNormalization": norms.embed_layer_norm,
    "FastGelu": activations.fast_gelu,
    "FusedConv": products.fused_conv,
    "FusedGemm": products.fused_gemm,
    "FusedMatMul": products.fused_matmul,
    "GatherBlockQuantized": products.gather_block_quantized,
    "Gelu": activations.gelu,
    "GroupQueryAttention": grouped_attention.group_query_attention,
    "MatMulIntegerToFloat": products.matmul_integer_to_float,
    "MatMulNBits": products.matmul_n_bits,
    "MultiHeadAttention": attention.multi_head_attention,
    "QuickGelu": activations.quick_gelu,
    "RotaryEmbedding": rotary.rotary_embedding,
    "SimplifiedLayerNormalization": norms.rms_norm,
    "SkipLayerNormalization": norms.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": norms.skip_rms_norm,
}
_SWITCHED_OFF = (0, "NONE")


def is_fused(node: Node) -> bool:
    """Whether the node is one of ONNX Runtime's own. One of them sits in the standard domain, by an old mistake."""
    return node.domain.startswith("com.microsoft") or (node.domain, node.op_type) == (
        "",
        "SimplifiedLayerNormalization",
    )


def _describe(before: Graph, after: Graph) -> str:
    gone = nested_nodes(node.proto for node in before.nodes if node not in after.index)
    cost = " Packed weights are now floats, which takes more memory." * any(p.op_type in products.PACKED for p in gone)
    return "Wrote ONNX Runtime's own operators at {} in standard ones." + cost


@rewrite(_describe)
def unfuse(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    b = Builder(graph, tensors)
    return replaced(graph, {node: new for node in nodes if (new := _replacement(node, b))}, b.weights)


def _replacement(node: Node, b: Builder) -> list[Node] | None:
    if b.opset < 11 or not _holds_fused(node):
        return None
    if node.bodies:
        changed = in_bodies(node, b.graph, b.tensors, _unfused_body)
        return [changed] if changed else None
    return b.replacement(node, _written) if is_fused(node) else None


def _holds_fused(node: Node) -> bool:
    return any(proto.op_type in _OPERATORS for proto in nested_nodes([node.proto]))


def _unfused_body(body: Graph, tensors: Tensors) -> Graph | None:
    """Nothing is recorded in a body, so what each replacement lets ONNX infer is what the next one knows."""
    facts: dict[str, Fact] = {}
    weights: dict[str, np.ndarray] = {}
    replacements, pending = {}, list[Node]()
    for node in body.nodes:
        new = None
        if _holds_fused(node):
            known = InferredTensors(body, pending, tensors, facts)
            facts |= {name: known.fact(name) for earlier in pending for name in earlier.outputs}
            b, pending = Builder(body, known, scope_of(node)), []
            if new := _replacement(node, b):
                replacements[node] = new
                weights |= b.weights
                facts |= {name: Fact.of(array) for name, array in b.weights.items()}
        pending += new or [node]
    return replaced(body, replacements, weights)


def _written(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    write, inputs = _OPERATORS[node.op], b.inputs(node, len(node.inputs))
    while inputs[-1] is None:
        inputs.pop()
    if any(tensor and (tensor.dtype is None or tensor.shape is None) for tensor in inputs):
        return None
    signature = inspect.signature(write)
    attrs = {
        key: value for key, value in node.attrs.items() if key in signature.parameters or value not in _SWITCHED_OFF
    }
    try:
        signature.bind(b, *inputs, **attrs)
    except TypeError:
        return None
    try:
        results = write(b, *inputs, **attrs)
    except UnknownSize:
        return None
    results = [results] if isinstance(results, gs.Tensor) else results
    return None if results is None or any(old.name for old in node.outputs[len(results) :]) else results
