"""A fake AWS, made of moto's server.

Each request is checked against botocore's model, since moto accepts nearly anything.
"""

import contextlib
import json
import logging
import re
import tempfile
import urllib.parse
import urllib.request

import boto3
from botocore import handlers

from tests.support.common import http_server
from tests.support.services.fake_aws_account import Account
from vmsweep.cluster.aws import names

REGION = "us-west-2"
IMAGE = {
    "ami_id": "ami-0d13",
    "name": "debian-13-amd64-20260101-1",
    "description": "",
    "owner_id": "136693071363",
    "public": True,
    "virtualization_type": "hvm",
    "architecture": "x86_64",
    "state": "available",
    "platform": None,
    "image_type": "machine",
    "hypervisor": "xen",
    "sriov": "simple",
    "image_location": "",
    "root_device_name": "/dev/xvda",
    "root_device_type": "ebs",
}


def conforms(shape, value):
    """Assert that a value keeps to its shape's choices, patterns and length limits.

    Botocore checks only names and types.
    """
    if shape.type_name == "structure":
        for name, part in value.items():
            conforms(shape.members[name], part)
    elif shape.type_name == "list":
        for part in value:
            conforms(shape.member, part)
    elif shape.type_name == "string" and isinstance(value, str):
        assert not shape.enum or value in shape.enum, (shape.name, value)
        assert len(value) <= shape.metadata.get("max", len(value)), shape.name
        if (pattern := shape.metadata.get("pattern")) and r"\p" not in pattern:
            assert re.search(pattern, value), (shape.name, value)


def forget_clients(monkeypatch):
    """Drop the cached boto3 clients, since a client keeps the address and the credentials that it was made with."""
    from ray.autoscaler._private.aws import utils

    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    for cached in (names.session, names.client, utils.resource_cache):
        cached.cache_clear()


@contextlib.contextmanager
def aws(monkeypatch, host="127.0.0.1", account=None):
    """Point boto3 at a fake AWS.

    Yield a list that collects this process's requests, each as its operation and parameters.
    """
    with tempfile.NamedTemporaryFile("w") as images, http_server((account or Account()).answer, host) as stand_in:
        json.dump([IMAGE], images)
        images.flush()
        monkeypatch.setenv("MOTO_AMIS_PATH", images.name)
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer(host, 0, verbose=False)
        requests = []

        def record(params, model, **_):
            if model.input_shape:
                conforms(model.input_shape, params)
            requests.append((model.name, dict(params)))

        def stay_here(request, **_):
            assert urllib.parse.urlsplit(request.url).hostname == host, request.url

        server.start()
        url = f"http://{host}:{server.get_host_and_port()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_PRICING", stand_in)
        monkeypatch.setenv("AWS_ENDPOINT_URL_SERVICE_QUOTAS", stand_in)
        ours = [("provide-client-params", record), ("before-send", stay_here)]
        monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, *ours])
        forget_clients(monkeypatch)
        try:
            yield requests
        finally:
            urllib.request.urlopen(f"{url}/moto-api/reset", b"")
            server.stop()


def client(service):
    return names.client(service, REGION)


def keys(bucket):
    return [each["Key"] for each in client("s3").list_objects_v2(Bucket=bucket).get("Contents", [])]


def everything():
    """List the resources in the account, apart from those that a new account has."""
    ec2, iam = client("ec2"), client("iam")
    instances = [each for group in ec2.describe_instances()["Reservations"] for each in group["Instances"]]
    return [
        *(each["InstanceId"] for each in instances if each["State"]["Name"] != "terminated"),
        *({each["GroupName"] for each in ec2.describe_security_groups()["SecurityGroups"]} - {"default"}),
        *(each["RoleName"] for each in iam.list_roles()["Roles"] if "aws-service-role" not in each["Path"]),
        *(each["InstanceProfileName"] for each in iam.list_instance_profiles()["InstanceProfiles"]),
        *(each["Name"] for each in client("s3").list_buckets()["Buckets"]),
    ]
