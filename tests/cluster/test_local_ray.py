"""Test that a local Ray stays on loopback, and that its workers end when they should."""

import ipaddress
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.common import AS_ROOT, TASKS, results, vmsweep, write

pytestmark = pytest.mark.ray

# This script gives a network namespace a route to the world, through a link that leads nowhere.
ISOLATED = """
ip link set lo up
ip link add out type veth peer name nowhere
ip address add 192.0.2.1/24 dev out
ip link set out up
ip link set nowhere up
ip route add default dev out
exec "$@"
"""


def test_local_ray_binds_and_contacts_only_loopback():
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-o", "calls", "-e", "trace=bind,connect,sendto,sendmsg", "-s0"]
    prefix = [*AS_ROOT, "--unshare-net", "sh", "-ec", ISOLATED, "sh", *trace]
    vmsweep("run", f"{TASKS}@arithmetic", "--model", "scripted/honest", "--out", "out", prefix=prefix)
    assert results("out")[0]["completed"] == 15

    calls = re.findall(r'(bind|connect|send\w+)\(.*?htons\((\d+)\).*?"([0-9a-f.:]+)"', Path("calls").read_text())
    assert {call for call, _, _ in calls} >= {"bind", "connect"}
    outside = {
        (call, port, address)
        for call, port, address in calls
        if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    }
    assert outside == set()


def test_a_worker_has_our_priority_and_exits_when_ray_ends_it_though_a_thread_of_its_task_never_does():
    script = """
        import os, psutil, threading, time
        from vmsweep.cluster.ray_runtime.local import local_ray

        with local_ray():
            import ray
            from vmsweep.workers.process import WorkerProcess

            def linger(worker):
                threading.Thread(target=time.sleep, args=[1000], daemon=False).start()
                return os.getpid()

            actor = ray.remote(num_cpus=0)(WorkerProcess).remote()
            process = psutil.Process(ray.get(actor.__ray_call__.remote(linger)))
            print(process.nice() - os.nice(0))
            del actor
            process.wait(60)
            print(process.is_running())
    """
    assert subprocess.check_output([sys.executable, write("gently.py", script)], text=True) == "0\nFalse\n"
