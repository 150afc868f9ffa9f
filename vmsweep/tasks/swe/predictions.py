"""Read predictions, which are patches in SWE-bench's official format, and apply them in place of an agent."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from inspect_ai.solver import Generate, Solver, TaskState, solver
from pydantic import BaseModel

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.text import shortened
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import submissions
from vmsweep.tasks.inputs import datasets
from vmsweep.tasks.sandbox import commands
from vmsweep.tasks.swe.repo import patches
from vmsweep.tasks.swe.repo.instances import Instance
from vmsweep.tasks.swe.repo.repository import REPO_FOLDER

MAX_JSON_BYTES = 1 << 30
_FUZZY_PATCH = "patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1"
_CANNOT_RUN = (None, 126, 127)
"""These exit codes mean that a command timed out, was not executable or was not found."""

InstanceT = TypeVar("InstanceT", bound=Instance)


class Prediction(BaseModel, coerce_numbers_to_str=True):
    instance_id: str
    model_patch: str | None
    model_name_or_path: str | None = None


def read(source: str, instances: Sequence[Instance]) -> dict[str, Prediction]:
    """Return the predictions in a file by instance id. The source `gold` stands for each instance's gold patch."""
    if source == "gold":
        return {i.id: Prediction(instance_id=i.id, model_patch=i.patch, model_name_or_path="gold") for i in instances}
    known = {instance.id for instance in instances}
    found: dict[str, Prediction] = {}
    path = Path(source).expanduser()
    records = _json_records(path) if path.suffix.lower() == ".json" else datasets.records(path)
    for place, record in records:
        prediction = datasets.validated(Prediction, record, place)
        if prediction.instance_id not in known:
            raise InputError(f"{place}: {unknown('instance id', prediction.instance_id, known)}")
        if prediction.instance_id in found:
            raise InputError(f"{place} repeats {prediction.instance_id}. Remove one.")
        found[prediction.instance_id] = prediction
    return found


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record of a .json file, after a description of its place for error messages.

    The file holds one prediction, a list of predictions, or an object that maps instance ids to predictions.
    """
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than {MAX_JSON_BYTES >> 30} GiB. Save it as JSON Lines.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. If it has one object a line, name it .jsonl.") from None
    if isinstance(value, dict) and "instance_id" not in value:
        for key, record in value.items():
            if isinstance(record, dict):
                record = {"instance_id": key} | record
            yield f"{path}, entry {key}", record
    else:
        records = value if isinstance(value, list) else [value]
        for number, record in enumerate(records, 1):
            yield f"{path}, entry {number}", record


def select_instances(
    instances: Sequence[InstanceT], predictions: Mapping[str, Prediction], require_all: bool
) -> list[InstanceT]:
    """Return the instances that have a prediction. With `require_all`, an instance that has none is an error."""
    chosen = [instance for instance in instances if instance.id in predictions]
    missing = [instance.id for instance in instances if instance.id not in predictions]
    if not chosen or (require_all and missing):
        raise InputError(f"The predictions hold none for {missing[0]}.")
    return chosen


@solver(name="apply_prediction")
def apply() -> Solver:
    """Apply the prediction in the sample's metadata to the repository, without calling a model."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        submitter = submissions.required()
        patch = state.metadata["prediction"]["model_patch"] or ""
        if patch.strip():
            submitter.evidence.failure = await _apply_patch(patches.with_final_newline(patch))
        else:
            submitter.evidence.failure = "the patch is empty"
        submitter.save()
        return state

    return solve


async def _apply_patch(patch: str) -> str | None:
    """Apply a patch and return None, or return why it does not apply.

    Like the official harness, this function forgives context lines that are a little off.
    """

    async def attempt(command: str) -> RunEvidence:
        argv = ["bash", "-c", f"cd {REPO_FOLDER} && {command}"]
        run = await commands.run_with_timeout(
            commands.workspace(), argv, commands.SETUP_SECONDS, patch.encode(errors="replace")
        )
        if run.exit_code in _CANNOT_RUN:
            raise commands.SetupFailed(f"`{command}` cannot run in the sandbox: {run.output or 'it timed out'}")
        return run

    exact = await attempt("git apply --whitespace=nowarn -")
    if exact.exit_code == 0:
        return None
    # The dry run keeps `patch` from applying only some of the hunks.
    dry_run = await attempt(f"{_FUZZY_PATCH} --dry-run")
    if dry_run.exit_code == 0 and (await attempt(_FUZZY_PATCH)).exit_code == 0:
        return None
    return f"the patch does not apply: {shortened(exact.output.strip(), 1000)}"
