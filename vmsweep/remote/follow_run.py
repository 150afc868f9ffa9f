"""Follow a run on a cluster, and keep the sweep's local folder up to date."""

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
from vmsweep.driver.folder import lock, run_pointer
from vmsweep.driver.folder.run_pointer import RunOutcome, RunPointer
from vmsweep.driver.progress import ActivitySummary, CellProgress, Progress, Watcher
from vmsweep.remote import buckets

POLL_SECONDS = 0.5
RECONNECT_SECONDS = 5
FolderEnd = Callable[..., Any]
"""A function of this type calls a method of a `SyncedFolder` by its name, on this machine or on the head."""


def mirror(source: FolderEnd, target: FolderEnd, meanwhile: Callable[[], object] = lambda: None) -> None:
    """Copy what has changed from one end to the other, and call `meanwhile` after each batch."""
    try:
        changed = source("scan")
        wanted = target("wanted", changed) if changed else []
        if wanted:
            source("start", wanted)
            while pieces := source("more"):
                target("write", pieces)
                meanwhile()
    except (RpcRefused, OSError) as error:
        raise InputError(f"The sweep's folder could not be copied: {error}") from None


def folder_ends(folder: Path, rpc: RpcClient, run: str) -> tuple[FolderEnd, FolderEnd]:
    """Return the two ends of a copy of a run's sweep folder: first this machine's, and then the head's."""
    local_folder = SyncedFolder(folder)
    rpc.call("open_tree", run)

    def local_end(method: str, *arguments: object) -> Any:
        return getattr(local_folder, method)(*arguments)

    def head_end(method: str, *arguments: object) -> Any:
        return rpc.call(f"tree.{method}", *arguments)

    return local_end, head_end


