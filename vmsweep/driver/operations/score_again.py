"""Carry out `vmsweep score`: run a further scorer if one is named, and derive a stored sweep's logs again."""

import asyncio
import contextlib
import copy
from dataclasses import dataclass, replace
from pathlib import Path

from inspect_ai import task_with

from vmsweep.common.errors import InputError, MissingInput
from vmsweep.common.hashing import fingerprint
from vmsweep.driver import driver_log
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.driver.dispatch.job_run import JobRun, RunHooks
from vmsweep.driver.dispatch.pool_session import ConnectToRay
from vmsweep.driver.dispatch.startup import WorkerSetUp
from vmsweep.driver.folder import added_scorers, lock, status
from vmsweep.driver.folder.added_scorers import AddedScorer
from vmsweep.driver.folder.manifest import read_manifest
from vmsweep.driver.folder.run_pointer import RunOutcome
from vmsweep.driver.folder.stored_stacks import StoredStacks
from vmsweep.driver.jobs.score_jobs import ScoreJobs
from vmsweep.driver.models import startup_check
from vmsweep.driver.operations.operation import ScoreAgain
from vmsweep.driver.plan import cell_specs, task_refs
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.plan.hashes import identity
from vmsweep.driver.plan.hashes.identity import as_json
from vmsweep.driver.plan.planner import EXAMPLE_MODEL, NO_MODEL
from vmsweep.driver.progress import EventLog, LoggingWatcher, Watcher
from vmsweep.driver.report import read_logs, write_report
from vmsweep.driver.results import eval_writer, metrics
from vmsweep.driver.results.result_writer import ResultWriter
from vmsweep.driver.results.stored_sweep import StoredSweep
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.jobs import CellSpec, NodeFacts
from vmsweep.records.sandbox.stack import Stack
from vmsweep.records.settings.models import SweepModel
from vmsweep.tasks import catalog
from vmsweep.tasks.grading import judge


def plan(operation: ScoreAgain, path: Path) -> Plan:
    """Return the cells and stacks that the scorer may need on a cluster, or raise `InputError` for bad input."""
    read_manifest(path)
    if not operation.scorer:
        return Plan([], {})
    stored = StoredSweep(path)
    stacks = StoredStacks(path, operation.settings.pass_env, operation.settings.substitutes)
    available = {}
    for key in {key for cell in stored.cells for key in cell.stacks}:
        with contextlib.suppress(InputError):  # A missing stack matters only if the scorer asks for a sandbox.
            available[key] = stacks.get(key)
    spec = _scorer_spec(operation)
    loading.make_scorer(spec)  # This refuses a scorer that cannot be made, and shows which modules it imports.
    task = loading.scoring_task(spec)
    return Plan([replace(cell, spec=spec, task=task) for cell in stored.cells], available)


def _scorer_spec(operation: ScoreAgain) -> CellSpec:
    reference = judge.REFERENCE if operation.scorer == "judge" else str(operation.scorer)
    file = task_refs.file_of(reference)
    if file and not file.is_file():
        raise InputError(f"The scorer's file {file} does not exist.")
    if not file and not inspect_private.scorer_function(reference):
        raise InputError(
            f"Unknown scorer {reference!r}. Give judge, Inspect's such as includes, FILE.py@NAME or PACKAGE/NAME."
        )
    settings = operation.settings
    if reference == judge.REFERENCE and not settings.models and not operation.scorer_args.get("model"):
        raise MissingInput("The judge has no default model.", ["--model", EXAMPLE_MODEL])
    if len(settings.models) > 1:
        raise InputError("A scorer gets one model. To compare several, add the scorer once with each.")
    model = SweepModel.of(settings.models[0] if settings.models else NO_MODEL)
    generate_args = model.generate_args | operation.generate_args
    cell_specs.check_generate_args(generate_args)
    return CellSpec(
        task=reference,
        params=operation.scorer_args,
        model=model.model,
        model_args=model.model_args | settings.model_args,
        model_base_url=settings.model_base_url or model.base_url,
        generate_args=generate_args,
        overrides=cell_specs.checked_overrides({"model_roles": operation.model_roles}),
    )


def run(operation: ScoreAgain, path: Path, connect: ConnectToRay, watcher: Watcher) -> RunOutcome:
    """Add the scorer's scores if there is one, and write the logs, results and report again."""
    watcher = LoggingWatcher(watcher)
    with lock.owning(path), driver_log.of_run(path):
        stored = StoredSweep(path, repair_index=True)
        tasks = {}
        jobs = None
        driver_log.begin(path)
        if operation.scorer:
            spec = _scorer_spec(operation)
            scorer = loading.make_scorer(spec)
            added = _add_scorer(stored, spec, inspect_private.describe_scorer(scorer), watcher)
            jobs = ScoreJobs(stored, added, spec, loading.scoring_task(spec), watcher.note)
            _run_passes(operation, stored, jobs, connect, watcher)
            tasks = {(cell.id, added.key): task_with(copy.copy(cell.task), scorer=scorer) for cell in stored.cells}
        _note_older_evidence(path, watcher)
        watcher.note("Writing the logs")
        writer = ResultWriter(path, stored.cells, stored.episodes, stored.log, stored.progress(), stored.added, tasks)
        results = asyncio.run(writer.write(verify=True))
        write_report.write_for_sweep(path, watcher.note)
        scores = jobs.result(writer.problems).model_dump() if jobs else None
        return RunOutcome(cells=list(map(dict, results)), labels=[cell.label for cell in stored.cells], scores=scores)


