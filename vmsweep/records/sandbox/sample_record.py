"""Define what the sandbox provider records on every sample, in its store and its transcript."""

from typing import Literal

from inspect_ai.event import InfoEvent
from inspect_ai.log import EvalSample
from pydantic import BaseModel, Field

from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.records.sandbox.stack import AcceleratorName
from vmsweep.records.sandbox.vm_limits import VmSize

STORE_KEY = "vmsweep:vm"

FilesState = Literal["kept", "too_large", "lost"]


class SandboxRecord(BaseModel):
    accelerator: AcceleratorName
    time_factor: float
    """A task should multiply its test timeouts by this factor, which is 1 under KVM."""
    images: dict[str, str]
    """This maps each image's name to its digest."""
    network: str = "none"
    connections: list[NetworkAttempt] = []
    agent_started: bool = False
    """The sandbox has had a request since its set-up. Until then, no failure can be the agent's fault."""
    lost: str | None = None
    """If the VM failed through no fault of the agent, this says why."""
    broke: str | None = None
    """If the agent killed its sandbox or made it hang, this says how."""
    cut_off: str | None = Field(default=None, exclude_if=lambda cause: cause is None)
    """If the sample is an error because the task's set-up or scorer could not reach some hosts, this names them."""
    scorers_in_sandbox: list[str] | None = Field(default=None, exclude_if=lambda names: names is None)
    """The scorers with these names used the sandbox. The field is None if that was not recorded."""
    broke_before_model: bool = False
    """The sandbox broke before the sample's transcript had any call to a model."""
    last_request_failed: bool = False
    damage: list[str] = []
    """This lists the limits that the agent ran into, and other harm that the sandbox survived."""
    size: VmSize | None = Field(default=None, exclude_if=lambda size: size is None)
    paused_seconds: float = Field(default=0, exclude_if=lambda seconds: not seconds)
    """The VM waited this long for the node's processors or memory. Its clocks stood still meanwhile."""
    outputs_cut: int = 0
    """This many commands printed more than the limit on output."""
    touched: bool = Field(default=False, exclude_if=lambda touched: not touched)
    """Somebody opened a shell in the sandbox while the sample ran, so its result may not be the agent's alone."""
    agents: dict[str, str] = Field(default={}, exclude_if=lambda versions: not versions)
    """This has the version of each coding agent whose program was mounted in the sandbox."""
    files: FilesState | None = Field(default=None, exclude_if=lambda state: state is None)
    """This says what became of the episode's final files. It is None if they were not asked for."""
    files_bytes: int = Field(default=0, exclude_if=lambda size: not size)


def sandbox_record(sample: EvalSample) -> SandboxRecord | None:
    """Read the record from a sample's transcript, which a solver cannot replace as it can the store."""
    for event in reversed(sample.events):
        if isinstance(event, InfoEvent) and event.source == STORE_KEY:
            return SandboxRecord.model_validate(event.data)
    return None
