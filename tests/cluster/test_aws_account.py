"""Test how a cluster deals with an AWS account's quotas, prices, refused launches and `aws login` sessions."""

import base64
import json
import os
import shlex
import time
import types
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from botocore import handlers, utils
from botocore.exceptions import ClientError, EndpointConnectionError
from botocore.stub import ANY, Stubber
from botocore.validate import validate_parameters
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.common import http_server, write
from tests.support.services import fake_aws
from tests.support.services.fake_aws import REGION, client, everything
from tests.support.services.fake_aws_account import ON_DEMAND, SPOT, Account, model
from vmsweep.cli.main import vmsweep
from vmsweep.cluster import head_access, kinds, registry, worker_refusals
from vmsweep.cluster.aws import bring_up, names
from vmsweep.cluster.aws.on_node import launch_refusals, main
from vmsweep.cluster.aws.preflight import prices, quotas
from vmsweep.cluster.aws.preflight.account_check import survey
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.cluster.rpc_server import node_paths, runs
from vmsweep.common.aws.s3 import S3Prefix
from vmsweep.common.errors import InputError
from vmsweep.driver.folder.run_pointer import RunPointer
from vmsweep.launch import local_folder
from vmsweep.remote import buckets, cluster_ops

UP = ["up", "big", "--aws", "--region", REGION, "--ssh-from", "198.51.100.7"]
ONE_TYPE = ["--instance-type", "m8i.4xlarge"]


@pytest.fixture(scope="module")
def server():
    account = Account()
    with pytest.MonkeyPatch.context() as patch, fake_aws.aws(patch, account=account):
        yield account


@pytest.fixture
def account(server, monkeypatch, tmp_path):
    monkeypatch.setattr(bring_up, "_await_head", lambda cluster: None)
    monkeypatch.setattr(bring_up.launch_config, "boot_archive", lambda cluster: b"")
    monkeypatch.setenv("_VMSWEEP_HOME", str(tmp_path))
    vars(server).update(vars(Account()))
    yield server
    if registry.names():
        assert cluster("down", "big").exit_code == 0


def cluster(*words):
    return CliRunner().invoke(vmsweep, ["cluster", *words])


def output_of(*words):
    done = cluster(*words)
    assert done.exit_code == 0, (done.output, done.exception)
    return done.output


def requested(output):
    """Return the value that each printed command asks for, after checking the command against the service's model."""
    found, operation = {}, model("service-quotas", "RequestServiceQuotaIncrease")
    for words in (shlex.split(line) for line in output.splitlines() if line.strip().startswith("aws ")):
        assert words[:5] == ["aws", "service-quotas", "request-service-quota-increase", "--region", REGION]
        asked = {flag.title().replace("-", ""): value for flag, value in zip(words[5::2], words[6::2], strict=True)}
        asked["DesiredValue"] = int(asked["DesiredValue"])
        validate_parameters(asked, operation.input_shape)
        fake_aws.conforms(operation.input_shape, asked)
        found[asked["QuotaCode"]] = asked["DesiredValue"]
    return found


@pytest.fixture
def launch(account):
    """Yield a function that starts an instance which is no part of the cluster."""
    ids = []

    def start(kind, **options):
        made = client("ec2").run_instances(ImageId="ami-0d13", MinCount=1, MaxCount=1, InstanceType=kind, **options)
        ids.append(made["Instances"][0]["InstanceId"])
        return ids[-1]

    yield start
    client("ec2").terminate_instances(InstanceIds=ids)


@pytest.mark.parametrize("dry", [[], ["--dry-run"]])
def test_a_new_account_gets_no_head_that_could_start_no_worker(account, dry):
    account.quotas = {ON_DEMAND: 5, SPOT: 5}
    done = cluster(*UP, "--max-nodes", "50", "--spot", *dry)
    assert isinstance(done.exception, InputError)
    assert "leaves no room for a worker. Nothing was created." in str(done.exception)
    assert requested(done.output) == {SPOT: 50 * 32}
    assert (everything(), registry.names()) == ([], [])


