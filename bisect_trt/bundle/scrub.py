"""A copy of a case with no name, comment or value of its own, but for the numbers that are asked for."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ..model import operators
from ..model.case import Case
from ..model.graph import Graph, nested_nodes
from ..model.save import to_model
from ..model.synthetic import synthetic_like

_PUBLIC_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview.training", "com.microsoft", "trt")
_DROPPED_FIELDS = ("doc_string", "metadata_props", "denotation", "quantization_annotation", "device_configurations")
# A model with seeded random weights must not get those same weights back.
_SALT = 0x5EED_0FF
# The type in which each kind of attribute is replaced, by its field.
_LISTS = {"floats": np.float32, "ints": np.int64, "strings": object}
# Among attributes, lists of floats are data but for these, and integers and text are data only if they match.
_FLOAT_SETTINGS = ("scales", "kernel_params", "activation_alpha", "activation_beta")
_DATA = re.compile("classlabels|cats_|keys_|values_|^value_|^default_|vocabulary|pool_|imputed_|stopwords|pattern")
# The operands that say what an operator computes, as attributes do, by their names in its schema.
_SETTING = re.compile(
    r"ax[ei]s|(\w+_)?shape|sizes?|scales|roi|starts?|ends|steps|limit|delta|pads|split|repeats|depth|[kKM]"
    r"|frame_\w+|dft_length|max_output_boxes_per_class|training_mode"
)
_LARGEST_SETTING = 16


class Scrubbed:
    """`real` has the flat indices of the numbers that stay, by the new name of their array.

    `sizes` counts the numbers of each array that was replaced, and `kept` describes all that stays.
    `custom` are the operators that nobody else has. They lose their names and attributes too, unless `keep_custom`.
    """

    def __init__(self, case: Case, real: Mapping[str, np.ndarray], seed: int = 0, keep_custom: bool = False) -> None:
        self.names: dict[tuple[str, str], str] = {}
        self.operators: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.kept = ["the operators, their attributes and the shapes"]
        self.custom: list[str] = []
        self._real = real
        self._keep_custom = keep_custom
        self._random = np.random.default_rng([_SALT, seed])
        model = to_model(case.graph.without_metadata())
        self._functions = {(function.domain, function.name) for function in model.functions}
        scopes = (model.graph.node, *(function.node for function in model.functions))
        nodes = [node for scope in scopes for node in nested_nodes(scope)]
        self._data_parameters = {
            item.ref_attr_name for node in nodes for item in node.attribute if _DATA.search(item.name)
        }
        self._direct = {name for node in nodes for name in _setting_operands(node)}
        self._upstream = _upstream(self._direct, nodes)
        self._single = {
            name for node in nodes for slot, name in enumerate(node.input) if operators.is_setting(node.op_type, slot)
        }
        self._scrub(model)
        profile = {self._name("t", name): bounds for name, bounds in case.profile.items()}
        before = [self._feeds(feeds, f" in before-{number}") for number, feeds in enumerate(case.before, 1)]
        self.case = Case(Graph.of_model(model), self._feeds(case.feeds), profile, before=before)

    def _name(self, prefix: str, old: str) -> str:
        return old and self.names.setdefault((prefix, old), f"{prefix}{len(self.names)}")

    def _feeds(self, feeds: Mapping[str, np.ndarray], suffix: str = "") -> dict[str, np.ndarray]:
        scrubbed = {}
        for old, array in feeds.items():
            new, setting = self._name("t", old), old in self._direct and array.dtype.kind == "i"
            scrubbed[new] = self._values(new + suffix, array, setting)
        return scrubbed

    def _weight(self, old: str, array: np.ndarray) -> np.ndarray:
        computes_setting = old in self._upstream and array.dtype.kind in "ib"
        setting = old in self._direct or computes_setting or (old in self._single and array.size == 1)
        return self._values(self._name("t", old), array, setting)

    def _values(
        self, name: str, array: np.ndarray, setting: bool = False, stand_in: np.ndarray | None = None
    ) -> np.ndarray:
        if setting and array.size <= _LARGEST_SETTING and array.dtype != object:
            self.kept.append(f"the setting {name} = {array.tolist()}")
            return array
        values = synthetic_like(array, self._random) if stand_in is None else stand_in
        if array.dtype == object:  # Text is as private as a name.
            return values
        self.sizes[name] = array.size
        indices = np.asarray(self._real.get(name, ()), np.int64)
        values.flat[indices] = array.flat[indices]
        for index in indices[: _LARGEST_SETTING + 1]:
            place = [int(at) for at in np.unravel_index(index, array.shape)]
            self.kept.append(f"{name}{place or ''} = {array.flat[index]!s}")
        return values

    def _scrub(self, message: Any, owner: str = "") -> None:
        """`owner` is the tensor that a Constant's value becomes."""
        for field, _ in message.ListFields():
            if field.name in _DROPPED_FIELDS:
                message.ClearField(field.name)
        message.DiscardUnknownFields()
        if isinstance(message, onnx.TensorProto):
            old = owner or message.name or f"#{len(self.names)}"
            array = self._weight(old, numpy_helper.to_array(message))
            message.CopyFrom(numpy_helper.from_array(array, self._name("t", old)))
            return
        if isinstance(message, onnx.NodeProto):
            owner = message.output[0] if message.output and message.op_type.startswith("Constant") else ""
            self._scrub_node(message)
        else:
            self._rename(message)
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    self._scrub(child, owner if isinstance(child, onnx.AttributeProto | onnx.TensorProto) else "")

    def _rename(self, message: Any) -> None:
        if isinstance(message, onnx.ValueInfoProto):
            message.name = self._name("t", message.name)
        elif isinstance(message, onnx.GraphProto):
            message.name = "graph"
        elif isinstance(message, onnx.TensorShapeProto.Dimension) and message.dim_param:
            message.dim_param = self._name("d", message.dim_param)
        elif isinstance(message, onnx.OperatorSetIdProto):
            message.domain = self._domain(message.domain)
        elif isinstance(message, onnx.AttributeProto) and message.ref_attr_name:
            message.ref_attr_name = self._name("a", message.ref_attr_name)
        elif isinstance(message, onnx.FunctionProto):
            message.name, message.domain = self._name("f", message.name), self._domain(message.domain)
            message.overload = self._name("o", message.overload)
            for prefix, names in (("t", message.input), ("t", message.output), ("a", message.attribute)):
                names[:] = [self._name(prefix, name) for name in names]
            for attribute in message.attribute_proto:
                self._scrub_parameter(attribute, message.name)

    def _domain(self, domain: str) -> str:
        if domain in _PUBLIC_DOMAINS or (self._keep_custom and all(domain != own for own, _ in self._functions)):
            return domain
        self.operators[domain] = self._name("domain", domain)
        return self.operators[domain]

    def _scrub_node(self, node: onnx.NodeProto) -> None:
        node.name = self._name("n", node.name)
        for names in (node.input, node.output):
            names[:] = [self._name("t", name) for name in names]
        label, calls = node.name or node.output[0], (node.domain, node.op_type) in self._functions
        custom = not calls and not (node.domain in _PUBLIC_DOMAINS and node.op_type in _public_operators())
        self.custom += [node.op_type] * custom
        if calls or (custom and not self._keep_custom):
            self.operators[node.op_type] = self._name("f", node.op_type)
            node.op_type, node.overload = self.operators[node.op_type], self._name("o", node.overload)
            if custom:
                del node.attribute[:]
            for attribute in node.attribute:
                self._scrub_parameter(attribute, label)
        elif not custom:
            _constant_as_tensor(node)
            for attribute in node.attribute:
                self._scrub_attribute(attribute, label, bool(_DATA.search(attribute.name)), node.domain == "ai.onnx.ml")
        node.domain = self._domain(node.domain)

    def _scrub_parameter(self, attribute: onnx.AttributeProto, owner: str) -> None:
        """An attribute of a local function, which is data if the function hands it to an attribute that is."""
        data, attribute.name = attribute.name in self._data_parameters, self._name("a", attribute.name)
        self._scrub_attribute(attribute, owner, data, True)

    def _scrub_attribute(self, attribute: onnx.AttributeProto, owner: str, data: bool, unusual: bool) -> None:
        """Weights and labels that are held in attributes, as ai.onnx.ml holds all of them."""
        name = f"the attribute {attribute.name!r} of {owner}"
        for field, dtype in _LISTS.items():
            if not (items := getattr(attribute, field)):
                continue
            if field == "floats" and attribute.name not in _FLOAT_SETTINGS:
                items[:] = self._values(name, np.array(items, dtype)).tolist()
            elif data:
                # Labels and keys have to differ from each other.
                labels = [b"text%d" % index if field == "strings" else index for index in range(len(items))]
                items[:] = self._values(name, np.array(items, dtype), stand_in=np.array(labels, dtype)).tolist()
            elif unusual:
                self.kept.append(name)
        if attribute.f and (data or unusual):
            attribute.f = float(self._values(name, np.array(attribute.f, np.float32)))
        if attribute.i and data:
            attribute.i = int(self._values(name, np.array(attribute.i, np.int64)))
        if attribute.s and data:
            attribute.s = b"text"


