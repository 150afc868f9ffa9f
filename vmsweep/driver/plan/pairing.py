"""Give a cell the rows that another cell has, or that an earlier run gave it, however its task orders its samples."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from inspect_ai.dataset import Sample

from vmsweep.common.errors import InputError
from vmsweep.driver.plan import format_1, row_hashes
from vmsweep.driver.plan.rows import Row, RowSource

MAX_LOST_CHOICES = 6  # of one sample; with more, there are too many orders to try


@dataclass(frozen=True)
class Pin:
    """A row that a cell must have."""

    id: int | str
    hash: str
    question: str
    """A hash of the text of the row's input."""
    problem: str
    """A hash of all that the row keeps under another id, and with its choices in another order."""
    sample: Sample | None = None
    """A copy of the sample, for when the task does not draw it again."""

    @staticmethod
    def of(sample: Sample, hash: str) -> "Pin":
        assert sample.id is not None
        return Pin(sample.id, hash, row_hashes.question(sample), row_hashes.unordered(sample), sample)


def has_hash(row: Row, stored_hash: str) -> bool:
    return stored_hash in (row.hash, *row.other_hashes) or stored_hash == format_1.row_hash(row.sample, row.sandbox)


def follow(source: RowSource, pins: Sequence[Pin], rows: list[Row], may_copy: Callable[[], bool]) -> list[Row] | None:
    """Put the pinned rows, unchanged, in the place of as many of `rows`.

    A row that the data set lacks is made from its pin's copy, if `may_copy()` allows that and chance can explain the
    lack. Otherwise the row has been edited or removed, and the result is None.
    """
    found = _DataSet(source).rows_for(pins)
    lacking = [pin for pin in pins if str(pin.id) not in found]
    if lacking:
        copies = [pin.sample.model_copy() for pin in lacking if pin.sample]
        if len(copies) < len(lacking) or not may_copy():
            return None
        for pin, row in zip(lacking, source.rows(copies), strict=True):
            if not has_hash(row, pin.hash):
                return None
            if not source.has(pin.problem):
                # Any other hash is one of format 1, whose release did not seed NumPy.
                was_unseeded = pin.hash not in (row.hash, *row.other_hashes)
                if not (source.unseeded_variation if was_unseeded else source.variation).problems:
                    return None
            found[str(pin.id)] = row
    return _filled_up(source, [replace(found[str(pin.id)], hash=pin.hash) for pin in pins], rows)


def _filled_up(source: RowSource, first: list[Row], rows: list[Row]) -> list[Row]:
    """Add to `first` those of `rows` that it lacks, until it is as long. One whose id is taken gets a free id."""
    taken = {str(row.sample.id): row_hashes.unordered(row.sample) for row in first}
    others, under_other_ids = [], Counter(taken.values())
    for row in rows:
        problem = row_hashes.unordered(row.sample)
        if taken.get(str(row.sample.id)) == problem:
            under_other_ids[problem] -= 1
        else:
            others.append(row.sample)
    further: list[Sample] = []
    for sample in others:
        if under_other_ids[row_hashes.unordered(sample)] > 0:
            under_other_ids[row_hashes.unordered(sample)] -= 1
        elif len(first) + len(further) < len(rows):
            further.append(sample)
    used = taken.keys() | {str(sample.id) for sample in further}
    free = (row.sample.id for row in rows if str(row.sample.id) not in used)
    renamed = [each.model_copy(update={"id": next(free)}) if str(each.id) in taken else each for each in further]
    return first + source.rows(renamed)


def pair_splits(source: RowSource, rows: list[Row], leader: Sequence[Sample]) -> list[Row]:
    """Give a built-in task's split the problems of another. Splits share ids, but not their order or every row."""
    if [row.sample.id for row in rows] == [sample.id for sample in leader] or len(rows) == len(source.task.dataset):
        return rows
    return _filled_up(source, _DataSet(source).same_problems(leader[: len(rows)], by_id=True), rows)


