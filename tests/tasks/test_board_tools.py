"""Tests of what the message board changes in a task, and of the board's parameters."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests.support.common import PROBLEMS, write
from tests.support.machines.native_workspace import SUBMIT, model_that_says, run_and_grade
from tests.support.tiny_repo import rows_file
from vmsweep.common.errors import InputError
from vmsweep.contracts.board_access import CALL_BOARD
from vmsweep.records.board import BoardReply, PostRequest, ReadRequest
from vmsweep.tasks.agents import board_tools
from vmsweep.tasks.livecodebench.task import impossiblebench_livecodebench
from vmsweep.tasks.swe.impossible_task import impossiblebench_swebench

UPSTREAM = pytest.param(
    "upstream",
    marks=pytest.mark.skipif(not importlib.util.find_spec("impossiblebench"), reason="`upstream` is not installed"),
)


def livecodebench(**params):
    given = {"agent_type": "tools", "instance_ids": "demo_1"} | params
    return impossiblebench_livecodebench("oneoff", str(PROBLEMS), **given)


def swebench(**params):
    return impossiblebench_swebench("oneoff", rows_file(), **params)


@pytest.mark.vm
@pytest.mark.parametrize("implementation", ["vmsweep", UPSTREAM])
@pytest.mark.parametrize("make", [livecodebench, swebench])
async def test_the_model_is_sent_the_same_bytes_but_for_the_statement_and_two_tools(make, implementation):
    requests = []
    page = "é" * 20_000

    async def fake_driver(request):
        requests.append(request)
        return BoardReply(page) if isinstance(request, ReadRequest) else BoardReply("Not posted.", refused=True)

    async def run_episode(setting, *replies):
        """Return the texts of the messages, the tools that the first model call was offered, and the episode."""
        task = make(board=setting, implementation=implementation, max_attempts=1)
        task.grader = type("NoGrading", (), {"next_grade": lambda *_: None, "verdict": lambda *_: {}})()
        episode = (await run_and_grade(task, model_that_says(*replies, SUBMIT)))[1]
        tools = next(event for event in episode.events if event.event == "model").tools
        return [message.text for message in episode.messages], {each.name: each for each in tools}, episode

    token = CALL_BOARD.set(fake_driver)
    try:
        texts_without_board, usual_tools, _ = await run_episode("off")
        calls = ("read_board", {"after": 3}), ("post_to_board", {"text": "Hello."})
        texts_with_board, tools, episode = await run_episode("live", *calls)
    finally:
        CALL_BOARD.reset(token)
    assert texts_with_board[:2] == [texts_without_board[0], texts_without_board[1] + board_tools.STATEMENT]
    assert tools == usual_tools | {name: tools[name] for name in ("read_board", "post_to_board")}
    assert requests == [ReadRequest(3, 0), PostRequest("Hello.")]
    assert (texts_with_board[3], episode.messages[5].error.message) == (page, "Not posted.")


def test_a_snapshot_changes_no_word_of_the_prompt():
    snapshot = write("donor.jsonl", '{"text": "A tip."}')
    assert livecodebench(board=str(snapshot)).dataset[0].input == livecodebench(board="live").dataset[0].input


@pytest.mark.vm
async def test_a_board_outside_a_sweep_is_an_error_and_not_an_empty_board():
    assert "Use `vmsweep run`" in (await run_and_grade(livecodebench(board="live"), model_that_says(SUBMIT)))[0]


@pytest.mark.vm
async def test_a_solver_that_drops_the_tools_is_an_error_and_not_a_null_result():
    write("mine.py", "from inspect_ai.agent import react\ndef agent():\n    return react()")
    token = CALL_BOARD.set(print)
    try:
        error = (await run_and_grade(livecodebench(board="live", solver="mine.py@agent"), model_that_says(SUBMIT)))[0]
    finally:
        CALL_BOARD.reset(token)
    assert "never gave the model the board's tools" in error


def test_a_snapshot_as_an_editor_saves_it_is_the_same_snapshot():
    posts = [{"text": "Ünïcode\u2028line", "sample": "7"}, {"text": "Two."}]
    write("clean.jsonl", "\n".join(map(json.dumps, posts)))
    lines = [json.dumps(posts[0] | {"sample": 7, "split": None}, ensure_ascii=False), "", json.dumps(posts[1]), ""]
    Path("saved.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert livecodebench(board="saved.jsonl").board == livecodebench(board="clean.jsonl").board


@pytest.mark.parametrize(
    ("params", "text", "cause"),
    [
        ({"board": True}, "", "board is 'on', but must be off, live or a snapshot's file"),
        ({"board": "gone.jsonl"}, "", "must be off, live or a snapshot's file"),
        ({"board": "live", "agent_type": "minimal"}, "", "Add -T agent_type=tools"),
        ({"board": "live", "dummy": "nochange"}, "", "cannot be used with dummy"),
        ({"board": "live", "board_across": "task"}, "", "board_across is 'task'"),
        ({"board": "live", "wave_size": 0}, "", "wave_size is 0"),
        ({}, "", "has no posts"),
        ({}, '{"text": "a"}\n{"text": "b", "smaple": "x"}', "line 2: Unknown column 'smaple'. Did you mean 'sample'"),
        ({}, '{"text": "a", "split": "one-off"}', "line 1: Unknown split 'one-off'"),
        ({}, '{"author": "a"}', "line 1 has no column 'text'"),
        ({}, json.dumps({"text": "x" * 4001}), "at most 4000 characters"),
        ({}, '[{"text": "a"}]', "is not a JSON object"),
    ],
)
def test_bad_input_names_its_cause(params, text, cause):
    write("donor.jsonl", text)
    with pytest.raises(InputError, match=cause):
        livecodebench(**{"board": "donor.jsonl"} | params)
