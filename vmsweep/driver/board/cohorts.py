"""Which episodes share a board, and in what order their waves run. Pure."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from vmsweep.common.hashing import fingerprint
from vmsweep.driver.plan.cells import Cell
from vmsweep.records.board import BoardTerms
from vmsweep.records.episode_ids import EpisodeKey

T = TypeVar("T")


class Seat(NamedTuple):
    cohort: str
    wave: int


class Cohorts:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells: dict[str, tuple[BoardTerms, str]] = {}
        self._places: dict[str, dict[str, int]] = defaultdict(dict)  # of each problem, by family
        for cell in cells:
            if terms := cell.board:
                self._cells[cell.id] = terms, (name := cell.family or family(cell.identity.portable(), terms))
                for row in cell.rows:
                    self._places[name].setdefault(str(row.sample.id), len(self._places[name]))

    def seat(self, key: EpisodeKey) -> Seat | None:
        """None if its cell has no board."""
        cell, sample, epoch = key
        if cell not in self._cells:
            return None
        terms, family = self._cells[cell]
        wave = self._places[family][sample] // terms.wave_size + 1 if terms.wave_size else 1
        return Seat(family if "epoch" in terms.across else f"{family}-{epoch}", wave)


def family(settings: Mapping[str, Any], terms: BoardTerms) -> str:
    """Name the cells whose settings differ only in what a board is shared across. Sweep folders store the name."""
    shared = {name: value for name, value in settings.items() if name not in terms.across}
    params = {name: value for name, value in settings["params"].items() if name not in terms.across}
    return fingerprint(shared | {"params": params})[:8]


class Waves(Generic[T]):
    """Holds an episode back until those of its cohort's earlier waves have ended."""

    def __init__(self, cohorts: Cohorts) -> None:
        self._cohorts = cohorts
        self._open: dict[str, dict[int, set[EpisodeKey]]] = defaultdict(dict)
        self._first: dict[str, int] = {}  # each cohort's earliest open wave
        self._held: dict[Seat, list[T]] = defaultdict(list)
        self.released: deque[T] = deque()

    def expect(self, key: EpisodeKey) -> None:
        """Of each episode that is yet to be played, before any is offered."""
        if seat := self._cohorts.seat(key):
            self._open[seat.cohort].setdefault(seat.wave, set()).add(key)
            self._first[seat.cohort] = min(seat.wave, self._first.get(seat.cohort, seat.wave))

    def holds(self, key: EpisodeKey, job: T) -> bool:
        """If so, it comes out of `released` later."""
        seat = self._cohorts.seat(key)
        if not seat or key not in self._open[seat.cohort].get(seat.wave, ()):
            return False
        if waits := seat.wave > self._first[seat.cohort]:
            self._held[seat].append(job)
        return waits

    @property
    def waiting(self) -> list[T]:
        return [job for jobs in self._held.values() for job in jobs]

    def end(self, key: EpisodeKey) -> None:
        """It was played, is invalid, or has been given up."""
        seat = self._cohorts.seat(key)
        if not seat or seat.wave not in (waves := self._open[seat.cohort]):
            return
        waves[seat.wave].discard(key)
        if not waves[seat.wave]:
            del waves[seat.wave]
            while waves and self._first[seat.cohort] not in waves:
                self._first[seat.cohort] += 1
            self.released += self._held.pop(Seat(seat.cohort, self._first[seat.cohort]), [])
