"""Turns an interpreter's ONNX Runtime into a faulty one. PLANTED_FAULTS is a JSON list of faults, each with:

effect   shift, zero, nan, drop_nan, shape, crash, hang, oom, kill, build_error, run_error; or corrupt, with a
         `corruption` as corruptions.py describes it; rotate, which moves a sequence's first item to its end;
         or, as in a parser older than the model, refuse, and misread, which drops the attributes and the inputs'
         positions in `ignored`
nodes    names that must all be in the graph, the last of which goes wrong; or ops, a chain of operator types
fused    the fault needs the other nodes' results to be no outputs
marked   the fault needs this tensor to be an output
unless   the fault is gone when this tensor is an output
least_nodes, most_nodes  the fault needs a graph of this size
optimised  the fault needs the graph optimiser to be on
dynamic  the fault needs a dynamic input
inside   the fault needs its node to be in a body
value    the fault needs this number in a weight
stall_below  hang on a graph of fewer nodes than this, and note that in the counter
strict   as the first fault: round every fp16 tensor, as a GPU does and ONNX Runtime on the CPU does not;
         unless_outputs spares a graph with just these outputs
sizes    [axis, least, most]: the fault needs the first input to have such a size
from_run the fault shows from this run of a session on; the first takes `first_seconds` longer
reshaped the fault shows only once a session has run another shape of the first input
shrunk   the fault shows only once a session has run a larger first input
stale    the fault shows only once a session has run other values of the first input
log      what a build prints before it fails
rate     the share of builds that have it; run_rate is the share of runs
"""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from corruptions import corrupt_output
from onnx import helper, numpy_helper

FAULTS = json.loads(os.environ["PLANTED_FAULTS"])
RealSession = onnxruntime.InferenceSession


def chance(rate):
    """Seeded by a count that outlives the worker, so that a test's runs repeat exactly."""
    counter = Path(os.environ["PLANTED_COUNTER"])
    with counter.open("ab") as stream:
        stream.write(b".")
    return random.Random(f"draw {counter.stat().st_size}").random() < rate


def scopes(model):
    pending = [model.graph, *model.functions]
    while pending:
        scope = pending.pop()
        yield scope
        pending += [item.g for node in scope.node for item in node.attribute if item.HasField("g")]


def groups(scope, fault):
    if "nodes" in fault:
        named = {node.name: node for node in scope.node}
        return [[named[name] for name in fault["nodes"]]] if named.keys() >= set(fault["nodes"]) else []
    found = [[node] for node in scope.node if node.op_type == fault["ops"][0]]
    for op_type in fault["ops"][1:]:
        found = [[*g, n] for g in found for n in scope.node if n.op_type == op_type and g[-1].output[0] in n.input]
    return found


def sites(model, fault):
    outputs = {info.name for info in model.graph.output}
    dims = [dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim]
    sized = fault.get("least_nodes", 0) <= len(model.graph.node) <= fault.get("most_nodes", len(model.graph.node))
    if fault.get("unless") in outputs or not sized or ("marked" in fault and fault["marked"] not in outputs):
        return []
    if fault.get("dynamic") and all(dim.HasField("dim_value") for dim in dims):
        return []
    if "value" in fault and not any(
        (numpy_helper.to_array(t) == fault["value"]).any() for t in model.graph.initializer
    ):
        return []
    return [
        (scope, group[-1])
        for scope in scopes(model)
        if not (fault.get("inside") and scope is model.graph)
        for group in groups(scope, fault)
        if not (fault.get("fused") and any(node.output[0] in outputs for node in group[:-1]))
    ]


def misread(node, ignored):
    for attribute in [attribute for attribute in node.attribute if attribute.name in ignored]:
        node.attribute.remove(attribute)
    node.input[:] = [name for slot, name in enumerate(node.input) if slot not in ignored]


