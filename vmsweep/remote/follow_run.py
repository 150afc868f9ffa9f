"""Watch a run on a cluster, and keep its folder here up to date."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vmsweep.cluster import head_access, worker_refusals
from vmsweep.cluster.backend import HeadGone
from vmsweep.cluster.rpc_server.folder_sync import SyncedFolder
from vmsweep.cluster.rpc_server.wire import RpcRefused
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import lock
from vmsweep.driver.progress import ActivitySummary, CellProgress, Progress, Watcher
from vmsweep.remote import buckets, run_pointer
from vmsweep.remote.run_pointer import Outcome, Pointer

POLL_SECONDS = 0.5
AGAIN_SECONDS = 5
Side = Callable[..., Any]
"""Calls a method of a tree."""


def mirror(source: Side, target: Side, meanwhile: Callable[[], object] = lambda: None) -> None:
    try:
        if (found := source("scan")) and (wanted := target("wanted", found)):
            source("start", wanted)
            while pieces := source("more"):
                target("write", pieces)
                meanwhile()
    except (RpcRefused, OSError) as error:
        raise InputError(f"The sweep's folder could not be copied: {error}") from None


def sides(folder: Path, rpc: RpcClient, run: str) -> tuple[Side, Side]:
    """This machine's, and the head's."""
    tree = SyncedFolder(folder)
    rpc.call("open_tree", run)
    return lambda name, *given: getattr(tree, name)(*given), lambda name, *given: rpc.call(f"tree.{name}", *given)


class Link:
    def __init__(self, folder: Path, pointer: Pointer, watcher: Watcher | None, rpc: RpcClient | None = None) -> None:
        self.outcome = None if pointer.pending else pointer.outcome or Outcome()
        self.begun = self._cancelling = self._cancelled = False
        self.refusal: str | None = None
        """This says why the cloud provider last refused the run a worker, unless it has launched one since."""
        self._folder, self._pointer, self._watcher = folder, pointer, watcher
        self._stack, self._rpc = contextlib.ExitStack(), rpc
        self._sides: tuple[Side, Side] | None = None
        self._offset, self._copy_due = 0, 0.0

    def close(self) -> None:
        self._stack.close()
        self._rpc = self._sides = None

    def refresh(self, insist: bool = True) -> bool:
        """Returns whether it is still running. To `insist` is to make a connection again that has been lost."""
        reached, told = insist and self._rpc is not None, False
        while self.outcome is None:
            try:
                self._refresh()
                break
            except HeadGone as error:
                self._give_up(str(error))
            except ConnectionLost as error:
                if not reached:
                    raise ConnectionLost(f"{error} The sweep may still be running there.") from None
                if self._watcher and not told:
                    self._watcher.note(f"{error} The sweep goes on without us. Trying again.")
                told = True
                self.close()
                time.sleep(AGAIN_SECONDS)
        return self.outcome is None

    def cancel(self) -> bool:
        """Returns whether it was running. The driver is told first, since copying may take long."""
        self._cancelling = True
        self.refresh()
        return self._cancelled

    def _refresh(self) -> None:
        pointer = self._pointer
        if not self._rpc:
            if head_access.identity(pointer.cluster) != pointer.identity:
                raise HeadGone(f"The cluster {pointer.cluster} has been taken down.")
            self._rpc = self._stack.enter_context(head_access.reach(pointer.cluster)).rpc
        outcome = self._poll()
        if self._cancelling and not self._cancelled and outcome is None:
            self._rpc.call("runs.cancel", pointer.run)
            self._cancelled = True
        if outcome is None and time.monotonic() < self._copy_due:
            return
        with lock.in_turn(self._folder):
            began = time.monotonic()
            if not self._is_current():
                self.outcome = outcome or Outcome()
                return
            self._sides = here, there = self._sides or sides(self._folder, self._rpc, pointer.run)
            mirror(there, here, self._poll)
            self._copy_due = time.monotonic() + max(1, 3 * (time.monotonic() - began))
            if outcome:
                self._finish(outcome)
                self._rpc.call("runs.fetched", pointer.run)

    def _poll(self) -> Outcome | None:
        assert self._rpc
        if not (state := self._rpc.call("runs.poll", self._pointer.run, self._offset)):
            if (now := run_pointer.pointer(self._folder)) and now.run != self._pointer.run:
                return Outcome()
            raise HeadGone(f"The head of {self._pointer.cluster} no longer has this sweep.")
        self._offset, self.begun = state["offset"], bool(state["progress"])
        self.refusal = worker_refusals.standing(state["notes"], self.refusal)
        if self._watcher:
            for text in state["notes"]:
                self._watcher.note(text)
            if state["progress"]:
                self._watcher.update(parse_progress(state["progress"]))
        return None if state["outcome"] is None else Outcome.model_validate(state["outcome"])

    def _is_current(self) -> bool:
        """Another command may have seen the run end, or have begun the next."""
        now = run_pointer.pointer(self._folder)
        return bool(now and now.pending and now.run == self._pointer.run)

    def _give_up(self, why: str) -> None:
        pointer, note = self._pointer, self._watcher.note if self._watcher else _ignore
        with lock.in_turn(self._folder):
            if not self._is_current():
                self.outcome = Outcome(stopped=[why])
                return
            outcome = buckets.fetch(pointer.bucket, self._folder, pointer.run, note) if pointer.bucket else None
            kept = f"{pointer.bucket} has" if pointer.bucket else "had been copied here"
            pointer.run = ""  # should that head come back, its copy must not be taken for this one's
            self._finish(outcome or Outcome(stopped=[f"{why} What {kept} is in {self._folder}."]))

    def _finish(self, outcome: Outcome) -> None:
        os.sync()  # from now on this copy is the one that counts
        self._pointer.pending, self._pointer.outcome, self.outcome = False, outcome, outcome
        self._pointer.save(self._folder)


def _ignore(text: str) -> None:
    """`vmsweep status` shows no notes."""


def parse_progress(told: dict[str, Any]) -> Progress:
    cells = {id: CellProgress(**cell) for id, cell in told["cells"].items()}
    started, waiting = time.monotonic() - told["seconds"], told.get("waiting", {})
    found = Progress(cells, told["unit"], started, told["finished_here"], nodes=told["nodes"], waiting=waiting)
    if "activities" in told:  # a sweep that an earlier release sent may still be running
        found.activities = ActivitySummary.from_json(told["activities"])
    return found


def link(given: Path, watcher: Watcher) -> tuple[Path, Link]:
    folder = run_pointer.locate(given)[0]
    if not (pointer := run_pointer.pointer(folder)) or not (pointer.pending or pointer.outcome):
        raise InputError(f"No sweep was sent to a cluster from {folder}. See: vmsweep status {shlex.quote(str(given))}")
    return folder, Link(folder, pointer, watcher)
