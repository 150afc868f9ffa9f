"""`vmsweep shell`."""

import os
import sys
from pathlib import Path

import click

from vmsweep.cli import options


@click.command()
@options.folder
@click.argument("episode")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@options.images
@options.pass_env
@options.allow_emulation
@options.cluster
def shell(
    folder: Path,
    episode: str,
    command: tuple[str, ...],
    images: tuple[str, ...],
    pass_env: tuple[str, ...],
    allow_emulation: bool,
    cluster: str | None,
) -> None:
    """Open a shell, or run COMMAND, in a fresh VM that has EPISODE's final files and no network.

    EPISODE is CELL:SAMPLE:EPOCH, as in the report, or just a sample's id if it has only one episode.
    Exits with the command's status, or with 2 for bad input. Nothing done there is kept.
    """
    from vmsweep.cli import progress_display, sweep_flags, terminal_relay
    from vmsweep.driver.results.stored_sweep import StoredSweep
    from vmsweep.driver.settings.request import Request
    from vmsweep.records.terminal import ShellOptions
    from vmsweep.remote import local_copy, remote_shell, run_pointer
    from vmsweep.vm_images import required_programs

    watcher = progress_display.plain()
    path = local_copy.up_to_date(folder, watcher.note)
    if cluster is None and not required_programs.platform_runs_vms():
        # The report's command names no cluster, and must work on a Mac too.
        if pointer := run_pointer.pointer(path):
            cluster = pointer.cluster
            watcher.note(f"This machine cannot run VMs, so the shell opens on {cluster}, where the sweep ran.")
        else:
            required_programs.require_platform()
    sandbox, files = StoredSweep(path).restoration(episode)
    request = Request(
        [], [], out=path, images=list(images), pass_env=sweep_flags.names(*pass_env), allow_emulation=allow_emulation
    )
    opening = ShellOptions(files, list(command), terminal_relay.size(), os.environ.get("TERM", "xterm"))
    try:
        with remote_shell.opened(request, cluster, sandbox, opening, watcher) as exchange:
            code = terminal_relay.relay(exchange)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)
