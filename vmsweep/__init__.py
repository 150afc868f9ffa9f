"""Inspect AI sweeps on Ray, with a throwaway VM for every episode.

The names in `__all__` are public, and every module of this package is private: see docs/internals/architecture.md.
"""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING

__version__ = version("vmsweep")
__all__ = [
    "CellPreview",
    "CellResult",
    "InputError",
    "Results",
    "Status",
    "Sweep",
    "SweepTask",
    "preview",
    "run",
    "status",
]

if TYPE_CHECKING:
    from vmsweep.api import (
        CellPreview,
        CellResult,
        InputError,
        Results,
        Status,
        Sweep,
        SweepTask,
        preview,
        run,
        status,
    )
else:

    def __getattr__(name: str) -> object:
        """Late, since Inspect and the command line import this package at every start."""
        if name not in __all__:
            raise AttributeError(f"module 'vmsweep' has no attribute {name!r}")
        return getattr(importlib.import_module("vmsweep.api"), name)
