"""Turn off parts of TensorRT's compiler, which can cure a fault of fusion or tactics with no change to the model.

From 11.1 on, the builder lists about 200 settings, each with a line of help. Each trial is a build, so only those
whose words name the fault's operators are tried alone.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Iterator

from ..config.build import BuildConfig

_MOST_SINGLE_SETTINGS = 4
_FUSES = frozenset({"fusion", "fuse", "fused", "match", "peep", "codegen"})
# The compiler's words for operators, where they are not ONNX's.
_JARGON = {
    "MatMul": "gemm fc",
    "Gemm": "matmul fc",
    "Softmax": "mha attention",
    "Attention": "mha",
    "ConvTranspose": "deconv",
    "LayerNormalization": "layernorm norm",
    "QuantizeLinear": "qdq",
    "DequantizeLinear": "qdq",
}


def other_routes(config: BuildConfig, listed: str, op_types: Collection[str]) -> Iterator[tuple[BuildConfig, str]]:
    """Each config that is worth a build, with a sentence on its change. `listed` is the builder's all_build_routes.

    The likeliest settings come singly, then all that name these operators, and then with every fusion too.
    """
    own = dict(token.partition("=")[::2] for token in (config.build_route or "").split())
    wanted = {word for op_type in op_types for word in _words(f"{op_type} {_JARGON.get(op_type, '')}")}
    wanted |= {op_type.lower() for op_type in op_types}
    off, words = {}, {}
    for setting in json.loads(listed or "{}").get("tuner_options", ()):
        name, choices = setting["option"], re.findall(r"(?<=[\[|])\w+(?=[]|])", setting["allowed_values"])
        value = next((choice for choice in choices if choice in ("off", "0")), None)
        if value is not None and own.get(name, setting["default_value"]) != value:
            off[name], words[name] = value, _words(f"{name} {setting.get('help', '')}")
    fusions = [name for name in off if words[name] & _FUSES]
    related = [name for name in off if words[name] & wanted]
    related.sort(key=lambda name: (len(words[name] & wanted), name in fusions), reverse=True)
    trials = [*([name] for name in related[:_MOST_SINGLE_SETTINGS]), related, [*related, *fusions]]
    for names in dict.fromkeys(tuple(sorted(set(names))) for names in trials if names):
        change = {name: off[name] for name in names}
        yield dataclasses.replace(config, build_route=_route(own | change)), f"Set the build route {_route(change)}."


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text.replace("MatMul", "matmul"))}


def _route(settings: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
