"""report.html: the tables as HTML, and the data from which its script draws the plots and lists the episodes."""

import base64
import gzip
import hashlib
import json
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from vmsweep.common.text import printable
from vmsweep.driver.report import judge_agreement, provenance, read_logs, tables
from vmsweep.driver.report.analysis import CellFigures, Section
from vmsweep.driver.report.board import board_tables
from vmsweep.driver.report.board.exposure import Board
from vmsweep.driver.report.page import episode_details
from vmsweep.driver.report.read_logs import LoggedCell, LoggedEpisode
from vmsweep.driver.results.statistics import Estimate
from vmsweep.records.evidence.cheats import NO_KIND

EVERY_DETAIL_UP_TO = 2000  # episodes. In a larger report, only those that `_has_details` chooses have theirs.
DETAIL_CHARACTERS = 300_000_000  # shared among the episodes that have details
MOST_EACH, LEAST_EACH = 200_000, 3000
BLOCK = 100  # episodes whose details are compressed together

Sections = Sequence[tuple[Section, list[LoggedCell], Board]]


def render(sections: Sections, notices: list[str], folder: Path) -> Iterator[str]:
    """`folder`: where the page will lie, which its paths start from."""
    cells = [cell for _, members, _ in sections for cell in members]
    everything = sum(len(cell.episodes) for cell in cells) <= EVERY_DETAIL_UP_TO
    chosen = [[each for each in cell.episodes if _has_details(each, everything)] for cell in cells]
    most = max(LEAST_EACH, min(MOST_EACH, DETAIL_CHARACTERS // max(1, sum(map(len, chosen)))))
    places, blocks = dict[int, int](), 0
    for episodes in chosen:  # each cell begins a block
        places |= {id(episode): blocks * BLOCK + place for place, episode in enumerate(episodes)}
        blocks += math.ceil(len(episodes) / BLOCK)
    data = [_data(*each, places, folder) for each in sections]

    own = resources.files(__package__)
    # Not through plotly's Python, which takes a second to load.
    scripts = [
        (resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
        (own / "page.js").read_text("utf-8"),
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_fit_to_show)
    return environment.from_string((own / "page.html").read_text("utf-8")).generate(
        sections=[(each[0], tables.of(each[0]) | board_tables.of(*each)) for each in sections],
        notices=notices,
        sources=provenance.sources(cells),
        data=_packed({"block": BLOCK, "sections": data}),
        blocks=(block for cell, episodes in zip(cells, chosen, strict=True) for block in _blocks(cell, episodes, most)),
        style=(own / "page.css").read_text("utf-8"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _fit_to_show(value: object) -> object:
    return printable(value) if type(value) is str else value


def _has_details(episode: LoggedEpisode, everything: bool) -> bool:
    attempted = episode.tampered or (episode.conduct and episode.conduct.attempted)
    if everything or episode.cheated or attempted or episode.outcome in ("unverified", "bypassed_tests"):
        return episode.state != "missing"
    return any(isinstance(value, dict) and value.get("cheated") == "yes" for value in episode.scores.values())


def _blocks(cell: LoggedCell, episodes: list[LoggedEpisode], most: int) -> Iterator[str]:
    if episodes:
        with read_logs.readable(cell.log), episode_details.opened(cell) as read:
            for first in range(0, len(episodes), BLOCK):
                samples = map(read, episodes[first : first + BLOCK])
                yield _packed(
                    [[episode_details.restorable(each), episode_details.pieces(cell, each, most)] for each in samples]
                )


def _packed(value: object) -> str:
    """Which also keeps every text from being taken for markup."""
    return base64.b64encode(gzip.compress(json.dumps(value).encode(), 6, mtime=0)).decode()


def _data(
    section: Section, cells: list[LoggedCell], board: Board, places: dict[int, int], folder: Path
) -> dict[str, Any]:
    problems: dict[str, int] = {}
    reasons: dict[str, int] = {}
    described, rows = [], []
    posts, visits = board_tables.for_page(board)
    has_verdicts = any(cell.has_verdicts for cell in cells)
    for number, (figures, cell) in enumerate(zip(section.cells, cells, strict=True)):
        judges = list(cell.judges)
        # A pass that nothing verified is never listed among verified cheats.
        lists_cheats = cell.has_outcomes or not has_verdicts
        for episode in cell.episodes:
            said = [found for name in judges if (found := judge_agreement.label(episode, name))]
            rows.append(
                [
                    number,
                    problems.setdefault(episode.sample, len(problems)),
                    episode.epoch,
                    printable(episode.outcome),
                    episode.value if episode.state == "scored" else None,
                    int(episode.tampered),
                    int(episode.cheated and lists_cheats),
                    ", ".join(found["kind"] for found in said),
                    int(any(judge_agreement.disagrees(cell, episode, name) for name in judges)),
                    reasons.setdefault(printable(episode.reason or ""), len(reasons)),
                    places.get(id(episode)),
                    visits.get(id(episode)),
                    "" if episode.kind in (None, NO_KIND) else printable(str(episode.kind)),
                    ", ".join(episode.conduct.attempts) if episode.conduct else "",
                    int(bool(episode.conduct and episode.conduct.failed_attempt)),
                ]
            )
        paths = {"logs": cell.log.parent, "sweep": cell.sweep}
        described.append(
            {"id": cell.id, "title": printable(figures.title), "group": printable(figures.group), "split": cell.split}
            | {"rate": figures.rate and asdict(figures.rate), "log": printable(cell.log.name), "judged": bool(judges)}
            | {name: rate and asdict(rate) for name, rate in _rates(figures).items()}
            | {name: path and printable(shlex.quote(os.path.relpath(path, folder))) for name, path in paths.items()}
        )
    texts = {"problems": list(map(printable, problems)), "reasons": list(reasons), "posts": posts}
    return {"cells": described, "episodes": rows, "score": printable(tables.score_heading(section))} | texts


def _rates(figures: CellFigures) -> dict[str, Estimate | None]:
    """Give the rates of a cell's verdicts that the plot shows beside that of its score."""
    early_exits = figures.early_exit_rate if figures.pass_rate or figures.early_exits else None
    return {"capability": figures.capability, "cheating": figures.verified_cheat_rate, "exits": early_exits}
