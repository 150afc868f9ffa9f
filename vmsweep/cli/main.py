"""Define the `vmsweep` command, and turn any error into a message and an exit status."""

import shlex
import sys

import click

from vmsweep.cli import env_file
from vmsweep.cli.commands.attach import attach, cancel
from vmsweep.cli.commands.branch import branch
from vmsweep.cli.commands.cluster import cluster
from vmsweep.cli.commands.demo import demo
from vmsweep.cli.commands.doctor import doctor
from vmsweep.cli.commands.images import images
from vmsweep.cli.commands.report import export, report
from vmsweep.cli.commands.run import run
from vmsweep.cli.commands.score import score
from vmsweep.cli.commands.shell import connect, shell
from vmsweep.cli.commands.status import status, transcript
from vmsweep.cli.commands.validate import schema, validate
from vmsweep.cluster.ray_runtime import local
from vmsweep.common import garbage, secrets
from vmsweep.common.errors import InputError, MissingInput
from vmsweep.common.text import printable
from vmsweep.driver import driver_log


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vmsweep")
def vmsweep() -> None:
    """Run Inspect AI sweeps on Ray, with a throwaway VM for every episode."""


_COMMANDS = (
    attach,
    branch,
    cancel,
    cluster,
    connect,
    demo,
    doctor,
    export,
    images,
    report,
    run,
    schema,
    score,
    shell,
    status,
    transcript,
    validate,
)
for command in _COMMANDS:
    vmsweep.add_command(command)


def _is_probably_local_run(words: list[str]) -> bool:
    """Guess whether the command will need Ray here. Parsing it would load Inspect, and Ray can start in that time."""
    flags = {word.partition("=")[0] for word in words}
    runs_nothing_here = flags & {"--dry-run", "--show-request", "--cluster", "--help", "-h"}
    return words[:1] in (["run"], ["demo"]) and not runs_nothing_here and "inspect_ai" not in sys.modules


def main() -> None:
    try:
        garbage.collect_less_often()
        env_file.load()
        if _is_probably_local_run(sys.argv[1:]):
            local.start_early()
        # An argument such as `-M api_key=...` holds a key, which must be redacted if an error repeats it.
        for word in sys.argv[1:]:
            name, _, value = word.partition("=")
            secrets.remember_settings({name: value})
        vmsweep(prog_name="vmsweep")
    except InputError as error:
        message = str(error)
        if isinstance(error, MissingInput):
            message += f" For example:\n\n    {shlex.join(['vmsweep', *sys.argv[1:], *error.flags])}\n"
        click.echo(f"Error: {printable(message)}", err=True)
        sys.exit(2)
    except Exception as error:  # Python's own traceback could show a key.
        click.echo(printable(driver_log.explain_unexpected(error)), err=True)
        sys.exit(1)