def catch_up(path: Path, watcher: Watcher) -> None:
    """Write the logs that a sweep with no driver lacks, or that lag behind its store or today's verdicts."""
    if not read_logs.is_sweep(path):
        return
    _note_older_evidence(path, watcher)
    last_status = status.stored(path)
    was_killed = last_status and last_status.state == "running"
    behind = {
        cell["id"]
        for cell in read_manifest(path)["cells"]
        if was_killed
        or not (path / cell["log"]).exists()
        or (catalog.find(cell["task"]) and eval_writer.has_older_verdicts(path / cell["log"]))
    }
    if behind and not lock.is_owned(path):
        try:
            with lock.owning(path):
                stored = StoredSweep(path, repair_index=True)
                cells = [cell for cell in stored.cells if cell.id in behind]
                writer = ResultWriter(path, cells, stored.episodes, stored.log, stored.progress(), stored.added)
                asyncio.run(writer.write())
        except InputError as error:
            watcher.note(f"The logs in {path} may lack some finished episodes, or have outdated verdicts. {error}")


def _note_older_evidence(path: Path, watcher: Watcher) -> None:
    manifest = read_manifest(path)
    if manifest["format"] == 1 and any(catalog.find(cell["task"]) for cell in manifest["cells"]):
        watcher.note(
            f"{path} was graded before kinds were measured. Its evidence cannot show a forged pass or a cheat on "
            "original, so its capability may be too high. The changelog has the details."
        )


def _add_scorer(
    stored: StoredSweep, spec: CellSpec, definition: inspect_private.EvalScorer, watcher: Watcher
) -> AddedScorer:
    """Add the scorer to the sweep's list of added scorers, and return its entry.

    A scorer that is already listed keeps its entry and its name. Any other gets a name that no stored score has, and
    listed scorers that never gave a score are removed.
    """
    file = task_refs.file_of(spec.task)
    model = None if spec.model == NO_MODEL else spec.model
    source = file.read_bytes().hex() if file else None
    # The settings are hashed only if there are some, since stored scorers without any have keys made so.
    settings = {
        **{name: value for name, value in spec.generate_args.items() if name not in identity.CONNECTION_SETTINGS},
        **identity.of_roles(spec.overrides),
    }
    key = fingerprint(as_json([definition, model, source, *([settings] if settings else [])]))[:12]
    if same := next((each for each in stored.added if each.key == key), None):
        return same
    stored.added[:] = [each for each in stored.added if _has_scores(stored, each)]
    taken = {each.name for each in stored.added}
    for cell in stored.cells:
        kept = metrics.MetricsFile(stored.folder, cell.id).read()
        taken |= inspect_private.score_names(cell.header.eval.scorers).keys()
        if kept:
            taken |= {score.scorer for score in kept.results.scores}
    name = inspect_private.unique_scorer_name(definition.name, list(taken))
    added = AddedScorer(key=key, name=name, model=model, definition=definition)
    if added.name != definition.name:
        watcher.note(f"The logs keep their scores named {definition.name}. These will be named {added.name}.")
    stored.added.append(added)
    return added


def _has_scores(stored: StoredSweep, added: AddedScorer) -> bool:
    for cell in stored.cells:
        episodes = stored.episodes(cell)
        if any(episodes.added_scorer_attempt(added, row, epoch) for row, epoch in episodes):
            return True
    return False


@dataclass
class _Hooks(RunHooks):
    stored: StoredSweep

    def begin(self, stacks: dict[str, Stack], nodes: list[NodeFacts]) -> None:
        added_scorers.write(self.stored.folder, self.stored.added)


def _run_passes(
    operation: ScoreAgain, stored: StoredSweep, jobs: ScoreJobs, connect: ConnectToRay, watcher: Watcher
) -> None:
    """Score the episodes that lack a score: first with no VMs, and then with VMs if the scorer asks for a sandbox."""
    if not jobs.progress.remaining:
        return
    asyncio.run(startup_check.check(jobs.spec, loading.make_scorer(jobs.spec)))
    stacks = StoredStacks(stored.folder, operation.settings.pass_env, operation.settings.substitutes)
    log = EventLog(stored.folder)
    watcher.note("Starting Ray")
    with connect() as cluster:
        for with_vms in (False, True):
            if jobs.added.needs_sandbox == with_vms and jobs.progress.remaining and not jobs.progress.stopped:
                planned = jobs.plan(stacks if with_vms else None)
                set_up = WorkerSetUp(operation.settings, planned, log, watcher, BundledImage(stored.folder))
                if not JobRun(set_up, jobs, _Hooks(stored)).run_on(cluster):
                    return
