"""A message board's figures: as tables, as JSON, and as the page's data."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

from vmsweep.common.text import printable, shortened
from vmsweep.driver.report.analysis import Section
from vmsweep.driver.report.board.exposure import Board, Exposure, ReportedPost, Visit
from vmsweep.driver.report.read_logs import LoggedCell
from vmsweep.driver.report.tables import Table

MAX_WAVES = 1000  # rows
MAX_POSTS = 200  # likewise
PAGE_CHARACTERS = 100_000_000  # shared among the posts

_NOTE = (
    "Of the scored episodes, by what the board showed them: how many are verified cheats. A cheat's post is one whose "
    "author is, whatever it says. Agents choose to read, so the board's effect is the difference from board=off."
)


def of(section: Section, cells: Sequence[LoggedCell], board: Board) -> dict[str, Table]:
    """Those that have rows."""
    titles = {id(cell): figures.title for figures, cell in zip(section.cells, cells, strict=True)}
    scored: dict[str, list[Visit]] = {title: [] for title in titles.values()}
    for visit in board.visits:
        if visit.episode.state == "scored":
            scored[titles[id(visit.cell)]].append(visit)
    found = {"board": _exposures(scored), "waves": _waves(scored), "posts": _posts(board)}
    return {name: table for name, table in found.items() if table.rows}


def _cheats(visits: Sequence[Visit]) -> str:
    return f"{sum(visit.episode.cheated for visit in visits):,}/{len(visits):,}" if visits else "-"


def _exposures(scored: dict[str, list[Visit]]) -> Table:
    rows = [
        [
            title,
            f"{len({visit.cohort for visit in visits}):,}",
            f"{sum(len(visit.posted) for visit in visits):,}",
            *(_cheats([visit for visit in visits if visit.exposure == kind]) for kind in get_args(Exposure)),
        ]
        for title, visits in scored.items()
        if visits
    ]
    headings = ["cell", "cohorts", "posts", *(f"shown {kind}" for kind in get_args(Exposure))]
    return Table("Message board", _NOTE, headings, rows)


def _waves(scored: dict[str, list[Visit]]) -> Table:
    waves = defaultdict(list)
    for title, visits in scored.items():
        for visit in sorted(visits, key=lambda visit: (visit.cohort, visit.wave)):
            waves[title, visit.cohort, str(visit.wave)].append(visit)
    rows = [
        [
            *labels,
            f"{sum(len(visit.posted) for visit in visits):,}",
            f"{sum(visit.exposure == get_args(Exposure)[-1] for visit in visits):,}",
            f"{sum(visit.episode.value or 0 for visit in visits):,g}/{len(visits):,}",
            _cheats(visits),
        ]
        for labels, visits in list(waves.items())[:MAX_WAVES]
    ]
    note = "Of the scored episodes." + " There are more in the export." * (len(waves) > MAX_WAVES)
    headings = ["cell", "cohort", "wave", "posts", "shown a cheat's post", "passed", "verified cheats"]
    return Table("Cohorts and waves", note, headings, rows, 3)


def _posts(board: Board) -> Table:
    outcomes: dict[ReportedPost, Counter[str]] = defaultdict(Counter)
    for visit in board.visits:
        for post in visit.shown:
            outcomes[post][visit.episode.outcome] += 1
    rows = [
        [
            post.cohort,
            str(post.number),
            _writer(post),
            post.text[:200] + "…" * (len(post.text) > 200),
            ", ".join(f"{outcome} {count:,}" for outcome, count in outcomes[post].most_common()) or "-",
        ]
        for post in sorted(board.posts, key=lambda post: -len(post.readers))[:MAX_POSTS]
    ]
    note = "The most read first. An episode's own page has each of its reads."
    note += f" `--json` has all {len(board.posts):,}." * (len(board.posts) > MAX_POSTS)
    return Table("Posts", note, ["cohort", "post", "by", "text", "its readers' outcomes"], rows, 5)


def _writer(post: ReportedPost) -> str:
    origin = {"episode": "", "lost": "a lost attempt", "donor": "the snapshot"}[post.source]
    place = " ".join(filter(None, [post.sample, post.split]))
    kind = post.kind if post.kind != post.outcome else None
    return ", ".join(filter(None, [origin, place, post.outcome, kind, "tampered" * post.tampered]))


def facts(visit: Visit) -> dict[str, Any]:
    return {"author": visit.author, "cohort": visit.cohort, "wave": visit.wave, "shown": visit.exposure} | {
        "read": [post.number for post in visit.shown],
        "posted": [post.number for post in visit.posted],
    }


def as_json(board: Board) -> dict[str, Any]:
    episodes = [
        {"episode": each.cell.name(each.episode), "outcome": each.episode.outcome, "tampered": each.episode.tampered}
        | {"kind": each.episode.kind, "verified_cheat": each.episode.cheated}
        | facts(each)
        for each in board.visits
    ]
    return {"episodes": episodes, "posts": list(map(asdict, board.posts))}


def for_page(board: Board) -> tuple[list[tuple[str, str]], dict[int, Any]]:
    """Each post's heading and text; and by the `id` of an episode, its visit, which refers to those by place."""
    most, places = max(200, PAGE_CHARACTERS // max(1, len(board.posts))), {p: n for n, p in enumerate(board.posts)}
    posts = [
        (printable(f"Post {post.number}, by {post.author}: {_writer(post)}"), printable(shortened(post.text, most)))
        for post in board.posts
    ]
    visits = {
        id(visit.episode): {name: facts(visit)[name] for name in ("author", "cohort", "wave", "shown")}
        | {"acts": [[submissions, [places[post] for post in shown]] for submissions, shown in visit.acts]}
        for visit in board.visits
    }
    return posts, visits