def test_instances_that_are_running_count_against_their_own_quota(account, launch):
    launch("m5.2xlarge")
    launch("c5.4xlarge", InstanceMarketOptions={"MarketType": "spot"})
    launch("g4dn.xlarge")
    client("ec2").stop_instances(InstanceIds=[launch("m5.24xlarge")])

    account.quotas = {ON_DEMAND: 8 + 4, SPOT: 16 + 10 * 32}
    assert requested(output_of(*UP, "--spot", "--dry-run")) == {}
    account.quotas[SPOT] = 16 + 100
    output = output_of(*UP, "--spot", "--dry-run")
    assert "needs up to 320. The quota is 116, of which other instances use 16." in output
    assert ("room for 3 to 6 of the 10 workers" in output, requested(output)) == (True, {SPOT: 336})
    account.quotas[ON_DEMAND] = 11
    done = cluster(*UP, "--spot")
    assert ("no room for the head" in str(done.exception), requested(done.output)) == (True, {ON_DEMAND: 12, SPOT: 336})


@pytest.mark.slow
def test_the_head_shares_a_quota_with_on_demand_workers_and_a_cluster_that_is_up_can_always_be_changed(account):
    account.quotas = {ON_DEMAND: 19}
    assert "no room for a worker" in str(cluster(*UP, *ONE_TYPE).exception)
    account.quotas = {ON_DEMAND: 20}
    output = output_of(*UP, *ONE_TYPE)
    assert ("room for 1 of the 10 workers" in output, requested(output)) == (True, {ON_DEMAND: 164})
    account.quotas = {ON_DEMAND: 5}
    assert "The quota is 5, of which other instances use 0." in output_of("up", "big", "--ssh-from", "203.0.113.9")


def test_one_family_with_room_is_enough(account):
    account.quotas = {ON_DEMAND: 100, "L-7295265B": 0}
    output = output_of(*UP, "--instance-type", "x2idn.metal,m8i.4xlarge", "--max-nodes", "2", "--dry-run")
    assert requested(output) == {"L-7295265B": 256}
    assert "AWS's price list has no single price for x2idn.metal in us-west-2." in output


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("m8i.4xlarge", "standard"),
        ("i3.metal", "standard"),
        ("im4gn.large", "standard"),
        ("d3.xlarge", "standard"),
        ("h1.2xlarge", "standard"),
        ("inf2.xlarge", "Inf"),
        ("dl1.24xlarge", "DL"),
        ("hpc7a.12xlarge", "HPC"),
        ("trn1.2xlarge", "Trn"),
        ("u-6tb1.metal", "high-memory"),
        ("g4dn.metal", "G and VT"),
        ("mac1.metal", None),
    ],
)
def test_a_type_has_its_familys_quota(kind, name):
    quota = quotas.quota_of(kind, spot=False)
    assert (quota and quota.name) == (name and f"on-demand {name} instances")


@pytest.mark.slow
def test_a_user_who_may_read_neither_quotas_nor_prices_is_told_and_gets_the_cluster(account):
    account.quotas = {ON_DEMAND: 5}
    account.denied = {"servicequotas:GetServiceQuota", "pricing:GetProducts"}
    output = output_of(*UP, *ONE_TYPE)
    for action in account.denied:
        assert f"is not authorized to perform: {action}" in output
    assert ("$" in output, requested(output), registry.names()) == (False, {ON_DEMAND: 164}, ["big"])


def test_a_quota_that_aws_does_not_list_or_a_forbidden_price_stops_nothing(account):
    account.quotas = {ON_DEMAND: 5}
    account.denied = {"pricing:GetProducts"}
    output = output_of(*UP, *ONE_TYPE, "--spot", "--dry-run")
    assert ("That was not checked." in output, "The estimate needs pricing:GetProducts" in output) == (True, True)