class RunFollower:
    """Follows one run on a cluster: it passes on the run's notes and progress, and copies the sweep's folder."""

    def __init__(
        self, folder: Path, pointer: RunPointer, watcher: Watcher | None, rpc: RpcClient | None = None
    ) -> None:
        """Use `rpc` if the caller is already connected to the head. Otherwise the first refresh connects."""
        self.outcome: RunOutcome | None = None
        """This is set once the run has ended and its folder has been copied."""
        if not pointer.pending:
            self.outcome = pointer.outcome or RunOutcome()
        self.begun = False
        """This is true once the driver has reported any progress."""
        self.refusal: str | None = None
        """This says why the cloud provider last refused the run a worker, unless it has launched one since."""
        self._folder = folder
        self._pointer = pointer
        self._watcher = watcher
        self._rpc = rpc
        self._stack = contextlib.ExitStack()
        self._sides: tuple[FolderEnd, FolderEnd] | None = None
        self._notes_offset = 0
        self._next_copy_time = 0.0
        self._cancel_wanted = False
        self._cancel_sent = False

    def close(self) -> None:
        self._stack.close()
        self._rpc = None
        self._sides = None

    def refresh(self, insist: bool = True) -> bool:
        """Poll the run once, copy its folder if that is due, and tell whether it is still running.

        With `insist`, a connection that was open before this call is made again if it breaks, however long that takes.
        """
        may_reconnect = insist and self._rpc is not None
        told = False
        while self.outcome is None:
            try:
                self._refresh()
                break
            except HeadGone as error:
                self._give_up(str(error))
            except ConnectionLost as error:
                if not may_reconnect:
                    raise ConnectionLost(f"{error} The sweep may still be running there.") from None
                if self._watcher and not told:
                    self._watcher.note(f"{error} The sweep goes on without us. Trying again.")
                told = True
                self.close()
                time.sleep(RECONNECT_SECONDS)
        return self.outcome is None

    def cancel(self) -> bool:
        """Cancel the run, and tell whether it was running. The driver is told first, since copying may take long."""
        self._cancel_wanted = True
        self.refresh()
        return self._cancel_sent

    def _refresh(self) -> None:
        pointer = self._pointer
        if not self._rpc:
            if head_access.identity(pointer.cluster) != pointer.identity:
                raise HeadGone(f"The cluster {pointer.cluster} has been taken down.")
            self._rpc = self._stack.enter_context(head_access.connect(pointer.cluster)).rpc
        outcome = self._poll()
        if self._cancel_wanted and not self._cancel_sent and outcome is None:
            self._rpc.call("runs.cancel", pointer.run)
            self._cancel_sent = True
        if outcome is None and time.monotonic() < self._next_copy_time:
            return
        with lock.waiting_for_lock(self._folder):
            began = time.monotonic()
            if not self._is_current():
                self.outcome = outcome or RunOutcome()
                return
            self._sides = self._sides or folder_ends(self._folder, self._rpc, pointer.run)
            local_end, head_end = self._sides
            mirror(source=head_end, target=local_end, meanwhile=self._poll)
            # The pause is three times as long as the copy took, so copying takes at most a quarter of the time.
            self._next_copy_time = time.monotonic() + max(1, 3 * (time.monotonic() - began))
            if outcome:
                self._finish(outcome)
                self._rpc.call("runs.fetched", pointer.run)

    def _poll(self) -> RunOutcome | None:
        """Pass the run's new notes and progress to the watcher, and return its outcome if it has ended."""
        assert self._rpc
        state = self._rpc.call("runs.poll", self._pointer.run, self._notes_offset)
        if not state:
            current = run_pointer.read(self._folder)
            if current and current.run != self._pointer.run:  # A later run has taken the sweep over.
                return RunOutcome()
            raise HeadGone(f"The head of {self._pointer.cluster} no longer has this sweep.")
        self._notes_offset = state["offset"]
        self.begun = bool(state["progress"])
        self.refusal = worker_refusals.standing(state["notes"], self.refusal)
        if self._watcher:
            for text in state["notes"]:
                self._watcher.note(text)
            if state["progress"]:
                self._watcher.update(parse_progress(state["progress"]))
        return None if state["outcome"] is None else RunOutcome.model_validate(state["outcome"])

    def _is_current(self) -> bool:
        """Tell whether the folder still waits for this run. Another command may have seen it end, or begun the next."""
        current = run_pointer.read(self._folder)
        return bool(current and current.pending and current.run == self._pointer.run)

    def _give_up(self, why: str) -> None:
        """End a run whose head has gone, with whatever its bucket or the local copy has."""
        pointer = self._pointer
        note = self._watcher.note if self._watcher else _ignore
        with lock.waiting_for_lock(self._folder):
            if not self._is_current():
                self.outcome = RunOutcome(stopped=[why])
                return
            outcome = buckets.fetch(pointer.bucket, self._folder, pointer.run, note) if pointer.bucket else None
            kept = f"{pointer.bucket} has" if pointer.bucket else "had been copied here"
            pointer.run = ""  # If that head comes back, its copy of the sweep must not be taken for the current one.
            self._finish(outcome or RunOutcome(stopped=[f"{why} What {kept} is in {self._folder}."]))

    def _finish(self, outcome: RunOutcome) -> None:
        os.sync()  # From here on, the local copy is the one that counts.
        self.outcome = outcome
        self._pointer.outcome = outcome
        self._pointer.pending = False
        self._pointer.save(self._folder)


def _ignore(text: str) -> None:
    """Drop a note. `vmsweep status` has no watcher, and shows no notes."""


def parse_progress(report: dict[str, Any]) -> Progress:
    """Rebuild a `Progress` from the JSON form in which a driver on a head reports it."""
    cells = {id: CellProgress(**cell) for id, cell in report["cells"].items()}
    started = time.monotonic() - report["seconds"]
    waiting = report.get("waiting", {})
    found = Progress(cells, report["unit"], started, report["finished_here"], nodes=report["nodes"], waiting=waiting)
    if "activities" in report:  # A driver of an earlier release, which may still be running, does not send this.
        found.activities = ActivitySummary.from_json(report["activities"])
    return found


def follower_for(given: Path, watcher: Watcher) -> tuple[Path, RunFollower]:
    """Return the local folder of a sweep that was sent to a cluster, and a `RunFollower` to its run."""
    folder = run_pointer.locate(given)[0]
    pointer = run_pointer.read(folder)
    if not pointer or not (pointer.pending or pointer.outcome):
        raise InputError(f"No sweep was sent to a cluster from {folder}. See: vmsweep status {shlex.quote(str(given))}")
    return folder, RunFollower(folder, pointer, watcher)
