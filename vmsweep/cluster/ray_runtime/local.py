"""Start a private Ray on this machine. It listens only on loopback, contacts nothing, and is gone at exit."""

import atexit
import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from vmsweep.common.errors import Unavailable
from vmsweep.records.ray_cluster import FIRST_WORKER, HOME_VARIABLE, NAMESPACE, NORMAL_PRIORITY, RayCluster

WORKER_CLASS = "vmsweep.workers.process:WorkerProcess"

SWITCHES = {
    # With usage statistics off, Ray can still post once to say so.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would upload the current folder, with its .env.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The workers watch the node's memory themselves. Ray's monitor would kill a worker, with all its episodes.
    "RAY_memory_monitor_refresh_ms": "0",
    **NORMAL_PRIORITY,
}
# Other users of this machine can reach loopback too. Ray reads the token once per process.
_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def _environment(**changes: str) -> Iterator[None]:
    """Set environment variables for the length of a `with` block."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    """Yield a folder for Ray's files. When the block or this process ends, the folder goes, with Ray's processes."""
    # The path must be short, because Ray's socket paths go below it and may have only 107 bytes.
    private = tempfile.mkdtemp(prefix="vmsweep-", dir="/tmp")
    janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), private]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        # Every Ray head probes the cloud providers' metadata addresses, unless this file is in its home.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield private


def _switches(token: str, on_loopback: bool) -> dict[str, str]:
    """Return the variables that Ray's processes and its drivers must have."""
    # On a network, Ray finds its address by routing towards a public resolver, and binds every interface.
    networking = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if on_loopback else "1"}
    return SWITCHES | networking | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def _home_in(folder: str) -> dict[str, str]:
    return {"HOME": folder, "TMPDIR": folder, "PYTHONUSERBASE": site.getuserbase()}


@contextlib.contextmanager
def _as_driver(token: str, on_loopback: bool) -> Iterator[None]:
    """Let this process connect to a private Ray while the block runs."""
    with _environment(**_switches(token, on_loopback)):
        from vmsweep.cluster.ray_runtime import ray_private

        if on_loopback:
            ray_private.stay_on_loopback()
        ray_private.keep_quiet()
        yield


@contextlib.contextmanager
def private_ray_environment(
    token: str = _TOKEN, on_loopback: bool = True
) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    """Prepare a Ray that needs a token and leaves nothing behind.

    Yields a folder for Ray's files, and a context manager that sets the environment in which to start Ray's processes.
    """
    with _private_folder() as folder, _as_driver(token, on_loopback):
        yield folder, _environment(**_home_in(folder))


class _Head:
    """This owns the process of `local_head.py`, which starts Ray while this process does other things."""

    def __init__(self) -> None:
        self.inherited = dict(os.environ)
        with contextlib.ExitStack() as owned:
            self.folder = owned.enter_context(_private_folder())
            private = _switches(_TOKEN, on_loopback=True) | _home_in(self.folder) | {HOME_VARIABLE: str(Path.home())}
            self._log = Path(self.folder, "head.log")
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.local_head", self.folder, WORKER_CLASS],
                    env=self.inherited | private,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,
                )
            owned.enter_context(self._process)
            self.close = owned.pop_all().close

    def await_address(self) -> str:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith("address "):
                return line.split()[1]
        raise Unavailable(f"Ray did not start on this machine:\n{self._log.read_text(errors='replace')[-2000:]}")


_started_early: list[_Head] = []


def start_early() -> None:
    """Start Ray and a worker in the background, for the next call of `local_ray`. If none comes, they end at exit."""
    _started_early.append(_Head())
    atexit.register(give_up_early_start)


def give_up_early_start() -> None:
    while _started_early:
        _started_early.pop().close()


@contextlib.contextmanager
def local_ray() -> Iterator[RayCluster]:
    """Start Ray, unless `start_early` has, and connect to it. Its processes die with this one, even after SIGKILL."""
    head = _started_early.pop() if _started_early else _Head()
    # The command's flags, or a task, may have set variables since the head was started.
    changed = {name: value for name, value in os.environ.items() if head.inherited.get(name) != value}
    with contextlib.closing(head), _as_driver(_TOKEN, on_loopback=True):
        import ray

        try:
            address = head.await_address()
            with _environment(**_home_in(head.folder)):
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            first = [ray.get_actor(FIRST_WORKER, NAMESPACE)]
            yield RayCluster(
                changed,
                grows=False,
                # Ray gives the other workers the folder of the user's script by itself.
                import_folders=(os.path.abspath(sys.path[0]),),
                take_first_worker=lambda: first.pop() if first else None,
            )
        finally:
            ray.shutdown()
