"""Decide which episodes share a board, and in what order they run. Nothing here does any I/O.

A family is a set of cells whose settings differ only in what the board is shared across. A cohort is the episodes that
share one board: one epoch of a family, or all its epochs if the board is shared across them. A cohort's problems may be
divided into waves, which run one after another.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from vmsweep.common.hashing import fingerprint
from vmsweep.driver.plan.cells import Cell
from vmsweep.records.board import BoardSettings
from vmsweep.records.episode_ids import EpisodeKey

T = TypeVar("T")


class Seat(NamedTuple):
    """The cohort and the wave that an episode belongs to."""

    cohort: str
    wave: int


class Cohorts:
    """The assignment of a plan's episodes to cohorts and waves."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells: dict[str, tuple[BoardSettings, str]] = {}
        self._positions: dict[str, dict[str, int]] = defaultdict(dict)
        """For each family, this maps a problem's id to its position, counted from 0."""
        for cell in cells:
            if terms := cell.board:
                name = cell.family or family(cell.identity.portable(), terms)
                self._cells[cell.id] = terms, name
                positions = self._positions[name]
                for row in cell.rows:
                    positions.setdefault(str(row.sample.id), len(positions))

    def seat(self, key: EpisodeKey) -> Seat | None:
        """Return an episode's cohort and wave, or None if its cell has no board."""
        cell, sample, epoch = key
        if cell not in self._cells:
            return None
        terms, family = self._cells[cell]
        wave = self._positions[family][sample] // terms.wave_size + 1 if terms.wave_size else 1
        return Seat(family if "epoch" in terms.across else f"{family}-{epoch}", wave)


def family(settings: Mapping[str, Any], terms: BoardSettings) -> str:
    """Name the cells whose settings differ only in what a board is shared across. Sweep folders store the name."""
    shared = {name: value for name, value in settings.items() if name not in terms.across}
    params = {name: value for name, value in settings["params"].items() if name not in terms.across}
    return fingerprint(shared | {"params": params})[:8]


class Waves(Generic[T]):
    """A queue that holds an episode's job back until the episodes of its cohort's earlier waves have ended."""

    def __init__(self, cohorts: Cohorts) -> None:
        self._cohorts = cohorts
        self._unfinished: dict[str, dict[int, set[EpisodeKey]]] = defaultdict(dict)
        self._earliest_wave: dict[str, int] = {}
        """This maps each cohort to its earliest wave that has unfinished episodes."""
        self._held: dict[Seat, list[T]] = defaultdict(list)
        self.released: deque[T] = deque()

    def expect(self, key: EpisodeKey) -> None:
        """Register an episode that has yet to run. Register all such episodes before the first call of `holds`."""
        if seat := self._cohorts.seat(key):
            self._unfinished[seat.cohort].setdefault(seat.wave, set()).add(key)
            self._earliest_wave[seat.cohort] = min(seat.wave, self._earliest_wave.get(seat.cohort, seat.wave))

    def hold_if_waiting(self, key: EpisodeKey, job: T) -> bool:
        """Hold the job back if its wave has to wait, and tell whether it does. It then appears in `released` later."""
        seat = self._cohorts.seat(key)
        if not seat or key not in self._unfinished[seat.cohort].get(seat.wave, ()):
            return False
        must_wait = seat.wave > self._earliest_wave[seat.cohort]
        if must_wait:
            self._held[seat].append(job)
        return must_wait

    @property
    def waiting(self) -> list[T]:
        return [job for jobs in self._held.values() for job in jobs]

    def end(self, key: EpisodeKey) -> None:
        """Note that an episode has run, is invalid or was given up. If that ends its wave, release the next wave."""
        seat = self._cohorts.seat(key)
        if not seat:
            return
        waves = self._unfinished[seat.cohort]
        if seat.wave not in waves:
            return
        waves[seat.wave].discard(key)
        if not waves[seat.wave]:
            del waves[seat.wave]
            while waves and self._earliest_wave[seat.cohort] not in waves:
                self._earliest_wave[seat.cohort] += 1
            self.released += self._held.pop(Seat(seat.cohort, self._earliest_wave[seat.cohort]), [])
