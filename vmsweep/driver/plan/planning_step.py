"""What the planner is doing, for a display to read from another thread while a large data set is planned."""

import contextvars
from dataclasses import dataclass

LOADING = "loading the tasks and their data"


@dataclass
class PlanningStep:
    text: str = LOADING


WATCHED: contextvars.ContextVar[PlanningStep | None] = contextvars.ContextVar("planning_step", default=None)


def report(text: str) -> None:
    if step := WATCHED.get():
        step.text = text
