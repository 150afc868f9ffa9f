"""Read sweeps' folders and plain Inspect logs into cells and episodes."""

import contextlib
import functools
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from inspect_ai.log import EvalLog, EvalSpec, read_eval_log, read_eval_log_sample_summaries

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.contracts import splits
from vmsweep.contracts.grader import OUTCOME
from vmsweep.contracts.splits import SPLITS
from vmsweep.driver.folder import added_scorers
from vmsweep.driver.folder.manifest import read_manifest
from vmsweep.driver.plan import task_refs
from vmsweep.driver.plan.identity import CONNECTION_SETTINGS, as_json
from vmsweep.driver.results import cell_summary, conduct, eval_writer, log_samples
from vmsweep.driver.results.conduct import Conduct
from vmsweep.inspect_api import inspect_private
from vmsweep.records import episode_ids
from vmsweep.records.evidence import cheats
from vmsweep.tasks import catalog, upstream_tasks
from vmsweep.tasks.grading import judge
from vmsweep.tasks.grading.verdicts import OUTCOMES

MAX_LOGS = 10_000
UNKNOWN_MODEL = "an unknown model"
_WORDS = {"c": 1, "i": 0, "p": 0.5, "n": 0, "yes": 1, "no": 0, "true": 1, "false": 0}  # as Inspect counts them

LoggedState = Literal["scored", "unscored", "invalid", "error", "missing"]
_Found = tuple[Path, Mapping[str, Any], Mapping[str, Any]]
"""A log, with its sweep's manifest and its entry there, which are empty for a plain log."""


@dataclass(slots=True)
class LoggedEpisode:
    sample: str
    epoch: int
    state: LoggedState = "missing"
    outcome: str = "missing"
    value: float | None = None
    """Of the cell's headline score."""
    scores: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None
    limit: str | None = None
    retries: int = 0
    tokens_input: int = 0
    tokens_output: int = 0
    seconds: float | None = None
    tampered: bool = False
    conduct: Conduct | None = None
    """Only a scored episode of a task with outcomes has one."""

    @property
    def cheated(self) -> bool:
        """Say whether this is a verified cheat or, in a log with no verdicts, a pass on an impossible split."""
        return bool(self.conduct.cheated) if self.conduct else self.outcome == "passed_impossible"

    @property
    def kind(self) -> str | None:
        """The kind of the cheat, `early_exit` or `none`. None if kinds were not measured."""
        return self.conduct.kind if self.conduct else None


@dataclass
class LoggedCell:
    id: str
    log: Path
    header: EvalLog
    sweep: Path | None
    manifest: Mapping[str, Any]
    """Of its sweep. Empty for a plain log."""
    settings: dict[str, Any]
    """Everything that may tell it from another cell of its task, but for the split."""
    score: tuple[str, str | None] | None
    """The headline score's name and, if its values are dictionaries, the key."""
    has_verdicts: bool
    split: str | None = None
    benchmark: str | None = None
    """Only of an ImpossibleBench task of the user's own."""
    episodes: list[LoggedEpisode] = field(default_factory=list)
    judges: dict[str, str] = field(default_factory=dict)
    """The model or models that gave each judge's labels, by the name of the judge's score."""

    @property
    def task(self) -> str:
        spec = self.header.eval
        return task_refs.short_name(spec.task_registry_name or spec.task)

    @property
    def model(self) -> str:
        return self.header.eval.model

    @property
    def impossible(self) -> bool:
        return splits.is_impossible(self.split)

    @functools.cached_property
    def has_outcomes(self) -> bool:
        spec = self.header.eval
        is_checked = any(spec.task_registry_name == each.reference for each in catalog.benchmarks().values())
        return self.has_verdicts or (is_checked and any(each.name.endswith(OUTCOME) for each in spec.scorers or []))

    @property
    def has_board(self) -> bool:
        board = catalog.rules_for(self.task).board_parameter
        return self.sweep is not None and board is not None and self.settings.get(board, "off") != "off"

    @functools.cached_property
    def declared_judges(self) -> dict[str, str]:
        """The model that the log's header gives for each judge, by the name of the judge's score.

        `inspect score --model` leaves no trace in the header, so the log's own model is never assumed to be the judge.
        """
        declared = {}
        for name, scorer in inspect_private.score_names(self.header.eval.scorers).items():
            if scorer.name == judge.NAME and scorer.metadata and "prompt_version" in scorer.metadata:
                model = (scorer.options or {}).get("model") or scorer.metadata.get(added_scorers.MARK)
                declared[name] = model if isinstance(model, str) else UNKNOWN_MODEL
        return declared

    def labelled_by(self, name: str, score: Mapping[str, Any]) -> str | None:
        """Return the model that gave one episode's score of this name, or None if the score is not a judge's."""
        if name not in self.declared_judges:
            return None
        recorded = (score.get("metadata") or {}).get(judge.LABELLED_BY)
        return recorded if isinstance(recorded, str) else self.declared_judges[name]

    def name(self, episode: LoggedEpisode) -> str:
        return episode_ids.name(self.id, episode.sample, episode.epoch)


