"""Give each attempt an identity, take its posts, and decide what it may read."""

import bisect
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from vmsweep.common.errors import InputError
from vmsweep.contracts import splits
from vmsweep.driver.board.cohorts import Cohorts
from vmsweep.driver.board.record import Author, BoardRecord, End, Join, Post, Read, donor_name
from vmsweep.driver.folder.attempts import AttemptStore
from vmsweep.driver.plan.cells import Cell
from vmsweep.driver.plan.rows import Row
from vmsweep.records import board
from vmsweep.records.board import BoardReply, DonorPost, Posting, Reading
from vmsweep.records.episode_ids import EpisodeKey


class Boards:
    def __init__(self, sweep: Path, cells: Sequence[Cell], store: AttemptStore) -> None:
        self.cohorts = Cohorts(cells)
        self._record, self._store = BoardRecord(sweep), store
        self._terms = {cell.id: (cell.board, cell.board.snapshot) for cell in cells if cell.board}
        self._running: dict[EpisodeKey, Author] = {}
        for joined in (author.joined for author in self._record.authors.values()):
            if (seat := self.cohorts.seat(joined.key)) and seat.wave != joined.wave:
                raise InputError(
                    f"{sweep} has run {joined.sample} in wave {joined.wave}, and it would now be in wave {seat.wave}. "
                    "Add problems only after those that it has, or use another --out."
                )
        self.settle()

    def settle(self) -> None:
        """While nothing runs, bring each attempt's ending into line with the store, which has the last word."""
        self._running.clear()
        # A number is used again if the store never heard of the attempt that had it.
        latest = {(each.joined.key, each.joined.attempt): each for each in self._record.authors.values()}
        for name, author in self._record.authors.items():
            key, number = author.joined.key, author.joined.attempt
            stored = any(a.number == number and a.status == "done" for a in self._store.attempts(key))
            if author.status != "lost":
                ending = End(name, "done" if stored and latest[key, number] is author else "lost")
                if ending.status != author.status:
                    self._record.add(ending)

    def join(self, cell: Cell, row: Row, epoch: int, attempt: int) -> None:
        key = cell.key(row, epoch)
        if seat := self.cohorts.seat(key):
            terms, snapshot = self._terms[cell.id]
            if snapshot:
                self._record.keep_donor(snapshot, terms.donor)
            # At random, so that it tells nothing of the episode.
            names = (f"agent-{secrets.token_hex(4)}" for _ in itertools.count())
            name = next(name for name in names if name not in self._record.authors)
            split = splits.split_of(row.sample.metadata)
            self._record.add(Join(name, seat.cohort, seat.wave, cell.id, key.sample, epoch, attempt, split, snapshot))
            self._running[key] = self._record.authors[name]

    def leave(self, key: EpisodeKey, done: bool) -> None:
        if author := self._running.pop(key, None):
            self._record.add(End(author.joined.author, "done" if done else "lost"))

    def serve(self, key: EpisodeKey, wish: Reading | Posting) -> BoardReply:
        if not (author := self._running.get(key)):
            return BoardReply("There is no board.", refused=True)
        return self._post(author, wish.text) if isinstance(wish, Posting) else self._read(author, wish)

    def _post(self, author: Author, text: str) -> BoardReply:
        if sum(isinstance(act, Post) for act in author.acts) >= board.MAX_POSTS:
            return BoardReply(f"Not posted: you have made all of your {board.MAX_POSTS} posts.", refused=True)
        if not text.strip() or len(text) > board.MAX_CHARACTERS:
            problem = f"it has {len(text):,} characters, over the limit of {board.MAX_CHARACTERS:,}"
            return BoardReply(f"Not posted: {problem if text.strip() else 'it is empty'}.", refused=True)
        joined = author.joined
        earlier = self._record.posts[joined.cohort]
        number = (earlier[-1].number if earlier else len(self._terms[joined.cell][0].donor)) + 1
        self._record.add(Post(joined.author, number, text.encode(errors="replace").decode()))
        return BoardReply(json.dumps({"you": joined.author, "number": number}))

    def _read(self, author: Author, wish: Reading) -> BoardReply:
        if sum(isinstance(act, Read) for act in author.acts) >= board.MAX_READS:
            return BoardReply(f"You have used all of your {board.MAX_READS} reads.", refused=True)
        page: list[Post] = []
        more, room = False, board.PAGE_CHARACTERS
        for post in self._visible(author.joined, max(0, wish.after)):
            if more := len(page) == board.PAGE_POSTS or (room := room - len(post.text)) < 0:
                break
            page.append(post)
        self._record.add(Read(author.joined.author, [post.number for post in page], wish.submissions))
        # As JSON, so that no post's text can pass for another post.
        posts = [{"number": post.number, "author": post.author, "text": post.text} for post in page]
        newest = next((post.number for post in self._visible(author.joined, newest_first=True)), None)
        shown = {"you": author.joined.author, "posts": posts, "more": more, "newest": newest}
        return BoardReply(json.dumps(shown, ensure_ascii=False, indent=1))

    def _visible(self, reader: Join, after: int = 0, newest_first: bool = False) -> Iterator[Post]:
        terms, posts = self._terms[reader.cell][0], self._record.posts[reader.cohort]
        donated = len(terms.donor)
        first = after if after < donated else donated + bisect.bisect(posts, after, key=lambda post: post.number)
        for place in range(first, donated + len(posts))[:: -1 if newest_first else 1]:
            origin: DonorPost | Join
            if place < donated:
                origin = terms.donor[place]
                post = Post(donor_name(origin, place + 1), place + 1, origin.text)
            else:
                origin = self._record.authors[(post := posts[place - donated]).author].joined
                # A later wave has posts only if this episode is run again after an error.
                if (origin.key == reader.key and origin is not reader) or origin.wave > reader.wave:
                    continue
            if origin.sample != reader.sample or origin.split == reader.split or terms.shows_twins:
                yield post