def test_the_cost_covers_instances_disks_and_addresses(account):
    # Each node has a disk for 300 * 0.073 / 730 = $0.03 an hour, and an address for $0.01.
    output = output_of(*UP, "--dry-run")
    assert "At idle, with only the head: $0.24 an hour\n" in output
    assert "At full size: $9.14 to $15.64 an hour, depending on the workers' types\n" in output

    (vpc,) = client("ec2").describe_vpcs()["Vpcs"]
    subnet = client("ec2").create_subnet(VpcId=vpc["VpcId"], CidrBlock="172.31.200.0/24", AvailabilityZone=f"{REGION}a")
    private = ["--subnet", subnet["Subnet"]["SubnetId"]]
    output = output_of(
        *UP, *private, "--instance-type", "c5.metal", "--disk-gib", "1000", "--max-nodes", "500", "--dry-run"
    )
    assert "only the head: $0.30 an hour\n  At full size: $2,050.30 an hour\n" in output


def test_spot_workers_cost_the_latest_price_in_the_clusters_zones(account):
    (zone,) = client("ec2").describe_subnets(Filters=[{"Name": "availability-zone", "Values": [f"{REGION}b"]}])[
        "Subnets"
    ]
    settings = AwsSettings(
        region=REGION, ssh_from=[], spot=True, instance_types=["m8i.4xlarge"], subnets=[zone["SubnetId"]]
    )
    resource_names = names.ResourceNames("big", "1", REGION, "123456789012")
    found = survey(resource_names, settings)
    history = [
        {"AvailabilityZone": REGION + letter, "SpotPrice": price, "Timestamp": datetime(2026, 1, day, tzinfo=UTC)}
        for letter, price, day in [("a", "9.0", 3), ("b", "0.360000", 2), ("b", "7.0", 1)]
    ]
    asked = {"InstanceTypes": ["m8i.4xlarge"], "ProductDescriptions": ["Linux/UNIX"], "StartTime": ANY}
    with Stubber(client("ec2")) as stubber:
        stubber.add_response("describe_spot_price_history", {"SpotPriceHistory": history}, asked)
        stubber.add_client_error("describe_spot_price_history", "UnauthorizedOperation", http_status_code=403)
        assert prices.describe(resource_names, settings, found)[2:] == [
            "  At full size: $4.24 an hour, at current spot prices"
        ]
        _, idle, problem, _ = prices.describe(resource_names, settings, found)
    assert ("$0.24" in idle, "UnauthorizedOperation" in problem) == (True, True)


@pytest.fixture
def refusing(monkeypatch):
    """Return a mapping from instance types to errors. RunInstances raises the error that a test puts there."""
    errors, conforms = {}, fake_aws.conforms

    def refuse(shape, value):
        if shape.name == "RunInstancesRequest" and (error := errors.get(value["InstanceType"])):
            if isinstance(error, str):
                error = ClientError({"Error": {"Code": error, "Message": f"No, at {time.time_ns()}."}}, "RunInstances")
            raise error
        conforms(shape, value)

    monkeypatch.setattr(fake_aws, "conforms", refuse)
    return errors


def begin(run):
    """Create a run that counts as running."""
    runs.begin(run, None)
    node_paths.hold(runs.folder(run))


def notes(run):
    return runs.poll(run, 0)["notes"]


def test_every_sweep_hears_each_reason_once_whenever_it_began(account, refusing):
    from ray.autoscaler.node_launch_exception import NodeLaunchException

    from vmsweep.cluster.aws.on_node.node_provider import Provider

    output_of(*UP, "--instance-type", "m8i.4xlarge,c8i.8xlarge")
    scaling = json.loads(names.ResourceNames.of(kinds.load("big").config).s3_prefix("setup").get("cluster.json")[0])[
        "autoscaling"
    ]
    launcher = Provider(scaling["provider"], scaling["cluster_name"])

    def ask():
        launcher.create_node(scaling["available_node_types"]["worker"]["node_config"], {"ray-node-type": "worker"}, 1)

    refusing |= {"m8i.4xlarge": "VcpuLimitExceeded", "c8i.8xlarge": "InsufficientInstanceCapacity"}
    for run in ("first", "later"):
        begin(run)
        with pytest.raises(NodeLaunchException):
            ask()
    for run in ("first", "later"):
        (note,) = notes(run)
        assert "\n  m8i.4xlarge: VcpuLimitExceeded: No, at" in note
        assert "\n  c8i.8xlarge: InsufficientInstanceCapacity: No, at" in note
        assert "higher quota, run: vmsweep cluster up big --dry-run" in note

    del refusing["c8i.8xlarge"]
    ask()
    assert (notes("first")[1:], worker_refusals.standing(notes("first"))) == ([launch_refusals.LAUNCHED], None)
    refusing["c8i.8xlarge"] = "VcpuLimitExceeded"
    with pytest.raises(NodeLaunchException):
        ask()
    assert "m8i.4xlarge, c8i.8xlarge: VcpuLimitExceeded" in worker_refusals.standing(notes("later"))
    refusing["m8i.4xlarge"] = EndpointConnectionError(endpoint_url="there")
    with pytest.raises(EndpointConnectionError):
        ask()
    assert "Could not connect" in notes("later")[-1]


