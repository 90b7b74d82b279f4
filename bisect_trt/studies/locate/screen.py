"""Check one node of each distinct form on its own recorded inputs, all in one small build.

A parser that misreads an attribute does so in every node that has it, and each reader then fails in a way of its own.
The screen finds that root cause, in seconds, and even in a model that does not build. It is no proof of anything:
a fault that it finds counts only if the whole model fails too.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ...config.build import BuildConfig, changed
from ...core.progress import suspicion
from ...model import operators
from ...model.graph import Node
from ...model.values import is_packed
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.failure import Failure
from ...probe.fault import Fault, merged
from ...probe.outcome import Probe
from ...probe.retries import tries_for
from ...reference.recording import Recording
from .apart import run_apart
from .artefacts import needs_new_ends
from .effects import Effects
from .locator import Locator
from .passes.bodies import lifted_cases
from .reducer import Reducer

# Below this many nodes for each form, the whole model is hardly slower to build than its screen.
_LEAST_SAVING = 4
_MOST_CUT_NODES = 8
_MOST_CONTAINERS = 64


@dataclass
class _Form:
    """Nodes that a backend has no reason to treat differently. `cutter` is of the graph or body of the first."""

    cutter: Cutter
    nodes: list[Node] = field(default_factory=list)


class Screen:
    """`seen` has the forms that an earlier screen has passed, and gains those that this one does.

    After `run`, `wrong` has the faults of nodes that give wrong results, and `broken` the nodes that broke a build.
    """

    def __init__(self, bench: Bench, cutter: Cutter, seen: set[Hashable]) -> None:
        self.wrong: list[Fault] = []
        self.broken: dict[Node, Failure] = {}
        self._bench = bench
        self._cutter = cutter
        self._seen = seen
        # A misreading is the same in any precision, and in fp32 no overflow hides it.
        self._wide = bench.with_config(_without_half(bench.config))
        self._wide_cutter = self._wide.cutter(cutter.recording)
        self._forms: dict[Hashable, _Form] | None = None
        self._tried: set[Hashable] = set()
        self._failing: dict[tuple[str, str], list[_Form]] = {}

    @property
    def is_worthwhile(self) -> bool:
        """Whether it is so much smaller than the model that it should come first."""
        forms = self._all_forms()
        return _LEAST_SAVING * len(forms) <= sum(len(form.nodes) for form in forms.values())

    def run(self, products: bool = False, only_first: bool = False) -> None:
        """Products take most of a build's time, so they are left for a second run.

        With `only_first`, it stops at the first fault, and the next run confirms the others.
        """
        forms = {
            key: form
            for key, form in self._all_forms().items()
            if key not in self._seen and key not in self._tried
            if products or form.nodes[0].op_type not in operators.PRODUCTS - {"Attention"}
        }
        self._tried.update(forms)
        cuts = {form.nodes[0]: form.cutter.cut(form.nodes[:1], form.nodes[0].outputs) for form in forms.values()}
        cuts = {node: cut for node, cut in cuts.items() if len(cut.graph.nodes) <= _MOST_CUT_NODES}
        keys = {form.nodes[0]: key for key, form in forms.items()}
        if cuts:
            self._bench.progress("Screening one node of each form")
        failing = self._failing
        for node, probe in run_apart(self._wide, cuts):
            if probe.failure is not None:
                self.broken[node] = probe.failure
                continue
            probe = self._wide.assess(probe.case, probe.result)
            if _is_backends_fault(self._wide, probe):
                assert probe.failure is not None
                failing.setdefault((node.op_type, probe.failure.kind), []).append(forms[keys[node]])
            else:
                self._seen.add(keys[node])
        while failing and not (only_first and self.wrong):
            like = failing.pop(next(iter(failing)))
            for fault in self._confirmed(sorted(like, key=lambda form: form.nodes[0].position)):
                self.wrong = merged(self.wrong, fault)

    def refusals(self, whole: Failure) -> Iterator[Fault]:
        """For a model that is refused as it is read, the faults of all nodes that are refused on their own."""
        reading = "parse_error" if self._bench.runtime.is_tensorrt else "build_error"
        for node, failure in self.broken.items():
            if whole.kind == failure.kind == reading and node in self._cutter.graph.index:
                probe = self._bench.check(self._cutter.cut([node]), failure)
                if probe.failure is not None and probe.failure.kind == reading:
                    faults, _ = Locator(self._bench).finish(Reducer(self._bench, probe), self._cutter)
                    graph = self._cutter.graph
                    yield from (
                        fault for fault in faults if not needs_new_ends(self._bench, fault, graph, fault.cut.graph)
                    )

    def _confirmed(self, forms: list[_Form]) -> list[Fault]:
        """The fault, if the first of these nodes is wrong in a build of its own, and that reaches the outputs."""
        bench, recording, first = self._bench, forms[0].cutter.recording, forms[0].nodes[0]
        probe = bench.check(bench.cutter(recording).cut([first]))
        if bench.is_wrong(probe) and not _is_backends_fault(bench, probe):
            bench = self._wide  # It loses range as well, which is another finding.
            probe = bench.check(bench.cutter(recording).cut([first]))
        cutter = bench.cutter(recording)
        if not _is_backends_fault(bench, probe) or (recording is self._cutter.recording and not self._matters(probe)):
            return []
        bench.progress(suspicion(first))
        reducer = Reducer(bench, probe)
        reducer.tries = tries_for(probe.rate)
        faults, _ = Locator(bench).finish(reducer, cutter, [first])
        faults = [fault.but(config=bench.config) for fault in faults]
        others = sorted((node for form in forms for node in form.nodes if node is not first), key=lambda n: n.position)
        refs, places = [node.ref() for node in others], [[node] for node in others]
        return [fault.also_at(refs, places) if fault.cause is first else fault for fault in faults]

    def _matters(self, probe: Probe) -> bool:
        recording = self._cutter.recording
        if recording.uncheckable_nodes:
            return True
        effects = Effects(recording, self._bench.judge.compare(recording.case, recording.lookup))
        return effects.matters(effects.of_cut(probe.wrong))

    def _all_forms(self) -> dict[Hashable, _Form]:
        if self._forms is None:
            self._forms = {}
            for cutter in self._scopes(self._wide_cutter):
                for node in cutter.graph.ancestors(cutter.graph.output_names):
                    if (key := _form(node, cutter.recording)) is not None:
                        nodes = self._forms.setdefault(key, _Form(cutter)).nodes
                        nodes.append(node)
        return self._forms

    def _scopes(self, cutter: Cutter) -> Iterator[Cutter]:
        """The graph, then each body and function with the values of its first run."""
        yield cutter
        graph, recording = cutter.graph, cutter.recording
        containers = [node for node in graph.nodes if node.bodies or graph.function(node.proto)]
        for node in containers[:_MOST_CONTAINERS]:
            if node not in recording.uncheckable_nodes and recording.guessed.isdisjoint(node.inputs):
                bodies = {
                    case.graph.nodes[0]: case for case in reversed([*lifted_cases(self._bench, cutter.cut([node]))])
                }
                for case in bodies.values():
                    if all(inner.path for inner in case.graph.nodes):
                        yield from self._scopes(self._wide.cutter(self._bench.record(case)))


def _is_backends_fault(bench: Bench, probe: Probe) -> bool:
    return bench.is_wrong(probe) and Locator(bench).blame(probe)[0] == "backend"


def _without_half(config: BuildConfig) -> BuildConfig:
    kept = {name: value for name, row, value in changed(config) if not row.weak or name in ("int8", "fp8")}
    return BuildConfig(**kept)


def touches_empty(node: Node, recording: Recording) -> bool:
    return any(0 in (recording.outline(name)[1] or ()) for name in (*node.inputs, *node.outputs))


def _form(node: Node, recording: Recording) -> Hashable | None:
    """The operator, its attributes, its inputs' types and ranks, and its axes. None if it cannot be checked alone."""
    graph = recording.graph
    if node.op_type == "Constant" or node.bodies or graph.function(node.proto) or operators.is_quantizing(node):
        return None
    outlines = [recording.outline(name) for name in (*node.inputs, *node.outputs)]
    unusable = any(shape is None or is_packed(dtype) for dtype, shape in outlines) or touches_empty(node, recording)
    if unusable or node in recording.uncheckable_nodes or not recording.guessed.isdisjoint(node.inputs):
        return None
    schema = graph.schema(node)
    axes = [
        name for name, formal in zip(node.slots, schema.inputs if schema else (), strict=False) if formal.name == "axes"
    ]
    return (
        node.signature,
        schema and schema.since_version,
        tuple((dtype, len(shape or ())) for dtype, shape in outlines),
        tuple(name in recording.static for name in node.inputs),
        tuple(recording.lookup(name).data.tobytes() for name in axes if name),
    )
