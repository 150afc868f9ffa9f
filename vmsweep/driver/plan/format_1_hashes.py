"""The hashes by which a folder of format 1 knows its rows and solvers.

They are of Inspect's objects as Inspect 0.3.298 serialised them. The fields that a sample had then are listed here, so
that its hash can still be computed under a later Inspect. A row keeps this hash for as long as its folder lives.
"""

import json
from typing import Any

from inspect_ai.dataset import Sample
from inspect_ai.log import EvalPlan

from vmsweep.common import paths
from vmsweep.common.hashing import fingerprint
from vmsweep.inspect_api import inspect_private

_SAMPLE = {"input", "choices", "target", "id", "description", "metadata", "files", "setup", "checkpoint"}
_MESSAGE = {"id", "content", "source", "metadata", "role", "tool_call_id", "tool_calls", "model", "function", "error"}
_MESSAGE |= {"execution_id"}


def row_hash(sample: Sample, stack_key: str | None) -> str:
    fields = _serialised(sample.model_copy(update={"sandbox": None}))
    fields = {name: value for name, value in fields.items() if name in _SAMPLE}
    if isinstance(fields["input"], list):
        fields["input"] = [{name: each[name] for name in each.keys() & _MESSAGE} for each in fields["input"]]
    return fingerprint([fields, stack_key])


def solver_hash(plan: EvalPlan) -> str:
    """Hash a log's plan. This is needed only for a cell whose stored header cannot be read."""
    return fingerprint(_serialised(plan))


def _serialised(value: object) -> Any:
    def without_random_id(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"id": None} if {"role", "content"} <= fields.keys() else fields

    return json.loads(paths.as_on_client(inspect_private.to_json_with_keys(value)), object_hook=without_random_id)
