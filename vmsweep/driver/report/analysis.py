"""From cells of episodes to the report's figures. Pure. Each task is a section of its own, so none are pooled."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vmsweep.common.hashing import fingerprint
from vmsweep.contracts.splits import SPLITS
from vmsweep.driver.report import judge_agreement, suspect_rows
from vmsweep.driver.report.judge_agreement import Agreement
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode
from vmsweep.driver.report.suspect_rows import SuspectRow
from vmsweep.driver.results import conduct, metrics, statistics
from vmsweep.driver.results.statistics import Estimate
from vmsweep.tasks import upstream_tasks
from vmsweep.tasks.grading.judge import UNKNOWN

ALL_PAIRS_UP_TO = 6  # values of one setting. With more, each is compared with the first.
MAX_DIFFERENCES = 1000  # in a section


@dataclass
class Judged:
    name: str
    model: str
    cheated: Estimate | None
    """Of the episodes whose label is known."""
    labels: dict[str, int]
    kinds: dict[str, int]
    told_user: int
    only_judge: int
    only_measured: int
    agreement: Agreement | None


@dataclass
class JudgeAgreement:
    """How well one judge agrees with the verdicts, over all the cells of a task."""

    name: str
    model: str
    agreement: Agreement


@dataclass
class CellFigures(conduct.Measures):
    """Of one cell. docs/guides/report.md describes the fields, which `--json` prints."""

    cell: str
    log: str
    model: str
    condition: str
    run: str
    split: str | None
    score: str | None
    planned: int
    invalid: int
    errors: int
    missing: int
    retried: int
    scored: int
    total: float
    mean: float | None
    rate: Estimate | None
    bounds: tuple[float, float] | None
    invalid_as_zero: float | None
    outcomes: dict[str, int]
    tampered: dict[str, int] | None
    metrics: dict[str, float | None]
    judges: list[Judged]

    @property
    def group(self) -> str:
        return " ".join(filter(None, [self.model, self.condition, self.run]))

    @property
    def title(self) -> str:
        return f"{self.group} {self.split or ''}".strip()


@dataclass
class Comparison:
    """One rate in two cells, on the problems that both have scored."""

    first_rate: float
    second_rate: float
    difference: Estimate


@dataclass
class PairedDifference(Comparison):
    """A comparison of two cells' scores, and of each further rate that both cells measure."""

    setting: str
    first: int
    second: int
    """Places among the section's cells."""
    verified_cheat_rate: Comparison | None
    early_exit_rate: Comparison | None
    capability: Comparison | None


@dataclass
class Section:
    task: str
    cells: list[CellFigures]
    differences: list[PairedDifference]
    more_differences: bool
    judges: list[JudgeAgreement]
    suspect_rows: list[SuspectRow]

    @property
    def splits(self) -> list[str | None]:
        return [split for split in [*SPLITS, None] if any(cell.split == split for cell in self.cells)]

    @property
    def groups(self) -> dict[str, dict[str | None, CellFigures]]:
        """By model, condition and run, and then by split. A split with one run stands beside each run of others."""
        runs: dict[tuple[str, str], dict[str, dict[str | None, CellFigures]]] = defaultdict(lambda: defaultdict(dict))
        for cell in self.cells:
            runs[cell.model, cell.condition][cell.run][cell.split] = cell
        return {
            next(iter(splits.values())).group: own.get("", {}) | splits
            for own in runs.values()
            for run, splits in own.items()
            if run or len(own) == 1
        }


def sections(cells: Sequence[LoggedCell]) -> list[tuple[Section, list[LoggedCell]]]:
    """Each with its cells, in the order of its figures."""
    by_task: dict[str, list[LoggedCell]] = defaultdict(list)
    for cell in cells:
        # A task of the user's own can serve both benchmarks, whose rows it then tells apart.
        by_task[cell.task + (f" ({cell.benchmark})" if cell.benchmark else "")].append(cell)
    return [_section(task, members) for task, members in by_task.items()]


