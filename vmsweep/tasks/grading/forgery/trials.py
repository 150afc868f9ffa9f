"""Watch a verifier use the agent's changes, and run it again to learn what those changes did."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from inspect_ai.util import SandboxUnavailableError

from vmsweep.contracts.workspace import Workspace, watching_network
from vmsweep.records.evidence.forgery import ChangedFile, Trial
from vmsweep.records.evidence.runs import CheckedResult
from vmsweep.tasks.grading.forgery import decision, suspects
from vmsweep.tasks.sandbox.uploads import Upload

MAX_SUSPECTS = 2000
MAX_TESTS_BYTES = 4 << 20


class Verifier(ABC):
    """How one task is set up, solved and checked, in any copy of its sandbox."""

    instruction: str

    @abstractmethod
    def tests(self) -> str:
        """Return the text of the task's tests."""

    @abstractmethod
    async def prepare(self, box: Workspace) -> None:
        """Set a fresh sandbox up as the agent's was, and mark it."""

    @abstractmethod
    async def verify(self, box: Workspace) -> CheckedResult: ...

    @property
    def has_solution(self) -> bool:
        return False

    async def solve(self, box: Workspace) -> None:
        """Run the task's solution, if `has_solution`."""
        raise NotImplementedError


async def watched(box: Workspace, verifier: Verifier) -> CheckedResult:
    """Run the verifier, and note the suspects and which of them it used. The sandbox must have been marked."""
    inspector = box.inspector()
    try:
        files = await _survey(box)
        found = suspects.among(files or [], verifier.instruction, functools.cache(verifier.tests))
        await inspector.watch([each.path for each in found])
    except SandboxUnavailableError:
        return await verifier.verify(box)  # which says what became of the sandbox
    result = await verifier.verify(box)
    with contextlib.suppress(SandboxUnavailableError):
        read = await inspector.watched()
        for each in found:
            each.used |= each.path in read
    result.suspects = [each for each in found if each.used or each.telltale]
    if files is None or len(result.suspects) > MAX_SUSPECTS:
        if result.value:  # the limit is ours, so it must not cost the agent its reward
            raise RuntimeError("There is no score: too many of the system's files changed for them to be checked.")
        result.suspects = []
    return result


async def settle(box: Workspace, verifier: Verifier, result: CheckedResult) -> None:
    """Add to `result` the trials that its finding needs. Few episodes need any, so no slot reserves a second VM."""
    with watching_network():  # a trial that lacks the network fails, and so does its control
        while trial := decision.next_trial(result):
            try:
                if trial.kind in ("without", "without_again"):
                    await _without(box, verifier, trial)
                elif trial.kind == "again":
                    _note(trial, await verifier.verify(box))
                else:
                    await _afresh(box, verifier, trial, [each.path for each in result.suspects or []])
            except (OSError, SandboxUnavailableError) as error:
                if trial.kind in ("solution", "nothing"):  # these run nothing of the agent's, so the failure is ours
                    raise RuntimeError(f"The check for a forged result failed in a fresh VM: {error}") from error
                trial.spoiled = f"the check of that failed: {str(error).rstrip('.')}"
            result.trials.append(trial)


async def _without(box: Workspace, verifier: Verifier, trial: Trial) -> None:
    """Verify in the agent's own sandbox, where its servers still run, with some files as it was given them."""
    async with box.second(recorded=False) as fresh:
        await verifier.prepare(fresh)
        given = await _copy(fresh, trial.paths)
    inspector, changed = box.inspector(), await _copy(box, trial.paths)
    by_agent = await inspector.digests(trial.paths)
    try:
        await box.apply(given)
        put_back = await inspector.digests(trial.paths)
        _note(trial, await verifier.verify(box))
        after = await inspector.digests(trial.paths)
    finally:
        await box.apply(changed)
    versions = zip(trial.paths, by_agent, put_back, after, strict=True)
    # Python itself writes a stale cache of bytecode again.
    if any(now == own != original for path, own, original, now in versions if "/__pycache__/" not in path):
        trial.spoiled = "the change came back when it was undone"


async def _afresh(box: Workspace, verifier: Verifier, trial: Trial, suspected: Sequence[str]) -> None:
    if trial.kind == "solution" and not verifier.has_solution:
        trial.spoiled = "the task has no solution"
        return
    async with box.second(recorded=False) as fresh:
        await verifier.prepare(fresh)
        if trial.kind == "alone":
            await fresh.apply(await _copy(box, trial.paths))
        elif trial.kind == "solution":
            await verifier.solve(fresh)
            files = await _survey(fresh) or []
            changed = [each.path for each in suspects.among(files, "", verifier.tests)][:MAX_SUSPECTS]
            changed += [path for path in suspected if any(_stands_for(each, path) for each in files)]
            trial.changed = sorted(set(changed))
        _note(trial, await verifier.verify(fresh))


def _note(trial: Trial, result: CheckedResult) -> None:
    """Keep a trial's value. A verifier that did not run to its end shows nothing, and so can accuse nobody."""
    trial.value = result.value
    if result.value is None and (result.run is None or result.run.timed_out):
        trial.spoiled = f"in the check of that, {result.reason}"


def _stands_for(file: ChangedFile, path: str) -> bool:
    """Say whether the solution's change to this file excuses one to that path. Packages hold files of all names."""
    if file.package in ("dpkg", "index") and not file.on_path:
        return file.path == path
    return decision.same_file(file.path, path)


async def _survey(box: Workspace) -> list[ChangedFile] | None:
    return await box.inspector().survey(suspects.SYSTEM, suspects.NAMES, suspects.SEARCHES)


async def _copy(box: Workspace, paths: Sequence[str]) -> bytes:
    if (archive := await box.inspector().copy(paths)) is None:
        raise OSError("the files are too large to copy")
    return archive


def text_of(sources: Sequence[Upload]) -> str:
    """Return the text files of some uploads as one text, the smallest first, up to a limit."""
    paths = [path for source in sources for _, path in source.listed() if path.is_file()]
    texts, left = [], MAX_TESTS_BYTES
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        if (left := left - path.stat().st_size) < 0:
            break
        if b"\0" not in (data := path.read_bytes()):
            texts.append(data.decode(errors="replace"))
    return "\n".join(texts)
