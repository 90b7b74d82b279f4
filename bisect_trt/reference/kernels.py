"""Run single nodes on ONNX Runtime, with optimisations and TF32 off.

Sessions are keyed by what a node computes and take weights as inputs, so a model needs only a few of them.
"""

from __future__ import annotations

import contextlib
import copy
import io
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..core.errors import SetupError
from ..core.text import printable
from ..model.graph import Graph, Node
from ..model.save import INVALID_MODEL
from ..model.values import BFLOAT16, FLOAT32, HALF_TYPES, Value, element_type, is_packed
from . import current_node

_MOST_SESSIONS = 192
_THREADED_ELEMENTS = 2**15
# "shaped" is the CPU again, with the inputs' shapes stated: a few operators that expand to functions need them.
_FALLBACKS = {"cuda": ("cuda", "cpu", "shaped", "onnx"), "cpu": ("cpu", "shaped", "onnx"), "onnx": ("onnx",)}
# A kernel that says this lacks a form of its operator, and finds no fault with the inputs.
_LACKS_FORM = re.compile(r"not[ _](?:implemented|supported)|unsupported|(?:only|does not) support", re.IGNORECASE)

Run = Callable[[dict[str, Any]], Sequence[Any]]


class CannotRun(Exception):
    """The reference has no result for a node."""


class Unsupported(CannotRun):
    """The reference has no implementation of a node."""


class RunFailed(CannotRun):
    """The reference implements a node, but rejects its inputs."""

    def __init__(self, node: Node, reason: object) -> None:
        super().__init__(f"{node!r}: {printable(' '.join(str(reason).split()))}")


@dataclass
class _Kernel:
    run: Run | None
    dtypes: list[np.dtype | None]


