"""Patches that were made elsewhere, in the official format, and the agent that only applies them."""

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
from vmsweep.tasks.swe.repo.repository import FOLDER

MAX_JSON_BYTES = 1 << 30
_FUZZY = "patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1"

InstanceT = TypeVar("InstanceT", bound=Instance)


class Prediction(BaseModel, coerce_numbers_to_str=True):
    instance_id: str
    model_patch: str | None
    model_name_or_path: str | None = None


def read(source: str, instances: Sequence[Instance]) -> dict[str, Prediction]:
    if source == "gold":
        return {i.id: Prediction(instance_id=i.id, model_patch=i.patch, model_name_or_path="gold") for i in instances}
    known = {instance.id for instance in instances}
    found: dict[str, Prediction] = {}
    path = Path(source).expanduser()
    for place, record in _whole(path) if path.suffix.lower() == ".json" else datasets.records(path):
        prediction = datasets.validated(Prediction, record, place)
        if prediction.instance_id not in known:
            raise InputError(f"{place}: {unknown('instance id', prediction.instance_id, known)}")
        if found.setdefault(prediction.instance_id, prediction) is not prediction:
            raise InputError(f"{place} repeats {prediction.instance_id}. Remove one.")
    return found


def _whole(path: Path) -> Iterator[tuple[str, Any]]:
    """One JSON value: a list of predictions, or an object of them by instance id."""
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
            yield f"{path}, entry {key}", {"instance_id": key} | record if isinstance(record, dict) else record
    else:
        for number, record in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"{path}, entry {number}", record


def covered(instances: Sequence[InstanceT], given: Mapping[str, Prediction], named: bool) -> list[InstanceT]:
    """Those that have a prediction. One that was asked for by name must."""
    chosen = [instance for instance in instances if instance.id in given]
    if not chosen or (named and len(chosen) < len(instances)):
        raise InputError(f"The predictions hold none for {next(i.id for i in instances if i.id not in given)}.")
    return chosen


@solver(name="apply_prediction")
def apply() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        here, patch = submissions.required(), state.metadata["prediction"]["model_patch"] or ""
        here.evidence.failure = await _apply(patches.terminated(patch)) if patch.strip() else "the patch is empty"
        here.save()
        return state

    return solve


async def _apply(patch: str) -> str | None:
    """Like the official harness, this forgives context that is a little off. Returns why it failed, if it did."""

    async def attempt(command: str) -> RunEvidence:
        argv = ["bash", "-c", f"cd {FOLDER} && {command}"]
        run = await commands.timed(commands.workspace(), argv, commands.SETUP_SECONDS, patch.encode(errors="replace"))
        if run.exit_code in (None, 126, 127):
            raise commands.SetupFailed(f"`{command}` cannot run in the sandbox: {run.output or 'it timed out'}")
        return run

    exact = await attempt("git apply --whitespace=nowarn -")
    if exact.exit_code and ((await attempt(f"{_FUZZY} --dry-run")).exit_code or (await attempt(_FUZZY)).exit_code):
        return f"the patch does not apply: {shortened(exact.output.strip(), 1000)}"
    return None