def _constant_as_tensor(node: onnx.NodeProto) -> None:
    if (
        node.op_type == "Constant"
        and node.attribute[0].name.startswith("value_")
        and not node.attribute[0].ref_attr_name
    ):
        array = np.array(onnx.helper.get_attribute_value(node.attribute[0]))
        array = array.astype({"f": np.float32, "S": object}.get(array.dtype.kind, array.dtype))
        node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", numpy_helper.from_array(array)))


@functools.cache
def _public_operators() -> frozenset[str]:
    """ONNX Runtime's list has its own operators and the best known of TensorRT's plugins."""
    # The reference imports it first, with its telemetry off.
    from onnxruntime.capi import onnxruntime_pybind11_state

    schemas = [*onnx.defs.get_all_schemas(), *onnxruntime_pybind11_state.get_all_operator_schema()]
    return frozenset({*(schema.name for schema in schemas), *operators.QUANTIZERS, *operators.DEQUANTIZERS})


def _setting_operands(node: onnx.NodeProto) -> Iterator[str]:
    formals = onnx.defs.get_schema(node.op_type).inputs if onnx.defs.has(node.op_type) else ()
    for formal, name in zip(formals, node.input, strict=False):
        attends = node.op_type.endswith("Attention")  # Its K is no count.
        if node.op_type == "ConstantOfShape" or (_SETTING.fullmatch(formal.name) and not attends):
            yield name


def _upstream(names: Collection[str], nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """These tensors, and those whose values they are computed from."""
    sources = {name: node.input for node in nodes if node.op_type not in operators.READS_SHAPE for name in node.output}
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += sources.get(name, ())
    return found
