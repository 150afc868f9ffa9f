"""Choose the folder of a sweep that was given no `--out`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.folder import manifest, resume
from vmsweep.driver.plan.cells import Plan
from vmsweep.tasks import catalog

RUNS = Path("runs")


@dataclass(frozen=True)
class _Share:
    """How much of a plan one folder holds."""

    is_same_sweep: bool
    episodes: int
    cells: set[int]
    """The places, in the plan, of the cells that the folder holds."""
    begun: set[int]
    """The places of those among them that have a stored attempt."""


def named_for(plan: Plan) -> Path:
    """Name a folder after the plan's cells. A suite is run again after each edit of what it checks."""
    rows = [row.hash for cell in plan.cells if catalog.rules_for(cell.spec.task).is_test_suite for row in cell.rows]
    cells = fingerprint(sorted([*(cell.id for cell in plan.cells), *rows]))
    return RUNS / f"{manifest.slug(plan.cells[0].name)}-{cells[:8]}"


def choose(plan: Plan) -> Path:
    """Prefer the folder under runs/ that already holds the most of the plan, so that none of it is paid for twice."""
    own = named_for(plan)
    if own.exists():
        return own
    shares = {path: share for path in _of_its_tasks(plan) if (share := _share(plan, path))}
    if not shares:
        return own
    best = max(shares, key=lambda path: (shares[path].is_same_sweep, shares[path].episodes))
    for path, share in shares.items():
        if elsewhere := share.begun - shares[best].cells:
            raise InputError(
                f"Parts of this sweep are in two folders: {best}, and {path} for {plan.cells[min(elsewhere)].title}. "
                f"To compare them, run `vmsweep report {best} {path}`. To run the second part again, pass --out {best}."
            )
    return best


def notes(plan: Plan, chosen: Path) -> list[str]:
    """Say how the cells that are new to the chosen folder differ from nearly equal ones in other default folders."""
    own = _cells_in(chosen)
    held = resume.match(plan, own)
    added = [cell for place, cell in enumerate(plan.cells) if place not in held]
    # The chosen folder's manifest tells of the cells that resemble one of its own.
    compared = added[: resume.MAX_COMPARED]
    untold = [cell for cell in compared if all(len(each.differences(cell)[0]) > resume.SLIGHT for each in own)]
    if not untold:
        return []
    others = sorted(set(_of_its_tasks(plan)) - {chosen}, key=lambda path: path.lstat().st_mtime, reverse=True)
    return resume.notes(untold + added[len(compared) :], chosen, [each for p in others for each in _cells_in(p)])


def _of_its_tasks(plan: Plan) -> list[Path]:
    """List the default folders that are named after one of the plan's tasks."""
    names = {manifest.slug(cell.name) for cell in plan.cells}
    return sorted(path for name in names for path in RUNS.glob(f"{name}-{'[0-9a-f]' * 8}"))


def _cells_in(path: Path) -> list[resume.StoredCell]:
    """Return no cells if the folder has no manifest that can be read."""
    try:
        return [resume.StoredCell(path, entry) for entry in manifest.read_manifest(path)["cells"]]
    except (InputError, OSError):
        return []


def _share(plan: Plan, path: Path) -> _Share | None:
    """Return None if the folder holds nothing of the plan, or would refuse it."""
    with contextlib.suppress(InputError):
        stored = _cells_in(path)
        found = resume.match(plan, stored)
        is_same_sweep = len(found) == len(stored) == len(plan.cells)
        for place, each in found.items():
            cell = plan.cells[place]
            is_suite = catalog.rules_for(cell.spec.task).is_test_suite
            if is_suite and len(cell.rows) != len(each.entry["rows"]):
                return None
            # If the same sweep has changed, the user is told so by the run. Any other folder is just passed over.
            if is_suite or not is_same_sweep:
                each.resume(cell)
        if found:
            episodes = sum(len(each.entry["rows"]) * each.entry["epochs"] for each in found.values())
            begun = {place for place, each in found.items() if (path / "store" / each.id).exists()}
            return _Share(is_same_sweep, episodes, set(found), begun)
    return None
