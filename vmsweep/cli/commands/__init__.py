"""Define the subcommands of `vmsweep`. Start at `run.py`.

Each file is named after its command, except that `cancel` is in `attach.py` and `export` is in `report.py`. A command's
docstring is its `--help` text. A command imports slow modules inside its function, so that `vmsweep --help` is quick.
"""
