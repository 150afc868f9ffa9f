"""The bench is where an episode's submissions are taken and tested, whichever agent makes them."""

import weakref
from abc import ABC, abstractmethod

from inspect_ai.solver import TaskState
from inspect_ai.util import SandboxEnvironment, sandbox, store

from vmsweep.records.evidence.runs import EPISODE_KEY, EpisodeEvidence, RunEvidence

_benches: weakref.WeakKeyDictionary[SandboxEnvironment, "Submissions"] = weakref.WeakKeyDictionary()


class Submissions(ABC):
    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden
        self.evidence = EpisodeEvidence()

    def install(self) -> None:
        """Let the sample's agent and scorers find this."""
        _benches[sandbox()] = self
        self.save()

    def save(self) -> None:
        """After every step, since a limit can end the episode at any of them."""
        store().set(EPISODE_KEY, self.evidence.model_dump())

    def abort(self) -> None:
        self.evidence.aborted = True
        self.save()

    @abstractmethod
    async def submit(self, state: TaskState) -> RunEvidence | None:
        """Take and test the agent's work as it stands, unless that is the last submission still."""

    def feedback(self, run: RunEvidence) -> str:
        """What the agent may know of a failed run."""
        if self.hidden:
            return "That did not pass."
        ending = "ran out of time" if run.timed_out else f"ended with exit status {run.exit_code}"
        return f"That did not pass. The test run {ending}, and printed:\n\n```\n{run.output.strip()}\n```"


def current() -> Submissions | None:
    """None where a finished log is scored again."""
    try:
        return _benches.get(sandbox())
    except ProcessLookupError:
        return None


def required() -> Submissions:
    bench = current()
    if bench is None:
        raise RuntimeError("This agent needs the set-up of its own task.")
    return bench
