"""Plant faults at random nodes of ort:cpu, and count what bisect-trt says of those that visibly change an output.

visibility.py states what is visible, and tests/faulty/corruptions.py lists the kinds of fault. A fault that makes the
run fail, such as an index out of range, gives no output and is drawn again. A fault is found when the report blames
its node and no other. Runtimes fuse a Q/DQ pair with the operators around it, so a fault in a QuantizeLinear or
DequantizeLinear may also be blamed on the other half of its pair, or on an operator that feeds or reads the pair,
provided that the finding lists the planted node among its nodes.

The exit status is 0 if each model agrees without a fault, no fault gets "agree", another node or an error, and at
most 5% are inconclusive.
"""

import argparse
import copy
import functools
import itertools
import json
import multiprocessing
import random
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from bisect_trt import Options, bisect

FAULTY = Path(__file__).resolve().parents[1] / "tests" / "faulty"
sys.path.append(str(FAULTY))

from corruptions import KINDS, corrupt_output  # noqa: E402
from small_models import MAKERS  # noqa: E402
from visibility import Visibility, run  # noqa: E402

PRECISIONS = ("fp32", "fp16")
OUTCOMES = ("found", "inconclusive", "other node", "agree", "error")
MOST_DRAWS_PER_FAULT = 200


class Case(NamedTuple):
    """One run of bisect-trt. With no `node`, nothing is planted."""

    id: str
    subject: "Subject"
    node: str | None = None
    corruption: dict | None = None


class Result(NamedTuple):
    case: Case
    outcome: str
    summary: str

    @property
    def is_right(self):
        return self.outcome == ("found" if self.case.node else "agree")

    def __str__(self):
        fault = f"{self.case.node!a} {self.case.corruption}" if self.case.node else "no fault"
        return f"{self.outcome}: --only {self.case.id}  {fault}  {self.summary!a}"


class Subject(NamedTuple):
    """A model in a precision. Its folder has model.onnx and inputs.npz."""

    folder: Path
    precision: str

    @classmethod
    def in_each_precision(cls, folder, model, feeds):
        # A fault finds its node by name.
        uses = Counter(node.name for node in model.graph.node)
        for index, node in enumerate(model.graph.node):
            if not node.name or uses[node.name] > 1:
                node.name = f"{node.name or node.op_type}~{index}"
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "inputs.npz", **feeds)
        return [cls(folder, precision) for precision in PRECISIONS]

    @property
    def name(self):
        return f"{self.folder.name}-{self.precision}"

    def load(self):
        return onnx.load(self.folder / "model.onnx"), dict(np.load(self.folder / "inputs.npz"))

    def healthy(self):
        return Case(f"{self.name}-healthy", self)


@functools.lru_cache(maxsize=1)
def measured(subject):
    model, feeds = subject.load()
    return model, Visibility(model, feeds, subject.precision)


def draw(subject, seed, number):
    """The fault with this number, or None if it is not visible. Its id is all that is needed to draw it again."""
    model, visibility = measured(subject)
    name = f"{subject.name}-{seed}-{number}"
    chance = random.Random(name)
    tensors = visibility.tensors
    sites = [(node, slot) for node in model.graph.node for slot, result in enumerate(node.output) if result in tensors]
    node, slot = chance.choice(sites)
    right = tensors[node.output[slot]]
    corruption = {"kind": chance.choice(KINDS), "slot": slot}
    if corruption["kind"] == "element":
        is_index = right.dtype.kind != "f" and right.dtype.itemsize > 1
        size = 1 if is_index else float(np.abs(right.astype(float)).max(initial=0)) * chance.uniform(0.5, 4)
        corruption |= {"at": chance.randrange(10_000) / 10_000, "by": float(f"{size:.3g}")}
    elif corruption["kind"] == "scale":
        corruption["by"] = chance.choice((0.5, 0.9, 1.1, 2))
    elif corruption["kind"] == "swapped":
        axes = [axis for axis, size in enumerate(right.shape) if size > 1]
        if len(axes) < 2:
            return None
        first, second = chance.sample(axes, 2)
        corruption["perm"] = [{first: second, second: first}.get(axis, axis) for axis in range(right.ndim)]

    faulty = copy.deepcopy(visibility.model)
    corrupt_output(faulty, next(other for other in faulty.graph.node if other.name == node.name), corruption)
    try:
        outputs = run(faulty, visibility.feeds)
    except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.NotImplemented, ort_errors.RuntimeException):
        return None
    return Case(name, subject, node.name, corruption) if visibility.shows_in(outputs) else None


def visible_faults(subject, seed, count):
    drawn = (draw(subject, seed, number) for number in range(count * MOST_DRAWS_PER_FAULT))
    cases = list(itertools.islice(filter(None, drawn), count))
    if len(cases) < count:
        sys.exit(f"Only {len(cases)} of {count} faults in {subject.name} are visible. Its outputs are too noisy.")
    return cases


