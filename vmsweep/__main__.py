"""Run the command line as `python -m vmsweep`."""

from vmsweep.cli.main import main

main()
