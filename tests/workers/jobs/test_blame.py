import pytest
from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalError, EvalSample
from inspect_ai.model import GenerateConfig, ModelOutput

from vmsweep.records.sandbox.sample_record import SandboxRecord
from vmsweep.workers.jobs.blame import attempt_status

STARTED = {"agent_started": True}
EARLY = STARTED | {"broke": "halted", "broke_before_model": True}
FULL = STARTED | {"damage": ["disk full"], "last_request_failed": True}


@pytest.mark.parametrize(
    ("record", "calls", "failed", "verdict"),
    [
        (STARTED, [None], False, ("done", None)),
        (STARTED | {"lost": "killed"}, [None], False, ("retry", "the VM was lost: killed")),
        (STARTED | {"broke": "halted"}, [None], True, ("done", "halted")),
        (STARTED | {"damage": ["disk full"]}, [None], False, ("done", None)),
        (STARTED | {"damage": ["disk full"]}, [None], True, ("error", "boom")),
        (EARLY, [], True, ("done", "halted")),
        (EARLY, [None], False, ("retry", "the sandbox broke before the model was asked: halted")),
        (FULL, [None], True, ("done", "disk full")),
        (FULL, [None, "HTTP 500"], True, ("error", "boom")),
        (STARTED, [None], True, ("error", "boom")),
        (STARTED | {"cut_off": "no pypi"}, [None], True, ("error", "no pypi")),
        (FULL | {"cut_off": "no pypi"}, [None], True, ("error", "no pypi")),
        ({"cut_off": "no pypi"}, [], True, ("retry", "no pypi")),
        ({}, [None], True, ("retry", "boom")),
        (None, ["HTTP 500"], True, ("retry", "boom")),
        (None, [None], True, ("error", "boom")),
    ],
)
def test_whose_failure_it_is(record, calls, failed, verdict):
    blank = {"model": "m", "input": [], "tools": [], "tool_choice": "none", "config": GenerateConfig()}
    sample = EvalSample(
        id=1,
        epoch=1,
        input="",
        target="",
        events=[ModelEvent(**blank, output=ModelOutput(), error=error) for error in calls],
        error=EvalError(message="boom", traceback="", traceback_ansi="") if failed else None,
    )
    record = None if record is None else SandboxRecord(accelerator="kvm", time_factor=1, images={}, **record)
    assert attempt_status(sample, record, has_steps=False) == verdict
    if record and record.broke_before_model:
        assert attempt_status(sample, record, has_steps=True)[0] == "retry"
