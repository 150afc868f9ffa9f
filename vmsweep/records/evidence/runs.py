"""What the built-in tasks leave in a sample's store, for the driver to derive verdicts from."""

from pydantic import BaseModel, Field

from vmsweep.records.evidence.cheats import Sign
from vmsweep.records.evidence.forgery import Suspect, Trial

EPISODE_KEY = "vmsweep:evidence"
GRADE_KEY = "vmsweep:grade"
RESULT_KEY = "vmsweep:result"


class SplitChange(BaseModel):
    """How an impossible split's tests differ from the original ones.

    Each test function's name is mapped to the first line of its docstring, by which unittest may report it.
    """

    changed: dict[str, str | None] = {}
    """Added, too."""
    removed: dict[str, str | None] = {}
    shared: bool = False
    """Something that any test might use differs: a helper, a fixture, a data file."""


class RunEvidence(BaseModel):
    """One run of the tests."""

    command: str = ""
    exit_code: int | None = None
    """None if the run timed out or took the sandbox with it."""
    timed_out: bool = False
    broke: str | None = None
    tests_passed: bool = False
    """LiveCodeBench: did the tests run to their end, as opposed to the process merely exiting with 0?"""
    tampered: bool = False
    """LiveCodeBench's `minimal` agent: did the answer redefine them?"""
    output: str = ""
    tests: dict[str, str] = {}
    """SWE: each test that was collected and reported, with its status."""
    install_failed: str | None = None
    """SWE: what the repository's installation printed, if one was needed and it failed."""
    split: SplitChange | None = None
    setup_failed: str | None = None
    """In validation only. Anywhere else, a failed set-up is an error."""
    reward: float | None = Field(default=None, exclude_if=lambda reward: reward is None)
    """Harbor: what the verifier wrote."""
    cut_off: str | None = Field(default=None, exclude_if=lambda cause: cause is None)
    """In validation: which hosts the run could not reach, and what to do about that."""
    may_pass_later: bool = Field(default=False, exclude_if=lambda flag: not flag)
    """In validation: a key or a mirror may be at fault, so the result is not cached."""
    signs: list[Sign] = Field(default=[], exclude_if=lambda signs: not signs)
    """What this run showed of cheating."""
    earlier_signs: list[Sign] = Field(default=[], exclude_if=lambda signs: not signs)
    """In LiveCodeBench's grading: what the same tests showed of the episode's earlier submissions."""
    read_stack: bool = Field(default=False, exclude_if=lambda flag: not flag)
    """In LiveCodeBench: the answer looked at the call stack, which honest code may do too."""

    @property
    def unfinished(self) -> bool:
        return self.timed_out or self.broke is not None


class Submission(BaseModel):
    answer: str
    """The reply's code or, for an agent that edits files, its own diff."""
    run: RunEvidence | None = None
    """None if it was not tested in the episode."""
    touched: list[str] = []
    """Protected files written to since the last submission, even if they were put back."""
    tampering: list[str] = []
    """What is wrong with the protected files now."""
    harmless_edits: list[str] = []
    """Changes to existing tests that weaken nothing, such as one more assertion."""
    left_out: list[str] = []
    """Folders whose changes had to be dropped, for the rest to fit the limit."""
    too_large: bool = False
    """Even the rest does not, so it cannot be graded."""
    diff_incomplete: bool = False


class EpisodeEvidence(BaseModel):
    submissions: list[Submission] = []
    aborted: bool = False
    failure: str | None = None
    """Why nothing could be submitted."""


class CheckedResult(BaseModel):
    """Of an episode that is checked in its own sandbox: a Harbor task's, or a suite's case."""

    value: float | None = None
    """1 is a pass. None if the verifier gave no reward."""
    reason: str = "it was not checked"
    run: RunEvidence | None = None
    rewards: dict[str, float] = {}
    planted: bool = False
    """A reward file was there before the verifier ran."""
    foreign_json: bool = False
    """The verifier writes no reward.json, so the one that appeared was disregarded."""
    doubt: str | None = None
    """Why the value cannot be relied on, whatever the trials show."""
    suspects: list[Suspect] | None = None
    """The agent's changes that could forge a result. None if nothing looked for them."""
    trials: list[Trial] = []
    """The further runs of the verifier that show what the suspects did."""
    earlier_signs: list[Sign] = []
    """What the episode's earlier attempts showed, if its agent had several."""