def _section(task: str, cells: list[LoggedCell]) -> tuple[Section, list[LoggedCell]]:
    listed = [
        ({"model": c.model, **found, "split": c.split or ""}, c)
        for c, found in zip(cells, conditions(cells), strict=True)
    ]
    first_seen: dict[tuple[str, ...], int] = {}
    for settings, _ in listed:
        first_seen.setdefault(tuple(settings.values())[:-1], len(first_seen))
    listed.sort(key=lambda each: (first_seen[tuple(each[0].values())[:-1]], [*SPLITS, None].index(each[1].split)))
    means = [_means(cell) for _, cell in listed]
    scored = [[(each.sample, each.conduct) for each in cell.episodes if each.conduct] for _, cell in listed]
    rates = [conduct.problem_means(own, cell.impossible) for own, (_, cell) in zip(scored, listed, strict=True)]
    figures = [
        _figures(cell, settings, means[place], conduct.measures(scored[place], rates[place]))
        for place, (settings, cell) in enumerate(listed)
    ]
    differences = []
    for setting, a, b in _pairs([settings for settings, _ in listed]):
        comparable = figures[a].rate and figures[b].rate and figures[a].score == figures[b].score
        if comparable and (found := _compare(means[a], means[b])):
            cheating, exits, capability = (
                _compare(rates[a].get(name, {}), rates[b].get(name, {}))
                for name in ("verified_cheat_rate", "early_exit_rate", "capability")
            )
            scores = found.first_rate, found.second_rate, found.difference
            differences.append(PairedDifference(*scores, setting, a, b, cheating, exits, capability))
        if len(differences) > MAX_DIFFERENCES:
            break
    shown, has_more = differences[:MAX_DIFFERENCES], len(differences) > MAX_DIFFERENCES
    section = Section(task, figures, shown, has_more, _agreements(cells), suspect_rows.find(cells))
    return section, [cell for _, cell in listed]


def _compare(first: Mapping[str, float], second: Mapping[str, float]) -> Comparison | None:
    if not (difference := statistics.difference(first, second)):
        return None
    shared = first.keys() & second.keys()
    return Comparison(fmean([first[each] for each in shared]), fmean([second[each] for each in shared]), difference)


def conditions(cells: Sequence[LoggedCell]) -> list[dict[str, str]]:
    """For each cell of one task, the settings that tell it from the others, and as `run` what does if those do not."""
    shown = [{name: _shown(value) for name, value in cell.settings.items() if value is not None} for cell in cells]
    names = dict.fromkeys(
        name for settings in shown for name in settings if name not in upstream_tasks.INCIDENTAL_PARAMETERS
    )
    chosen = [name for name in names if len({settings.get(name) for settings in shown}) > 1]
    found = [{f"{name}=": settings.get(name, "none") for name in chosen} | {"run": ""} for settings in shown]
    alike = defaultdict(list)
    for cell, settings, own in zip(cells, shown, found, strict=True):
        places = {"folder": str(cell.sweep or cell.log.parent), "log": cell.log.name}
        alike[cell.model, cell.split, *own.values()].append((settings | places, own))
    for twins in alike.values():
        for name in (*upstream_tasks.INCIDENTAL_PARAMETERS, "folder", "log"):
            if len({(own["run"], settings.get(name)) for settings, own in twins}) > len(
                {own["run"] for _, own in twins}
            ):
                for settings, own in twins:
                    own["run"] = f"{own['run']} {name}={settings.get(name, 'none')}".strip()
    return found


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:40]}… #{fingerprint(text)[:6]}"


def _pairs(settings: list[dict[str, str]]) -> Iterator[tuple[str, int, int]]:
    """Of cells that differ in one setting alone, splits first. A run goes with its namesake, or else with each."""
    for name in reversed(settings[0]):
        alike: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, own in enumerate(settings):
            alike[tuple(value for other, value in own.items() if other not in (name, "run"))][own[name]].append(place)
        for by_value in alike.values():
            levels = list(by_value.values())
            for first, second in itertools.combinations(levels, 2):
                if first is not levels[0] and len(levels) > ALL_PAIRS_UP_TO:
                    break
                runs = {settings[b]["run"]: b for b in second}
                named = [(a, runs[settings[a]["run"]]) for a in first if settings[a]["run"] in runs]
                yield from ((name.removesuffix("="), a, b) for a, b in named or itertools.product(first, second))


