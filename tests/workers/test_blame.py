import pytest
from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalError, EvalSample
from inspect_ai.model import GenerateConfig, ModelOutput

from vmsweep.records.sandbox import SandboxRecord
from vmsweep.workers.blame import judge

STARTED = {"agent_started": True}


@pytest.mark.parametrize(
    ("record", "calls", "failed", "verdict"),
    [
        (STARTED, [None], False, ("done", None)),
        (STARTED | {"lost": "killed"}, [None], False, ("retry", "the VM was lost: killed")),
        (STARTED | {"broke": "halted"}, [None], True, ("done", "halted")),
        (STARTED | {"damage": ["disk full"]}, [None], False, ("done", None)),
        (STARTED | {"damage": ["disk full"]}, [None], True, ("done", "disk full")),
        (STARTED | {"damage": ["disk full"]}, [None, "HTTP 500"], True, ("error", "boom")),
        (STARTED, [None], True, ("error", "boom")),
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
    assert judge(sample, record) == verdict
