"""Each repository's test command and parser, from the `swebench` package.

That runs in a process of its own. Its parsers take cubic time on output that a guest can choose, and importing it
takes over the root logger.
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

_one_at_a_time = threading.Lock()


class Spec(BaseModel):
    test_cmd: str
    install: str = ""
    eval_commands: list[str] = []


@functools.cache
def _server() -> "subprocess.Popen[str]":
    program = [sys.executable, "-P", str(Path(__file__).with_name("swebench_server.py"))]
    return subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _ask(*question: str) -> Any:
    with _one_at_a_time:
        server = _server()
        assert server.stdin and server.stdout
        try:
            print(json.dumps(question), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())
        except (BrokenPipeError, ValueError):
            _server.cache_clear()
            raise RuntimeError(f"The process that runs swebench ended with status {server.wait()}.") from None


@functools.cache
def specs() -> dict[str, dict[str, Spec]]:
    """By repository and version."""
    return {repo: {version: Spec(**spec) for version, spec in each.items()} for repo, each in _ask("specs").items()}


@functools.lru_cache(4096)
def test_command(repo: str, version: str, test_patch: str) -> str:
    return f"{specs()[repo][version].test_cmd} {shlex.join(_ask('directives', repo, test_patch))}".strip()


async def statuses(repo: str, output: str) -> dict[str, str] | None:
    """Each test's status. None if the parser cannot get through the output."""
    found: dict[str, str] | None = await asyncio.to_thread(_ask, "parse", repo, _parsable(output))
    for name, status in list((found or {}).items()):
        # After a failed subTest, unittest starts the next test on the same line.
        if found and " ... " in name:
            found.setdefault(name.rpartition(" ... ")[2], status)
    return found


def _parsable(output: str) -> str:
    """SymPy ends the line of a file's last test with the file's result. And the parsers take a line that starts with
    a status to go on with a name, which logging's `ERROR:root:boom` does not.
    """
    lines = (line.removesuffix("[OK]").removesuffix("[FAIL]") for line in output.split("\n"))
    return "\n".join(line for line in lines if not _LONE_STATUS.fullmatch(line.strip()))
