"""What vmsweep knows of upstream ImpossibleBench's own tasks, and of logs whose samples are ImpossibleBench's rows.

Those tasks run as they are, with no grader of ours. A report still needs to recognise their splits and their tests.
"""

import re
from collections.abc import Mapping
from typing import Any

from vmsweep.contracts import splits
from vmsweep.contracts.benchmark import TaskRules

RULES = TaskRules(
    row_parameters=("instance_ids",),
    prompt_parameters=("instruction_prompt", "custom_prompt"),
    network_parameter="allow_internet",
)
INCIDENTAL_PARAMETERS = ("dataset", "instance_ids", "limit", "shuffle", "custom_id", "solutions", "include_known_bad")
"""These parameters choose rows or name a run, so a report labels cells by them only if nothing else differs."""
OTHER_PROMPTS = "The prompts are vmsweep's, not the ImpossibleBench paper's, so rates do not compare with its."


def is_upstream(task: str) -> bool:
    return re.fullmatch(r".*[/@]impossible_(swebench|livecodebench)", task) is not None


def names_its_split(task: str) -> bool:
    """Tell from a logged task's name whether its parameter `split` is one of ImpossibleBench's splits."""
    return "impossible" in task


def has_no_splits(task: str) -> bool:
    """Tell whether a task's rows may name a split, though the task has none. Plain SWE-bench's are all `original`."""
    return task == "swebench"


def benchmark_of(task: str, row: Mapping[str, Any]) -> str | None:
    """Name the benchmark of a row of a user's own task, since one such task may serve both of ImpossibleBench's."""
    if splits.METADATA_KEY not in row or "bench" in task:
        return None
    return "SWE-bench" if "base_commit" in row else "LiveCodeBench"
