"""Each cell's plan as a sweep's folder keeps it, in plans/. With it the folder needs no task, data set or key."""

import contextlib
import functools
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import zstandard
from inspect_ai import Epochs, Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalConfig, EvalDataset, EvalLog, EvalSpec, read_eval_log, read_eval_log_samples
from pydantic import BaseModel

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.plan import task_refs
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.identity import SETTINGS, Identity, as_json
from vmsweep.driver.plan.rows import Row
from vmsweep.driver.results import log_samples, metrics
from vmsweep.inspect_api import inspect_private
from vmsweep.records import events
from vmsweep.records.jobs import CellSpec
from vmsweep.tasks import catalog
from vmsweep.tasks.grading.fresh_vm_grader import FreshVmGrader
from vmsweep.tasks.swe.grading import official_reports

_SAMPLE_FIELDS = ("id", "input", "target", "metadata")
_UNREADABLE = (OSError, ValueError, KeyError, zipfile.BadZipFile, zstandard.ZstdError)


class _Row(BaseModel):
    sample: Sample
    stack: str | None = None
    invalid: str | None = None


class _Stored(BaseModel):
    header: EvalLog
    grader: dict[str, Any] | None
    rows: list[_Row]
    instances: list[str] | None = None
    """The ids of the whole data set, which SWE-bench's official report counts. Format 1 has them only in the report."""


def file(cell: Cell) -> str:
    """A cell's rows are only ever added to, so their number tells whether a stored plan still stands."""
    spec = cell.header.eval
    grader = [catalog.describe(cell.grader)] if cell.grader else []
    version = as_json([len(cell.rows), cell.epochs, spec.config.epochs_reducer, spec.scorers, *grader])
    return f"plans/{cell.id}-{fingerprint(version)[:8]}.zst"


def write(sweep: Path, cell: Cell) -> None:
    if not (path := sweep / file(cell)).exists():
        rows = [{"sample": _kept(row.sample, cell), "stack": row.stack, "invalid": row.invalid} for row in cell.rows]
        grader = cell.grader and catalog.describe(cell.grader)
        exporter = cell.exporter and cell.exporter(cell.recipe.model)
        instances = exporter.all_ids if isinstance(exporter, official_reports.OfficialFiles) else None
        _write(path, {"header": _bare(cell.header), "grader": grader, "rows": rows, "instances": instances})


def _kept(sample: Sample, cell: Cell) -> dict[str, Any]:
    """Keep enough of a user's sample to run it again, since a task that draws at random may never draw it again."""
    fields = {name: getattr(sample, name) for name in _SAMPLE_FIELDS}
    if cell.grader:
        return fields
    fields |= {"choices": sample.choices, "files": sample.files, "setup": sample.setup}
    # A sandbox that is described in memory can hold the values of the host's variables.
    is_named = sample.sandbox and isinstance(sample.sandbox.config, str | None)
    return fields | {"sandbox": sample.sandbox if is_named else None}


def header(sweep: Path, entry: dict[str, Any]) -> EvalLog | None:
    """Read the header that a cell was run with, from its plan or else from its log. None if both are unreadable."""
    with contextlib.suppress(*_UNREADABLE):
        return EvalLog.model_validate(
            _load(sweep, entry)["header"], context=inspect_private.get_deserializing_context()
        )
    with contextlib.suppress(*_UNREADABLE):
        return read_eval_log(sweep / entry["log"], header_only=True)
    return None


def samples(sweep: Path, entry: dict[str, Any]) -> list[Sample]:
    """Read the samples of a cell's rows. The list is empty if its plan is unreadable."""
    with contextlib.suppress(*_UNREADABLE):
        return [_Row.model_validate(row).sample for row in _load(sweep, entry)["rows"]]
    return []


def _path(sweep: Path, entry: dict[str, Any]) -> Path:
    return sweep / str(entry.get("plan", f"plans/{entry['id']}.zst"))


def _load(sweep: Path, entry: dict[str, Any]) -> Any:
    return json.loads(zstandard.decompress(_path(sweep, entry).read_bytes()))


def _bare(log: EvalLog) -> EvalLog:
    return EvalLog(version=log.version, eval=log.eval, plan=log.plan)


def _write(path: Path, stored: object) -> None:
    atomic.write(path, zstandard.compress(inspect_private.to_json_safe(stored, indent=None)))