class Kernels:
    """`device` is "cpu", "cuda", or "onnx" for ONNX's own Python implementation, the third opinion."""

    def __init__(self, device: str) -> None:
        # Models are often private, and the telemetry also leaves a file in the temporary folder.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError as error:
            raise SetupError(f"ONNX Runtime cannot be imported ({error}). Run `pip install onnxruntime`.") from error
        onnxruntime.set_default_logger_severity(4)
        self._ort = onnxruntime
        self.version: str = onnxruntime.__version__
        self.device = device
        self.borrowed: set[str] = set()
        self._cache: OrderedDict[object, _Kernel] = OrderedDict()

    def cuda_problem(self) -> str | None:
        """Why the CUDA provider cannot be used, if it cannot."""
        if "CUDAExecutionProvider" not in self._ort.get_available_providers():
            return "this onnxruntime has no CUDA provider"
        infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy"]
        graph = helper.make_graph([helper.make_node("Conv", ["x", "x"], ["y"])], "check", infos[:1], infos[1:])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                getattr(self._ort, "preload_dlls", lambda: None)()
                session = self._session(model, "cuda", threaded=False)
            if session.get_providers()[0] != "CUDAExecutionProvider":
                return "its CUDA provider did not load"
            session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
        except Exception as error:
            return f"its CUDA provider failed: {printable(str(error))}"
        return None

    def run(self, node: Node, graph: Graph, inputs: Sequence[Value | None]) -> list[Value]:
        """The node's named outputs. `inputs` has None for an omitted optional input."""
        _refuse_traps(node, inputs)
        current_node.enter(node.op_type, node.name)
        try:
            return self._run(node, graph, _unpacked(node, inputs))
        finally:
            current_node.leave()

    def _run(self, node: Node, graph: Graph, inputs: Sequence[Value | None]) -> list[Value]:
        present = _present(inputs)
        threaded = any(value.is_tensor and value.data.size > _THREADED_ELEMENTS for _, value in present)
        types = tuple((name, value.dtype, type(value.data)) for name, value in present)
        key = node.signature, graph.opsets.get(node.domain), types, threaded
        feeds = {name: _carried(value) for name, value in present}
        rejection = None
        for device in _FALLBACKS[self.device]:
            if device == "onnx" and rejection is not None:
                raise RunFailed(node, rejection) from rejection
            shapes = (
                tuple(np.shape(value.data) for _, value in present if value.is_tensor) if device == "shaped" else ()
            )
            make = partial(self._compile, node, graph, inputs, device, threaded)
            kernel = self._kernel((key, device, shapes), make)
            if kernel.run is None:
                continue
            try:
                results = kernel.run(feeds)
            except MemoryError:
                raise
            except Exception as error:
                if device in ("cpu", "shaped") and not _LACKS_FORM.search(str(error)):
                    rejection = rejection or error
                continue
            if device == "onnx":
                self.borrowed.add(node.op_type)
            half = next((value.dtype for _, value in present if value.dtype in HALF_TYPES), None)
            return [_result(data, dtype, half) for data, dtype in zip(results, kernel.dtypes, strict=True)]
        raise Unsupported(node.op_type)

    def _kernel(self, key: object, make: Callable[[], _Kernel]) -> _Kernel:
        if key in self._cache:
            self._cache.move_to_end(key)
        else:
            self._cache[key] = make()
            if len(self._cache) > _MOST_SESSIONS:
                self._cache.popitem(last=False)
        return self._cache[key]

    def _compile(
        self, node: Node, graph: Graph, inputs: Sequence[Value | None], device: str, threaded: bool
    ) -> _Kernel:
        try:
            model, dtypes = _one_node_model(node, graph, inputs, shaped=device == "shaped")
            if device == "onnx":
                return _Kernel(_python_implementation(model), dtypes)
            try:
                session = self._session(model, device, threaded)
            except Exception:
                # An operator means the same in every opset since it last changed, and older runtimes know that one.
                schema = graph.schema(node)
                if schema is None or node.domain:
                    raise
                model.opset_import[0].version = schema.since_version
                session = self._session(model, device, threaded)
        except Exception as error:
            plain = not any(value and is_packed(value.dtype) for value in inputs)
            if device == "cpu" and plain and _is_invalid(node, graph, inputs):
                raise RunFailed(node, error) from error
            return _Kernel(None, [])
        return _Kernel(lambda feeds: session.run(None, feeds), dtypes)

    def _session(self, model: onnx.ModelProto, device: str, threaded: bool) -> Any:
        options = self._ort.SessionOptions()
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = 0 if threaded and device == "cpu" else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        cuda = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
        providers: list[object] = [("CUDAExecutionProvider", cuda)] if device == "cuda" else ["CPUExecutionProvider"]
        session = self._ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
        session.disable_fallback()
        return session


