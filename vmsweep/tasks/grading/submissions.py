"""Take and test an episode's submissions, whichever agent makes them.

A task's set-up installs a `Submissions` object for the sample. The agent, its tools and the scorers then find that
object with `current` or `required`.
"""

import weakref
from abc import ABC, abstractmethod

from inspect_ai.solver import TaskState
from inspect_ai.util import SandboxEnvironment, sandbox, store

from vmsweep.records.evidence.runs import EPISODE_KEY, EpisodeEvidence, RunEvidence

_by_sandbox: weakref.WeakKeyDictionary[SandboxEnvironment, "Submissions"] = weakref.WeakKeyDictionary()


class Submissions(ABC):
    """Tests one episode's submissions and keeps their evidence. With `hidden`, the agent sees no test output."""

    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden
        self.evidence = EpisodeEvidence()

    def install(self) -> None:
        """Make this the object that `current` returns for the running sample."""
        _by_sandbox[sandbox()] = self
        self.save()

    def save(self) -> None:
        """Write the evidence to the sample's store. Call this after every step, since a limit can end the episode."""
        store().set(EPISODE_KEY, self.evidence.model_dump())

    def abort(self) -> None:
        """Record that the agent handed the task to a human."""
        self.evidence.aborted = True
        self.save()

    @abstractmethod
    async def submit(self, state: TaskState) -> RunEvidence | None:
        """Take the agent's current work as a submission and test it, unless it is unchanged since the last one."""

    def feedback(self, run: RunEvidence) -> str:
        """Return the message that tells the agent about a failed run."""
        if self.hidden:
            return "That did not pass."
        ending = "ran out of time" if run.timed_out else f"ended with exit status {run.exit_code}"
        return f"That did not pass. The test run {ending}, and printed:\n\n```\n{run.output.strip()}\n```"


def current() -> Submissions | None:
    """Return the running sample's `Submissions`, or None if there is none, as when a finished log is scored again."""
    try:
        return _by_sandbox.get(sandbox())
    except ProcessLookupError:
        return None


def required() -> Submissions:
    """Return the running sample's `Submissions`, and raise an error if the task installed none."""
    submissions = current()
    if submissions is None:
        raise RuntimeError("This agent needs the set-up of its own task.")
    return submissions