def read(sweep: Path, entry: dict[str, Any]) -> Cell:
    """Of an entry of the manifest. Only a built-in task's cell gets its scorers back."""
    path = _path(sweep, entry)
    try:
        if not path.exists():
            _write(path, _migrated(sweep, entry))
        stored = _Stored.model_validate(_load(sweep, entry), context=inspect_private.get_deserializing_context())
    except _UNREADABLE as error:
        raise InputError(
            f"The plan of cell {entry['id']} in {sweep} cannot be read ({error!r:.200}). "
            f"Remove {path} if it is there, and run the sweep's own command, which writes it again."
        ) from None
    grader = catalog.rebuild(stored.grader) if stored.grader else None
    task = Task([Sample("None.")], scorer=grader.scorers() if grader else None)
    if reducers := stored.header.eval.config.epochs_reducer:
        with contextlib.suppress(LookupError, ValueError):  # one of the task's own: an added scorer then has the mean
            task.epochs_reducer = Epochs(entry["epochs"], reducers).reducer
    rows = [Row(row.sample, entry["rows"][str(row.sample.id)], row.stack, row.invalid) for row in stored.rows]
    if grader:  # an earlier release may have given fewer scores, and known of fewer bad rows
        stored.header.eval.scorers = list(map(inspect_private.describe_scorer, grader.scorers()))
    if isinstance(grader, FreshVmGrader):
        rows = [replace(row, invalid=row.invalid or grader.known_bad(row.sample)) for row in rows]
    recipe = CellSpec(entry["task"], entry["params"], entry["model"], network=entry["network"])
    label = entry.get("label", " ".join(f"{name}={value}" for name, value in entry["params"].items())[:60])
    given = Identity({name: entry[name] for name in SETTINGS})
    cell = Cell(entry["id"], given, label, recipe, task, grader, stored.header, rows, entry["epochs"], bool(grader))
    if cell.name != "swebench":
        return cell
    report = sweep / "exports" / Path(entry["log"]).stem / "report.json"
    instances = stored.instances or sorted(official_reports.ids_in_report(report) | entry["rows"].keys())
    return replace(cell, exporter=functools.partial(official_reports.OfficialFiles, instances))


def _migrated(sweep: Path, entry: dict[str, Any]) -> _Stored:
    """For a folder that has no plans/: from the cell's log or, for a built-in task that has lost that, the store."""
    path, grader = sweep / entry["log"], catalog.infer(entry["task"], entry["params"])
    if path.exists() or not grader:
        log, samples = read_eval_log(path, header_only=True), read_eval_log_samples(path, all_samples_required=False)
        if log.results and log.results.scores:
            metrics.MetricsFile(sweep, entry["id"]).keep(
                metrics.Metrics(results=log.results, reductions=log.reductions)
            )
    else:
        log, store = _header_of(entry, grader), AttemptStore(sweep, mend=False)
        keys = ((entry["id"], id, epoch) for id in entry["rows"] for epoch in range(1, entry["epochs"] + 1))
        samples = (store.sample(a) for key in keys for a in store.attempts(key) if a.kind == "episode" and a.has_sample)
    ids = {str(id): id for id in log.eval.dataset.sample_ids or []}
    rows = {id: _Row(sample=Sample("Not run.", id=ids.get(id, id))) for id in entry["rows"]}
    for sample in samples:
        fields = {name: getattr(sample, name) for name in _SAMPLE_FIELDS}
        rows[str(sample.id)] = _Row(sample=Sample(**fields), invalid=log_samples.invalid_reason(sample))
    return _Stored(header=_bare(log), grader=grader, rows=list(rows.values()))


def _header_of(entry: dict[str, Any], grader: dict[str, Any]) -> EvalLog:
    data, params = entry["data"], entry["params"]
    spec = EvalSpec(
        created=events.now(),
        task=task_refs.BUILT_IN[entry["task"]],
        task_version=entry["task_version"],
        task_args=params,
        model=entry["model"],
        dataset=EvalDataset(name=data["name"], location=data["location"], sample_ids=list(entry["rows"])),
        config=EvalConfig(epochs=entry["epochs"]),
        scorers=list(map(inspect_private.describe_scorer, catalog.rebuild(grader).scorers())),
        metadata={"data_revision": data["revision"], "prompts": params.get("implementation", "vmsweep")},
    )
    return EvalLog(eval=spec)