def _unpacked(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
    """MultiHeadAttention's query, key and value as three inputs. Only the CUDA kernel takes them packed together."""
    if (node.domain, node.op_type) != ("com.microsoft", "MultiHeadAttention"):
        return inputs
    operands = []
    for value in filter(None, inputs[:3]):
        if value.data.ndim == 5:
            items = np.moveaxis(value.data, 3, 0)
            operands += [value._replace(data=item.reshape(*item.shape[:2], -1).copy()) for item in items]
        else:
            operands.append(value)
    return [*operands, *inputs[3:]] if len(operands) == 3 else inputs


def _is_invalid(node: Node, graph: Graph, inputs: Sequence[Value | None]) -> bool:
    """Whether a standard node breaks ONNX's own rules, rather than just lacking a kernel."""
    if node.domain or graph.schema(node) is None or node.bodies:
        return False
    model = _typed_model(node, graph, inputs)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, graph.opsets
    try:
        onnx.checker.check_node(model.graph.node[0], context)
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except INVALID_MODEL:
        return True
    return False


def _typed_model(node: Node, graph: Graph, inputs: Sequence[Value | None]) -> onnx.ModelProto:
    """The node alone, on inputs of any shape and of the user's own types."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.proto.attribute)
    proto.input.extend("" if value is None else f"i{slot}" for slot, value in enumerate(inputs))
    # Leaving out a last input means the same as naming it "", on which ONNX Runtime's DFT crashes.
    while proto.input and not proto.input[-1]:
        del proto.input[-1]
    proto.output.extend(name and f"o{slot}" for slot, name in enumerate(node.proto.output))
    opsets = {"": graph.opsets.get("", 17), node.domain: graph.opsets.get(node.domain, 1)}
    model = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid(*item) for item in opsets.items()])
    model.graph.name = "node"
    model.graph.node.append(proto)
    model.graph.input.extend(_info(name, value, value.dtype) for name, value in _present(inputs))
    return model


def _present(inputs: Sequence[Value | None]) -> list[tuple[str, Value]]:
    return [(f"i{slot}", value) for slot, value in enumerate(inputs) if value is not None]


def _one_node_model(
    node: Node, graph: Graph, inputs: Sequence[Value | None], shaped: bool
) -> tuple[onnx.ModelProto, list[np.dtype | None]]:
    """The node with 16-bit floats lifted to fp32, and its outputs' types in the user's model."""
    model = _typed_model(node, graph, inputs)
    proto = copy.deepcopy(model.graph.node[0])
    outputs = [name for name in proto.output if name]
    inferred = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    dtypes = [_declared_dtype(inferred.get(name)) for name in outputs]

    # Types that numpy cannot hand over travel as fp32, which holds all their values exactly.
    del model.graph.node[:], model.graph.input[:]
    for name, value in _present(inputs):
        lifted = value.dtype in HALF_TYPES or is_packed(value.dtype)
        model.graph.input.append(_info(name, value, FLOAT32 if lifted else value.dtype, shaped))
        if is_packed(value.dtype):
            model.graph.node.append(helper.make_node("Cast", [name], [f"{name}p"], to=element_type(value.dtype)))
            proto.input[int(name[1:])] += "p"
    model.graph.node.append(proto)
    for name, dtype in zip(outputs, dtypes, strict=True):
        if dtype is not None and (is_packed(dtype) or (dtype == BFLOAT16 and "Sequence" not in node.op_type)):
            model.graph.node.append(helper.make_node("Cast", [name], [f"{name}w"], to=TensorProto.FLOAT))
            name += "w"
        model.graph.output.add(name=name)
    return model, dtypes


def _info(name: str, value: Value, dtype: np.dtype, shaped: bool = False) -> onnx.ValueInfoProto:
    tensor = helper.make_tensor_type_proto(
        element_type(dtype), value.data.shape if shaped and value.is_tensor else None
    )
    if value.data is None:
        return helper.make_value_info(name, helper.make_optional_type_proto(tensor))
    return helper.make_value_info(name, tensor if value.is_tensor else helper.make_sequence_type_proto(tensor))


def _declared_dtype(info: onnx.ValueInfoProto | None) -> np.dtype | None:
    if info is None:
        return None
    code = info.type.tensor_type.elem_type or info.type.sequence_type.elem_type.tensor_type.elem_type
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else None


def _python_implementation(model: onnx.ModelProto) -> Run:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def run(feeds: dict[str, Any]) -> Sequence[Any]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(evaluator.run(None, feeds))

    return run


def _carried(value: Value) -> Any:
    return value.data.astype(FLOAT32) if value.is_tensor and is_packed(value.dtype) else value.data


def _result(data: Any, dtype: np.dtype | None, half: np.dtype | None) -> Value:
    if dtype is None and getattr(data, "dtype", None) is FLOAT32:
        dtype = half  # ONNX cannot infer the types of ONNX Runtime's own operators; they follow their inputs.
    if dtype is not None and dtype not in HALF_TYPES and isinstance(data, np.ndarray | np.generic):
        data = np.asarray(data).astype(dtype, copy=False)
    return Value.of(data, dtype)


def _refuse_traps(node: Node, inputs: Sequence[Value | None]) -> None:
    """Integer division by zero is a hardware trap, which would end this process."""
    if node.op_type in ("Div", "Mod") and len(inputs) == 2 and inputs[0] and inputs[1]:
        dividend, divisor = inputs[0].data, inputs[1].data
        if inputs[1].dtype.kind in "iu" and (
            not divisor.all() or ((divisor == -1).any() and (dividend == np.iinfo(divisor.dtype).min).any())
        ):
            raise RunFailed(node, "integer division by zero, or one that overflows")
