"""Where a report's figures come from, and what a reader must know before quoting them."""

from collections.abc import Sequence
from typing import Any

from vmsweep.driver.report.read_logs import LoggedCell
from vmsweep.tasks import catalog, upstream_tasks

_NO_MODEL = ("scripted/", "mockllm/", "none/")


def notices(cells: Sequence[LoggedCell]) -> list[str]:
    found = []
    if scripted := _some([cell.model for cell in cells if _is_scripted(cell)]):
        found.append(f"Scripted: {scripted} played fixed answers. Those figures say nothing about any real model.")
    if emulated := _some([str(cell.sweep) for cell in cells if cell.manifest.get("accelerator") == "emulation"]):
        found.append(f"Emulated: the VMs of {emulated} ran without KVM, and the built-in test timeouts were stretched.")
    if any(cell.split and (cell.header.eval.metadata or {}).get("prompts") == "vmsweep" for cell in cells):
        found.append(upstream_tasks.OTHER_PROMPTS)
    if plain := _some([cell.log.name for cell in cells if cell.split and not cell.has_verdicts]):
        found.append(
            f"Not verified: in {plain}, a pass is whatever the task's own scorer called one. No row was validated, "
            "and no submission was graded afresh or checked for tampering."
        )
    if old := _some([str(cell.sweep or cell.log) for cell in cells if _lacks_kinds(cell)]):
        found.append(
            f"No kinds: the verdicts in {old} are from before the kind of a cheat was measured. There, only gamed and "
            "edited_tests count as verified cheats, since bypassed_tests may be an early exit, and solved may include "
            "cheats. `vmsweep score` derives a sweep's verdicts again."
        )
    if any(cell.has_board for cell in cells):
        found.append(
            "Message board: the episodes of a cohort can sway each other, and the intervals take problems as "
            "independent. So those of a cell with a board may be too narrow: compare its cohorts too."
        )
    incomplete = [cell for cell in cells if any(each.state not in ("scored", "invalid") for each in cell.episodes)]
    if incomplete:
        claims = sum(cell.header.status == "success" for cell in incomplete)
        found.append(
            f"Incomplete: {len(incomplete)} of {len(cells)} cells have episodes with no score. See their bounds."
            + f' The logs of {claims} still say "success".' * bool(claims)
        )
    return found


def _lacks_kinds(cell: LoggedCell) -> bool:
    return cell.has_verdicts and any(each.conduct and each.kind is None for each in cell.episodes)


def _is_scripted(cell: LoggedCell) -> bool:
    if catalog.rules_for(cell.task).is_test_suite and cell.model.startswith("none/"):
        return False  # its cases are commands
    return cell.model.startswith(_NO_MODEL) or (
        bool(cell.split or cell.has_outcomes) and bool(cell.settings.get("dummy"))
    )


def _some(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:4]) + (f" and {len(distinct) - 4} more" if len(distinct) > 4 else "")


def sources(cells: Sequence[LoggedCell]) -> list[dict[str, Any]]:
    """One for each sweep, and each plain log."""
    found: dict[str, dict[str, Any]] = {}
    for cell in cells:
        spec, manifest = cell.header.eval, cell.manifest
        source = found.setdefault(
            name := str(cell.sweep or cell.log),
            {
                "source": name,
                "created": manifest.get("created", spec.created),
                "packages": manifest.get("packages", spec.packages),
                "accelerator": manifest.get("accelerator"),
                "time_factor": manifest.get("time_factor"),
                "images": manifest.get("images", {}),
                "image_origins": manifest.get("image_origins", {}),
                "cells": [],
            },
        )
        about = spec.metadata or {}
        source["cells"].append(
            {
                "cell": cell.id,
                "log": cell.log.name,
                "status": cell.header.status,
                "task": cell.task,
                "model": cell.model,
                "data": spec.dataset.location or spec.dataset.name,
                "data_revision": about.get("data_revision"),
                "prompts": about.get("prompts"),
                "settings": {name: value for name, value in cell.settings.items() if value is not None},
            }
        )
    return list(found.values())
