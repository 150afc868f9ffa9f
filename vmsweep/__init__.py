"""Inspect AI sweeps on Ray, with a throwaway VM for every episode.

Every module of this package is private. The public surface is the command line, the names registered
with Inspect and the files of a sweep's folder: see docs/architecture.md.
"""

from importlib.metadata import version

__version__ = version("vmsweep")
