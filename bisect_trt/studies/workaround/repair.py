"""Repair one fault in the whole model. Remedies are tried on its repro, where a build is cheap.

Remedies compose. A rewrite may only trade one fault for another, as when a refused operator's function body holds
another that is refused. That one is then repaired in turn, and the first rewrite stands if the repro ends up right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property

from ...core.text import counted, listing
from ...model.graph import Node
from ...probe.bench import Bench
from ...probe.fault import Fault, compute_nodes
from ...probe.outcome import Probe
from ...probe.variant import Variant
from ...remedies.catalogue import Remedy, rewrites_for, routes_for, settings_for
from ...remedies.fusion import BARRIERS, add_outputs
from ..advice import advise
from ..locate.locator import Locator
from ..locate.reducer import delta_debug
from ..locate.screen import Screen, touches_empty
from .checks import Checks, NotEqual, problem
from .draft import Draft, Stage
from .shapes import pinned, steady_sizes, unseen

_MOST_DEPTH = 6
_MOST_BUILDS_FOR_A_FAULT = 60
_MOST_BISECTING_BUILDS = 24


class Repairer:
    """`tried` tells what did not work. Unless it is `thorough`, the repair is only a means to look for more faults.

    Then it tries just the rewrites that give nothing up, and proves none of them beyond the sample.
    """

    def __init__(self, draft: Draft, thorough: bool) -> None:
        self.tried: list[str] = []
        self._draft = draft
        self._thorough = thorough
        self._known: list[tuple[Fault, Remedy]] = []
        self._spent: set[tuple[object, frozenset[str]]] = set()
        self._last_build = 0

    @cached_property
    def checks(self) -> Checks:
        draft, bench = self._draft, self._draft.original.bench
        case, tensors = draft.original.recording.case, draft.original.tensors
        if not self._thorough:
            return Checks(bench, tensors, case)
        return Checks(bench, tensors, case, [*draft.corners, *unseen(case, draft.cases, bench.reference)], draft.cases)

    def repair(self, fault: Fault, whole: Probe | None = None) -> bool:
        """Rid the draft of this fault, if anything does.

        Given the `whole` model's failing probe, also try the remedies that take a build of the model to judge, and
        those that give something up.
        """
        stage = self._draft.stage
        if fault.cause is not None and not fault.cause.path and fault.cause not in stage.variant.graph.index:
            return True  # The repair of another fault has replaced these nodes too.
        if not self.checks.possible():
            self.tried.append("Nothing, since the reference cannot check all of this model's nodes.")
            return False
        self._last_build = stage.bench.subject.builds + _MOST_BUILDS_FOR_A_FAULT
        for cured in self._cures(_with_untested_places(fault, stage), stage, whole):
            try:
                self.checks.on_reference(cured.variant.graph)
            except NotEqual as error:
                self.tried.append(f"{_news(stage.variant, cured.variant)} On the whole model: {error}")
            else:
                self._draft.advance(cured)
                return True
        return False

    def _cures(self, fault: Fault, stage: Stage, whole: Probe | None) -> Iterator[Stage]:
        """Whatever keeps the model as it is comes before whatever gives something up."""
        bench, graph, is_bug = stage.bench, stage.variant.graph, _is_bug(fault, stage)
        wrong, thorough = fault.blame == "backend", self._thorough

        def working(remedies: Iterable[Remedy]) -> Iterator[Stage]:
            return self._working(remedies, fault, stage, whole)

        # Each is a generator, so one that does not apply, or is not reached, costs nothing.
        steps = [
            (wrong, self._as_before(fault, stage)),
            (wrong and thorough, working(routes_for(fault, bench.config, bench.runtime, is_bug))),
            (wrong, working(rewrites_for(fault, graph, is_bug))),
            (thorough, working(settings_for(fault, bench, graph, is_bug))),
            (wrong and whole, working(rewrites_for(fault, graph, is_bug, costly=True))),
            (wrong and whole, self._at_fixed_sizes(fault, stage, whole)),
            (fault.hidden and whole, self._by_bisection(fault, stage, whole)),
        ]
        return (cured for applies, step in steps if applies for cured in step)

    def _as_before(self, fault: Fault, stage: Stage) -> Iterator[Stage]:
        """A fault that has come back elsewhere may be in any node of its operator, so its remedy goes to them all."""
        for earlier, remedy in self._known:
            if fault.cause and fault.repeats(earlier) and remedy.rewrite not in (*BARRIERS, add_outputs):
                operators = {node.op_type for node in fault.anchors(stage.variant.graph)}
                alike = [node for node in stage.variant.graph.nodes if node.op_type in operators]
                wider = dataclasses.replace(remedy, nodes=frozenset(node.name for node in alike))
                if self._is_new(wider) and (variant := wider.apply(stage.variant, stage.tensors)):
                    yield stage.after(variant)

    def _working(
        self, remedies: Iterable[Remedy], fault: Fault, stage: Stage, whole: Probe | None, depth: int = 0
    ) -> Iterator[Stage]:
        """The remedies that cure the repro by themselves, then those that do once their own faults are repaired."""
        bench, hopeful = stage.bench.with_config(fault.config or stage.variant.config), []
        cut = fault.cut
        if fault.cause and fault.cause.path:
            # A cure inside a body has to go through its container.
            cut = bench.cutter(stage.recording).cut(fault.anchors(stage.variant.graph)[:1], dynamic=cut.dynamic)
        checks, start = Checks(bench, stage.tensors, cut), Variant(cut.graph, bench.config)
        for remedy in remedies:
            if bench.subject.builds > self._last_build or (remedy.rewrite.description, remedy.nodes) in self._spent:
                continue
            if remedy.rewrite.reach == "model":
                variant = remedy.apply(stage.variant, stage.tensors) if whole or depth else None
                if variant and depth:
                    hopeful.append(variant)
                elif variant and self._is_past(variant, fault, stage, whole):
                    self._is_new(remedy)
                    yield stage.after(variant)
                continue
            trial = remedy.apply(start, stage.tensors)
            if trial is None or (variant := remedy.apply(stage.variant, stage.tensors)) is None:
                continue
            bench.progress(f"Trying a remedy: {trial.changes[-1]}")
            try:
                checks.on_reference(trial.graph)
            except NotEqual as error:
                self.tried.append(f"{trial.changes[-1]} On the repro: {error}")
                continue
            # A repro that folds to a constant leaves nothing to build.
            want = {"until": self._draft.until, "cached": True, "keep": False, "optional": fault.kind != "timeout"}
            probe = checks.on_backend(trial, [cut], fault.tries, **want)[0] if trial.graph.nodes else None
            if probe is None or probe.passed:
                self._known.append((fault, remedy))
                self._is_new(remedy)
                yield stage.after(variant)
                continue
            self.tried.append(f"{trial.changes[-1]} On the repro: {problem(probe)}")
            replaced = not {node.op_type for node in fault.anchors(cut.graph)} & {n.op_type for n in trial.graph.nodes}
            if probe.failure is not None and (replaced or not fault.failure.same(probe.failure)):
                hopeful.append(variant)
        for variant in hopeful if depth < _MOST_DEPTH else ():
            yield from self._followed_up(fault.but(cut=cut), stage, stage.after(variant), depth + 1)

    def _followed_up(self, fault: Fault, before: Stage, stage: Stage, depth: int) -> Iterator[Stage]:
        """Repair what is still wrong with the nodes that have taken the fault's place, in all its places."""
        bench, graph = stage.bench.with_config(fault.config or stage.variant.config), stage.variant.graph
        first = {node.position[0] for node in fault.cut.graph.nodes}
        places = first | {node.position[0] for nodes in fault.other_places for node in nodes}
        nodes = [node for node in graph.nodes if node.position[0] in first]
        probe = bench.check(
            bench.cutter(stage.recording).cut(nodes, dynamic=fault.cut.dynamic), until=self._draft.until
        )
        if probe.passed:
            yield stage
        affordable = bench.subject.builds <= self._last_build and depth <= _MOST_DEPTH
        inner = _first_fault(bench, probe) if probe.failure is not None and affordable else None
        if inner is None or inner.cause is None or inner.blame != "backend":
            return
        anchors = inner.anchors(graph)
        if all(node in before.variant.graph.index for node in anchors):
            return
        self.tried.append(f"After that, {inner.cause!r} fails ({inner.kind}).")
        operators = {node.op_type for node in anchors}
        alike = [node for node in graph.nodes if node.position[0] in places and node.op_type in operators]
        inner = inner.but(config=inner.config or fault.config).also_at([n.ref() for n in alike], [[n] for n in alike])
        for cured in self._working(rewrites_for(inner, graph, _is_bug(inner, stage)), inner, stage, None, depth):
            yield from self._followed_up(fault, before, cured, depth + 1)

    def _at_fixed_sizes(self, fault: Fault, stage: Stage, whole: Probe | None) -> Iterator[Stage]:
        """A rewrite that holds for some shapes only has to refuse the others, so as few sizes as it needs are fixed."""
        graph, values = stage.variant.graph, steady_sizes(stage.variant.graph, self._draft.cases)

        def fixing(sizes: Iterable[str]) -> Stage:
            return stage.after(dataclasses.replace(stage.variant, graph=pinned(graph, values, [*sizes])))

        def nodes_after(remedy: Remedy, at: Stage) -> list[str] | None:
            variant = remedy.apply(at.variant, at.tensors)
            return [node.op_type for node in variant.graph.nodes] if variant else None

        static = fixing(values) if values else None
        for remedy in rewrites_for(fault, graph, _is_bug(fault, stage)) if static else ():
            assert static is not None
            if (special := nodes_after(remedy, static)) in (None, nodes_after(remedy, stage)):
                continue
            needed = list(values)
            for size in values:
                fewer = [other for other in needed if other != size]
                needed = fewer if fewer and nodes_after(remedy, fixing(fewer)) == special else needed
            fixed = fixing(needed)
            sizes = (
                f"{counted(len(needed), 'size')} of the inputs, {listing(f'{name}={values[name]}' for name in needed)}"
            )
            change = f"Fixed {sizes}, since the repair holds only for the shapes of your samples. Others are refused."
            fixed = dataclasses.replace(
                fixed, variant=dataclasses.replace(fixed.variant, changes=(*fixed.variant.changes, change))
            )
            cut = fixed.bench.cutter(fixed.recording).cut(
                [node for node in fault.cut.graph.nodes if node in graph.index]
            )
            yield from self._working([remedy], fault.but(cut=cut) if cut.graph.nodes else fault, fixed, whole)

    def _by_bisection(self, fault: Fault, stage: Stage, whole: Probe | None) -> Iterator[Stage]:
        """Marking hid a fault that nothing in its repro cures. So search the whole model for where to stop fusions."""
        graph, subject = stage.variant.graph, stage.bench.subject
        group = graph.ordered(
            {n for nodes in (fault.cut.graph.nodes, *fault.other_places) for n in nodes} & {*graph.nodes}
        )
        cures: list[Variant] = []
        for stopper in (*BARRIERS, add_outputs):
            budget = subject.builds + _MOST_BISECTING_BUILDS

            def works(nodes: list[Node]) -> list[Node] | None:
                variant = Remedy.at(stopper, nodes).apply(stage.variant, stage.tensors)  # noqa: B023
                if variant and subject.builds < budget and self._is_past(variant, fault, stage, whole, noted=not cures):  # noqa: B023
                    cures.append(variant)
                    return nodes
                return None

            for nodes in (group, graph.neighbours(group), graph.nodes):
                inner = [node for node in compute_nodes(nodes) if not set(node.outputs) <= set(graph.output_names)]
                if works(inner):
                    delta_debug(inner, works)
                    yield stage.after(cures[-1])
                    return

    def _is_past(self, variant: Variant, fault: Fault, stage: Stage, whole: Probe | None, noted: bool = True) -> bool:
        """Whether the whole model is now right, or at least breaks down in another way or place."""
        stage.bench.progress("Trying a remedy on the whole model")
        try:
            self.checks.on_reference(variant.graph)
            probe = self._draft.probe(variant)
            reason = "" if _breaks_elsewhere(fault, whole, probe) else problem(probe)
        except NotEqual as error:
            reason = str(error)
        if reason and noted:
            self.tried.append(f"{_news(stage.variant, variant)} On the whole model: {reason}")
        return not reason

    def _is_new(self, remedy: Remedy) -> bool:
        """A remedy gets one turn at the same nodes. If their fault comes back, it is the next one's turn."""
        key = remedy.rewrite.description, remedy.nodes
        new = key not in self._spent
        self._spent.add(key)
        return new


