"""Define `vmsweep images`, whose subcommands fill, list and prune this machine's cache."""

import asyncio
import json
from datetime import datetime
from typing import Any

import click

from vmsweep.cli.flags import options
from vmsweep.common.errors import InputError
from vmsweep.common.text import printable
from vmsweep.common.user_input import sizes
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.settings.value_types import joined
from vmsweep.vm_images import progress
from vmsweep.vm_images.cache import entries, eviction


@click.group()
def images() -> None:
    """Manage this machine's cache of guest systems, image layers, mounted data and snapshots."""


@images.command()
@click.argument("targets", nargs=-1)
@options.settings_of("images build")
def build(targets: tuple[str, ...], **flags: Any) -> None:
    """Prepare TARGETS in the cache ahead of a sweep.

    A target is an image, an image archive, a compose file or a Dockerfile. With no target, the default sandbox is
    prepared.
    """
    from vmsweep.compose.stacks import StackReader
    from vmsweep.contracts.network_policy import NetworkPolicy
    from vmsweep.workers.prebuild import prebuild

    progress.send_to(lambda text: click.echo(printable(text), err=True))
    settings = Settings(**options.given(flags))
    reader = StackReader.of(settings)
    networked = not NetworkPolicy.parse(joined(settings.network) or "none").closed
    try:
        digests = asyncio.run(prebuild(targets, reader, networked, settings.allow_emulation))
    except (RuntimeError, OSError) as error:
        raise InputError(f"The build failed: {error}\n`vmsweep doctor` checks this machine.") from None
    for name, digest in digests.items():
        click.echo(printable(f"{name} {digest}"))


@images.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the entries as JSON.")
def list_entries(as_json: bool) -> None:
    """List the cache's entries, most recently used first."""
    from vmsweep.cli.display import tables

    found: list[dict[str, Any]] = [
        {
            "kind": entry.kind,
            "name": entry.name,
            "bytes": entry.bytes,
            "last_used": datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds"),
            "in_use": entry.in_use(),
        }
        for entry in reversed(eviction.listing())
    ]
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    rows = [
        [entry["kind"], entry["name"], _mib(entry["bytes"]), entry["last_used"], "yes" if entry["in_use"] else ""]
        for entry in found
    ]
    total = _mib(sum(entry["bytes"] for entry in found))
    tables.show(tables.table(["kind", "name", "size", "last used", "in use"], rows), "")
    tables.show(f"{total} in {entries.root()}, of at most {_mib(eviction.limit())}.")


@images.command()
@click.option("--keep", default="0", metavar="SIZE", help="Stop when this much is left, such as 20g.")
@click.option("--all", "everything", is_flag=True, help="Remove the guest system and the bundled image too.")
def prune(keep: str, everything: bool) -> None:
    """Remove entries that are not in use, least recently used first."""
    removed = eviction.trim(sizes.parse(keep, "--keep"), spare_precious=not everything)
    click.echo(f"Removed {len(removed)} entries, {_mib(sum(entry.bytes for entry in removed))}.")


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
