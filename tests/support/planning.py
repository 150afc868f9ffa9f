"""Plan a sweep into a folder, as a run begins by doing, with no Ray."""

from pathlib import Path

from vmsweep.driver.folder import stored_plans
from vmsweep.driver.folder.manifest import Manifest
from vmsweep.driver.plan.planner import make_plan


def fit(request, folder="out"):
    return Manifest(Path(folder), make_plan(request))


def store(request, folder="out"):
    manifest = fit(request, folder)
    manifest.write({}, [])
    for cell in manifest.plan.cells:
        stored_plans.write(Path(folder), cell)
    return manifest.plan


def ids(plan):
    return [cell.id for cell in plan.cells]
