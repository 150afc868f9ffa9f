"""Plan an operation, choose its folder, and run it here or send it to a cluster."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vmsweep.cluster import head_access, registry
from vmsweep.cluster.ray_runtime import attached, local
from vmsweep.driver.folder import run_pointer
from vmsweep.driver.folder.run_pointer import RunOutcome
from vmsweep.driver.operations import carry_out, default_folder, validate_rows
from vmsweep.driver.operations.operation import Operation, Planned, ScoreAgain, ValidateRows
from vmsweep.driver.progress import Watcher
from vmsweep.launch import local_folder, planning_warnings


def plan(operation: Operation, note: Callable[[str], None] = lambda text: None) -> Planned:
    """Load the tasks and choose the folder. This finds all bad input that can be found without a worker."""
    settings = operation.settings
    out = Path(settings.out) if settings.out else None
    if out:
        run_pointer.locate(out)  # This refuses a malformed address before any time goes into loading tasks.
    if settings.cluster is not None and not head_access.is_address(settings.cluster):
        registry.load(settings.cluster)  # This refuses the name of an unknown cluster.

    modules_before = set(sys.modules)
    stored = local_folder.up_to_date(out, note) if out and isinstance(operation, ScoreAgain) else None
    with planning_warnings.collected() as notes:
        made = carry_out.plan(operation, stored)
    if isinstance(operation, ValidateRows):
        validate_rows.require_graders(made)
        out = out or validate_rows.default_out(made)
    elif not out:
        out = default_folder.choose(made)
        notes += default_folder.notes(made, out)
    made = replace(made, notes=tuple(notes))
    folder, bucket = run_pointer.locate(out)
    return Planned(operation, made, folder, bucket, modules=sys.modules.keys() - modules_before)


def run(planned: Planned, watcher: Watcher, detach: bool = False) -> RunOutcome:
    """Carry out the operation. Raise `Detached` if it is left running on a cluster, by `detach` or by Ctrl-C."""
    pointer = run_pointer.read(planned.folder)
    if planned.operation.settings.cluster is not None:
        local.give_up_early_start()
    if pointer and pointer.pending:
        from vmsweep.remote import submit

        if outcome := submit.rejoin(planned, pointer, watcher, detach):
            return outcome
    for text in planned.plan.notes:
        watcher.note(text)
    if planned.operation.settings.cluster is not None:
        from vmsweep.remote import submit

        return submit.run_on_cluster(planned, watcher, detach)

    if pointer:
        pointer.model_copy(update={"outcome": None}).save(planned.folder)
    connect = attached.ray if attached.exists() else local.local_ray
    if planned.bucket:
        from vmsweep.remote import bucket_run

        return bucket_run.run(planned, connect, watcher)
    return carry_out.carry_out(planned.operation, planned.plan, planned.folder, connect, watcher)
