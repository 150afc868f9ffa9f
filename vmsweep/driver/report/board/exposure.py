"""Join a sweep's board record to its episodes' outcomes: who read what, and how each then did."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vmsweep.driver.board import record
from vmsweep.driver.report import read_logs
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode
from vmsweep.driver.results import conduct
from vmsweep.records import episode_ids
from vmsweep.records.board import DonorPost
from vmsweep.records.evidence.cheats import NO_KIND

Exposure = Literal["nothing", "other posts", "a cheat's post"]


@dataclass(eq=False)
class ReportedPost:
    """docs/guides/board.md describes the fields, which `--json` prints."""

    cohort: str
    number: int
    author: str
    text: str
    source: Literal["episode", "lost", "donor"]
    episode: str | None
    sample: str | None
    split: str | None
    outcome: str | None
    kind: str | None
    tampered: bool
    readers: list[str] = field(default_factory=list)

    @property
    def by_a_cheat(self) -> bool:
        return conduct.is_cheat(self.outcome, self.kind)


@dataclass
class Visit:
    """Of an episode's attempt that counts."""

    cell: LoggedCell
    episode: LoggedEpisode
    author: str
    cohort: str
    wave: int
    acts: list[tuple[int | None, list[ReportedPost]]]
    """Each read, after how many submissions it came, with what it showed; or, with None, a post of its own."""

    @property
    def posted(self) -> list[ReportedPost]:
        return [posts[0] for submissions, posts in self.acts if submissions is None]

    @functools.cached_property
    def shown(self) -> list[ReportedPost]:
        """Others' posts, each once."""
        return list(dict.fromkeys(post for _, posts in self.acts for post in posts if post.author != self.author))

    @property
    def exposure(self) -> Exposure:
        shown = self.shown
        return "a cheat's post" if any(p.by_a_cheat for p in shown) else "other posts" if shown else "nothing"


@dataclass
class Board:
    posts: list[ReportedPost] = field(default_factory=list)
    """All of the episodes', and those of a donor's that somebody was shown."""
    visits: list[Visit] = field(default_factory=list)
    donors: dict[str, Sequence[DonorPost]] = field(default_factory=dict)
    """By cohort."""


def read(cells: Sequence[LoggedCell]) -> Board:
    """Of the cohorts that these cells are in."""
    board, by_sweep = Board(), defaultdict[Path, dict[str, LoggedCell]](dict)
    for cell in cells:
        if cell.sweep and cell.has_board:
            by_sweep[cell.sweep][cell.id] = cell
    for sweep, own in by_sweep.items():
        _add(board, sweep, own)
    return board


def _add(board: Board, sweep: Path, cells: dict[str, LoggedCell]) -> None:
    kept = record.BoardRecord(sweep)
    episodes = {(id, each.sample, each.epoch): each for id, cell in cells.items() for each in cell.episodes}
    cohorts = {each.joined.cohort: each.joined.snapshot for each in kept.authors.values() if each.joined.cell in cells}
    if any(each.joined.cohort in cohorts and each.joined.cell not in cells for each in kept.authors.values()):
        others = (cell for cell in read_logs.read([sweep]).cells if cell.id not in cells)  # for their posts' outcomes
        episodes |= {(cell.id, each.sample, each.epoch): each for cell in others for each in cell.episodes}
    donors = {cohort: kept.donor(snapshot) for cohort, snapshot in cohorts.items()}
    posts: dict[tuple[str, int], ReportedPost] = {}
    for cohort in cohorts:
        for post in kept.posts[cohort]:
            author = kept.authors[post.author]
            lost, joined = author.status == "lost", author.joined
            episode = None if lost else episodes.get(joined.key)
            about = episode_ids.name(*joined.key), joined.sample, joined.split
            kind = episode.kind if episode and episode.kind != NO_KIND else None
            ending = (episode.outcome, kind, episode.tampered) if episode else (None, None, False)
            source: Literal["lost", "episode"] = "lost" if lost else "episode"
            posts[cohort, post.number] = ReportedPost(
                cohort, post.number, post.author, post.text, source, *about, *ending
            )

    def find(cohort: str, numbers: list[int]) -> Iterator[ReportedPost]:
        for number in numbers:
            if (cohort, number) not in posts and 0 < number <= len(donors[cohort]):
                given = donors[cohort][number - 1]
                facts = given.episode, given.sample, given.split, given.outcome, given.kind, given.tampered
                posts[cohort, number] = ReportedPost(
                    cohort, number, record.donor_name(given, number), given.text, "donor", *facts
                )
            if (cohort, number) in posts:
                yield posts[cohort, number]

    for name, author in kept.authors.items():
        joined = author.joined
        if author.status == "done" and joined.cell in cells and (episode := episodes.get(joined.key)):
            acts: list[tuple[int | None, list[ReportedPost]]] = [
                (act.submissions, list(find(joined.cohort, act.posts)))
                if isinstance(act, record.Read)
                else (None, [posts[joined.cohort, act.number]])
                for act in author.acts
            ]
            board.visits.append(visit := Visit(cells[joined.cell], episode, name, joined.cohort, joined.wave, acts))
            for shown in visit.shown:
                shown.readers.append(episode_ids.name(*joined.key))
    board.posts += (posts[key] for key in sorted(posts))
    board.donors |= donors
