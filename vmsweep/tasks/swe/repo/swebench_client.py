"""Get each repository's test command from the `swebench` package, and parse test output with its parsers.

The package runs in a process of its own, `swebench_server.py`, for two reasons. Its parsers take cubic time on output
that a guest can choose, and importing it takes over the root logger.
"""

import asyncio
import functools
import json
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_LONE_STATUS = re.compile(r"(PASSED|FAIL|ERROR|SKIPPED|XFAIL)\S*")

_server_lock = threading.Lock()


class RepoSpec(BaseModel):
    """The commands with which `swebench` installs and tests one version of a repository."""

    test_cmd: str
    install: str = ""
    eval_commands: list[str] = []


@functools.cache
def _server() -> "subprocess.Popen[str]":
    program = [sys.executable, "-P", str(Path(__file__).with_name("swebench_server.py"))]
    return subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _call(*request: str) -> Any:
    """Call a function of the server and return its result. The request is the function's name and its arguments."""
    with _server_lock:
        server = _server()
        assert server.stdin and server.stdout
        try:
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())
        except (BrokenPipeError, ValueError):
            _server.cache_clear()
            raise RuntimeError(f"The process that runs swebench ended with status {server.wait()}.") from None


@functools.cache
def specs() -> dict[str, dict[str, RepoSpec]]:
    """Return the commands for every Python repository that `swebench` knows, by repository and then by version."""
    found = {}
    for repo, versions in _call("specs").items():
        found[repo] = {version: RepoSpec(**spec) for version, spec in versions.items()}
    return found


@functools.lru_cache(4096)
def test_command(repo: str, version: str, test_patch: str) -> str:
    """Return the shell command that runs the test files of a test patch."""
    return f"{specs()[repo][version].test_cmd} {shlex.join(_call('directives', repo, test_patch))}".strip()


async def parse_statuses(repo: str, output: str) -> dict[str, str] | None:
    """Return the status of each test in a runner's output, or None if the parser cannot get through the output."""
    statuses: dict[str, str] | None = await asyncio.to_thread(_call, "parse", repo, _parsable(output))
    if statuses is None:
        return None
    for name, status in list(statuses.items()):
        # After a failed subTest, unittest starts the next test on the same line.
        if " ... " in name:
            statuses.setdefault(name.rpartition(" ... ")[2], status)
    return statuses


def _parsable(output: str) -> str:
    """Remove two things from a runner's output that swebench's parsers trip over.

    SymPy appends a file's result to the line of the file's last test. The parsers also expect a test's name after any
    status that starts a line, and a logged line such as `ERROR:root:boom` has none.
    """
    lines = (line.removesuffix("[OK]").removesuffix("[FAIL]") for line in output.split("\n"))
    return "\n".join(line for line in lines if not _LONE_STATUS.fullmatch(line.strip()))
