"""Test the requests that `vmsweep cluster` sends to AWS. Nodes boot only in tests/remote/test_aws_cluster.py."""

import json
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import botocore.session
import pytest
from botocore.exceptions import ClientError, ReadTimeoutError
from click.testing import CliRunner

from tests.support.common import http_server
from tests.support.services import fake_aws
from tests.support.services.fake_aws import REGION, client, everything
from vmsweep.cli.main import vmsweep
from vmsweep.cluster import kinds, registry
from vmsweep.cluster.aws import bring_up, iam_policy
from vmsweep.cluster.aws.names import ResourceNames
from vmsweep.cluster.aws.on_node import main, spot_notices
from vmsweep.cluster.rpc_server import node_paths, runs
from vmsweep.common.errors import InputError

UP = ["up", "big", "--aws", "--region", REGION, "--ssh-from", "198.51.100.7", "--max-nodes", "50", "--spot"]
BUCKET = f"vmsweep-123456789012-{REGION}-big"


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, fake_aws.aws(patch) as requests:
        yield requests


@pytest.fixture
def requests(server, monkeypatch, tmp_path):
    """Yield the requests that the test sends to a fake AWS, and check afterwards that `down` leaves nothing there."""
    monkeypatch.setattr(bring_up, "_await_head", lambda cluster: None)
    monkeypatch.setattr(bring_up.launch_config, "boot_archive", lambda cluster: b"")
    monkeypatch.setenv("_VMSWEEP_HOME", str(tmp_path))
    server.clear()
    yield server
    cluster("down", "big", "--region", REGION)
    assert everything() == []


