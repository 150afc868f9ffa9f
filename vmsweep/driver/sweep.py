"""Run a planned sweep, from its folder to its results."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmsweep.driver import folder, model_check, outputs
from vmsweep.driver.dispatch import Dispatcher
from vmsweep.driver.ledger import Ledger
from vmsweep.driver.plan import Plan
from vmsweep.driver.pool import Pool
from vmsweep.driver.progress import EventLog, Watcher
from vmsweep.driver.request import Request
from vmsweep.driver.store import Store
from vmsweep.records.errors import InputError
from vmsweep.records.events import Event
from vmsweep.records.jobs import WorkerSettings
from vmsweep.records.stack import Stack

Cluster = Callable[[], AbstractContextManager[dict[str, str]]]
"""Connects to Ray, and yields environment variables for the workers."""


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
            watcher.note("Starting Ray")
            with cluster() as environment:
                asyncio.run(sweep.run_episodes(environment))
        else:
            sweep.begin({}, None)
        return Outcome(path, sweep.end() if sweep.begun else [])


class _Sweep:
    def __init__(self, request: Request, plan: Plan, path: Path, watcher: Watcher) -> None:
        self._request = request
        self._plan = plan
        self._path = path
        self._watcher = watcher
        self._manifest = folder.Manifest(path, plan)
        self._store = Store(path)
        self._log = EventLog(path)
        self._log.add(Event("sweep", {"status": "started", "packages": folder.package_versions()}))
        self.ledger = Ledger(plan.cells, self._store, self._log)
        self.begun = False

    async def run_episodes(self, environment: dict[str, str]) -> None:
        """Until they are done, or the user stops the sweep."""
        settings = WorkerSettings(os.getcwd(), self._request.allow_emulation, environment)
        with contextlib.closing(Pool(settings, bool(self._plan.stacks), self._request.slots)) as pool:
            work = asyncio.ensure_future(self._work(pool))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
            try:
                await work
            except asyncio.CancelledError:
                self._watcher.note("Stopping. Finished episodes are kept, and the same command runs the rest.")

    async def _work(self, pool: Pool) -> None:
        dispatcher = Dispatcher(pool, self.ledger, self._log, self._watcher)
        relay = asyncio.ensure_future(dispatcher.relay())
        try:
            await pool.open()
            stacks = await self._prepare(pool)
        except InputError:
            raise
        except Exception as error:
            cause = getattr(error, "cause", None) or error  # Ray wraps a worker's exception
            raise InputError(f"A worker could not be set up: {cause}\n`vmsweep doctor` checks this machine.") from None
        finally:
            relay.cancel()
        self.begin(stacks, pool)
        await dispatcher.run(stacks)

    async def _prepare(self, pool: Pool) -> dict[str, Stack]:
        """Pin every image, and start each cell's first sandbox, so that bad set-up costs no episode."""
        if not self._plan.stacks:
            return {}
        largest = max(stack.size.memory_mib for stack in self._plan.stacks.values())
        for node in pool.nodes:
            if largest > node.vm_memory_mib:
                raise InputError(
                    f"A sandbox needs a VM of {largest} MiB, and {node.facts.name} can spare {node.vm_memory_mib}. "
                    "Lower the services' memory limits, or use a larger machine."
                )
            if node.facts.accelerator == "emulation":
                self._watcher.note(
                    f"KVM does not work on {node.facts.name}, so VMs are emulated: slower, and with no promise of "
                    f"isolation. Built-in test timeouts are {node.facts.time_factor:g} times as long."
                )
        pinned = await pool.ask_any("pin", list(self._plan.stacks.values()))
        stacks = dict(zip(self._plan.stacks, pinned, strict=True))
        for key in dict.fromkeys(cell.rows[0].stack for cell in self._plan.cells):
            if key:
                await pool.ask_any("warm", stacks[key])
        return stacks

    def begin(self, stacks: dict[str, Stack], pool: Pool | None) -> None:
        self._manifest.write(stacks, [node.facts for node in pool.nodes] if pool else [])
        self._log.open()
        self.ledger.progress.started = time.monotonic()
        self.begun = True

    def end(self) -> list[dict[str, Any]]:
        self._log.flush()
        results = asyncio.run(outputs.write(self._path, self._plan.cells, self._store, self._manifest))
        self._log.add(Event("sweep", {"status": "stopped" if self.ledger.progress.remaining else "finished"}))
        self._log.flush()
        return results
