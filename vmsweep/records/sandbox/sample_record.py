"""What the sandbox provider records on every sample, in its store and its transcript."""

from typing import Literal

from inspect_ai.event import InfoEvent
from inspect_ai.log import EvalSample
from pydantic import BaseModel, Field

from vmsweep.records.sandbox.network import NetworkAttempt

STORE_KEY = "vmsweep:vm"

AcceleratorName = Literal["kvm", "emulation"]
FilesState = Literal["kept", "too_large", "lost"]


class SandboxRecord(BaseModel):
    accelerator: AcceleratorName
    time_factor: float
    """How much a task should stretch its test timeouts: 1 under KVM."""
    images: dict[str, str]
    """Name to digest."""
    network: str = "none"
    connections: list[NetworkAttempt] = []
    agent_started: bool = False
    """Has the sandbox had a request since its set-up? Until then, every failure is ours."""
    lost: str | None = None
    """Why the VM failed through no fault of the agent."""
    broke: str | None = None
    """How the agent killed or wedged its sandbox."""
    cut_off: str | None = Field(default=None, exclude_if=lambda cause: cause is None)
    """Which hosts the task's set-up or scorer could not reach, if that made the sample an error."""
    scorers_in_sandbox: list[str] | None = Field(default=None, exclude_if=lambda names: names is None)
    """The names of the scorers that used the sandbox. None if that was not recorded."""
    broke_before_model: bool = False
    last_request_failed: bool = False
    damage: list[str] = []
    """Limits that the agent ran into, and other harm that the sandbox survived."""
    outputs_cut: int = 0
    """How many commands printed more than the limit."""
    files: FilesState | None = Field(default=None, exclude_if=lambda state: state is None)
    """What became of the episode's final files. None if they were not asked for."""
    files_bytes: int = Field(default=0, exclude_if=lambda size: not size)


def sandbox_record(sample: EvalSample) -> SandboxRecord | None:
    """Read the record from a sample's transcript, which a solver cannot replace as it can the store."""
    for event in reversed(sample.events):
        if isinstance(event, InfoEvent) and event.source == STORE_KEY:
            return SandboxRecord.model_validate(event.data)
    return None
