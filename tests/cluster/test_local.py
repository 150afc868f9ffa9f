import ipaddress
import re
from pathlib import Path

import pytest

from tests.support import AS_ROOT, TASKS, results, vmsweep

pytestmark = pytest.mark.ray

# A network namespace with a route to the world, through a link that leads nowhere.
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
