"""Matches the operators that ONNX Runtime's optimisers write, which no other runtime has.

Each has a function that takes the node's inputs in order and its attributes by name. A node with an input or an
attribute that the function does not take is a form that it does not know, and is left alone.
"""

import inspect
from collections.abc import Callable
from typing import Any

import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..builder import Builder
from ..rewrite import Tensors, rewrite
from . import activations, attention, grouped_attention, norms, products, rotary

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
    unpacked = any(node.op_type in products.PACKED and node not in after.index for node in before.nodes)
    cost = " Packed weights are now floats, which takes more memory."
    return "Wrote {}, from ONNX Runtime's own operators, in standard ones." + cost * unpacked


@rewrite(_describe)
def unfuse(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    b = Builder(graph, tensors)
    matching = [node for node in nodes if is_fused(node) and node.op_type in _OPERATORS]
    return b.replace(matching, _written) if b.opset >= 11 else None


def _written(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    write, inputs = _OPERATORS[node.op], b.inputs(node, len(node.inputs))
    while inputs[-1] is None:
        inputs.pop()
    signature = inspect.signature(write)
    attrs = {
        key: value for key, value in node.attrs.items() if key in signature.parameters or value not in _SWITCHED_OFF
    }
    try:
        signature.bind(b, *inputs, **attrs)
    except TypeError:
        return None
    results = write(b, *inputs, **attrs)
    results = [results] if isinstance(results, gs.Tensor) else results
    return None if results is None or any(old.name for old in node.outputs[len(results) :]) else results
