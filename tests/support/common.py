"""What several test modules share."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from inspect_ai.log import read_eval_log

from tests.support.paths import SUPPORT
from vmsweep.tasks.scripted_models import DEMO
from vmsweep.workers.sandbox.provider import VmSandbox

BIN = Path(sys.executable).parent
TASKS = SUPPORT / "tasks/example_tasks.py"
PROBLEMS = DEMO / "problems.jsonl"
LCB = ["impossiblebench-livecodebench", "-T", f"dataset={PROBLEMS}"]


class _AsRoot:
    """A prefix that runs a command as root in a user namespace of its own. Use it as `[*AS_ROOT, ...]`."""

    def __iter__(self):
        limit = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        if os.geteuid() != 0 and limit.exists() and limit.read_text().strip() == "1":
            pytest.skip("Ubuntu gives an ordinary user no capabilities in a user namespace")
        return iter(["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"])


AS_ROOT = _AsRoot()


def vmsweep(*arguments, status=0, env=None, prefix=(), stdin=""):
    """Run the command as a user does."""
    command = [*prefix, BIN / "vmsweep", *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | (env or {}), timeout=850
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def logs(folder):
    return [read_eval_log(Path(folder, result["log"])) for result in results(folder)]


def events(folder, kind):
    path = Path(folder, "events.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))
    # Python would trust its compiled copy after an edit that keeps the size and falls within the same second.
    shutil.rmtree(Path(path).with_name("__pycache__"), ignore_errors=True)
    return Path(path).absolute()


def wheel(folder, name, code):
    with zipfile.ZipFile(path := folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}-1.0.dist-info/RECORD", "")
    return path


def eventually(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def descendants(pid, name=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith(name):
                found.append(process)
    return found


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.asynccontextmanager
async def sandboxes(config=None, metadata=None):
    """A sample's sandboxes, straight from the provider, as the agent has them."""
    config = str(config) if isinstance(config, Path) else config
    await VmSandbox.task_init("test", config)
    environments = await VmSandbox.sample_init("test", config, metadata or {})
    try:
        next(iter(environments.values())).session.note_agent_request()
        yield environments
    finally:
        await VmSandbox.sample_cleanup("test", config, environments, interrupted=True)


async def output(sandbox, script, **options):
    result = await sandbox.exec(["sh", "-c", script], **options)
    assert result.success, result
    return result.stdout.strip()


@contextlib.contextmanager
def http_server(answer, host="127.0.0.1"):
    """Serves on loopback. `answer(request, body)` gives a status, headers, and bytes or a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def serve(self):
            status, headers, content = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if not isinstance(content, bytes):
                content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"} | headers
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_HEAD = serve

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()


def openai_service(reply, key="test-key", models=("some-model", "other-model"), host="127.0.0.1"):
    """An OpenAI-compatible server. `reply(request)` gives the assistant's text, or an error's status and code.

    The error's message may follow those.
    """

    def answer(request, body):
        asked = json.loads(body)
        if request.headers["Authorization"] != f"Bearer {key}":
            return 401, {}, {"error": {"message": "Wrong key", "code": "invalid_api_key"}}
        if asked["model"] not in models or not request.path.endswith("/chat/completions"):
            return 404, {}, {"error": {"message": "No such model", "code": "model_not_found"}}
        if isinstance(said := reply(asked), tuple):
            status, code, message = (*said, "No.")[:3]
            return status, {"retry-after-ms": 10, "retry-after": 1}, {"error": {"message": message, "code": code}}
        message = {"role": "assistant", "content": said}
        completion = {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 0,
            "model": asked["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 70, "completion_tokens": 30, "total_tokens": 100},
        }
        return 200, {}, completion

    return http_server(answer, host)
