"""Define what the driver sends to a worker, and what comes back.

A job is one piece of work for a worker. Its payload says which kind of work that is. A new kind needs a payload class
here, a handler in `workers/jobs/handlers.py`, and a handler in `driver/jobs` that records its results.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from inspect_ai.dataset import Sample
from inspect_ai.model import ModelCost

from vmsweep.records.board import BoardCall
from vmsweep.records.events import Event
from vmsweep.records.model_calls import CallFailed, ModelUnavailable, PermitRelease, PermitRequest
from vmsweep.records.replay.branch import BranchPoint
from vmsweep.records.replay.recording import NewLine
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.node_load import NodeLoad, Scarce
from vmsweep.records.sandbox.pull_limits import PullAllowance
from vmsweep.records.sandbox.stack import AcceleratorName, Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.settings.task_overrides import TaskOverrides

AttemptStatus = Literal["done", "retry", "error"]
"""`retry` marks a failure of vmsweep's that is worth another attempt.

`error` marks a failure that another attempt would only repeat.
"""


@dataclass(frozen=True)
class CellSpec:
    """This has all that another process needs to make a cell's task and model. In a score job, `task` is a scorer."""

    task: str
    params: dict[str, Any]
    model: str
    model_args: dict[str, Any] = field(default_factory=dict)
    model_base_url: str | None = None
    generate_args: dict[str, Any] = field(default_factory=dict)
    network: str = "none"
    pass_env: tuple[str, ...] = ()
    overrides: TaskOverrides = field(default_factory=TaskOverrides)
    prices: dict[str, ModelCost] = field(default_factory=dict)
    """A cell has the models' prices only if its episodes have a cost limit."""
    services: dict[tuple[str, str | None], str] = field(default_factory=dict)
    """If the sweep calls one model at several base URLs, this has a name for each pair of the model and a URL."""
    agents: dict[WantedAgent, AgentProgram] = field(default_factory=dict)
    """This has the program that the sweep has pinned for each coding agent that the cell's task asks for."""
    branch: BranchPoint | None = None
    """If the cell's episodes are branches of another episode, this says where they leave it."""

    @property
    def models(self) -> set[str]:
        """Return the cell's model, and those that the user has given for its roles."""
        return {self.model, *(each.model for each in self.overrides.models_of_roles)}

    def service_of(self, model: str, base_url: str | None) -> str:
        """Return the name by which limits on connections, and outages, are kept for a model at this base URL."""
        return self.services.get((model, base_url), model)

    @property
    def service(self) -> str:
        return self.service_of(self.model, self.model_base_url)


@dataclass(frozen=True)
class Payload:
    """A payload holds what one kind of job needs beyond its cell, row and sandbox."""

    kind: ClassVar[str]
    """Sweep folders store this name with each attempt, and it is the type of the job's events."""
    runs_agent: ClassVar[bool] = False
    """The cell's model acts in such a job. So the job counts against budgets and limits on connections."""


@dataclass(frozen=True)
class EpisodePayload(Payload):
    """Run the cell's task on the job's row."""

    kind = "episode"
    runs_agent = True
    recording: bytes = b""
    """The episode's earlier attempts have recorded these model calls."""
    source: bytes = b""
    """If the episode is a branch, this is the recording of the episode that it leaves."""


@dataclass(frozen=True)
class GradePayload(Payload):
    """Test a stored episode's submission in a fresh VM."""

    kind = "grade"
    sample: Sample
    """The task's grader made this input for its own solver."""
    submission: bytes | None = None
    """These are the episode's file changes, if its submission is those and not a text."""


@dataclass(frozen=True)
class CheckPayload(Payload):
    """Run one of the checks that decide whether a row is valid."""

    kind = "validate"
    sample: Sample
    """The task's grader made this input for its own solver."""


@dataclass(frozen=True)
class ScorePayload(Payload):
    """Run an added scorer on a stored episode."""

    kind = "score"
    score_name: str
    episode_model: str
    episode: bytes
    """This is the episode's `EvalSample`, as compressed JSON."""
    final_files: bytes | None = None
    """If the job has a sandbox, these files are restored into it first."""


@dataclass(frozen=True)
class Job:
    id: int
    """Each attempt gets a new id."""
    cell: str
    spec: CellSpec
    sample: Sample
    """The job is about the row that has this sample."""
    epoch: int
    stack: Stack | None
    payload: Payload = field(default_factory=EpisodePayload)
    is_reserved: bool = False
    """The job was moved before, so its node has set the whole size of its VMs aside."""


@dataclass(frozen=True)
class PickledJob:
    """A job travels in this form, because its sample may hold objects whose modules only its task can import."""

    id: int
    kind: str
    cell: str
    spec: CellSpec
    job: bytes


@dataclass
class JobResult:
    """A worker sends this when a job has ended."""

    job: int
    status: AttemptStatus
    cause: str | None = None
    """This says why the job failed or, if it is done, how the agent broke its sandbox."""
    sample: bytes | None = None
    """This is the job's `EvalSample`, as compressed JSON."""
    scores: dict[str, Any] = field(default_factory=dict)
    tokens_input: int = 0
    tokens_output: int = 0
    """The two counts are of the tokens that this attempt paid for."""
    replayed_input: int = 0
    replayed_output: int = 0
    """The two counts are of the tokens that earlier attempts paid for, in replies that this attempt replayed."""
    changes: bytes | None = None
    """This is the episode's submission, if that is its sandbox's file changes."""
    files: bytes | None = None
    """These are the episode's final files."""
    needs_sandbox: bool = False
    """A score job had no sandbox, and its scorer asked for one."""
    pull_limit: PullAllowance | None = None
    """This limit kept the job from getting its image. Such a job has not begun, so it counts as no attempt."""
    blameless: bool = False
    """The failure says nothing about the job or its node, as when the job was lost together with others."""
    moved_for: Scarce | None = None
    """The job's VM was ended because its node was short of this."""
    made_progress: bool = False
    """The driver sets this if the attempt recorded a reply that the next attempt can go on from."""
    void: bool = False
    """The driver sets this if a model's service or the budget was closed to the job. A later run tries it again."""


WorkerMessage = (
    Event | JobResult | PermitRequest | CallFailed | PermitRelease | ModelUnavailable | BoardCall | NewLine | NodeLoad
)


@dataclass(frozen=True)
class WorkerStart:
    """A worker gets this once, when it starts."""

    folder: str
    """Relative paths start from this folder."""
    settings: Settings
    environment: dict[str, str] = field(default_factory=dict)
    import_folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeFacts:
    """A worker reports this about the machine that it runs on."""

    name: str
    cores: int
    memory_mib: int
    accelerator: AcceleratorName | None
    """This is None if the sweep needs no VM."""
    time_factor: float | None
