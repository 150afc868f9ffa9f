"""What the driver sends to a worker, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from inspect_ai.dataset import Sample

from vmsweep.records.board import BoardCall
from vmsweep.records.events import Event
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.sandbox.pull_limits import PullAllowance
from vmsweep.records.sandbox.sample_record import AcceleratorName
from vmsweep.records.sandbox.stack import Stack

JobKind = Literal["episode", "grade", "validate", "score"]
AttemptStatus = Literal["done", "retry", "error"]
"""`retry`: our failure, worth another attempt. `error`: a failure that another attempt would pay for twice."""


@dataclass(frozen=True)
class CellSpec:
    """How to make a cell's task and model again in another process. In a score job, `task` names a scorer."""

    task: str
    params: dict[str, Any]
    model: str
    model_args: dict[str, Any] = field(default_factory=dict)
    model_base_url: str | None = None
    generate_args: dict[str, Any] = field(default_factory=dict)
    network: str = "none"
    pass_env: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    id: int
    """New for each attempt."""
    kind: JobKind
    cell: str
    recipe: CellSpec
    sample: Sample
    epoch: int
    stack: Stack | None
    changes: bytes | None = None
    """The submission that a grade job is to test, or the final files that a score job is to restore."""
    episode: bytes | None = None
    """The sample that a score job is to score, packed."""


@dataclass(frozen=True)
class PickledJob:
    """A job as it travels. It stays pickled until the worker has loaded its task."""

    id: int
    kind: JobKind
    cell: str
    recipe: CellSpec
    job: bytes


@dataclass
class JobResult:
    job: int
    status: AttemptStatus
    cause: str | None = None
    """Why it failed or, if it is done, how the agent broke its sandbox."""
    sample: bytes | None = None
    """The `EvalSample`, as compressed JSON."""
    scores: dict[str, Any] = field(default_factory=dict)
    tokens_input: int = 0
    tokens_output: int = 0
    changes: bytes | None = None
    """The episode's submission, if that is its sandbox's file changes."""
    files: bytes | None = None
    """The episode's final files."""
    needs_sandbox: bool = False
    """A score job had none, and its scorer asked for one."""
    pull_limit: PullAllowance | None = None
    """The limit that kept the job from getting its image. Such a job has not begun, so it is no attempt."""
    blameless: bool = False
    """Set by the driver: the job went down with its node or with others."""
    void: bool = False
    """Set by the driver: a model's service or the budget was closed to the job, so it is left for a later run."""


WorkerMessage = Event | JobResult | PermitRequest | CallFailed | PermitRelease | ModelUnavailable | BoardCall
"""What a worker sends."""


@dataclass(frozen=True)
class WorkerSettings:
    folder: str
    """The folder that relative paths start from."""
    allow_emulation: bool
    environment: dict[str, str] = field(default_factory=dict)
    always_asks: bool = False
    """Whether even scripted models need the driver's permits, for a budget or a limit on connections."""
    keeps_files: bool = False


@dataclass(frozen=True)
class NodeFacts:
    name: str
    cores: int
    memory_mib: int
    accelerator: AcceleratorName | None
    """None if the sweep needs no VM."""
    time_factor: float | None
