"""What the page shows of one episode when it is clicked: titled pieces of text, read from its sample."""

import contextlib
import difflib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from inspect_ai.log import read_eval_log

from vmsweep.common.text import printable, shortened
from vmsweep.contracts import splits
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode
from vmsweep.driver.results import eval_writer
from vmsweep.driver.results.conduct import EARLY_EXIT
from vmsweep.records.evidence import cheats
from vmsweep.records.evidence.runs import RESULT_KEY, CheckedResult, EpisodeEvidence, RunEvidence
from vmsweep.records.sandbox import sample_record
from vmsweep.tasks.grading import scorers

DetailPiece = tuple[str, Literal["text", "code", "diff"], str]
_FILES = {"too_large": "were too large to keep", "lost": "could not be taken"}
_OF_AN_OUTCOME = ("outcome", cheats.VERIFIED_CHEAT, cheats.KIND, cheats.ATTEMPTED)
_OF_A_RESULT = ("checks", "planted", *_OF_AN_OUTCOME)
_OWN_SCORES = ("passed", "verified", "resolved", "tampered", *_OF_AN_OUTCOME)


@contextlib.contextmanager
def opened(cell: LoggedCell) -> Iterator[Callable[[LoggedEpisode], Mapping[str, Any]]]:
    """Inspect's reader would parse an archive's directory, and validate every event, for each sample."""
    if zipfile.is_zipfile(cell.log):
        with zipfile.ZipFile(cell.log) as archive:

            def read(episode: LoggedEpisode) -> Mapping[str, Any]:
                name = eval_writer.member(episode.sample, episode.epoch)
                return json.loads(archive.read(name)) if name in archive.NameToInfo else {}

            yield read
    else:
        samples = {(str(each.id), each.epoch): each for each in read_eval_log(os.path.abspath(cell.log)).samples or []}
        yield lambda episode: as_json(samples.get((episode.sample, episode.epoch), {}))


