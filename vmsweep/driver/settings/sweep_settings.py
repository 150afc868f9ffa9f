"""Declare `Sweep`, which is a sweep as its user describes it: some tasks, and the settings with which to run them.

The settings that hold for the whole sweep are declared in `records/settings/run_settings.py`. This module adds those
of which each task may have its own values. The command line imports it at every start, so it imports little itself.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, with_config

from vmsweep.records.settings.declaration import Setting
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.settings.value_types import (
    STRICT_KEYS,
    Count,
    CountOrText,
    NameList,
    as_list,
    comma_list,
    parse_limit,
)

_TASK_COMMANDS = ("run", "validate")  # These commands load tasks, so they take the flags that choose cells and rows.


def _as_axis(value: object) -> object:
    """Read a text as `--vary` does, so that `true,false` is two switches and not two words."""
    if isinstance(value, str):
        from vmsweep.driver.settings import typed_values

        return typed_values.untyped_axis(value)
    return [value] if isinstance(value, datetime.date) else as_list(value)


Axis = Annotated[Sequence[Any], Field(min_length=1), BeforeValidator(_as_axis)]


@dataclass(frozen=True, kw_only=True)
class TaskChoices:
    """A sweep can give these settings to all of its tasks, and each task may have its own values of them."""

    params: Annotated[
        dict[str, Any],
        Setting(
            "A task parameter, or one of model, epochs, limit and generate_args.",
            "NAME=VALUE",
            ("-T", "--set"),
            commands=_TASK_COMMANDS,
            repeats=True,
        ),
    ] = field(default_factory=dict)
    vary: Annotated[
        dict[str, Axis],
        Setting("Run a cell for each value of a task parameter.", "NAME=A,B", commands=_TASK_COMMANDS, repeats=True),
    ] = field(default_factory=dict)
    epochs: Annotated[Count | None, Setting("Episodes per sample. Default: the task's own number.", "N")] = None
    limit: Annotated[
        CountOrText | None,
        Setting(
            "Only the first N samples, or samples A to B. 0 means all.",
            "N|A-B",
            commands=_TASK_COMMANDS,
            blank_means="every sample",
        ),
    ] = None
    sample_ids: Annotated[
        NameList, Setting("Only these samples.", "A,B", ("--sample-id",), commands=_TASK_COMMANDS, parse=comma_list)
    ] = ()

    @property
    def row_limit(self) -> int | tuple[int, int] | None:
        """Return `limit` in the form that Inspect takes. Raise `InputError` if it is malformed."""
        return None if self.limit is None else parse_limit(str(self.limit))


@with_config(STRICT_KEYS)
@dataclass(frozen=True)
class SweepTask(TaskChoices):
    """One task of a sweep, with settings of its own that override the sweep's."""

    task: str


def _as_tasks(value: object) -> object:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | dict | SweepTask) for each in listed):
        raise ValueError("each entry must be a task's name, or a mapping with the key `task`")
    return [{"task": each} if isinstance(each, str) else each for each in listed]


@with_config(STRICT_KEYS)
@dataclass(frozen=True, kw_only=True)
class Sweep(Settings, TaskChoices):
    """A whole sweep. docs/reference/sweep-file.md describes each field."""

    tasks: Annotated[Sequence[SweepTask | str], Field(min_length=1), BeforeValidator(_as_tasks)]

    @staticmethod
    def load(path: Path | str) -> "Sweep":
        """Read a sweep file."""
        from vmsweep.driver.settings import sweep_file

        return sweep_file.load(Path(path))
