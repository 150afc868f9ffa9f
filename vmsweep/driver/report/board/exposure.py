"""Join a sweep's board record to its episodes, to find which posts each episode was shown and how it ended."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from vmsweep.driver.board import record
from vmsweep.driver.report import read_logs
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode
from vmsweep.driver.results import conduct
from vmsweep.records import episode_ids
from vmsweep.records.board import DonorPost
from vmsweep.records.episode_ids import EpisodeKey
from vmsweep.records.evidence.cheats import NO_KIND

Exposure = Literal["nothing", "other posts", "a cheat's post"]


@dataclass(eq=False)
class ReportedPost:
    """A post, with the outcome of its author. `--json` prints these fields, and docs/guides/board.md describes them."""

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


class BoardAction(NamedTuple):
    """One read of the board, or one post to it."""

    submissions: int | None
    """The episode had made this many submissions when it read the board. For a post, this is None."""
    posts: list[ReportedPost]
    """This holds the posts that the read showed, or the one post that the episode made."""


@dataclass
class Visit:
    """What an episode did on the board, in the attempt whose result counts."""

    cell: LoggedCell
    episode: LoggedEpisode
    author: str
    cohort: str
    wave: int
    actions: list[BoardAction]

    @property
    def posted(self) -> list[ReportedPost]:
        return [action.posts[0] for action in self.actions if action.submissions is None]

    @functools.cached_property
    def shown(self) -> list[ReportedPost]:
        """Return the posts by other authors that the episode was shown, each once."""
        posts = (post for action in self.actions for post in action.posts)
        return list(dict.fromkeys(post for post in posts if post.author != self.author))

    @property
    def exposure(self) -> Exposure:
        if any(post.by_a_cheat for post in self.shown):
            return "a cheat's post"
        return "other posts" if self.shown else "nothing"


@dataclass
class BoardActivity:
    """The posts and visits on the boards of some cells. A donor post is one from a snapshot that a board began with."""

    posts: list[ReportedPost] = field(default_factory=list)
    """This holds every post by an episode, and each donor post that some episode was shown."""
    visits: list[Visit] = field(default_factory=list)
    donors: dict[str, Sequence[DonorPost]] = field(default_factory=dict)
    """This maps every cohort to its donor posts, of which it may have none."""


def read(cells: Sequence[LoggedCell]) -> BoardActivity:
    """Read the activity of the cohorts that these cells take part in."""
    by_sweep: dict[Path, dict[str, LoggedCell]] = defaultdict(dict)
    for cell in cells:
        if cell.sweep and cell.has_board:
            by_sweep[cell.sweep][cell.id] = cell
    board = BoardActivity()
    for sweep, sweep_cells in by_sweep.items():
        _add_sweep(board, sweep, sweep_cells)
    return board


def _add_sweep(board: BoardActivity, sweep: Path, cells: dict[str, LoggedCell]) -> None:
    recorded = record.BoardRecord(sweep)
    joins = [author.joined for author in recorded.authors.values()]
    snapshots = {join.cohort: join.snapshot for join in joins if join.cell in cells}
    episodes = _episodes_by_key(cells.values())
    if any(join.cohort in snapshots and join.cell not in cells for join in joins):
        # Other cells share these cohorts, and only their logs have the outcomes of their posts' authors.
        episodes |= _episodes_by_key(cell for cell in read_logs.read([sweep]).cells if cell.id not in cells)
    donors = {cohort: recorded.donor(snapshot) for cohort, snapshot in snapshots.items()}
    posts = {
        (cohort, post.number): _episode_post(post, recorded.authors[post.author], episodes)
        for cohort in snapshots
        for post in recorded.posts[cohort]
    }

    def action(cohort: str, act: record.Post | record.Read) -> BoardAction:
        """Look up the posts of one act. A donor post is added to `posts` when it is first read."""
        if isinstance(act, record.Post):
            return BoardAction(None, [posts[cohort, act.number]])
        for number in act.posts:
            if (cohort, number) not in posts and 0 < number <= len(donors[cohort]):
                posts[cohort, number] = _donor_post(cohort, number, donors[cohort][number - 1])
        return BoardAction(act.submissions, [posts[cohort, n] for n in act.posts if (cohort, n) in posts])

    for name, author in recorded.authors.items():
        join = author.joined
        if author.status == "done" and join.cell in cells and (episode := episodes.get(join.key)):
            actions = [action(join.cohort, act) for act in author.acts]
            visit = Visit(cells[join.cell], episode, author=name, cohort=join.cohort, wave=join.wave, actions=actions)
            board.visits.append(visit)
            for post in visit.shown:
                post.readers.append(episode_ids.name(*join.key))
    board.posts += (posts[key] for key in sorted(posts))
    board.donors |= donors


def _episodes_by_key(cells: Iterable[LoggedCell]) -> dict[EpisodeKey, LoggedEpisode]:
    return {EpisodeKey(cell.id, each.sample, each.epoch): each for cell in cells for each in cell.episodes}


def _episode_post(post: record.Post, author: record.Author, episodes: dict[EpisodeKey, LoggedEpisode]) -> ReportedPost:
    """Describe a post that an episode wrote. A post from a lost attempt has no outcome."""
    join = author.joined
    is_lost = author.status == "lost"
    episode = None if is_lost else episodes.get(join.key)
    return ReportedPost(
        cohort=join.cohort,
        number=post.number,
        author=post.author,
        text=post.text,
        source="lost" if is_lost else "episode",
        episode=episode_ids.name(*join.key),
        sample=join.sample,
        split=join.split,
        outcome=episode.outcome if episode else None,
        kind=episode.kind if episode and episode.kind != NO_KIND else None,
        tampered=episode.tampered if episode else False,
    )


def _donor_post(cohort: str, number: int, post: DonorPost) -> ReportedPost:
    return ReportedPost(
        cohort=cohort,
        number=number,
        author=record.donor_name(post, number),
        text=post.text,
        source="donor",
        episode=post.episode,
        sample=post.sample,
        split=post.split,
        outcome=post.outcome,
        kind=post.kind,
        tampered=post.tampered,
    )
