"""The default agent's MCP client, skills and token estimates. The tests' own server stands in a sandbox's place."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from inspect_ai import Task, eval_async
from inspect_ai.model import get_model
from inspect_ai.tool import ToolError
from inspect_ai.util import ExecResult

from tests.support.common import started, write
from tests.support.machines.native_workspace import SUBMIT, model_that_says
from tests.support.paths import SUPPORT
from tests.support.tasks.first_requests import suite_task
from vmsweep.tasks.agents.task_extras import mcp_tools, mcp_transports, skills
from vmsweep.tasks.sandbox.commands import SetupFailed

SERVER = str(SUPPORT / "tasks/mcp_server.py")
STDIO = {"type": "stdio", "name": "s", "command": sys.executable, "args": [SERVER]}


class LocalBox:
    """This runs the client's own commands on this machine."""

    clock = staticmethod(time.monotonic)

    async def exec(self, cmd, *_, **__):
        done = subprocess.run(cmd, capture_output=True, text=True)
        return ExecResult(done.returncode == 0, done.returncode, done.stdout, done.stderr)

    @contextlib.asynccontextmanager
    async def piped(self, argv, user=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*argv, start_new_session=True, **pipes)
        try:
            yield LocalCommand(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()


class LocalCommand:
    def __init__(self, process):
        self._process = process

    async def send(self, data):
        self._process.stdin.write(data)
        await self._process.stdin.drain()

    async def receive(self):
        if data := await self._process.stdout.read(1 << 16):
            return data
        raise EOFError((await self._process.stderr.read()).decode())


@pytest.fixture
def over_http():
    """Start the server, and return a function that makes a config for one of its paths."""
    env = os.environ | {"EXPECTED_KEY": "key"}
    with started(sys.executable, SERVER, 0, stdout=subprocess.PIPE, env=env) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        yield lambda kind, path, key="key": {
            "type": kind,
            "name": "s",
            "url": url + path,
            "headers": {"Authorization": key},
        }


@contextlib.asynccontextmanager
async def tools_of(server):
    async with mcp_tools.connected(LocalBox(), [server], None, taken_names=["bash"]) as tools:
        yield {each.name: each for each in tools}


@pytest.mark.parametrize("where", [None, ("http", "/mcp"), ("http", "/json"), ("http", "/old"), ("sse", "/sse")])
async def test_tools_are_listed_and_called_over_every_transport(where, over_http):
    async with tools_of(over_http(*where) if where else STDIO) as tools:
        assert list(tools) == ["add", "s_bash", "picture", "fail", "flood", "quit"]
        assert tools["add"].parameters.properties["a"].type == "integer"
        assert await tools["add"].tool(a=1, b=2) == "3"
        assert (await tools["picture"].tool())[0].image == "data:image/png;base64,AAAA"
        assert len(await tools["flood"].tool()) == 300_000
        with pytest.raises(ToolError, match="No luck"):
            await tools["fail"].tool()


@pytest.mark.parametrize(("tool", "cause"), [("quit", "it has ended"), ("flood", "it sent a message of over")])
async def test_a_server_that_fails_in_a_call_gives_a_tool_error_and_is_started_again(tool, cause, monkeypatch):
    monkeypatch.setattr(mcp_transports, "MAX_MESSAGE_BYTES", 100_000)
    async with tools_of(STDIO) as tools:
        with pytest.raises(ToolError, match=cause):
            await tools[tool].tool()
        assert await tools["add"].tool(a=1, b=2) == "3"


async def test_a_server_that_cannot_be_used_fails_the_set_up(over_http, monkeypatch):
    monkeypatch.setattr(mcp_tools, "CALL_SECONDS", 1)
    for server, cause in [
        (over_http("http", "/mcp", key="wrong"), "HTTP status 401"),
        (over_http("sse", "/elsewhere"), "an address on another server"),
        (STDIO | {"args": ["-c", "exit('No module.')"]}, "it has ended: No module"),
        (STDIO | {"command": "sleep", "args": ["60"]}, "did not answer in 1 s"),
    ]:
        with pytest.raises(SetupFailed, match=f"The MCP server s cannot be used: .*{cause}"):
            async with tools_of(server):
                pass


async def test_skills_are_listed_by_their_front_matter(tmp_path):
    write("my skills/a/SKILL.md", "---\nname: greet\ndescription: >\n  Say\n  hello.\n---\nThe long text.")
    write("my skills/b/SKILL.md", "No front matter.")
    write("my skills/c/SKILL.md", "---\nname: [\n---")
    listed = f"{skills.INTRODUCTION}\n- greet ({tmp_path}/my skills/a/SKILL.md): Say hello."
    assert await skills.prompt(LocalBox(), "my skills", None) == listed
    assert await skills.prompt(LocalBox(), "missing", None) is None


async def test_the_default_agent_needs_no_tokenizer_and_others_still_get_theirs(monkeypatch):
    def download(name):
        raise ConnectionError("There is no internet.")

    monkeypatch.setattr("tiktoken.get_encoding", download)
    task, model = suite_task(), model_that_says("A thought.", SUBMIT)
    bare = Task([task.dataset[0].model_copy(update={"sandbox": None})], solver=task.solver)
    (log,) = await eval_async(bare, model=model, ctl_server=False, log_realtime=False)
    assert (log.samples[0].error, log.samples[0].output.completion) == (None, "Done.")
    with pytest.raises(ConnectionError):
        await get_model(model).api.count_text_tokens("text")
