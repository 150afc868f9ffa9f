"""`vmsweep cluster`."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from vmsweep.common.errors import InputError
from vmsweep.common.text import printable

if TYPE_CHECKING:
    from vmsweep.cluster.registry import ClusterConfig
    from vmsweep.remote.cluster_ops import ClusterStatus


def _note(text: str) -> None:
    click.echo(printable(text), err=True)


def _listed(context: object, option: object, values: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(part.strip() for value in values for part in value.split(",") if part.strip()))


@click.group()
def cluster() -> None:
    """Make, look at and remove clusters, for `vmsweep run --cluster NAME`."""


@cluster.command()
@click.argument("name")
@click.option(
    "--ssh", "hosts", multiple=True, callback=_listed, metavar="[USER@]HOST", help="A host. The first is the head."
)
@click.option("--head-address", metavar="IP", help="Where the other hosts reach the head, if not where SSH does.")
@click.option("--allow-emulation", is_flag=True, help="Accept hosts on which KVM does not work.")
@click.option("--aws", is_flag=True, help="Make an autoscaling cluster on AWS. The flags below are for that.")
@click.option("--region", help="Default: that of your AWS configuration.")
@click.option("--ssh-from", multiple=True, callback=_listed, metavar="CIDR", help="Who may reach the head's SSH.")
@click.option("--max-nodes", type=click.IntRange(1, 1000), help="Workers at most. Default: 10.")
@click.option("--spot/--no-spot", default=None, help="Use spot instances as workers. Default: no.")
@click.option(
    "--instance-type", "instance_types", multiple=True, callback=_listed, metavar="A,B", help="Of the workers."
)
@click.option("--head-type", metavar="TYPE", help="Default: m7i.xlarge.")
@click.option("--disk-gib", type=click.IntRange(20, 16_000), help="Of each node. Default: 300.")
@click.option(
    "--idle-minutes", type=click.FloatRange(0.1, 100_000), help="Shut down after this long unused. Default: 60."
)
@click.option("--subnet", "subnets", multiple=True, callback=_listed, metavar="ID", help="Default: the default VPC's.")
@click.option("--ami", metavar="ID", help="A Debian or Ubuntu image. Default: the latest Debian 13.")
@click.option("--dry-run", is_flag=True, help="Make nothing. Print the plan and, on AWS, its quotas and cost.")
def up(
    name: str, hosts: list[str], head_address: str | None, allow_emulation: bool, aws: bool, dry_run: bool, **given: Any
) -> None:
    """Make the cluster NAME, or bring it up to date. Settings that are not given stay as they were."""
    from vmsweep.cluster import registry

    given = {name: value for name, value in given.items() if value is not None and value != []}
    old = registry.find(name)
    record = old.model_copy(deep=True) if old else registry.ClusterConfig(name=name)
    for_hosts = bool(hosts or head_address or allow_emulation or record.hosts)
    for_aws = bool(aws or given or record.aws)
    if for_hosts and for_aws:
        kind = f"{name} is a cluster {'on AWS' if old.aws else 'of SSH hosts'}. " if old else ""
        raise InputError(f"{kind}Give either --ssh with --head-address and --allow-emulation, or --aws with its flags.")
    if not (hosts or aws or old):
        raise InputError(f"There is no cluster {name} yet. Give --ssh USER@HOST for each host, or --aws.")
    if for_aws:
        _up_on_aws(record, given, dry_run)
    else:
        record.hosts, record.head_address = hosts or record.hosts, head_address or record.head_address
        record.allow_emulation |= allow_emulation
        _up_on_hosts(record, old, dry_run)
    if not dry_run:
        from vmsweep.remote import cluster_ops

        _print(cluster_ops.status(record))
        click.echo(f"To use it: vmsweep run ... --cluster {name}")


def _up_on_hosts(record: "ClusterConfig", old: "ClusterConfig | None", dry_run: bool) -> None:
    from vmsweep.cluster.ssh import config, hosts

    if old and old.hosts[0] != record.hosts[0]:
        raise InputError(
            f"The head of {old.name} is {old.hosts[0]}. Name it first or, for another, take the cluster down."
        )
    dropped = [host for host in (old.hosts if old else []) if host not in record.hosts]
    targets = list(map(config.resolve, record.hosts))
    if dry_run:
        for each in targets:
            click.echo(
                printable(f"Would install vmsweep and start Ray as {each.user} on {each.host}, port {each.port}.")
            )
        for host in dropped:
            click.echo(printable(f"Would stop Ray on {host}."))
        return
    for problem in hosts.down(record, dropped):
        _note(f"A host that is no longer listed could not be stopped: {problem}")
    hosts.up(record, _note)


def _up_on_aws(record: "ClusterConfig", given: dict[str, Any], dry_run: bool) -> None:
    from vmsweep.cluster.aws import bring_up

    record.aws = bring_up.settings(record, given)
    plan = bring_up.plan(record)
    click.echo(printable("\n".join(plan.lines)), err=not dry_run)
    if plan.obstacle:
        raise InputError(
            f"{plan.obstacle} Nothing was created. "
            "Request more with the command above, or choose smaller instance types or another region."
        )
    if dry_run:
        click.echo("Nothing was created.")
    else:
        bring_up.up(record, plan.found, _note)


@cluster.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object or, with no NAME, a list of them.")
def status(name: str | None, as_json: bool) -> None:
    """List the nodes, slots and sweeps of the cluster NAME, or of every cluster. Exits with 1 if one is not up."""
    from vmsweep.cluster import registry
    from vmsweep.remote import cluster_ops

    found = [cluster_ops.status(registry.load(each)) for each in (registry.names() if name is None else [name])]
    if as_json:
        click.echo(json.dumps(found if name is None else found[0], indent=2))
    elif not found:
        click.echo("There is no cluster. `vmsweep cluster up` makes one.")
    for each in [] if as_json else found:
        _print(each)
    sys.exit(any(each["state"] != "up" for each in found))


def _print(found: "ClusterStatus") -> None:
    from vmsweep.cli import tables

    nodes, ready = found["nodes"], [each for each in found["nodes"] if each["state"] == "ready"]
    counts = f"Nodes ready: {len(ready)}. Slots: {sum(each['slots'] for each in ready)}."
    tables.show(f"The cluster {found['name']} is {found['state']}. {found['problem'] or counts}", "")
    rows = [[n["name"], n["state"], n["cores"] or "", n["accelerator"] or "", n["slots"] or ""] for n in nodes]
    if rows:
        tables.show(tables.table(["node", "state", "cores", "VMs by", "slots"], rows), "")
    if sweeps := [
        [s["folder"], s["client"], s["state"], f"{s['done']}/{s['planned']}", s["running"]] for s in found["sweeps"]
    ]:
        tables.show(tables.table(["sweep", "from", "state", "done", "running"], sweeps), "")
    for refusal in dict.fromkeys(each["refusal"] for each in found["sweeps"] if each["refusal"]):
        click.echo(printable(refusal))


@cluster.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Wait for no sweep, and forget SSH hosts that cannot be reached.")
@click.option("--region", help="For a cluster on AWS that this machine does not know: remove it from this region.")
def down(name: str, force: bool, region: str | None) -> None:
    """Stop the sweeps of the cluster NAME, fetch their results, and remove it. Exits with 1 if some of it is left."""
    from vmsweep.cluster import registry
    from vmsweep.remote import cluster_ops

    record = registry.find(name)
    if region and not (record and record.aws and record.aws.region == region):
        cluster_ops.remove_from_aws(name, region, None, _note)
    elif not cluster_ops.down(record or registry.load(name), force, _note):
        sys.exit(1)
    click.echo(f"The cluster {name} is down.")