@pytest.mark.slow
def test_a_refused_head_is_explained(account, refusing):
    refusing["m7i.xlarge"] = "InsufficientInstanceCapacity"
    error = str(cluster(*UP, *ONE_TYPE).exception)
    assert "AWS refused the head.\n  m7i.xlarge: InsufficientInstanceCapacity: No, at" in error
    assert "vmsweep cluster up big --head-type TYPE" in error


def test_a_sweep_hears_of_a_worker_that_aws_accepts_and_then_ends(account, launch):
    from moto.ec2.models import ec2_backends
    from moto.ec2.models.instances import StateReason

    resource_names = names.ResourceNames("other", "1", REGION, "123456789012")
    announcer = launch_refusals.RefusalAnnouncer("other")
    seen = set()
    ours = {"TagSpecifications": [{"ResourceType": "instance", "Tags": resource_names.tags}]}
    ids = [launch("m8i.4xlarge", **ours) for _ in range(2)]
    client("ec2").terminate_instances(InstanceIds=ids)
    reason = StateReason("Client.VolumeLimitExceeded: Volume limit exceeded", "Client.VolumeLimitExceeded")
    ec2_backends[resource_names.account][REGION].get_instance(ids[0]).state_reason = reason
    for run in ("first", "later"):
        begin(run)
        main._tell_failed_launches(resource_names, announcer, seen)
    (note,) = notes("first")
    assert note.endswith("\n  m8i.4xlarge: Client.VolumeLimitExceeded: Volume limit exceeded")
    launch("m8i.4xlarge", **ours)
    main._tell_failed_launches(resource_names, announcer, seen)
    assert (notes("first"), notes("later")) == ([note, launch_refusals.LAUNCHED], [])


def test_a_look_at_a_detached_sweep_or_at_its_cluster_shows_the_refusal(tmp_path, monkeypatch):
    monkeypatch.setenv("_VMSWEEP_HOME", str(tmp_path))
    begin("one")
    launch_refusals.RefusalAnnouncer("big").refused(
        [launch_refusals.LaunchRefusal("m8i.4xlarge", "VcpuLimitExceeded", "No.")]
    )
    Path("here").mkdir()
    RunPointer(cluster="auto", identity="auto", run="one", request="", pending=True).save(Path("here"))
    heard = []
    with local_folder.watching(Path("here"), heard.append) as (folder, has_driver):
        assert (has_driver(folder), has_driver(folder), heard) == (True, True, notes("one"))
    with head_access.connect("auto") as head:
        assert [cluster_ops._refusal(head.rpc, {"run": "one", "running": True})] == notes("one")