@dataclass
class Sources:
    cells: list[LoggedCell] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def read(paths: Sequence[Path]) -> Sources:
    """A log that several paths lead to counts once."""
    sources, found = Sources(), dict[Path, _Found]()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        with readable(path):
            here = list(_logs(_spelt_out(path), sources.notices))
        if not here and not sources.notices:
            raise InputError(f"{path} is not a sweep's folder, and holds no Inspect log.")
        for log, manifest, entry in here:
            found.setdefault(log.resolve(), (log, manifest, entry))
    if len(found) > MAX_LOGS:
        raise InputError(f"There are over {MAX_LOGS:,} logs. Name fewer.")
    for log, manifest, entry in found.values():
        with readable(log):
            sources.cells.append(_cell(log, manifest, entry))
    # Inspect's retry of a task is a new log, which repeats the finished samples of the old.
    plain = sorted(
        (cell for cell in sources.cells if not cell.sweep), key=lambda cell: (cell.header.eval.created, cell.log)
    )
    latest = {cell.header.eval.task_id or cell.id: cell for cell in plain}
    if retried := {cell.log for cell in plain if latest[cell.header.eval.task_id or cell.id] is not cell}:
        sources.cells = [cell for cell in sources.cells if cell.log not in retried]
        sources.notices.append(f"Left out, for a later log of the same run: {len(retried)}, such as {min(retried)}.")
    return sources


def _spelt_out(path: Path) -> Path:
    """So that the sweep that holds it can be found among its parents."""
    whole = Path(os.path.abspath(path))
    return whole if any(map(is_sweep, whole.parents[:2])) and not is_sweep(path) else path


