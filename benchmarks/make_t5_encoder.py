"""Write the encoder of a trained T5 as ONNX, with real sentences as inputs. It needs no PyTorch.

usage: make_t5_encoder.py FOLDER [MODEL]     (google/flan-t5-small by default)
needs: huggingface_hub, tokenizers<1, safetensors, onnx, numpy
It writes four samples to plan with, and four held-out ones of other sentences.
The operators are those of a PyTorch export. The embedding keeps only the rows that the sentences use.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from tokenizers import Tokenizer

LENGTH = 24
SENTENCES = [
    "translate English to German: The bridge was closed for repairs all winter.",
    "summarize: Heavy rain delayed the harvest, and the price of wheat rose by a tenth.",
    "Answer the question: which planet is closest to the sun?",
    "Is this review positive or negative? The soup was cold and the bread was stale.",
    "translate English to French: Please leave the keys on the kitchen table.",
    "What is twelve times seven?",
    "Write a title for a story about a lighthouse keeper who collects maps.",
    "Rewrite in the past tense: She walks to the station and buys a ticket.",
]
HELD_OUT = [
    "translate English to Romanian: My neighbour grows tomatoes on her balcony.",
    "summarize: The council voted to widen the road, but residents fear more traffic and noise.",
    "Who painted the ceiling of the Sistine Chapel?",
    "Yes.",
    "Premise: All swans in the park are white. Hypothesis: One of them is black. Does it follow?",
    "def mean(values): return sum(values) / len(values)",
    "Continue: 2, 3, 5, 7, 11, 13, 17, 19, 23",
    "Wie viele Stunden hat eine Woche? Antworte kurz!",
]

folder = Path(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "google/flan-t5-small"
config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
weights = load_file(hf_hub_download(name, "model.safetensors"))
tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
tokenizer.enable_padding(length=LENGTH)
tokenizer.enable_truncation(LENGTH)
encoded = tokenizer.encode_batch(SENTENCES + HELD_OUT)
rows, ids = np.unique([item.ids for item in encoded], return_inverse=True)
ids = ids.reshape(-1, LENGTH)
masks = np.array([item.attention_mask for item in encoded])
nodes, constants = [], []


def op(kind, label, *inputs, **attributes):
    names = []
    for index, value in enumerate(inputs):
        if not isinstance(value, str):
            array = np.asarray(value)
            constants.append(
                numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array, f"{label}.{index}")
            )
            value = constants[-1].name
        names.append(value)
    nodes.append(helper.make_node(kind, names, [f"{label}:0"], label, **attributes))
    return f"{label}:0"


def norm(label, x, scale):
    variance = op("ReduceMean", f"{label}/mean", op("Pow", f"{label}/square", x, 2.0), axes=[-1])
    root = op("Sqrt", f"{label}/sqrt", op("Add", f"{label}/eps", variance, config["layer_norm_epsilon"]))
    return op("Mul", f"{label}/scale", op("Div", f"{label}/div", x, root), scale)


def linear(label, x, key):
    return op("MatMul", label, x, weights[key + ".weight"].T)


def gelu(label, x):
    cubic = op("Mul", f"{label}/cubic", op("Pow", f"{label}/cube", x, 3.0), 0.044715)
    tanh = op("Tanh", f"{label}/tanh", op("Mul", f"{label}/inner", op("Add", f"{label}/sum", x, cubic), 0.7978846))
    return op("Mul", f"{label}/out", op("Mul", f"{label}/half", x, 0.5), op("Add", f"{label}/one", tanh, 1.0))


def position_bias():
    offset = np.arange(LENGTH)[None] - np.arange(LENGTH)[:, None]
    distance = np.abs(offset)
    far = np.minimum(8 + (np.log(np.maximum(distance, 1) / 8) / np.log(128 / 8) * 8).astype(int), 15)
    buckets = 16 * (offset > 0) + np.where(distance < 8, distance, far)
    return weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"][buckets].transpose(2, 0, 1)


def attention(label, x, key, bias):
    def heads(part, order):
        split = op("Reshape", f"{label}/{part}/split", linear(f"{label}/{part}", x, f"{key}.{part}"), [0, 0, -1, 64])
        return op("Transpose", f"{label}/{part}/heads", split, perm=order)

    scores = op("MatMul", f"{label}/scores", heads("q", [0, 2, 1, 3]), heads("k", [0, 2, 3, 1]))
    shares = op("Softmax", f"{label}/softmax", op("Add", f"{label}/bias", scores, bias), axis=-1)
    mixed = op("MatMul", f"{label}/mix", shares, heads("v", [0, 2, 1, 3]))
    joined = op("Reshape", f"{label}/join", op("Transpose", f"{label}/back", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    return linear(f"{label}/o", joined, f"{key}.o")


def feed_forward(label, x, key):
    if f"{key}.wi_0.weight" in weights:
        gate = gelu(f"{label}/gelu", linear(f"{label}/wi_0", x, f"{key}.wi_0"))
        hidden = op("Mul", f"{label}/gated", gate, linear(f"{label}/wi_1", x, f"{key}.wi_1"))
    else:
        hidden = op("Relu", f"{label}/relu", linear(f"{label}/wi", x, f"{key}.wi"))
    return linear(f"{label}/wo", hidden, f"{key}.wo")


padding = op("Sub", "mask/invert", 1.0, op("Cast", "mask/cast", "attention_mask", to=TensorProto.FLOAT))
penalty = op("Mul", "mask/penalty", op("Unsqueeze", "mask/expand", padding, [1, 2]), np.finfo("f").min)
bias = op("Add", "mask/bias", penalty, position_bias()[None])
x = op("Gather", "embed", weights["shared.weight"][rows], "input_ids")
for block in range(config["num_layers"]):
    key = f"encoder.block.{block}.layer"
    normed = norm(f"block{block}/norm1", x, weights[f"{key}.0.layer_norm.weight"])
    x = op("Add", f"block{block}/add1", x, attention(f"block{block}/attn", normed, f"{key}.0.SelfAttention", bias))
    normed = norm(f"block{block}/norm2", x, weights[f"{key}.1.layer_norm.weight"])
    x = op("Add", f"block{block}/add2", x, feed_forward(f"block{block}/ff", normed, f"{key}.1.DenseReluDense"))
norm("final", x, weights["encoder.final_layer_norm.weight"])
nodes[-1].output[0] = "hidden"

inputs = [helper.make_tensor_value_info(n, TensorProto.INT64, [2, LENGTH]) for n in ("input_ids", "attention_mask")]
output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, [2, LENGTH, config["d_model"]])
graph = helper.make_graph(nodes, "t5_encoder", inputs, [output], constants)
folder.mkdir(parents=True, exist_ok=True)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx")
for index in range(len(ids) // 2):
    pair = slice(2 * index, 2 * index + 2)
    kind = "sample" if pair.start < len(SENTENCES) else "heldout"
    np.savez(folder / f"{kind}-{index}.npz", input_ids=ids[pair], attention_mask=masks[pair])
