"""Say what the planner is doing, so that a display in another thread can show it while a large data set is planned."""

import contextvars
from dataclasses import dataclass

LOADING = "loading the tasks and their data"


@dataclass
class PlanningStep:
    text: str = LOADING


WATCHED: contextvars.ContextVar[PlanningStep | None] = contextvars.ContextVar("planning_step", default=None)
"""A display sets this variable to the step that it shows."""


def report(text: str) -> None:
    """Change the text that the display shows, if a display is watching."""
    if step := WATCHED.get():
        step.text = text
