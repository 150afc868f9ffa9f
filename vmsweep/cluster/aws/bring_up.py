"""Bring a cluster up on AWS, or say what that would create."""

import contextlib
import io
import json
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tenacity

from vmsweep.cluster.aws import head_login, launch_config, resources
from vmsweep.cluster.aws.names import PORTS, ROLES, ResourceNames, session
from vmsweep.cluster.aws.on_node import launch_refusals
from vmsweep.cluster.aws.preflight import prices, quotas
from vmsweep.cluster.aws.preflight.account_check import AccountFacts, parse_network, survey
from vmsweep.cluster.aws.settings import AwsClusterConfig, AwsSettings
from vmsweep.cluster.backend import HeadGone, Note
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.aws import aws_login, s3
from vmsweep.common.errors import InputError

BOOT_SECONDS = 1500
"""A new head has this long to set itself up and start Ray."""
UNREACHABLE_SECONDS = 180
"""The wait ends this long after the first failed connection to the head."""
LISTING_SECONDS = 60
"""EC2 may take this long to list an instance that it has launched."""


@dataclass(frozen=True)
class LaunchPlan:
    facts: AccountFacts
    lines: list[str]
    """These lines tell the user what would be created, how it fits the account's quotas, and what it would cost."""
    obstacle: str | None
    """This says why the cluster must not be brought up, if there is such a reason."""


def updated_settings(cluster: AwsClusterConfig, options: Mapping[str, Any]) -> AwsSettings:
    """Return the cluster's saved settings with the user's options applied, after checking their form."""
    values = (cluster.aws.model_dump() if cluster.aws else {}) | dict(options)
    if cluster.aws and values["region"] != cluster.aws.region:
        raise InputError(f"{cluster.name} is in {cluster.aws.region}. Take it down first, or use another name.")
    with s3.explain_errors("read your AWS configuration"):
        values["region"] = values.get("region") or os.environ.get("AWS_REGION") or aws_login.configured_region()
    if not re.fullmatch(r"[a-z]{2}-[a-z]+-\d", values["region"] or ""):
        raise InputError("Give --region with one of AWS's ordinary regions, such as us-west-2.")
    if not values.get("ssh_from"):
        raise InputError("Say who may reach the head: --ssh-from ADDRESS, with your public address or network.")
    if math.isnan(values.get("idle_minutes", 0)):
        raise InputError("--idle-minutes must be a number.")
    sources = sorted(set(map(parse_network, values["ssh_from"])))
    if all(":" in each for each in sources):
        raise InputError("The head is reached over IPv4. Give --ssh-from your IPv4 address.")
    return AwsSettings.model_validate(values | {"ssh_from": sources})


def plan(cluster: AwsClusterConfig) -> LaunchPlan:
    """Check the settings against the account, and note the account in `cluster`. Nothing is changed on AWS."""
    settings = cluster.settings
    with s3.explain_errors(f"check the cluster's settings in {settings.region}"):
        cluster.account = head_login.current_account(settings.region, cluster.account)
        names = ResourceNames.of(cluster)
        facts = survey(names, settings)
        quota_finding = quotas.check(names, settings, facts)
        # A cluster that is up must stay open to changes, such as of --ssh-from.
        obstacle = None if head_login.find_head(names) else quota_finding.obstacle
    lines = [*_describe(names, settings, facts), "", *prices.describe(names, settings, facts), "", *quota_finding.lines]
    return LaunchPlan(facts, lines, obstacle)


def _describe(names: ResourceNames, settings: AwsSettings, facts: AccountFacts) -> list[str]:
    """List the resources that the cluster would have."""
    types = ", ".join(f"{each.name} ({each.cores} cores, {each.memory_mib // 1024} GiB)" for each in facts.workers)
    sources = ", ".join(settings.ssh_from)
    lines = [
        f"In the account {names.account}, in {names.region}:",
        f"  The bucket {names.bucket}, private and encrypted",
        f"  The security group {names.security_group} in {facts.vpc}, open only to itself and to SSH from {sources}",
        f"  The roles and instance profiles {' and '.join(map(names.role, ROLES))}",
    ]
    if settings.spot:
        lines.append("  The account's service-linked role for spot instances, if it lacks one")
    lines += [
        f"  One head, on demand: {facts.head.name}",
        f"  From 0 to {settings.max_nodes} workers, {'spot' if settings.spot else 'on demand'}: {types}",
        f"  Each from {facts.image}, with IMDSv2 only and an encrypted disk of {settings.disk_gib} GiB",
        f"The cluster shuts down after {settings.idle_minutes:g} minutes with no sweep.",
    ]
    return lines


