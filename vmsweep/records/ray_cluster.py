"""Define what the code that starts Ray and the driver that uses it must agree on."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

NODE_RESOURCE = "vmsweep"
"""A Ray node offers itself for episodes by having one unit of this custom resource."""
NAMESPACE = "vmsweep"
FIRST_WORKER = "first-worker"
"""A local Ray starts an actor that has this name in that namespace."""
SLOTS_PER_CORE = {"kvm": 2, "emulation": 1, None: 16}
"""A node starts with this many jobs for each core. The key is the accelerator, or None if the sweep needs no VM."""
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
"""Without this variable, Ray runs an actor, and so its QEMUs, at nice 15, where a busy machine starves them."""
HOME_VARIABLE = "_VMSWEEP_HOME"
"""Ray's processes have a private home folder, so this variable names the user's real one."""
NOTICE_VARIABLE = "_VMSWEEP_NOTICE"
"""This variable holds the path of a file that appears when the node is about to be taken away."""


@dataclass(frozen=True)
class RayCluster:
    """This tells the driver how to use the Ray cluster that it is connected to."""

    environment: dict[str, str]
    """Each worker sets these environment variables."""
    grows: bool
    """The cluster may have more than one node."""
    equip: Callable[[Callable[..., Any]], str] | None = None
    """This function installs the sweep's software and files on a node, and returns the Python for its workers.

    It is given a way to call the methods of the node's anchor, which is the small actor that holds the node.
    """
    claim: dict[str, Any] = field(default_factory=lambda: {"num_cpus": 0, "resources": {NODE_RESOURCE: 1}})
    """An anchor asks Ray for these resources in order to hold a node."""
    import_folders: tuple[str, ...] = ()
    """Each worker looks for modules in these folders too."""
    take_first_worker: Callable[[], Any] = lambda: None
    """If a worker's actor was started together with the cluster's only node, the first call returns its handle."""
    halt: threading.Event | None = None
    """Any thread may set this to stop the sweep, as Ctrl-C would."""