def corrupt(scope, node, fault):
    result = node.output[0]
    node.output[0] = right = f"{result}~right"
    numbers = {"shift": ("Add", fault.get("by", 0.5)), "zero": ("Mul", 0), "nan": ("Mul", np.nan)}
    if fault["effect"] == "shape":
        extra = [helper.make_node("Concat", [right, right], [result], axis=0)]
    elif fault["effect"] == "rotate":
        extra = [
            helper.make_node("Constant", [], [f"{right}~zero"], value_int=0),
            helper.make_node("SequenceAt", [right, f"{right}~zero"], [f"{right}~first"]),
            helper.make_node("SequenceErase", [right, f"{right}~zero"], [f"{right}~rest"]),
            helper.make_node("SequenceInsert", [f"{right}~rest", f"{right}~first"], [result]),
        ]
    elif fault["effect"] == "drop_nan":
        extra = [
            helper.make_node("IsNaN", [right], [f"{right}~nan"]),
            helper.make_node("Constant", [], [f"{right}~zero"], value_float=0.0),
            helper.make_node("Where", [f"{right}~nan", f"{right}~zero", right], [result]),
        ]
    else:
        op_type, number = numbers[fault["effect"]]
        extra = [
            helper.make_node("Constant", [], [f"{right}~n"], value_float=float(number)),
            helper.make_node("CastLike", [f"{right}~n", right], [f"{right}~c"]),
            helper.make_node(op_type, [right, f"{right}~c"], [result]),
        ]
    at = next(index for index, other in enumerate(scope.node) if other.output[0] == right)
    for offset, added in enumerate(extra, 1):
        scope.node.insert(at + offset, added)


class FaultySession:
    def __init__(self, path, *arguments, **keywords):
        model = onnx.load(path)
        self.faults, self.runs, self.inputs = [], 0, set()
        strict = FAULTS and FAULTS[0].get("strict")
        optimised = (
            not arguments or arguments[0].graph_optimization_level != onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        active = [fault for fault in FAULTS if "effect" in fault and (optimised or not fault.get("optimised"))]
        found = [(fault, sites(model, fault)) for fault in active]
        for fault, places in found:
            if not places or ("rate" in fault and not chance(fault["rate"])):
                continue
            self.faults.append(fault)
            effect = fault["effect"]
            if effect in ("crash", "kill"):
                os.write(2, b"planted last words\n")
                os.kill(os.getpid(), signal.SIGSEGV if effect == "crash" else signal.SIGKILL)
            if effect == "hang" or (len(model.graph.node) < fault.get("stall_below", 0) and chance(1)):
                time.sleep(600)
            if effect in ("build_error", "oom"):
                os.write(2, fault.get("log", "").encode() + b"\n")
                raise RuntimeError(fault.get("message", "CUDA error: out of memory"))
            if effect == "refuse":
                node = places[0][1]
                raise RuntimeError(f"No importer is registered for {node.op_type}, at the node '{node.name}'")
            if effect == "misread":  # An old parser takes no shapes from the file.
                del model.graph.value_info[:]
                for info in model.graph.output:
                    info.type.tensor_type.ClearField("shape")
            for scope, node in places if effect != "run_error" else ():
                if effect == "corrupt":
                    corrupt_output(model, node, fault["corruption"])
                elif effect == "misread":
                    misread(node, fault["ignored"])
                else:
                    corrupt(scope, node, fault)
        self.right = RealSession(path, *arguments, **keywords)
        self.wrong = RealSession(model.SerializeToString(), *arguments, **keywords) if self.faults else self.right
        if strict and FAULTS[0].get("unless_outputs") != [info.name for info in model.graph.output]:
            from onnx.reference import ReferenceEvaluator

            self.wrong = ReferenceEvaluator(model)

    def run(self, *arguments):
        self.runs += 1
        first = np.asarray(next(iter(arguments[1].values()), ()))
        self.inputs.add((first.shape, hash(first.tobytes())))
        history = {
            "reshaped": any(shape != first.shape for shape, _ in self.inputs),
            "shrunk": any(np.prod(shape) > first.size for shape, _ in self.inputs),
            "stale": len(self.inputs) > 1,
        }
        for fault in self.faults:
            if self.runs == 1 and "first_seconds" in fault:
                time.sleep(fault["first_seconds"])
            if self.runs < fault.get("from_run", 0) or not all(met for need, met in history.items() if fault.get(need)):
                return self.right.run(*arguments)
            axis, least, most = fault.get("sizes", (None, 0, 0))
            if axis is not None and not least <= next(iter(arguments[1].values())).shape[axis] <= most:
                return self.right.run(*arguments)
            if fault["effect"] == "run_error":
                raise RuntimeError(fault["message"])
            if "run_rate" in fault and not chance(fault["run_rate"]):
                return self.right.run(*arguments)
        return [np.asarray(array) for array in self.wrong.run(*arguments)]

    def __getattr__(self, name):
        return getattr(self.right, name)


onnxruntime.InferenceSession = FaultySession
