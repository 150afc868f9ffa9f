"""Run a planned sweep, from its folder to its results."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmsweep.driver import folder, model_check, outputs
from vmsweep.driver.findings import CheckResults, Findings
from vmsweep.driver.gate import Gate
from vmsweep.driver.ledger import Ledger
from vmsweep.driver.plan import Plan
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.request import Request
from vmsweep.driver.store import Store
from vmsweep.driver.working import Cluster, Work
from vmsweep.records.events import Event
from vmsweep.records.jobs import NodeFacts
from vmsweep.records.stack import Stack


@dataclass(frozen=True)
class Outcome:
    folder: Path
    results: list[dict[str, Any]]
    """One per cell of the plan, or none if the sweep was stopped before it began."""

    @property
    def complete(self) -> bool:
        return bool(self.results) and all(result["status"] == "success" for result in self.results)


def run(request: Request, plan: Plan, cluster: Cluster, watcher: Watcher) -> Outcome:
    path = request.out or folder.default_path(plan)
    with folder.owning(path):
        sweep = _Sweep(request, plan, path, watcher)
        if sweep.ledger.progress.remaining:
            for recipe in {cell.recipe.model: cell.recipe for cell in plan.cells}.values():
                asyncio.run(model_check.check(recipe))
            Work(request, plan, sweep.ledger, sweep.log, watcher, sweep.begin).run(cluster)
        else:
            sweep.begin({}, [])
        return Outcome(path, sweep.end() if sweep.begun else [])


class _Sweep:
    def __init__(self, request: Request, plan: Plan, path: Path, watcher: Watcher) -> None:
        self._plan = plan
        self._path = path
        self._manifest = folder.Manifest(path, plan)
        self._store = Store(path)
        self._findings = Findings(path, self._manifest.images if request.validate else None)
        self.log = EventLog(path)
        self.log.add(Event("sweep", {"status": "started", "packages": folder.package_versions()}))
        gate = Gate(self._findings, CheckResults(use_cache=True), watcher.note) if request.validate else None
        self.ledger = Ledger(plan.cells, self._store, self.log, self._findings, gate)
        self.begun = False

    def begin(self, stacks: dict[str, Stack], nodes: Sequence[NodeFacts]) -> None:
        self._manifest.write(stacks, nodes)
        self.log.open()
        self.ledger.progress.started = time.monotonic()
        self.begun = True

    def end(self) -> list[dict[str, Any]]:
        self.log.flush()
        written = outputs.write(self._path, self._plan.cells, self._store, self._findings, self._manifest)
        results = asyncio.run(written)
        self.log.add(Event("sweep", {"status": "stopped" if self.ledger.progress.remaining else "finished"}))
        self.log.flush()
        return results