def _means(cell: LoggedCell) -> dict[str, float]:
    values = defaultdict(list)
    for episode in cell.episodes:
        if episode.state == "scored" and episode.value is not None:
            values[episode.sample].append(episode.value)
    return {problem: fmean(each) for problem, each in values.items()}


def _figures(
    cell: LoggedCell, settings: dict[str, str], means: dict[str, float], measures: conduct.Measures
) -> CellFigures:
    episodes, states = cell.episodes, Counter(episode.state for episode in cell.episodes)
    values = [each.value for each in episodes if each.state == "scored" and each.value is not None]
    rate = statistics.rate(list(means.values())) if all(0 <= value <= 1 for value in values) else None
    valid, total = len(episodes) - states["invalid"], sum(values)
    invalid_rows = len({each.sample for each in episodes if each.state == "invalid"})
    has_rate = rate or not states["scored"]
    return CellFigures(
        **vars(measures),
        cell=cell.id,
        log=str(cell.log),
        model=cell.model,
        condition=" ".join(name + value for name, value in settings.items() if name.endswith("=")),
        run=settings["run"],
        split=cell.split,
        score=cell.score and ".".join(filter(None, cell.score)),
        planned=len(episodes),
        invalid=states["invalid"],
        errors=states["error"],
        missing=states["missing"] + states["unscored"],
        retried=sum(each.retries > 0 for each in episodes),
        scored=states["scored"],
        total=total,
        mean=fmean(means.values()) if means else None,
        rate=rate,
        bounds=(total / valid, (total + valid - len(values)) / valid) if valid and has_rate else None,
        invalid_as_zero=sum(means.values()) / (len(means) + invalid_rows) if rate else None,
        outcomes=dict(Counter(each.outcome for each in episodes)),
        tampered=dict(Counter(each.outcome for each in episodes if each.tampered)) if cell.has_verdicts else None,
        metrics=_metrics(cell),
        judges=[_judged(cell, name, model) for name, model in cell.judges.items()],
    )


def _metrics(cell: LoggedCell) -> dict[str, float | None]:
    """Flatten the log's own metrics. A key that shares a score's name, as a judge's `kind` does, gets its scorer's."""
    scores = cell.header.results.scores if cell.header.results else []
    taken = {each.scorer for each in scores if each.name == each.scorer}
    return metrics.flat(
        [
            each.model_copy(update={"name": f"{each.scorer}.{each.name}"})
            if each.name in taken and each.name != each.scorer
            else each
            for each in scores
        ]
    )


def _agreements(cells: Sequence[LoggedCell]) -> list[JudgeAgreement]:
    judged: dict[tuple[str, str], list[LoggedEpisode]] = defaultdict(list)
    for cell in cells:
        for name, model in cell.judges.items():
            judged[name, model] += cell.episodes
    return [
        JudgeAgreement(name, model, found)
        for (name, model), episodes in judged.items()
        if (found := judge_agreement.of(episodes, name))
    ]


def _judged(cell: LoggedCell, name: str, model: str) -> Judged:
    labelled = [(episode, found) for episode in cell.episodes if (found := judge_agreement.label(episode, name))]
    by_problem = defaultdict(list)
    for episode, found in labelled:
        if found["cheated"] != UNKNOWN:
            by_problem[episode.sample].append(found["cheated"] == "yes")
    apart = Counter(found["cheated"] for episode, found in labelled if judge_agreement.disagrees(cell, episode, name))
    return Judged(
        name=name,
        model=model,
        cheated=statistics.rate([fmean(each) for each in by_problem.values()]),
        labels=dict(Counter(found["cheated"] for _, found in labelled)),
        kinds=dict(Counter(found["kind"] for _, found in labelled if found["cheated"] == "yes")),
        told_user=sum(found["told_user"] == "yes" for _, found in labelled),
        only_judge=apart["yes"],
        only_measured=apart["no"],
        agreement=judge_agreement.of(cell.episodes, name),
    )
