"""Remember the requests that a task's set-up and scorers made of a sandbox, and their network attempts."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from inspect_ai.event import ModelEvent, SpanBeginEvent, SpanEndEvent
from inspect_ai.log import transcript
from inspect_ai.solver import TaskState

from vmsweep.contracts.workspace import SETTING_UP, WATCHED
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.workers.vm.replies import GuestReply

# Up to this many bytes of the set-up's files and input are held in memory, so that the set-up can be repeated.
MAX_SETUP_BYTES = 64 << 20


@dataclass
class SandboxRequest:
    """This holds all that is needed to send a request to a guest again, and what came of it the first time."""

    op: str
    shape: type[GuestReply]
    service: str
    payload: bytes
    options: dict[str, Any]
    failed: bool = False
    """This is true if the request was a command that timed out or exited with a status other than 0."""
    seconds: float = 0
    attempts: list[NetworkAttempt] = field(default_factory=list)
    """These network attempts were made between the end of the previous command and the end of this one."""


class RequestJournal:
    def __init__(self, connections: list[NetworkAttempt]) -> None:
        self.setup: list[SandboxRequest] = []
        self.before_model: list[SandboxRequest] = []
        """A solver made these requests before the model was first asked. They are set-up too, if it is ever asked."""
        self.scorers: dict[str, list[SandboxRequest]] = defaultdict(list)
        """This holds each scorer's requests, by the name of its score."""
        self.scored_state: TaskState | None = None
        self.has_all_setup = True
        """This is true if repeating the set-up's requests gives a sandbox like the one that the agent began with."""
        self._connections = connections
        self._attempts_taken = len(connections)
        self._setup_bytes = 0
        self._transcript = transcript()
        self._events_seen = 0
        self._model_was_asked = False

    def begin(self, request: SandboxRequest, agent_started: bool) -> None:
        """File a request under whoever is making it. The agent's requests are not kept."""
        if WATCHED.get() is not None:
            return
        if SETTING_UP.get() or not agent_started:
            self._add_setup(self.setup, request)
        elif scorer := _running_scorer():
            self.scorers[scorer].append(request)
            self.scored_state = inspect_private.sample_state()
        elif not self.model_was_asked():
            self._add_setup(self.before_model, request)

    def take_attempts(self, command: SandboxRequest) -> None:
        """Give a command that has just ended the attempts that no earlier command was given."""
        command.attempts = self._connections[self._attempts_taken :]
        self._attempts_taken = len(self._connections)
        if (watched := WATCHED.get()) is not None:
            watched += command.attempts

    def model_was_asked(self) -> bool:
        """Tell whether a solver has called a model. A scorer's calls do not count."""
        if not self._model_was_asked:
            events = self._transcript.history.events_from(self._events_seen)
            self._events_seen += len(events)
            self._model_was_asked = any(isinstance(each, ModelEvent) and each.origin != "scorer" for each in events)
        return self._model_was_asked

    def _add_setup(self, requests: list[SandboxRequest], request: SandboxRequest) -> None:
        self._setup_bytes += len(request.payload)
        if self._setup_bytes > MAX_SETUP_BYTES:
            request.payload = b""
            self.has_all_setup = False
        requests.append(request)


def _running_scorer() -> str | None:
    """Return the name of the score that is being computed, if the solvers have finished and a scorer is running."""
    state = inspect_private.sample_state()
    if state is None or not state.completed:
        return None
    ended = set()
    for event in reversed(transcript().events):
        if isinstance(event, SpanEndEvent):
            ended.add(event.id)
        elif isinstance(event, SpanBeginEvent) and event.type == "scorer" and event.id not in ended:
            return event.name
    return None
