"""What is known so far of one form of the model on one sample. Each step of an investigation adds to it."""

from __future__ import annotations

from collections.abc import Hashable

from ...backends.result import NO_OUTPUT
from ...core.progress import suspicion
from ...core.results import Blame, Row
from ...model.graph import Node
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault, merged
from ...probe.outcome import Probe
from ...probe.prober import PendingResult
from ...reference.recording import Recording
from .effects import Hypothesis, suspect_hypotheses
from .locator import Locator
from .scan import Scan
from .screen import Screen
from .table import blank_rows, unchecked_rows


class Inquiry:
    """`whole` is the probe of the model itself, and `checked` that of the largest part whose values were compared.

    `doubt` says why no verdict can be given, if none can. `explained` says that the faults account for all that is
    wrong. `avoided` is where values leave fp16's range in a model that the backend nonetheless got right.
    `unplaced` is a failure that has no node yet. `harmless` nodes are wrong only where the outputs do not show it.
    `witnessed` are the outputs that other samples have given values to compare.
    An inquiry that comes `after` another fills in the rows that the other left unchecked.
    """

    def __init__(
        self, bench: Bench, recording: Recording, build_only: bool = False, after: Inquiry | None = None
    ) -> None:
        self.bench = bench
        self.recording = recording
        self.rows = unchecked_rows(after.table, recording.graph) if after else blank_rows(recording)
        self.table: dict[Node, Row] = after.table if after else self.rows
        self.faults: list[Fault] = []
        self.notices: list[str] = []
        self.whole: Probe | None = None
        self.checked: Probe | None = None
        self.unplaced: Probe | None = None
        self.doubt: str | None = None
        self.amplified = False
        self.explained = False
        self.avoided: tuple[Blame, Node] | None = None
        self.harmless: list[Node] = []
        self.witnessed: set[str] = after.witnessed if after else set()
        self.steps_passed = 0
        self.locator = Locator(bench)
        self.runs = bench.runtime.can_run and not build_only
        self.follows = after is not None
        self.scan: Scan | None = None
        self.scanned: bool = after is not None and after.scanned
        self.seen_forms: set[Hashable] = after.seen_forms if after else set()
        self.screen = Screen(bench, bench.cutter(recording), self.seen_forms)

    def add(self, fault: Fault) -> None:
        if fault.cause is not None:
            self.bench.progress(suspicion(fault.cause))
        self.faults = merged(self.faults, fault)

    def ensure_scan(self, cutter: Cutter, pending: PendingResult | None = None) -> Scan:
        """The scan is given up if the `pending` build of the whole model breaks meanwhile."""

        def broke() -> bool:
            return pending is not None and pending.done() and pending.result.status in (*NO_OUTPUT, "environment")

        if self.scan is not None:
            return self.scan
        self.bench.progress("Scanning every tensor")
        # Marked constants can break the build, and matter only if something is wrong.
        wrong = self.screen.wrong or (self.checked and self.checked.failure)
        scan = Scan(self.bench, cutter, self.rows, constants=bool(wrong))
        scan.run(broke)
        if scan.complete or not broke():
            self.scan, self.scanned = scan, True
        if self.scan and not scan.complete:
            self.notices.append("Some nodes are unchecked in the table: the build failed with their tensors marked.")
        return scan

    def suspected(self, cutter: Cutter) -> list[Hypothesis]:
        hypotheses = suspect_hypotheses(self.scan, self.recording) if self.scan else []
        return [found for found in hypotheses if all(node in cutter.graph.index for node in found.nodes)]
