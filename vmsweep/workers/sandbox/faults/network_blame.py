"""Decide whether a task's set-up or scorer failed because a connection of its own was blocked or broken.

A scorer's commands often run the agent's code, whose attempts must not turn a real failure into an error. So the
commands are repeated in a fresh VM without the agent's work. A host that they still go to is the scorer's own.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from inspect_ai.event import ErrorEvent
from inspect_ai.log import transcript
from inspect_ai.scorer import CORRECT, Score
from inspect_ai.solver import TaskState

from vmsweep.common.text import shortened
from vmsweep.contracts.network_failures import cut_off, explain
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.records.sandbox.sample_record import SandboxRecord
from vmsweep.workers.sandbox.faults.scorer_rerun import ScorerRerun
from vmsweep.workers.sandbox.request_journal import RequestJournal, SandboxRequest

SETUP = "The task's set-up"
MAX_ERROR_CHARACTERS = 2000
_STAND_IN_HOST = "named-by-the-model.invalid"


def explain_failed_setup(journal: RequestJournal, error: str) -> str | None:
    """Explain a set-up that raised `error`, if one of its attempts was cut off."""
    if failed := _cut_off_in(journal.setup + journal.before_model):
        return f"{explain(SETUP, failed)} It failed with: {shortened(error, MAX_ERROR_CHARACTERS)}"
    return None


async def explain_sample(journal: RequestJournal, record: SandboxRecord, rerun: ScorerRerun) -> str | None:
    """Say why a finished sample must be an error for lack of the network, or return None if its result stands."""
    setup = journal.setup + journal.before_model
    state = inspect_private.sample_state()
    everything = [*setup, *(request for requests in journal.scorers.values() for request in requests)]
    if record.lost or record.broke or not _cut_off_in(everything):
        return None
    error = next((event.error for event in reversed(transcript().events) if isinstance(event, ErrorEvent)), None)
    if error and record.damage and record.last_request_failed:
        return None  # The agent used up its sandbox, and that is what the sample failed on.
    if not journal.model_was_asked():
        if error and not journal.scorers:
            return explain_failed_setup(journal, error.message)
        setup = journal.setup  # A solver that never asks the model is itself the agent.

    # Many set-ups ignore a command's exit status, and leave the agent without what it needs.
    if failed := _cut_off_in(request for request in setup if request.failed):
        first_score = next(iter(state.scores.values()), None) if state and state.scores else None
        if first_score and not is_pass(first_score, commands_succeeded=False):
            return explain(SETUP, failed)

    scoring_so_far: list[SandboxRequest] = []
    for name, requests in journal.scorers.items():
        assert journal.scored_state
        scoring_so_far += requests
        score = (journal.scored_state.scores or {}).get(name)
        succeeded = not any(request.failed and cut_off(request.attempts) for request in requests)
        failed = _cut_off_in(requests)
        if not failed or (score and is_pass(score, commands_succeeded=succeeded)):
            continue
        if own := await _scorers_own_attempts(failed, setup, scoring_so_far, journal, rerun):
            return explain(f"The scorer {name}", own)
    return None


def is_pass(score: Score, commands_succeeded: bool) -> bool:
    """Tell whether every value of a score is a pass.

    A number above 1 is on a scale that we do not know, so it passes only if the commands that were cut off succeeded.
    """
    values: Iterable[object] = [score.value]
    if isinstance(score.value, Mapping):
        values = score.value.values()
    elif isinstance(score.value, Sequence) and not isinstance(score.value, str):
        values = score.value
    return all(
        value in (CORRECT, 1) or (commands_succeeded and isinstance(value, int | float) and value > 1)
        for value in values
    )


def _cut_off_in(requests: Iterable[SandboxRequest]) -> list[NetworkAttempt]:
    """Return the network attempts of these requests that were blocked or broken."""
    return cut_off(attempt for request in requests for attempt in request.attempts)


async def _scorers_own_attempts(
    failed: list[NetworkAttempt],
    setup: list[SandboxRequest],
    scoring: list[SandboxRequest],
    journal: RequestJournal,
    rerun: ScorerRerun,
) -> list[NetworkAttempt]:
    """Return those of the failed attempts that were the scorer's own, or cannot be shown to be the agent's."""
    assert journal.scored_state
    written = _written_by_model(journal.scored_state)
    # A scorer may put the model's answer into a command or a file. The hosts that the answer names are the model's.
    hosts = {attempt.host for attempt in failed}
    for line in _lines_of_code(written, journal.scored_state):
        if (masked := _mask_hosts(line, hosts)) != line:
            scoring = [_with_text_replaced(request, line, masked) for request in scoring]

    # A scorer that names the host may go there only once the agent's work exists, so a fresh VM would not show it.
    sent = "\n".join(text for request in scoring for text in _texts(request))
    if named := [attempt for attempt in failed if _host_pattern(attempt.host).search(sent)]:
        return named

    repeated = await rerun.attempts(setup, scoring)
    if repeated is None:
        return failed
    targets = {attempt.target for attempt in repeated}
    own = [attempt for attempt in failed if attempt.target in targets]
    if own or journal.has_all_setup:
        return own
    # Without its set-up the scorer may have stopped early, so only a host that the model wrote is surely not its own.
    return [attempt for attempt in failed if not _host_pattern(attempt.host).search(written)]


def _host_pattern(host: str) -> re.Pattern[str]:
    """Return a pattern that finds the host's name in a text, but not as part of a longer name."""
    return re.compile(rf"(?<![\w.-]){re.escape(host)}(?![\w-]|\.\w)", re.IGNORECASE)


def _mask_hosts(line: str, hosts: Iterable[str]) -> str:
    for host in hosts:
        if host in line.lower():
            line = _host_pattern(host).sub(_STAND_IN_HOST, line)
    return line


def _written_by_model(state: TaskState) -> str:
    texts = [state.output.completion]
    for message in state.messages:
        if message.role == "assistant":
            texts.append(message.text)
            texts += [str(value) for call in message.tool_calls or [] for value in call.arguments.values()]
    return "\n".join(texts)


def _lines_of_code(written: str, state: TaskState) -> Iterator[str]:
    """Yield the model's lines, apart from those that it copied from its prompt and those that are a bare address."""
    given = "\n".join(message.text for message in state.messages if message.role in ("system", "user"))
    for line in dict.fromkeys(line.strip() for line in written.splitlines()):
        if re.search(r"[\s(]", line) and line not in given:
            yield line


def _texts(request: SandboxRequest) -> list[str]:
    """Return the texts that a request sends: its payload, its command's arguments and its environment's values."""
    options = request.options
    return [request.payload.decode(errors="replace"), *options.get("argv", []), *options.get("env", {}).values()]


def _with_text_replaced(request: SandboxRequest, old: str, new: str) -> SandboxRequest:
    options = dict(request.options)
    if "argv" in options:
        options["argv"] = [word.replace(old, new) for word in options["argv"]]
    payload = request.payload.replace(old.encode(errors="replace"), new.encode(errors="replace"))
    return replace(request, payload=payload, options=options)
