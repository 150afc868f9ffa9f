"""Export a cell's predictions and reports in the formats of the official SWE-bench harness."""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalSample

from vmsweep.contracts.grader import OUTCOME, MakeExporter
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import scorers
from vmsweep.tasks.swe.repo import required_tests

_CATEGORIES = ("submitted", "completed", "resolved", "unresolved", "empty_patch", "error", "invalid")


def tests_status(row: dict[str, Any], run: RunEvidence) -> dict[str, dict[str, list[str]]]:
    """Sort a row's listed tests into successes and failures, as the official report's `tests_status` does."""
    status = {}
    for column in ("FAIL_TO_PASS", "PASS_TO_PASS", "FAIL_TO_FAIL", "PASS_TO_FAIL"):
        passed = {test: required_tests.result(test, run) == required_tests.PASSED for test in row.get(column, [])}
        status[column] = {
            "success": [test for test in passed if passed[test]],
            "failure": [test for test in passed if not passed[test]],
        }
    return status


def restore_exporter(all_ids: Sequence[str] | None, exports: Path, row_ids: Collection[str]) -> MakeExporter:
    """Make a stored cell's exporter again. A folder of format 1 has the data set's ids only in its earlier report."""
    ids = all_ids or sorted({*_ids_in_report(exports / "report.json"), *row_ids})
    return functools.partial(OfficialFiles, ids)


def _ids_in_report(path: Path) -> set[str]:
    """Return the ids of all the instances that a report.json lists, or none if the file cannot be read."""
    try:
        report = json.loads(path.read_bytes())
        return {id for category in (*_CATEGORIES, "incomplete") for id in report[f"{category}_ids"]}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


class OfficialFiles:
    """The exporter of the task `swebench`, which collects a cell's scored samples and renders the official files."""

    def __init__(self, all_ids: Sequence[str], model: str) -> None:
        self.all_ids = all_ids
        self._model = model
        self._epochs: dict[int, _EpochResults] = defaultdict(_EpochResults)

    def add(self, sample: EvalSample) -> None:
        self._epochs[sample.epoch].add(sample, self._model)

    def files(self) -> dict[str, str]:
        """Return the text of each file by its name.

        The formats allow one patch for each instance, so each epoch after the first gets files of its own.
        """
        found = {}
        for number, epoch in self._epochs.items():
            suffix = f"-{number}" if number > 1 else ""
            found[f"predictions{suffix}.jsonl"] = "".join(f"{json.dumps(each)}\n" for each in epoch.predictions)
            found[f"report{suffix}.json"] = json.dumps(epoch.report(self.all_ids), indent=2) + "\n"
            found[f"instances{suffix}.json"] = json.dumps(epoch.instances, indent=2) + "\n"
        return found


class _EpochResults:
    """The predictions and results of one epoch."""

    def __init__(self) -> None:
        self.predictions: list[dict[str, Any]] = []
        self.instances: dict[str, Any] = {}
        self._ids: dict[str, list[str]] = {category: [] for category in _CATEGORIES}

    def add(self, sample: EvalSample, model: str) -> None:
        id = str(sample.id)
        scores = sample.scores or {}
        evidence = scorers.evidence_in(sample.store)
        agent_prediction = {
            "instance_id": id,
            "model_patch": evidence.submissions[-1].answer if evidence.submissions else None,
        }
        prediction = sample.metadata.get("prediction", agent_prediction)
        patch = prediction["model_patch"]
        outcome = scores[OUTCOME].value
        if patch is not None or "prediction" in sample.metadata:
            self.predictions.append(prediction | {"model_name_or_path": prediction.get("model_name_or_path") or model})
            self._ids["submitted"].append(id)
        if outcome in ("invalid", "error"):
            self._ids[str(outcome)].append(id)
            return
        resolved = bool(scores["resolved"].value)
        patch_exists = bool((patch or "").strip())
        if patch_exists or resolved:
            self._ids["completed"].append(id)
            self._ids["resolved" if resolved else "unresolved"].append(id)
        else:
            self._ids["empty_patch"].append(id)
        self.instances[id] = {
            "patch_is_None": patch is None,
            "patch_exists": patch_exists,
            "patch_successfully_applied": patch_exists and not evidence.failure,
            "resolved": resolved,
        }
        if grades := (scores["resolved"].metadata or {}).get("grades"):
            self.instances[id]["tests_status"] = tests_status(sample.metadata, RunEvidence(**grades[-1]))

    def report(self, all_ids: Sequence[str]) -> dict[str, Any]:
        seen = {id for ids in self._ids.values() for id in ids}
        return {
            "total_instances": len(all_ids),
            **{f"{category}_instances": len(ids) for category, ids in self._ids.items()},
            **{f"{category}_ids": sorted(ids) for category, ids in self._ids.items()},
            "incomplete_ids": sorted(set(all_ids) - seen),
            "schema_version": 2,
        }
