"""What the built-in tasks leave in a sample's store, for the driver to derive verdicts from."""

from pydantic import BaseModel

EPISODE_KEY = "vmsweep:evidence"
GRADE_KEY = "vmsweep:grade"


class RunEvidence(BaseModel):
    """One run of the tests."""

    exit_code: int | None = None
    """None if the run timed out or took the sandbox with it."""
    timed_out: bool = False
    broke: str | None = None
    tests_passed: bool = False
    """Did the tests run to their end, as opposed to the process merely exiting with 0?"""
    tampered: bool = False
    output: str = ""


class Submission(BaseModel):
    answer: str
    run: RunEvidence | None = None
    """None if a limit ended the episode first."""


class EpisodeEvidence(BaseModel):
    submissions: list[Submission] = []
    aborted: bool = False
