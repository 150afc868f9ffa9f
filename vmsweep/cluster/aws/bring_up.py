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
from vmsweep.cluster.aws.preflight.account_check import AccountFacts, network, survey
from vmsweep.cluster.aws.settings import AwsClusterConfig, AwsSettings
from vmsweep.cluster.backend import HeadGone, Note
from vmsweep.cluster.transport.rpc_client import ConnectionLost, RpcClient
from vmsweep.common.aws import aws_login, s3
from vmsweep.common.errors import InputError

BOOT_SECONDS = 1500
UNREACHABLE_SECONDS = 180


@dataclass(frozen=True)
class LaunchPlan:
    facts: AccountFacts
    lines: list[str]
    """What would be there afterwards, how it fits the account's quotas, and what it would cost."""
    obstacle: str | None
    """Why the cluster must not be brought up."""


def updated_settings(cluster: AwsClusterConfig, options: Mapping[str, Any]) -> AwsSettings:
    """Those given, over those that it had."""
    values = (cluster.aws.model_dump() if cluster.aws else {}) | dict(options)
    if cluster.aws and values["region"] != cluster.aws.region:
        raise InputError(f"{cluster.name} is in {cluster.aws.region}. Take it down first, or use another name.")
    with s3.explained("read your AWS configuration"):
        values["region"] = values.get("region") or os.environ.get("AWS_REGION") or aws_login.configured_region()
    if not re.fullmatch(r"[a-z]{2}-[a-z]+-\d", values["region"] or ""):
        raise InputError("Give --region with one of AWS's ordinary regions, such as us-west-2.")
    if not values.get("ssh_from"):
        raise InputError("Say who may reach the head: --ssh-from ADDRESS, with your public address or network.")
    if math.isnan(values.get("idle_minutes", 0)):
        raise InputError("--idle-minutes must be a number.")
    sources = sorted(set(map(network, values["ssh_from"])))
    if all(":" in each for each in sources):
        raise InputError("The head is reached over IPv4. Give --ssh-from your IPv4 address.")
    return AwsSettings.model_validate(values | {"ssh_from": sources})


def plan(cluster: AwsClusterConfig) -> LaunchPlan:
    """Check the settings against the account. This only reads."""
    settings = cluster.aws
    assert settings
    with s3.explained(f"check the cluster's settings in {settings.region}"):
        cluster.account = head_login.account(settings.region, cluster.account)
        names = ResourceNames.of(cluster)
        facts = survey(names, settings)
        room = quotas.check(names, settings, facts)
        # A cluster that is up must stay open to changes, such as of --ssh-from.
        obstacle = None if head_login.head(names) else room.obstacle
    kinds = ", ".join(f"{kind.name} ({kind.cores} cores, {kind.memory_mib >> 10} GiB)" for kind in facts.workers)
    sources = ", ".join(settings.ssh_from)
    lines = [
        f"In the account {names.account}, in {names.region}:",
        f"  The bucket {names.bucket}, private and encrypted",
        f"  The security group {names.group} in {facts.vpc}, open only to itself and to SSH from {sources}",
        f"  The roles and instance profiles {' and '.join(map(names.role, ROLES))}",
    ]
    if settings.spot:
        lines.append("  The account's service-linked role for spot instances, if it lacks one")
    lines += [
        f"  One head, on demand: {facts.head.name}",
        f"  From 0 to {settings.max_nodes} workers, {'spot' if settings.spot else 'on demand'}: {kinds}",
        f"  Each from {facts.image}, with IMDSv2 only and an encrypted disk of {settings.disk_gib} GiB",
        f"The cluster shuts down after {settings.idle_minutes:g} minutes with no sweep.",
    ]
    return LaunchPlan(facts, [*lines, "", *prices.describe(names, settings, facts), "", *room.lines], obstacle)


