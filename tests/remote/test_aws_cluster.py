"""Test a cluster on moto's AWS.

Each instance that is launched there boots as a test host, and runs its real user data.
"""

import base64
import contextlib
import json
import os
import subprocess
import threading
import time
import types
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.common import BIN, TASKS, events, eventually, http_server, results, started, vmsweep
from tests.support.machines import ssh_hosts
from tests.support.services import fake_aws
from tests.support.services.fake_aws import REGION, client
from vmsweep.cluster.aws.names import tag
from vmsweep.vm_images import guest_system
from vmsweep.vm_images.cache import bucket_cache
from vmsweep.vm_images.images import bundled

pytestmark = ssh_hosts.MARKS
HERE = "172.31.255.1"
BUCKET = f"vmsweep-123456789012-{REGION}-big"
# The nodes share their Python environments, so that only the first waits for pip.
BOOT = """
    useradd --create-home --shell /bin/bash --password '*' vmsweep
    for part in envs locks; do
        mkdir -p /mnt/shared/$part ~vmsweep/.local/share/vmsweep/$part
        mount --bind /mnt/shared/$part ~vmsweep/.local/share/vmsweep/$part
        chown vmsweep /mnt/shared/$part
    done
    chown vmsweep ~vmsweep/.local{,/share,/share/vmsweep}
    echo "$USER_DATA" > /mnt/disk/user-data
    bash /mnt/disk/user-data
"""


class Hypervisor:
    """Plays the part of EC2's machines for the instances that moto only records."""

    def __init__(self, lab, environment):
        self._lab = lab
        self._environment = environment
        self.hosts = {}
        self.roles = {}
        self.notices = {}

    def sync(self):
        """Boot a host for each new instance, and make a terminated instance and a stopped host follow each other."""
        ec2 = client("ec2")
        for each in (each for group in ec2.describe_instances()["Reservations"] for each in group["Instances"]):
            id = each["InstanceId"]
            if each["State"]["Name"] == "terminated":
                if id in self.hosts:
                    self.hosts[id].process.kill()
            elif id not in self.hosts:
                data = ec2.describe_instance_attribute(InstanceId=id, Attribute="userData")["UserData"]["Value"]
                given = self._environment | {"USER_DATA": base64.b64decode(data).decode()}
                self.roles[id] = tag(each, "ray-node-type")
                self.hosts[id] = self._lab.boot(f"node{len(self.hosts)}", each["PrivateIpAddress"], BOOT, given)
            elif self.hosts[id].process.poll() is not None:
                ec2.terminate_instances(InstanceIds=[id])

    def running(self, role):
        return [host for id, host in list(self.hosts.items()) if self.roles[id] == role and host.process.poll() is None]

    def metadata(self, request, body):
        """Answer a host as the instance metadata service would, with a spot notice if the test has set one."""
        if request.command == "PUT":
            return 200, {}, b"token"
        end = self.notices.get(request.client_address[0])
        return (200, {}, {"action": "terminate", "time": f"{end:%Y-%m-%dT%H:%M:%SZ}"}) if end else (404, {}, b"")


@pytest.fixture
async def built():
    entries = [await guest_system.system(), await bundled.layout()]
    yield [entry.path for entry in entries]
    for entry in entries:
        entry.close()