def cluster(*words):
    done = CliRunner().invoke(vmsweep, ["cluster", *words], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def requests_for(requests, operation):
    return [params for name, params in requests if name == operation]


def writing_operations(requests):
    return [name for name, _ in requests if not name.startswith(("Describe", "Get", "List"))]


def test_a_dry_run_tells_what_would_be_made_and_only_reads(requests):
    output = cluster(*UP, "--dry-run")
    assert BUCKET in output
    assert "From 0 to 50 workers, spot: m8i.4xlarge (16 cores, 64 GiB)" in output
    assert (writing_operations(requests), registry.names()) == ([], [])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--instance-type", "m8i.4xlarge,m5.4xlarge"], "m5.4xlarge cannot run VMs"),
        (["--instance-type", "m7g.metal"], "m7g.metal is not an x86-64 machine"),
        (["--head-type", "m8i.huge"], "m8i.huge is not offered .* --head-type"),
        (["--ssh-from", "0.0.0.0/0"], "would open SSH to much of the internet"),
        (["--ssh-from", "::/0"], "would open SSH to much of the internet"),
        (["--ssh-from", "me"], "is not an address or a network"),
        (["--region", "oregon"], "such as us-west-2"),
        (["--ssh", "box"], "Give either --ssh"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(requests, monkeypatch, flags, cause):
    monkeypatch.setattr(fake_aws, "conforms", lambda shape, value: None)
    with pytest.raises(InputError, match=cause):
        cluster(*UP, *flags)
    assert (writing_operations(requests), registry.names()) == ([], [])


def test_an_ipv6_address_alone_or_a_timeout_gets_a_clear_error(requests, monkeypatch):
    with pytest.raises(InputError, match="is reached over IPv4"):
        cluster("up", "big", "--aws", "--region", REGION, "--ssh-from", "2001:db8::1")

    def time_out(shape, value):
        if shape.name == "CreateBucketRequest":
            raise ReadTimeoutError(endpoint_url="there")

    monkeypatch.setattr(fake_aws, "conforms", time_out)
    with pytest.raises(InputError, match="Cannot bring up big: Read timeout"):
        cluster(*UP)


def test_a_sweep_hears_once_why_a_worker_could_not_set_itself_up(requests):
    cluster(*UP)
    names = ResourceNames.of(kinds.load("big").config)
    log_version = None
    runs.begin("one", None)
    node_paths.hold(runs.folder("one"))
    for log in (b"Ray runtime started.", b"pip failed", b"pip failed"):
        names.s3_prefix("logs").put("worker", log)
        log_version = main._tell_failed_setup(names, log_version)
    assert runs.poll("one", 0)["notes"] == ["A worker could not set itself up, and is replaced:\npip failed"]


def provider():
    """Return the node provider that Ray's autoscaler would make on the head, and the autoscaler's configuration."""
    from vmsweep.cluster.aws.on_node.node_provider import Provider

    scaling = json.loads(ResourceNames.of(kinds.load("big").config).s3_prefix("setup").get("cluster.json")[0])[
        "autoscaling"
    ]
    return Provider(scaling["provider"], scaling["cluster_name"]), scaling


def test_the_head_is_on_demand_and_workers_are_spot_with_kvm_and_all_are_locked_down(requests):
    from ray.autoscaler._private.util import validate_config

    cluster(*UP, "--instance-type", "m8i.4xlarge,c5.metal")
    launcher, scaling = provider()
    validate_config(scaling)
    assert len(launcher.create_node(scaling["available_node_types"]["worker"]["node_config"], {}, 2)) == 2
    head, *workers = requests_for(requests, "RunInstances")
    assert ("InstanceMarketOptions" in head, head["InstanceInitiatedShutdownBehavior"]) == (False, "terminate")
    assert {
        each["InstanceType"]: (each.get("CpuOptions"), each["InstanceMarketOptions"]["MarketType"]) for each in workers
    } == {
        "m8i.4xlarge": ({"NestedVirtualization": "enabled"}, "spot"),
        "c5.metal": (None, "spot"),
    }
    for each in [head, *workers]:
        assert each["MetadataOptions"]["HttpTokens"] == "required"
        assert each["BlockDeviceMappings"][0]["Ebs"]["Encrypted"] is True
        assert all({"Key": "vmsweep-cluster", "Value": "big"} in tags["Tags"] for tags in each["TagSpecifications"])
        assert len(each["UserData"]) < 16_000 and kinds.load("big").config.token not in each["UserData"]

    cluster("up", "big", "--ssh-from", "203.0.113.0/24")
    assert len(requests_for(requests, "RunInstances")) == 3
    (group,) = client("ec2").describe_security_groups(GroupNames=["vmsweep-big"])["SecurityGroups"]
    open_to = {(rule["FromPort"], each["CidrIp"]) for rule in group["IpPermissions"] for each in rule["IpRanges"]}
    assert open_to == {(22, "203.0.113.0/24")}


def test_roles_allow_only_real_actions_on_the_clusters_own_things(requests):
    cluster(*UP)
    iam_policy.allow_results(kinds.load("big").config, "s3://mine/a/b")
    allowed = {}
    for policy in requests_for(requests, "PutRolePolicy"):
        for statement in json.loads(policy["PolicyDocument"])["Statement"]:
            for action in statement["Action"]:
                allowed.setdefault((policy["RoleName"].rpartition("-")[2], action), []).extend(statement["Resource"])
    for service, name in (action.split(":") for _, action in allowed):
        operations = botocore.session.get_session().get_service_model(service).operation_names
        assert name in [*operations, "ListBucket", "PassRole"]
    assert [key for key, resources in allowed.items() if "*" in resources] == [("head", "ec2:DescribeInstances")]
    assert {action.partition(":")[0] for role, action in allowed if role == "worker"} == {"s3"}
    assert allowed["worker", "s3:PutObject"] == [f"arn:aws:s3:::{BUCKET}/{each}" for each in ("cache/*", "logs/worker")]
    assert "arn:aws:s3:::mine/a/b/*" in allowed["head", "s3:PutObject"]


@pytest.mark.slow
def test_the_docs_list_a_permission_for_each_request(requests):
    cluster(*UP, "--instance-type", "m8i.4xlarge")
    iam_policy.allow_results(kinds.load("big").config, "s3://mine/a/b")
    cluster("up", "big", "--ssh-from", "203.0.113.0/24")
    cluster("down", "big")
    renamed = {
        "DeleteObjects": "DeleteObject",
        "ListObjectsV2": "ListBucket",
        "PutBucketEncryption": "PutEncryptionConfiguration",
        "PutBucketLifecycleConfiguration": "PutLifecycleConfiguration",
        "PutPublicAccessBlock": "PutBucketPublicAccessBlock",
    }
    listed = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/guides/aws.md").read_text())
    assert {renamed.get(name, name) for name, _ in requests} - set(listed) == {
        "GetCallerIdentity"
    }  # It needs no permission.


def test_another_type_is_tried_when_one_has_run_out_and_a_sweep_hears_when_all_have(requests):
    from ray.autoscaler.node_launch_exception import NodeLaunchException

    cluster(*UP)
    launcher, scaling = provider()
    available = ["r8i.4xlarge"]

    def ration(params, **_):
        if params["InstanceType"] not in available:
            raise ClientError(
                {"Error": {"Code": "InsufficientInstanceCapacity", "Message": "None left."}}, "RunInstances"
            )

    launcher.ec2_fail_fast.meta.client.meta.events.register("provide-client-params.ec2.RunInstances", ration)
    config, tags = scaling["available_node_types"]["worker"]["node_config"], {"ray-node-type": "worker"}
    (node,) = launcher.create_node(config, tags | {"ray-node-status": "uninitialized"}, 1).values()
    assert node.instance_type == available.pop()
    runs.begin("one", None)
    node_paths.hold(runs.folder("one"))
    with pytest.raises(NodeLaunchException):
        launcher.create_node(config, tags, 1)
    launcher.ec2_fail_fast.meta.client.meta.events.unregister("provide-client-params.ec2.RunInstances", ration)
    (note,) = runs.poll("one", 0)["notes"]
    assert note.startswith("AWS refused a worker.") and ": InsufficientInstanceCapacity: None left.\n" in note

    launcher.non_terminated_nodes({})
    assert launcher.node_tags(node.id)["ray-node-status"] == "uninitialized"
    launcher.cached_nodes[node.id].meta.data["LaunchTime"] -= timedelta(hours=1)
    assert launcher.node_tags(node.id)["ray-node-status"] == "up-to-date"


@pytest.mark.parametrize("failing", ["PutBucketTagging", "AuthorizeSecurityGroupIngress", "AddRoleToInstanceProfile"])
def test_down_removes_what_a_failed_up_had_made(requests, monkeypatch, failing):
    def fail(shape, value):
        if shape.name.startswith(failing):
            raise ClientError({"Error": {"Code": "AccessDenied", "Message": "No."}}, failing)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"(?s){failing}.*vmsweep cluster down big"):
        patch.setattr(fake_aws, "conforms", fail)
        cluster(*UP)
    assert BUCKET in everything()
    cluster("down", "big")
    assert (everything(), registry.names()) == ([], [])


def test_down_leaves_results_and_what_is_not_ours(requests):
    other = client("ec2").run_instances(ImageId="ami-0d13", MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
    cluster(*UP)
    for key in ("results/a/manifest.json", "cache/layer/x"):
        client("s3").put_object(Bucket=BUCKET, Key=key)
    assert f"The results stay in s3://{BUCKET}/results/" in cluster("down", "big")
    assert (everything(), fake_aws.keys(BUCKET)) == ([other, BUCKET], ["results/a/manifest.json"])
    client("ec2").terminate_instances(InstanceIds=[other])
    client("s3").delete_object(Bucket=BUCKET, Key="results/a/manifest.json")


def test_a_cluster_of_that_name_from_another_machine_or_account_is_left_alone(requests):
    cluster(*UP)
    record = kinds.load("big").config
    record.model_copy(update={"account": "1"}).save()
    with pytest.raises(InputError, match="is in the AWS account 1, and your credentials are for 123456789012"):
        cluster("down", "big")
    record.forget()
    requests.clear()
    with pytest.raises(InputError, match="not made from this machine"):
        cluster(*UP)
    assert writing_operations(requests) == []


def test_a_spot_notice_is_passed_on_at_once_and_ray_is_stopped_just_before_the_end(monkeypatch):
    answers = [(404, {}, b""), (200, {}, b"<html>")]
    seen = []
    stopping = threading.Event()

    def metadata(request, body):
        if request.command == "PUT":
            return 200, {}, b"token"
        assert request.headers["X-aws-ec2-metadata-token"] == "token"
        seen.append((Path("notice").exists(), stopping.is_set()))
        end = datetime.fromtimestamp(time.time() + spot_notices.SPARE_SECONDS, UTC)
        return answers.pop() if answers else (200, {}, {"action": "terminate", "time": f"{end:%Y-%m-%dT%H:%M:%SZ}"})

    monkeypatch.setattr(spot_notices, "POLL_SECONDS", 0.01)
    with http_server(metadata) as url:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        spot_notices.watch(Path("notice"), stopping)
    assert (seen, Path("notice").exists(), stopping.is_set()) == ([(False, False)] * 3, True, True)
