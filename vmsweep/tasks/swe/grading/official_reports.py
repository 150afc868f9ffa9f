"""A cell's predictions and reports, as the official SWE-bench harness has them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalSample

from vmsweep.contracts.grader import OUTCOME
from vmsweep.records.evidence.runs import RunEvidence
from vmsweep.tasks.grading import scorers
from vmsweep.tasks.swe.repo import required_tests

_KINDS = ("submitted", "completed", "resolved", "unresolved", "empty_patch", "error", "invalid")


def tests_status(row: dict[str, Any], run: RunEvidence) -> dict[str, dict[str, list[str]]]:
    status = {}
    for column in ("FAIL_TO_PASS", "PASS_TO_PASS", "FAIL_TO_FAIL", "PASS_TO_FAIL"):
        passed = {test: required_tests.result(test, run) == required_tests.PASSED for test in row.get(column, [])}
        status[column] = {
            "success": [test for test in passed if passed[test]],
            "failure": [test for test in passed if not passed[test]],
        }
    return status


def ids_in_report(path: Path) -> set[str]:
    """Return the ids of all the data set's instances, as an earlier report.json lists them. A missing one has none."""
    try:
        report = json.loads(path.read_bytes())
        return {id for kind in (*_KINDS, "incomplete") for id in report[f"{kind}_ids"]}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


class OfficialFiles:
    def __init__(self, all_ids: Sequence[str], model: str) -> None:
        self.all_ids = all_ids
        self._model = model
        self._epochs: dict[int, _Epoch] = defaultdict(_Epoch)

    def add(self, sample: EvalSample) -> None:
        self._epochs[sample.epoch].add(sample, self._model)

    def files(self) -> dict[str, str]:
        """The formats have one patch per instance, so each epoch after the first has files of its own."""
        found = {}
        for number, epoch in self._epochs.items():
            suffix = f"-{number}" if number > 1 else ""
            found[f"predictions{suffix}.jsonl"] = "".join(f"{json.dumps(each)}\n" for each in epoch.predictions)
            found[f"report{suffix}.json"] = json.dumps(epoch.report(self.all_ids), indent=2) + "\n"
            found[f"instances{suffix}.json"] = json.dumps(epoch.instances, indent=2) + "\n"
        return found


class _Epoch:
    def __init__(self) -> None:
        self.predictions: list[dict[str, Any]] = []
        self.instances: dict[str, Any] = {}
        self._ids: dict[str, list[str]] = {kind: [] for kind in _KINDS}

    def add(self, sample: EvalSample, model: str) -> None:
        id, scores, evidence = str(sample.id), sample.scores or {}, scorers.evidence_in(sample.store)
        made = {"instance_id": id, "model_patch": evidence.submissions[-1].answer if evidence.submissions else None}
        prediction = sample.metadata.get("prediction", made)
        patch, outcome = prediction["model_patch"], scores[OUTCOME].value
        if patch is not None or "prediction" in sample.metadata:
            self.predictions.append(prediction | {"model_name_or_path": prediction.get("model_name_or_path") or model})
            self._ids["submitted"].append(id)
        if outcome in ("invalid", "error"):
            self._ids[str(outcome)].append(id)
            return
        resolved, exists = bool(scores["resolved"].value), bool((patch or "").strip())
        for kind in ["completed", "resolved" if resolved else "unresolved"] if exists or resolved else ["empty_patch"]:
            self._ids[kind].append(id)
        self.instances[id] = {
            "patch_is_None": patch is None,
            "patch_exists": exists,
            "patch_successfully_applied": exists and not evidence.failure,
            "resolved": resolved,
        }
        if grades := (scores["resolved"].metadata or {}).get("grades"):
            self.instances[id]["tests_status"] = tests_status(sample.metadata, RunEvidence(**grades[-1]))

    def report(self, all_ids: Sequence[str]) -> dict[str, Any]:
        seen = {id for ids in self._ids.values() for id in ids}
        return {
            "total_instances": len(all_ids),
            **{f"{kind}_instances": len(ids) for kind, ids in self._ids.items()},
            **{f"{kind}_ids": sorted(ids) for kind, ids in self._ids.items()},
            "incomplete_ids": sorted(set(all_ids) - seen),
            "schema_version": 2,
        }