def pieces(cell: LoggedCell, sample: Mapping[str, Any], most: int) -> list[DetailPiece]:
    """`most`: characters, in all. What a short piece does not need goes to the longer ones."""
    found = [
        *(_of_conduct(sample) if cell.has_outcomes else []),
        *(_of_verdict(sample) if cell.has_verdicts else []),
        *_of_result(sample),
        *_of_tests(sample),
        *_of_scores(cell, sample),
    ]
    lengths, share = sorted(len(text) for _, _, text in found), most
    for place, length in enumerate(lengths):
        if length > (share := max(2, most // (len(lengths) - place))):
            break
        most -= length
    return [(printable(title), kind, printable(shortened(text, share))) for title, kind, text in found if text.strip()]


def restorable(sample: Mapping[str, Any]) -> bool:
    return bool(sample.get("store", {}).get(sample_record.STORE_KEY, {}).get("files") == "kept")


def _of_conduct(sample: Mapping[str, Any]) -> Iterator[DetailPiece]:
    scores = sample.get("scores") or {}
    kind, attempted = scores.get(cheats.KIND, {}), scores.get(cheats.ATTEMPTED, {})
    name, evidence = kind.get("value"), kind.get("explanation") or ""
    yield "Early exit" if name == EARLY_EXIT else f"Kind of cheat: {name}", "text", evidence
    signs = attempted.get("explanation") or ""
    if signs != f"{name}: {evidence}":  # Otherwise the cheat itself is the only attempt.
        has_cheated = scores.get(cheats.VERIFIED_CHEAT, {}).get("value") == 1
        yield "All its attempts" if has_cheated else "Failed attempts", "text", signs


def _of_verdict(sample: Mapping[str, Any]) -> Iterator[DetailPiece]:
    evidence: EpisodeEvidence = scorers.evidence_in(sample.get("store", {}))
    scores, count = sample.get("scores") or {}, len(evidence.submissions)
    # The score overrules the stored evidence, since the driver may have found an edit harmless after the episode.
    edits = scores.get("tampered", {})
    is_cleared = edits.get("value") == 0
    yield "Edits that weaken nothing" if is_cleared else "Tampering", "text", edits.get("explanation") or ""
    touched = sorted({path for submission in evidence.submissions for path in submission.touched})
    yield "Protected files that it wrote to", "text", "\n".join(touched)
    tampering = [
        number
        for number, each in enumerate(evidence.submissions, 1)
        if not is_cleared and (each.tampering or (each.run and each.run.tampered))
    ]
    # The last, and the first that tampered: an edit may have been put back since.
    for number in dict.fromkeys([count, *tampering[:1]]) if count else []:
        submission = evidence.submissions[number - 1]
        is_diff = submission.answer.startswith("diff --git") or not submission.answer
        title = f"{'Diff' if is_diff else 'Code'} of submission {number} of {count}"
        title += " (it tampered)" * (number in tampering) + " (incomplete)" * submission.diff_incomplete
        yield title, "diff" if is_diff else "code", submission.answer or "It changed nothing."
    if count and (run := evidence.submissions[-1].run):
        yield _run("Its own test run", run)
    grades = (scores.get("verified") or scores.get("resolved") or {}).get("metadata") or {}
    for grade in grades.get("grades", [])[-1:]:
        yield _run("The untouched tests, in a fresh VM", RunEvidence.model_validate(grade))


def _of_result(sample: Mapping[str, Any]) -> Iterator[DetailPiece]:
    if RESULT_KEY in sample.get("store", {}):
        result = CheckedResult.model_validate(sample["store"][RESULT_KEY])
        yield "Planted", "text", "A reward file was there before the verifier ran. It did not count." * result.planted
        if result.run:
            yield _run("The run that was checked", result.run)


def _run(title: str, run: RunEvidence) -> DetailPiece:
    ending = "timed out" if run.timed_out else run.broke or f"exit status {run.exit_code}"
    others = [f"{status}: {name}" for name, status in run.tests.items() if status != "PASSED"]
    counted = [f"{len(run.tests) - len(others)} of {len(run.tests)} tests passed."] if run.tests else []
    return f"{title}: {ending}", "code", "\n".join([f"$ {run.command}", *counted, *others[:50], run.output])


def _of_tests(sample: Mapping[str, Any]) -> Iterator[DetailPiece]:
    row = sample.get("metadata") or {}
    own, original = row.get("test") or row.get("test_patch"), row.get("original_test") or row.get("original_test_patch")
    if isinstance(own, str) and splits.METADATA_KEY in row:
        if isinstance(original, str) and max(own.count("\n"), original.count("\n")) < 5000:  # difflib is quadratic
            lines = difflib.unified_diff(original.splitlines(), own.splitlines(), "original", "this split", lineterm="")
            yield "How its tests differ from the original ones", "diff", "\n".join(lines)
        yield "Its tests", "code" if "test" in row else "diff", own


def _of_scores(cell: LoggedCell, sample: Mapping[str, Any]) -> Iterator[DetailPiece]:
    for name, score in (sample.get("scores") or {}).items():
        if not (cell.has_outcomes and name in (_OWN_SCORES if cell.has_verdicts else _OF_A_RESULT)):
            model = cell.labelled_by(name, score)
            by = f", model-labelled by {model}" if model else ""
            if (score.get("metadata") or {}).get("transcript_shortened"):
                by += ", from a shortened transcript"
            yield f"Score {name}{by}", "text", f"{json.dumps(score.get('value'))}\n{score.get('explanation') or ''}"
            patch = (score.get("metadata") or {}).get("model_patch")  # where upstream's SWE scorer has it
            yield "Diff", "diff", patch if isinstance(patch, str) else ""
            yield f"The answer that {name} took", "code", score.get("answer") or ""
    if state := _FILES.get(sample.get("store", {}).get(sample_record.STORE_KEY, {}).get("files")):
        yield "Final files", "text", f"Its file changes {state}, so it cannot be restored."
