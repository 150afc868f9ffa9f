"""The `vmsweep` command. Commands import their machinery late, so that `--help` is quick."""

import shlex
import sys

import click
import dotenv

from vmsweep.cli.demo import demo
from vmsweep.cli.doctor import doctor
from vmsweep.cli.images import images
from vmsweep.cli.run import run
from vmsweep.cli.validate import validate
from vmsweep.records.errors import InputError, MissingInput
from vmsweep.records.text import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vmsweep")
def vmsweep() -> None:
    """Run Inspect AI sweeps on Ray, with a throwaway VM for every episode."""


vmsweep.add_command(demo)
vmsweep.add_command(doctor)
vmsweep.add_command(images)
vmsweep.add_command(run)
vmsweep.add_command(validate)


def main() -> None:
    try:
        _load_keys()
        vmsweep(prog_name="vmsweep")
    except InputError as error:
        message = str(error)
        if isinstance(error, MissingInput):
            message += f" For example:\n\n    {shlex.join(['vmsweep', *sys.argv[1:], *error.flags])}\n"
        click.echo(f"Error: {printable(message)}", err=True)
        sys.exit(2)


def _load_keys() -> None:
    """From the nearest .env, as Inspect does."""
    path = dotenv.find_dotenv(usecwd=True)
    try:
        dotenv.load_dotenv(path, encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None