@pytest.fixture
def cloud(built, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(ssh_hosts.lab(tmp_path / "lab", HERE))
        stack.enter_context(fake_aws.aws(monkeypatch, HERE))
        env = ssh_hosts.laptop(monkeypatch, tmp_path / "home")
        for subnet in client("ec2").describe_subnets()["Subnets"]:
            client("ec2").modify_subnet_attribute(SubnetId=subnet["SubnetId"], MapPublicIpOnLaunch={"Value": False})
        given = {name: value for name, value in os.environ.items() if name.startswith("AWS_") and "CA_" not in name}
        hypervisor = Hypervisor(lab, given)
        ended = threading.Event()
        given["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = stack.enter_context(http_server(hypervisor.metadata, HERE))

        def keep_in_sync():
            while not ended.wait(1):
                hypervisor.sync()

        thread = threading.Thread(target=keep_in_sync)
        thread.start()
        stack.callback(thread.join)
        stack.callback(ended.set)

        def run(*arguments, **options):
            try:
                return vmsweep(*arguments, env=env, **options)
            except (AssertionError, subprocess.TimeoutExpired) as error:
                for log in (tmp_path / "lab").glob("*/var/log/vmsweep.log"):
                    error.add_note(f"{log}:\n{log.read_text()[-3000:]}")
                raise

        yield types.SimpleNamespace(run=run, env=env, machines=hypervisor, shared=lab.shared, built=built)


def test_from_no_worker_to_three_and_back_through_a_spot_notice_and_the_loss_of_the_head(cloud):
    run, machines = cloud.run, cloud.machines
    up = ["cluster", "up", "big", "--aws", "--region", REGION, "--ssh-from", HERE, "--max-nodes", 3, "--spot"]
    assert "Nodes ready: 1. Slots: 0." in run(*up, "--idle-minutes", 2).stdout
    client("s3").create_bucket(Bucket="mine", CreateBucketConfiguration={"LocationConstraint": REGION})
    out, folder = "s3://mine/sweeps/a", "runs/s3/mine/sweeps/a"
    command = ["run", f"{TASKS}@gated", "-T", "samples=12", "-T", "free=3", "-T", "gate=/mnt/shared/go"]
    command += ["--model", "scripted/honest", "--slots", 2, "--cluster", "big", "--out", out]

    def sweep_status():
        return json.loads(run("status", out, "--json").stdout)

    run(*command, "--detach")
    eventually(lambda: len(sweep_status()["running"]) == 6 and len(list(Path(folder).glob("store/*/*"))) == 3)
    nodes = json.loads(run("cluster", "status", "big", "--json").stdout)["nodes"]
    assert (
        sorted((node["name"].split()[0], node["state"]) for node in nodes)
        == [("head", "ready")] + [("worker", "ready")] * 3
    )

    leaving = machines.running("worker")[0]
    machines.notices[leaving.address] = datetime.fromtimestamp(time.time() + 35, UTC)
    eventually(lambda: len(now := sweep_status()["nodes"]) == 3 and leaving.name not in now)
    told = [(event["node"], event["status"]) for event in events(folder, "node") if event["status"] != "joined"]
    assert told == [(leaving.name, "dropped"), (leaving.name, "lost")]

    machines.running("head")[0].process.kill()
    eventually(lambda: not machines.running("worker"))
    lost = run("attach", out, status=1).stderr
    assert f"has shut down. `vmsweep cluster up big` starts it again. What {out} has is in" in lost
    ssh_hosts.sh("rm", "-r", "runs")
    (cloud.shared / "go").touch()
    run("cluster", "up", "big", "--max-nodes", 1)
    run(*command)
    done = [path.read_bytes().partition(b"\n")[0] for path in Path(folder).glob("store/*/*")]
    assert (results(folder)[0]["completed"], sum(b'"status":"done"' in line for line in done)) == (12, 12)

    # Run a real VM from the bucket's cache. The node cannot reach Debian's archive, so it could build nothing.
    for entry in cloud.built:
        bucket_cache._upload(bucket_cache.s3.S3Prefix(f"s3://{BUCKET}/cache/{entry.parent.name}/{entry.name}"), entry)
    run("run", f"{TASKS}@scripts", "-T", "a=echo ok", "--model", "scripted/honest", "--cluster", "big", "--out", "vm")
    assert results("vm")[0]["score"] == 1
    assert any(key.startswith("cache/layer/") for key in fake_aws.keys(BUCKET))

    eventually(lambda: not machines.running("worker"))
    assert machines.running("head")
    eventually(lambda: not machines.running("head"))

    def status_once_down():
        output = run("cluster", "status", "big", status=1).stdout
        return output if "is down" in output else None

    assert "has shut down" in eventually(status_once_down)
    assert "The results stay" in run("cluster", "down", "big").stderr
    assert sorted(fake_aws.everything()) == ["mine", BUCKET]
    assert {key.split("/")[0] for key in fake_aws.keys(BUCKET)} == {"results"}


def test_a_sweep_that_waits_for_a_refused_worker_says_why_and_so_does_the_next(cloud, monkeypatch):
    from moto.ec2.exceptions import EC2ClientError
    from moto.ec2.models import EC2Backend

    def refuse(*arguments, **options):
        raise EC2ClientError("VcpuLimitExceeded", "You have used up your vCPUs.")

    cloud.run("cluster", "up", "big", "--aws", "--region", REGION, "--ssh-from", HERE, "--instance-type", "m8i.4xlarge")
    monkeypatch.setattr(EC2Backend, "run_instances", refuse)
    reason = "m8i.4xlarge: VcpuLimitExceeded: You have used up your vCPUs."
    with contextlib.ExitStack() as stack:
        for out in ("first", "next"):
            command = ["run", f"{TASKS}@chatty", "--model", "scripted/honest", "--cluster", "big", "--out", out]
            log = stack.enter_context(Path(f"{out}.log").open("w+"))
            sweep = stack.enter_context(started(BIN / "vmsweep", *command, env=os.environ | cloud.env, stderr=log))
            eventually(lambda sweep=sweep, log=log: sweep.poll() is not None or reason in Path(log.name).read_text())
            assert sweep.poll() is None, Path(log.name).read_text()
        assert cloud.run("cluster", "status", "big").stdout.count(reason) == 1
        assert Path("first.log").read_text().count(reason) == 1