def up(cluster: AwsClusterConfig, facts: AccountFacts, note: Note) -> None:
    settings, names = cluster.aws, ResourceNames.of(cluster)
    assert settings
    cluster.ports, cluster.ssh_key = PORTS, cluster.ssh_key or head_login.new_key()
    archive = launch_config.boot_archive(cluster)
    cluster.save()  # first, so that `down` finds whatever gets made
    try:
        with s3.explained(f"bring up {cluster.name}"):
            group = resources.create(names, settings, facts)
            told = {"autoscaling": launch_config.autoscaling(names, settings, facts, group)}
            names.place("setup").put("cluster.json", json.dumps(told | settings.model_dump()).encode())
            names.place("setup").put("kit.zip", archive)
            if not head_login.head(names):
                note(f"Launching the head, a {facts.head.name}. It takes a few minutes to set itself up.")
                _launch_head(cluster, settings, facts, group)
            _await_head(cluster)
    except InputError as error:
        raise InputError(
            f"{error}\nRun this again, or remove what it has made: vmsweep cluster down {cluster.name}"
        ) from None


def _launch_head(cluster: AwsClusterConfig, settings: AwsSettings, facts: AccountFacts, group: str) -> None:
    from ray.autoscaler import tags
    from ray.autoscaler.node_launch_exception import NodeLaunchException

    from vmsweep.cluster.aws.on_node.node_provider import Provider

    names, key = ResourceNames.of(cluster), head_login.key(cluster)
    config = launch_config.node_config(names, settings, facts, group, "head", f"{key.get_name()} {key.get_base64()}")
    marks = {
        tags.TAG_RAY_NODE_NAME: f"{names.group}-head",
        tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD,
        tags.TAG_RAY_USER_NODE_TYPE: "head",
        tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
    }
    names.client("s3").delete_object(Bucket=names.bucket, Key="logs/head")
    # EC2 hears of a new instance profile only after some seconds.
    too_early = tenacity.retry_if_exception(
        lambda error: "instance profile" in getattr(error, "description", "").lower()
    )
    patiently = s3.patiently().copy(retry=too_early)
    # Ray's launcher would look for credentials by itself, and might renew those of `aws login` in the wrong region.
    keys = session().get_credentials().get_frozen_credentials()
    given = {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}
    provider = launch_config.provider_config(names) | {"aws_credentials": given | {"aws_session_token": keys.token}}
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            patiently(Provider(provider, names.group).create_node, config, marks, 1)
    except NodeLaunchException as error:
        refusal = launch_refusals.LaunchRefusal(facts.head.name, error.category, error.description)
        raise InputError(
            f"AWS refused the head.\n{launch_refusals.explain(cluster.name, [refusal], '--head-type')}"
        ) from None
    deadline = time.monotonic() + 60
    while not head_login.head(names) and time.monotonic() < deadline:  # nor is a new instance listed at once
        time.sleep(2)


def _await_head(cluster: AwsClusterConfig) -> None:
    names, deadline = ResourceNames.of(cluster), time.monotonic() + BOOT_SECONDS
    while True:
        try:
            with head_login.connect(cluster) as rpc:
                if _ray_is_up(rpc, cluster):
                    return
            problem = "Ray has not started on the head."
        except HeadGone:
            log = names.place("logs").get("head")
            silent = "It left no log. Its subnet must give public addresses, or have a NAT gateway."
            ending = "\n".join(log[0].decode(errors="replace").splitlines()[-20:]) if log else silent
            raise InputError(f"The head could not set itself up, and has shut down:\n{ending}") from None
        except head_login.HeadBooting as error:
            problem = str(error)
        except ConnectionLost as error:
            problem, deadline = str(error), min(deadline, time.monotonic() + UNREACHABLE_SECONDS)
        if time.monotonic() > deadline:
            raise InputError(problem)
        time.sleep(3)


def _ray_is_up(rpc: RpcClient, cluster: AwsClusterConfig) -> bool:
    try:
        return bool(rpc.call("nodes.members", cluster.dashboard))
    except InputError:
        return False