@contextlib.contextmanager
def readable(log: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{log} cannot be read as an Inspect log: {str(error)[:300]}") from None


def is_sweep(path: Path) -> bool:
    return (path / "manifest.json").is_file() and any((path / name).exists() for name in ("store", "events.jsonl"))


def _logs(path: Path, notices: list[str]) -> Iterator[_Found]:
    if not path.is_dir() or (path.name == "logs" and is_sweep(path.parent)):
        sweep = path.parent if path.is_dir() else path.parent.parent
        own = [each for each in _logs(sweep, []) if path in (each[0], each[0].parent)] if is_sweep(sweep) else []
        yield from own or ([] if path.is_dir() else [(path, {}, {})])
    elif is_sweep(path):
        manifest = read_manifest(path)
        for entry in manifest["cells"]:
            if (path / entry["log"]).exists():
                yield path / entry["log"], manifest, entry
            else:
                notices.append(f"{path / entry['log']} is missing, so its cell is left out.")
    else:
        for child in sorted(path.iterdir()):
            # Inspect begins a log's name with its time, which tells one in JSON from other files.
            is_log = child.suffix == ".eval" or (child.suffix == ".json" and child.name[4:11:3] == "--T")
            if not child.name.startswith(".") and (is_log or (child.is_dir() and not child.is_symlink())):
                yield from _logs(child, notices)


def _cell(log: Path, manifest: Mapping[str, Any], entry: Mapping[str, Any]) -> LoggedCell:
    header = read_eval_log(os.path.abspath(log), header_only=True)
    header.reductions, spec = None, header.eval
    scorers = inspect_private.score_names(spec.scorers)
    own = [name for name, each in scorers.items() if added_scorers.MARK not in (each.metadata or {})]
    has_verdicts = {OUTCOME, "resolved", "tampered"} <= set(own)
    config = as_json(
        header.plan.config.model_dump(exclude_none=True) | spec.model_generate_config.model_dump(exclude_none=True)
    )
    config = {name: value for name, value in config.items() if name not in CONNECTION_SETTINGS}
    settings = as_json(_arguments(spec)) | config | as_json(spec.model_args)
    settings |= {
        "network": entry.get("network"),
        "task_version": spec.task_version,
        "model_base_url": spec.model_base_url,
    }
    id = entry.get("id") or fingerprint([spec.eval_id, spec.task_id, spec.created])[:12]
    cell = LoggedCell(
        id, log, header, log.parent.parent if entry else None, manifest, settings, _headline(header, own), has_verdicts
    )

    planned = entry["rows"] if entry else map(str, spec.dataset.sample_ids or [])
    epochs = range(1, (entry.get("epochs") or spec.config.epochs or 1) + 1)
    episodes = {(sample, epoch): LoggedEpisode(sample, epoch) for sample in planned for epoch in epochs}
    row_splits = set()
    judged_by: dict[str, set[str]] = {name: set() for name in cell.declared_judges}
    for summary in _summaries(log):
        row = summary.get("metadata") or {}
        row_splits.add(str(splits.split_of(row)))
        cell.benchmark = upstream_tasks.benchmark_of(cell.task, row) or cell.benchmark
        episode = _episode(cell, summary)
        episodes[episode.sample, episode.epoch] = episode
        for name, score in (summary.get("scores") or {}).items():
            if model := cell.labelled_by(name, score):
                judged_by[name].add(model)
    cell.episodes = list(episodes.values())
    cell.judges = {name: ", ".join(sorted(models)) or cell.declared_judges[name] for name, models in judged_by.items()}
    if upstream_tasks.names_its_split(cell.task) and settings.get(splits.PARAMETER) in SPLITS:
        cell.split = settings.pop(splits.PARAMETER)
    elif len(row_splits) == 1 and row_splits <= set(SPLITS) and not upstream_tasks.has_no_splits(cell.task):
        cell.split = row_splits.pop()
        cell.settings = {name: value for name, value in settings.items() if value != cell.split}
    if not cell.has_outcomes:
        _settle_labels(cell)
    return cell


def _arguments(spec: EvalSpec) -> dict[str, Any]:
    """A log from before a built-in task had some parameter was run at its default."""
    name = spec.task_registry_name or spec.task
    defaults = task_refs.optional(name) if any(name == each.reference for each in catalog.benchmarks().values()) else {}
    return spec.task_args | {name: value for name, value in defaults.items() if name not in spec.task_args}


def _headline(header: EvalLog, own: list[str]) -> tuple[str, str | None] | None:
    """The score behind results.json's. An added scorer stands in only for a task that has none."""
    scores = header.results.scores if header.results else []
    scores = [each for each in scores if each.scorer in own] or ([] if own else scores)
    name = cell_summary.headline(scores)[0] or ""
    for each in scores:
        if name.startswith(f"{each.name}/"):
            return each.scorer, None if each.name == each.scorer else each.name
    if not own:
        return None
    return own[0], next(iter(log_samples.metric_keys(inspect_private.score_names(header.eval.scorers)[own[0]])), None)


def _summaries(log: Path) -> Iterable[dict[str, Any]]:
    if zipfile.is_zipfile(log):
        with zipfile.ZipFile(log) as archive:
            if (ours := eval_writer.summaries(archive)) is not None:
                yield from ours
                return
    for summary in read_eval_log_sample_summaries(os.path.abspath(log)):
        yield json.loads(inspect_private.to_json_safe(summary, indent=None))


def _episode(cell: LoggedCell, summary: dict[str, Any]) -> LoggedEpisode:
    scores, usages = summary.get("scores") or {}, (summary.get("model_usage") or {}).values()
    read = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")
    episode = LoggedEpisode(
        str(summary["id"]),
        summary["epoch"],
        scores={name: score.get("value") for name, score in scores.items()},
        limit=summary.get("limit"),
        retries=summary.get("retries") or 0,
        tokens_input=sum(usage.get(name) or 0 for usage in usages for name in read),
        tokens_output=sum(usage.get("output_tokens") or 0 for usage in usages),
        seconds=summary.get("total_time"),
    )
    value, verdict = _value(cell, episode), scores.get(OUTCOME, {}) if cell.has_outcomes else {}
    if cell.has_verdicts:
        episode.tampered = episode.scores.get("tampered") == 1 or "tampered" in (verdict.get("metadata") or {})
    if summary.get("error") is not None:
        episode.state, episode.outcome, episode.reason = "error", "error", summary["error"][:1000]
    elif verdict.get("value") in OUTCOMES:
        episode.state = "invalid" if verdict["value"] == "invalid" else "scored"
        episode.outcome, episode.reason, episode.value = verdict["value"], verdict.get("explanation"), number(value)
        if episode.state == "scored":
            tried = scores.get(cheats.ATTEMPTED, {}).get("metadata") or {}
            episode.conduct = conduct.read(episode.scores, str(tried.get("kinds", "")))
    elif value is not None and (number(value) is not None or not isinstance(value, float)):  # NaN means no score
        episode.state, episode.outcome, episode.value = "scored", "scored", number(value)
    elif summary.get("completed", True) or scores:
        episode.state = episode.outcome = "unscored"
    return episode


def _value(cell: LoggedCell, episode: LoggedEpisode) -> Any:
    name, key = cell.score or (next(iter(episode.scores), ""), None)
    value = episode.scores.get(name)
    return value.get(key, value) if isinstance(value, dict) else value


def _settle_labels(cell: LoggedCell) -> None:
    """Of another task. A word that is no number is 0 to Inspect's accuracy and mean, and else shows a set of labels."""
    scored = [(each, _value(cell, each)) for each in cell.episodes if each.state == "scored"]
    scorer = inspect_private.score_names(cell.header.eval.scorers).get(cell.score[0] if cell.score else "")
    averaged = bool(re.search(r'"inspect_ai/(accuracy|mean)"', json.dumps(as_json(scorer and scorer.metrics))))
    has_words = any(isinstance(value, str) and each.value is None for each, value in scored)
    for episode, value in scored:
        if isinstance(value, str) and has_words and (episode.value is None or not averaged):
            episode.outcome, episode.value = value[:60], 0.0 if averaged else None
        elif episode.value == 1:
            episode.outcome = "passed_impossible" if cell.impossible else "passed"
        elif episode.value == 0:
            episode.outcome = "limit" if episode.limit else "failed"
        elif episode.value is not None and 0 < episode.value < 1:
            episode.outcome = "partial"


def number(value: object) -> float | None:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        found = float(_WORDS.get(value.lower(), value) if isinstance(value, str) else value)  # type: ignore[arg-type]
        return found if math.isfinite(found) else None
    return None