@pytest.fixture
def login(account, monkeypatch):
    """Leave what `aws login --region eu-north-1` leaves, with keys that have expired, and serve their renewal."""
    state = types.SimpleNamespace(renewals=0, expired=False, keys=set())
    session, operation = "arn:aws:iam::123456789012:user/me", model("signin", "CreateOAuth2Token")
    claims = base64.urlsafe_b64encode(b'{"iss": "https://eu-north-1.signin.aws.amazon.com/signin"}').decode()
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    keys = {"accessKeyId": "old", "secretAccessKey": "secret", "sessionToken": "token"}
    ended = f"{datetime.now(UTC) - timedelta(minutes=1):%Y-%m-%dT%H:%M:%SZ}"
    token = {
        "accessToken": keys | {"accountId": "123456789012", "expiresAt": ended},
        "clientId": "arn:aws:signin:::devtools/same-device",
        "refreshToken": "refresh-0",
        "idToken": f"e30.{claims.rstrip('=')}.signature",
        "dpopKey": ec.generate_private_key(ec.SECP256R1()).private_bytes(*form).decode(),
    }
    write(f"cache/{utils.generate_login_cache_key(session)}.json", json.dumps(token))
    write(
        "config",
        f"[default]\nlogin_session = {session}\nregion = us-east-2\n"
        "[profile role]\nsource_profile = default\nrole_arn = arn:aws:iam::123456789012:role/admin\n",
    )

    def sign_in(request, body):
        def refuse(status, kind, error):
            return status, {"x-amzn-ErrorType": kind}, {"error": error, "message": "No."}

        current = json.loads(body)["refreshToken"] == f"refresh-{state.renewals}"
        if not (current and request.headers["DPoP"] and request.headers["X-Region"] == "eu-north-1"):
            return refuse(400, "ValidationException", "INVALID_REQUEST")
        if state.expired:
            return refuse(401, "AccessDeniedException", "TOKEN_EXPIRED")
        state.renewals += 1
        renewed = {"accessToken": keys | {"accessKeyId": "renewed"}, "tokenType": "aws_sigv4", "expiresIn": 900}
        renewed["refreshToken"] = f"refresh-{state.renewals}"
        validate_parameters({"tokenOutput": renewed}, operation.output_shape)
        return 200, {}, renewed

    def name_region(params, context, **_):
        """Put the client's region in a header. At AWS each region has its own address, but here they share one."""
        params["headers"]["X-Region"] = context["client_region"]

    def note_key(request, **_):
        if signature := request.headers.get("Authorization"):
            state.keys.add(signature.decode().partition("Credential=")[2].partition("/")[0])

    with http_server(sign_in) as url, monkeypatch.context() as patch:
        ours = [("before-call.signin", name_region), ("before-send", note_key)]
        patch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, *ours])
        patch.setenv("AWS_ENDPOINT_URL_SIGNIN", url)
        patch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))
        patch.setenv("AWS_LOGIN_CACHE_DIRECTORY", os.path.abspath("cache"))
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        fake_aws.forget_clients(patch)
        yield state
    fake_aws.forget_clients(monkeypatch)


@pytest.mark.slow
def test_aws_login_brings_up_a_cluster_in_another_region_than_its_own(login):
    output_of(*UP, *ONE_TYPE)
    assert (login.renewals, login.keys) == (1, {"renewed"})


def test_aws_login_reaches_a_bucket_through_a_role(login, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_PROFILE", "role")
        place = S3Prefix("s3://nowhere/a", REGION)
        assert place.client.list_buckets()["Buckets"] == []
    assert (login.renewals, "renewed" in login.keys) == (1, True)


def test_an_ended_login_says_how_to_renew_it(login):
    login.expired = True
    error = cluster(*UP, "--dry-run").exception
    assert isinstance(error, InputError) and "reauthenticate using 'aws login'" in str(error)


def test_a_head_that_could_not_renew_the_keys_of_a_login_is_not_sent_them(login, monkeypatch):
    with pytest.raises(InputError, match="last 15 minutes"):
        buckets.credentials()
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "lasting")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        assert buckets.credentials()["AWS_ACCESS_KEY_ID"] == "lasting"


@pytest.mark.parametrize("service", ["ec2", "iam", "pricing", "s3", "service-quotas", "signin", "sts"])
def test_every_client_in_a_test_is_for_this_machine(service):
    """Make each client and check its address, without sending anything."""
    assert names.client(service, REGION).meta.endpoint_url.startswith("http://127.0.0.1:")