def _with_untested_places(fault: Fault, stage: Stage) -> Fault:
    """A node on an empty tensor, such as a cache before its first step, cannot show the fault that its like has."""
    if fault.cause is None or fault.cause.path or len(fault.members) > 1:
        return fault
    alike = (node for node in stage.variant.graph.nodes if node.op_type == fault.cause.op_type)
    return fault.also_at([], [[node] for node in alike if touches_empty(node, stage.recording)])


def _breaks_elsewhere(fault: Fault, whole: Probe | None, probe: Probe) -> bool:
    before, after = whole.failure if whole else None, probe.failure
    if before is None or after is None or not before.gave_no_output:
        return False
    return not fault.failure.same(after) or (before.names, repr(before.rejected)) != (after.names, repr(after.rejected))


def _is_bug(fault: Fault, stage: Stage) -> bool:
    return advise(fault, stage.bench.runtime.title).category in ("bug", "precision", None)


def _news(before: Variant, after: Variant) -> str:
    return " ".join(change for change in after.changes if change not in before.changes)


def _first_fault(bench: Bench, probe: Probe) -> Fault | None:
    """What is wrong with a few nodes. As in the model, a node that is wrong by itself comes before its symptoms."""
    assert probe.failure is not None
    cutter = bench.cutter(bench.record(probe.case))
    seeds = [[probe.failure.rejected]] if probe.failure.rejected else []
    if probe.result.status == "ran" or (bench.runtime.can_run and not seeds):
        screen = Screen(bench, cutter, set())
        screen.run(products=True)
        if screen.wrong:
            return screen.wrong[0]
        seeds = [
            [node]
            for node, failure in screen.broken.items()
            if failure.same(probe.failure) and node in cutter.graph.index
        ]
    return next(iter(Locator(bench).locate(cutter, probe, seeds)[0]), None)