def up(cluster: AwsClusterConfig, facts: AccountFacts, note: Note) -> None:
    """Create or update the cluster's resources, launch a head if there is none, and wait until Ray runs on it."""
    settings = cluster.settings
    names = ResourceNames.of(cluster)
    cluster.ports = PORTS
    cluster.ssh_key = cluster.ssh_key or head_login.new_key()
    archive = launch_config.boot_archive(cluster)
    cluster.save()  # This comes first, so that `down` finds whatever gets created.
    try:
        with s3.explain_errors(f"bring up {cluster.name}"):
            group_id = resources.create(names, settings, facts)
            scaling = {"autoscaling": launch_config.autoscaling(names, settings, facts, group_id)}
            names.s3_prefix("setup").put("cluster.json", json.dumps(scaling | settings.model_dump()).encode())
            names.s3_prefix("setup").put("kit.zip", archive)
            if not head_login.find_head(names):
                note(f"Launching the head, a {facts.head.name}. It takes a few minutes to set itself up.")
                _launch_head(cluster, settings, facts, group_id)
            _await_head(cluster)
    except InputError as error:
        raise InputError(
            f"{error}\nRun this again, or remove what it has made: vmsweep cluster down {cluster.name}"
        ) from None


def _launch_head(cluster: AwsClusterConfig, settings: AwsSettings, facts: AccountFacts, group_id: str) -> None:
    """Launch the head with the same node provider that Ray's autoscaler uses for workers."""
    from ray.autoscaler import tags
    from ray.autoscaler.node_launch_exception import NodeLaunchException

    from vmsweep.cluster.aws.on_node.node_provider import Provider

    names = ResourceNames.of(cluster)
    key = head_login.private_key(cluster)
    public_key = f"{key.get_name()} {key.get_base64()}"
    config = launch_config.node_config(names, settings, facts, group_id, role="head", public_key=public_key)
    head_tags = {
        tags.TAG_RAY_NODE_NAME: f"{names.security_group}-head",
        tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD,
        tags.TAG_RAY_USER_NODE_TYPE: "head",
        tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
    }
    names.client("s3").delete_object(Bucket=names.bucket, Key="logs/head")
    # EC2 hears of a new instance profile only after some seconds.
    profile_is_unknown = tenacity.retry_if_exception(
        lambda error: "instance profile" in getattr(error, "description", "").lower()
    )
    retrying = s3.retry_on().copy(retry=profile_is_unknown)
    # Ray's launcher would look for credentials by itself, and might renew those of `aws login` in the wrong region.
    keys = session().get_credentials().get_frozen_credentials()
    credentials = {
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
    }
    provider = launch_config.provider_config(names) | {"aws_credentials": credentials}
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            retrying(Provider(provider, names.security_group).create_node, config, head_tags, count=1)
    except NodeLaunchException as error:
        refusal = launch_refusals.LaunchRefusal(facts.head.name, error.category, error.description)
        raise InputError(
            f"AWS refused the head.\n{launch_refusals.explain(cluster.name, [refusal], '--head-type')}"
        ) from None
    deadline = time.monotonic() + LISTING_SECONDS
    while not head_login.find_head(names) and time.monotonic() < deadline:
        time.sleep(2)


def _await_head(cluster: AwsClusterConfig) -> None:
    """Wait until Ray runs on the head, or raise `InputError` with the reason why it does not."""
    deadline = time.monotonic() + BOOT_SECONDS
    while True:
        try:
            with head_login.connect(cluster) as rpc:
                if _ray_is_up(rpc, cluster):
                    return
            problem = "Ray has not started on the head."
        except HeadGone:
            ending = _end_of_boot_log(ResourceNames.of(cluster))
            raise InputError(f"The head could not set itself up, and has shut down:\n{ending}") from None
        except head_login.HeadBooting as error:
            problem = str(error)
        except ConnectionLost as error:
            problem = str(error)
            deadline = min(deadline, time.monotonic() + UNREACHABLE_SECONDS)
        if time.monotonic() > deadline:
            raise InputError(problem)
        time.sleep(3)


def _ray_is_up(rpc: RpcClient, cluster: AwsClusterConfig) -> bool:
    try:
        return bool(rpc.call("nodes.members", cluster.dashboard))
    except InputError:
        return False


def _end_of_boot_log(names: ResourceNames) -> str:
    stored = names.s3_prefix("logs").get("head")
    if not stored:
        return "It left no log. Its subnet must give public addresses, or have a NAT gateway."
    return "\n".join(stored[0].decode(errors="replace").splitlines()[-20:])
