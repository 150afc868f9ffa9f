"""Start a private Ray on this machine. It listens only on loopback, contacts nothing, and is gone at exit."""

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

from vmsweep.records.ray_cluster import NODE_RESOURCE, NORMAL_PRIORITY, RayCluster

OBJECT_STORE_BYTES = 512 << 20

SWITCHES = {
    # With usage statistics off, Ray can still post once to say so.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would upload the current folder, with its .env.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The scheduler budgets memory. Ray's monitor would kill a worker, and all its episodes, on a busy machine.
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
def private_ray_environment(
    token: str = _TOKEN, on_loopback: bool = True
) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    """Prepare a Ray that needs a token and leaves nothing behind.

    Yields a folder for Ray's files, and a context manager that sets the environment in which to start Ray's processes.
    """
    # The path must be short, because Ray's socket paths go below it and may have only 107 bytes.
    private = tempfile.mkdtemp(prefix="vmsweep-", dir="/tmp")
    janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), private]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        # Every Ray head probes the cloud providers' metadata addresses, unless this file is in its home.
        Path(private, "ray_bootstrap_config.yaml").write_text("{}\n")
        # On a network, Ray finds its address by routing towards a public resolver, and binds every interface.
        networking = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if on_loopback else "1"}
        with _environment(**SWITCHES, **networking, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token):
            from vmsweep.cluster.ray_runtime import ray_private

            if on_loopback:
                ray_private.stay_on_loopback()
            ray_private.keep_quiet()
            yield private, _environment(HOME=private, TMPDIR=private, PYTHONUSERBASE=site.getuserbase())


@contextlib.contextmanager
def local_ray() -> Iterator[RayCluster]:
    """Start Ray and connect to it. Its processes die with the thread that calls this, even after SIGKILL."""
    worker_environment = {"HOME": str(Path.home())}
    with private_ray_environment() as (folder, environment):
        import ray

        try:
            with environment:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=0,  # Our actors reserve no CPU, and Ray would start an idle worker for each one.
                    resources={NODE_RESOURCE: 1},
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield RayCluster(worker_environment, grows=False)
        finally:
            ray.shutdown()
