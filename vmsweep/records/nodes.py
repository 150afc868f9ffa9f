"""What a cluster and a driver agree on about a node."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

NODE_RESOURCE = "vmsweep"
"""A Ray node offers itself for episodes by having one unit of this."""
SLOTS_PER_CORE = {"kvm": 2, "emulation": 1, None: 16}
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
"""Without this variable, Ray runs an actor, and so its QEMUs, at nice 15, where a busy machine starves them."""
HOME_VARIABLE = "_VMSWEEP_HOME"
"""The user's real home folder, where Ray's processes have a private one."""
NOTICE_VARIABLE = "_VMSWEEP_NOTICE"
"""The path of a file that appears when the node is about to be taken away."""


@dataclass(frozen=True)
class RayCluster:
    """To a Ray cluster."""

    environment: dict[str, str]
    """Variables for its workers to set."""
    grows: bool
    """Whether it may have more than one node."""
    equip: Callable[[Callable[..., Any]], str] | None = None
    """Gives a node the sweep's software and files, by calling its anchor's methods. Returns its workers' Python."""
    claim: dict[str, Any] = field(default_factory=lambda: {"num_cpus": 0, "resources": {NODE_RESOURCE: 1}})
    """What an anchor asks Ray for, so as to hold a node."""
    halt: threading.Event | None = None
    """Any thread may set this to stop the sweep, as Ctrl-C would."""