def pair_parameters(
    source: RowSource, rows: list[Row], leader: Sequence[Sample], leaders_source: RowSource
) -> list[Row]:
    """Give a cell the same problems as one whose task has other parameters, if only chance would keep them apart."""
    if [_outline(row.sample) for row in rows] == list(map(_outline, leader)):
        return rows
    data, same_ids = _DataSet(source), [row.sample.id for row in rows] == [sample.id for sample in leader]
    has_questions = all(data.has(row_hashes.question(sample)) for sample in leader)
    # If the parameter rewords the questions, and the ids agree, the seed has paired the rows as well as can be known.
    variation = leaders_source.variation if same_ids and not has_questions else leaders_source.unseeded_variation
    if not variation.order:
        return rows
    if has_questions or not variation.ids:
        return _filled_up(source, data.same_problems(leader[: len(rows)], by_id=not variation.ids), rows)
    if leaders_source.variation.order:
        raise InputError(
            f"The task {source.spec.task} draws its samples in an order that no seed fixes, and an id does not stay "
            "with its sample. So its cells cannot be given the same rows. Seed its shuffle, or give each sample an id."
        )
    return rows


def _outline(sample: Sample) -> object:
    return sample.id, row_hashes.question(sample), sample.choices


class _DataSet:
    """A cell's samples, each of which can be taken once."""

    def __init__(self, source: RowSource) -> None:
        self._source = source
        self._left = {str(sample.id): sample for sample in source.task.dataset}
        self._by_question: dict[str, deque[str]] = defaultdict(deque)
        for id, sample in self._left.items():
            self._by_question[row_hashes.question(sample)].append(id)

    def has(self, question: str) -> bool:
        return question in self._by_question

    def _take(self, question: str) -> Sample | None:
        ids = self._by_question.get(question, deque())
        while ids:
            if sample := self._left.pop(ids.popleft(), None):
                return sample
        return None

    def rows_for(self, pins: Sequence[Pin]) -> dict[str, Row]:
        """Take the samples that are the same as pinned rows. Look under a pin's id first, and then by its question."""
        found: dict[str, Row] = {}
        self._try([(pin, str(pin.id)) for pin in pins if self._asks(str(pin.id), pin.question)], found)
        # Many samples can share a question, as when each is told to solve the task that it finds in its files.
        by_problem: dict[str, deque[str]] = defaultdict(deque)
        for id, sample in self._left.items():
            by_problem[row_hashes.unordered(sample)].append(id)
        candidates = []
        for pin in (pin for pin in pins if str(pin.id) not in found):
            # A path in a sample changes when the project moves, and then only its question is left to go by.
            if ids := by_problem.get(pin.problem) or self._by_question.get(pin.question):
                candidates.append((pin, ids.popleft()))
        candidates = [(pin, id) for pin, id in candidates if id in self._left]
        self._try(candidates, found)
        return found

    def _asks(self, id: str, question: str) -> bool:
        return id in self._left and row_hashes.question(self._left[id]) == question

    def _try(self, candidates: list[tuple[Pin, str]], found: dict[str, Row]) -> None:
        rows = self._source.rows(self._left[id].model_copy(update={"id": pin.id}) for pin, id in candidates)
        for (pin, id), row in zip(candidates, rows, strict=True):
            same = row if has_hash(row, pin.hash) else self._with_lost_order(row, pin)
            if same and id in self._left:
                found[str(pin.id)] = same
                del self._left[id]

    def _with_lost_order(self, row: Row, pin: Pin) -> Row | None:
        """Format 1 kept no copy of a sample's shuffled choices, so find their order again from the row's hash."""
        choices, stored = row.sample.choices or [], pin.sample
        if not stored or stored.choices or not 1 < len(choices) <= MAX_LOST_CHOICES:
            return None
        for order in itertools.permutations(choices) if self._source.variation.contents else ():
            sample = row.sample.model_copy(update={"choices": list(order), "target": stored.target})
            is_same_problem = row_hashes.unordered(sample) == row_hashes.unordered(row.sample)
            if is_same_problem and format_1.row_hash(sample, row.sandbox) == pin.hash:
                return replace(row, sample=sample)
        return None

    def same_problems(self, leader: Sequence[Sample], by_id: bool) -> list[Row]:
        """Take this data set's version of each of the leader's rows, as far as it has them."""
        samples = []
        for theirs in leader:
            own = self._left.pop(str(theirs.id), None) if by_id else self._take(row_hashes.question(theirs))
            if own:
                is_reordered = own.choices and sorted(own.choices) == sorted(theirs.choices or [])
                choices = {"choices": theirs.choices, "target": theirs.target} if is_reordered else {}
                samples.append(own.model_copy(update={"id": theirs.id, **choices}))
        return self._source.rows(samples)