def fused_with(model, name):
    """For a Q or DQ node, the nodes of its pair and the operators next to the pair."""
    producers = {result: node for node in model.graph.node for result in node.output}
    node = next(node for node in model.graph.node if node.name == name)
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return set()
    integers = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
    pair = [other for other in model.graph.node if integers in (*other.input, *other.output)]
    floats = {other.output[0] for other in pair if other.op_type == "DequantizeLinear"}
    before = [producers[other.input[0]] for other in pair if other.input[0] in producers]
    after = [other for other in model.graph.node if floats.intersection(other.input)]
    return {other.name for other in (*pair, *before, *after)}


def outcome_of(report, model, planted):
    if report.verdict == "agree":
        return "agree"
    blames = [finding for finding in report.findings if finding.cause]
    if report.verdict == "inconclusive" or not blames:
        return "inconclusive"
    for finding in blames:
        listed = planted in [node.name for node in finding.nodes]
        if finding.cause.name != planted and not (listed and finding.cause.name in fused_with(model, planted)):
            return "other node"
    return "found"


def examine(case):
    """Run bisect-trt. The report and the faulty interpreter stay in the subject's folder."""
    folder, python = case.subject.folder, None
    if case.node:
        faults = json.dumps([{"effect": "corrupt", "nodes": [case.node], "corruption": case.corruption}])
        words = ["env", f"PLANTED_FAULTS={faults}", f"PYTHONPATH={FAULTY}", sys.executable]
        python = folder / f"{case.id}.python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        python.chmod(0o755)
    options = Options(backend="ort:cpu", python=python, fp16=case.subject.precision == "fp16")
    shutil.rmtree(folder / case.id, ignore_errors=True)  # The report that --keep kept of an earlier run of this fault.
    try:
        report = bisect(folder / "model.onnx", folder / "inputs.npz", folder / case.id, options)
    except Exception as error:  # It is counted, and the other runs go on.
        return Result(case, "error", repr(error))
    return Result(case, outcome_of(report, case.subject.load()[0], case.node), report.summary)


def passes(results):
    wrong = [result for result in results if not result.is_right]
    excused = all(result.case.node and result.outcome == "inconclusive" for result in wrong)
    return excused and 20 * len(wrong) <= sum(result.case.node is not None for result in results)


def table(results):
    def row(*cells):
        return f"| {' | '.join(map(str, cells))} |"

    def counts(group):
        outcomes = Counter(result.outcome for result in group if result.case.node)
        return sum(outcomes.values()), *(outcomes[outcome] for outcome in OUTCOMES)

    titles = ["Model", "Precision", "With no fault", "Visible faults", *map(str.capitalize, OUTCOMES)]
    lines = [row(*titles), row(*["---"] * len(titles))]
    for subject in dict.fromkeys(result.case.subject for result in results):
        group = [result for result in results if result.case.subject == subject]
        healthy = next((result.outcome for result in group if not result.case.node), "not run")
        lines.append(
            row(subject.folder.name, subject.precision, healthy.replace("other node", "fault"), *counts(group))
        )
    return "\n".join([*lines, row("All", "", "", *counts(results))])


def chosen_cases(arguments, parser, folder):
    if arguments.model:
        models = {"model": (onnx.load(arguments.model), dict(np.load(arguments.input)))}
    else:
        models = {name: MAKERS[name]() for name in arguments.models}
    subjects = [each for name, made in models.items() for each in Subject.in_each_precision(folder / name, *made)]
    if not arguments.only:
        share = -(-arguments.count // len(subjects))
        return [case for each in subjects for case in (each.healthy(), *visible_faults(each, arguments.seed, share))]
    cases = []
    for name in arguments.only:
        subject = next((each for each in subjects if name.startswith(f"{each.name}-")), None)
        numbers = name.split("-")[2:]
        case = subject and (
            subject.healthy() if numbers == ["healthy"] else len(numbers) == 2 and draw(subject, *numbers)
        )
        cases.append(case or parser.error(f"{name} is no visible fault. Give the same --model and --input as before."))
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="visible faults in all, rounded up to equal shares")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--models", nargs="+", choices=MAKERS, default=list(MAKERS))
    parser.add_argument("--model", type=Path, help="an ONNX model, of opset 11 or later, to use instead")
    parser.add_argument("--input", type=Path, help="its inputs, as .npz")
    parser.add_argument("--only", nargs="+", metavar="ID", help="run just these faults again")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models, reports and faulty interpreters")
    arguments = parser.parse_args()
    if bool(arguments.model) != bool(arguments.input):
        parser.error("--model and --input go together.")

    results = []
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(arguments.jobs, spawn) as pool:
        cases = chosen_cases(arguments, parser, (arguments.keep or Path(scratch)).resolve())
        for result in pool.map(examine, cases):
            results.append(result)
            if arguments.only or not result.is_right:
                print(result, flush=True)
            if not arguments.keep:
                shutil.rmtree(result.case.subject.folder / result.case.id, ignore_errors=True)
    print(f"\n{table(results)}")
    return 0 if passes(results) else 1


if __name__ == "__main__":
    sys.exit(main())
