"""Make a repro that can be shared: no names, no metadata, and no real values that the fault can do without."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ..config.build import BuildConfig
from ..core.text import shape_text
from ..model.build_config import spelt_out, with_tensors
from ..model.case import Case
from ..model.graph import Graph, nested_nodes
from ..model.operators import is_setting
from ..model.save import to_model
from ..model.synthetic import synthetic_like
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..probe.outcome import Probe
from ..reference.kernels import CannotRun
from ..studies.locate.reducer import Reducer, delta_debug

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview.training", "com.microsoft")
_DROPPED_FIELDS = ("doc_string", "metadata_props", "denotation", "quantization_annotation", "device_configurations")
_SEEDS = 3
# A model with seeded random weights must not get those same weights back.
_SALT = 0x5EED_0FF
_CUSTOM = "custom operators"
# The type in which each kind of attribute is replaced, by its field.
_LISTS = {"floats": np.float32, "ints": np.int64, "strings": object}
# Among attributes, lists of floats are data but for these, and lists of integers and text are data only if they match.
_FLOAT_SETTINGS = ("scales", "kernel_params", "activation_alpha", "activation_beta")
_DATA = re.compile("classlabels|cats_|keys_|values_|vocabulary|pool_|imputed_|stopwords")
_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\:'\"]+)+[/\\]")


@dataclass
class Anonymous:
    """`names` maps each new name to the user's own. `real` describes all that is left of the model's own values."""

    fault: Fault
    names: dict[str, str]
    real: list[str]
    config: BuildConfig


def anonymize(fault: Fault, bench: Bench, search: bool) -> Anonymous:
    """If the fault does not survive, or there is no `search`, the result is as private as ever, and not verified."""
    source = fault.probe.case
    plain = _Scrubber(source, (), 0)
    names = frozenset(name for pair in plain.operators.items() for name in pair)
    target = dataclasses.replace(fault.failure, rejected=None, names=fault.failure.names | names)
    reducer = Reducer(bench, dataclasses.replace(fault.probe, failure=target))
    reducer.tries = fault.tries
    best: tuple[_Scrubber, Probe] | None = None

    def renamed_config(scrubber: _Scrubber) -> BuildConfig:
        config = spelt_out(bench.config, source.graph, lambda name: scrubber.names["n", name])
        config = with_tensors(config, source.graph, lambda name: scrubber.names["t", name])
        return dataclasses.replace(config, timing_cache=None)  # It tells of the whole model's layers.

    def survives(real: Collection[str], seed: int = 0) -> bool:
        nonlocal best
        scrubber = _Scrubber(source, real, seed)
        reducer.bench = bench.with_config(renamed_config(scrubber))
        probe = reducer.failing(scrubber.case) if _runs(bench, scrubber.case) else None
        if probe is not None and probe.failure is not None and probe.failure.kind == target.kind:
            best = scrubber, probe
            return True
        return False

    if search and not any(survives(plain.structural, seed) for seed in range(_SEEDS)) and survives(plain.replaceable):
        free = [name for name in plain.replaceable if name not in plain.structural]
        delta_debug(free, lambda real: real if survives({*real, *plain.structural}) else None)
    if best is None:
        scrubber = _Scrubber(source, plain.structural, 0)
        best = scrubber, Probe(scrubber.case, dataclasses.replace(fault.probe.result, variants=[], log=""), None)
        best[1].failure = dataclasses.replace(target, message="")
    scrubber, probe = best
    renamed = dict(zip((node.position for node in source.graph.nodes), probe.case.graph.nodes, strict=True))
    cause, symptom = (node and renamed.get(node.position) for node in (fault.cause, fault.symptom))
    private = dataclasses.replace(fault, probe=probe, cut=probe.case, cause=cause, symptom=symptom, other_places=[])
    originals = {new: old for (_, old), new in scrubber.names.items()}
    return Anonymous(private, originals, scrubber.real, renamed_config(scrubber))


def without_paths(text: str, known: Iterable[str]) -> str:
    """`known` paths go first, since a path with spaces cannot be told from the words around it."""
    for path in sorted(filter(lambda path: len(path) > 1, known), key=len, reverse=True):
        text = text.replace(path, "/local")
    return _PATH.sub("", text)


def _runs(bench: Bench, case: Case) -> bool:
    try:
        bench.record(case)
    except CannotRun:
        return False
    return True


class _Scrubber:
    """Rewrites every field of a case that can hold a name, a comment or a value. Values named in `real` stay."""

    def __init__(self, case: Case, real: Collection[str], seed: int) -> None:
        self.names: dict[tuple[str, str], str] = {}
        self.operators: dict[str, str] = {}
        self.replaceable: list[str] = []
        self.structural: set[str] = set()
        self.real = ["the operators, their attributes and the shapes"]
        self._keep = real
        self._random = np.random.default_rng([_SALT, seed])
        model = to_model(case.graph.without_metadata())
        self._functions = {(function.domain, function.name) for function in model.functions}
        every = [
            node for nodes in (model.graph.node, *(f.node for f in model.functions)) for node in nested_nodes(nodes)
        ]
        self._settings = {
            name for node in every for slot, name in enumerate(node.input) if is_setting(node.op_type, slot)
        }
        self._scrub(model)
        model.producer_name = "bisect-trt"
        feeds = {(new := self._name("t", name)): self._values(new, array, False) for name, array in case.feeds.items()}
        profile = {self._name("t", name): bounds for name, bounds in case.profile.items()}
        self.case = Case(Graph.of_model(model), feeds, profile)

    def _name(self, prefix: str, old: str) -> str:
        return old and self.names.setdefault((prefix, old), f"{prefix}{len(self.names)}")

    def _values(self, name: str, array: np.ndarray, weight: bool) -> np.ndarray:
        self.replaceable.append(name)
        original = next((old for (_, old), new in self.names.items() if new == name), None)
        if original in self._settings or (weight and array.dtype.kind in "ib" and array.ndim < 2 and array.size <= 8):
            self.structural.add(name)
        if name not in self._keep:
            return synthetic_like(array, self._random)
        content = f" = {array.tolist()}" if array.size <= 8 else ""
        self.real.append(f"{name} ({array.dtype.name}, {shape_text(array.shape)}){content}")
        return array

    def _scrub(self, message: Any, owner: str = "") -> None:
        """`owner` is the tensor that a Constant's value becomes."""
        for field, _ in message.ListFields():
            if field.name in _DROPPED_FIELDS:
                message.ClearField(field.name)
        message.DiscardUnknownFields()
        if isinstance(message, onnx.TensorProto):
            name = owner or self._name("t", message.name or f"#{len(self.names)}")
            array = self._values(name, numpy_helper.to_array(message), True)
            message.CopyFrom(numpy_helper.from_array(array, name))
            return
        if isinstance(message, onnx.NodeProto):
            self._scrub_node(message)
            owner = message.output[0] if message.output and message.op_type.startswith("Constant") else ""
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
                attribute.name = self._name("a", attribute.name)
                self._scrub_attribute(attribute, message.name, True)

    def _domain(self, domain: str) -> str:
        if domain in _STANDARD_DOMAINS or (_CUSTOM in self._keep and all(domain != own for own, _ in self._functions)):
            return domain
        self.operators[domain] = self._name("domain", domain)
        return self.operators[domain]

    def _scrub_node(self, node: onnx.NodeProto) -> None:
        node.name = self._name("n", node.name)
        for names in (node.input, node.output):
            names[:] = [self._name("t", name) for name in names]
        calls = (node.domain, node.op_type) in self._functions
        custom = not calls and not (onnx.defs.has(node.op_type, node.domain) or node.domain == "com.microsoft")
        if custom and _CUSTOM not in self.replaceable:
            self.replaceable.append(_CUSTOM)
        if custom and _CUSTOM in self._keep:
            self.real.append(f"the type, domain and attributes of the custom operator {node.op_type!r}")
        elif custom or calls:
            self.operators[node.op_type] = self._name("f", node.op_type)
            node.op_type, node.overload = self.operators[node.op_type], self._name("o", node.overload)
            if custom:
                del node.attribute[:]
            for attribute in node.attribute:
                attribute.name = self._name("a", attribute.name)
        elif (
            node.op_type == "Constant"
            and node.attribute[0].name.startswith("value_")
            and not node.attribute[0].ref_attr_name
        ):
            array = np.array(onnx.helper.get_attribute_value(node.attribute[0]))
            array = array.astype({"f": np.float32, "S": object}.get(array.dtype.kind, array.dtype))
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", numpy_helper.from_array(array)))
        node.domain = self._domain(node.domain)
        for attribute in () if custom else node.attribute:
            self._scrub_attribute(attribute, node.name or node.output[0], calls or node.domain == "ai.onnx.ml")

    def _scrub_attribute(self, attribute: onnx.AttributeProto, owner: str, any_may_be_data: bool) -> None:
        """Weights and labels that are held in attributes, as ai.onnx.ml holds all of them."""
        name = f"the attribute {attribute.name!r} of {owner}"
        for field, dtype in _LISTS.items():
            items = getattr(attribute, field)
            data = attribute.name not in _FLOAT_SETTINGS if field == "floats" else _DATA.search(attribute.name)
            if not items or (field == "ints" and not (data or any_may_be_data or len(items) > 8)):
                continue
            if not data:
                self.structural.add(name)
            values = self._values(name, np.array(items, dtype), False).tolist()
            if name not in self._keep:
                # Labels and keys have to differ from each other.
                labels = {"ints": range(len(items)), "strings": [b"text%d" % index for index in range(len(items))]}
                items[:] = labels.get(field, values)
        if any_may_be_data and attribute.f:
            attribute.f = float(self._values(name, np.array(attribute.f, np.float32), False))
        if any_may_be_data and (attribute.s or attribute.name == "default_int64"):
            self.real.append(name)
