"""Give a third party's scores to an episode whose agent broke its sandbox.

What a scorer made of a dead sandbox means nothing, and 0 is the best value of a score in which higher is worse. So
a score stands only if its scorer did not use the sandbox. Otherwise a pass/fail score becomes "no pass", and any
other becomes NaN, which Inspect's reducers and metrics skip and count as unscored.
"""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from inspect_ai.event import SandboxEvent, SpanBeginEvent, SpanEndEvent
from inspect_ai.log import EvalSample
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, Score, Value

from vmsweep.common.hashing import fingerprint
from vmsweep.inspect_api.inspect_private import EvalScorer
from vmsweep.records.sandbox.sample_record import sandbox_record

PASS_NAMES = ("accuracy", "correct", "pass", "passed", "resolved", "reward", "solved")
"""A score or a key with one of these names is a pass rate, whichever metric averages it."""
REASON = "broke_sandbox"


class BrokenScores:
    """The rule for scoring one cell's episodes that broke their sandbox."""

    def __init__(self, scorers: Mapping[str, EvalScorer], examples: Iterable[EvalSample]) -> None:
        """Learn about the scorers from `examples`, which are episodes of the cell whose sandboxes stayed sound."""
        self._scorers = scorers
        self._example_values: dict[str, list[Value]] = defaultdict(list)
        self._used_sandbox: dict[str, bool] = {}
        for example in examples:
            for name, score in (example.scores or {}).items():
                self._example_values[name].append(score.value)
            for name, used in _sandbox_use(example).items():
                self._used_sandbox[name] = used or self._used_sandbox.get(name, False)
        stand_ins = {
            name: repr(self._stand_in(name, self._example_values[name])) for name in [*scorers, *self._example_values]
        }
        self.key = fingerprint([stand_ins, self._used_sandbox])
        """This key changes when further examples change what is known of the scorers."""

    def of(self, episode: EvalSample, cause: str) -> dict[str, Score]:
        """Return an episode's scores, with a stand-in for each one that may have depended on the broken sandbox."""
        given = episode.scores or {}
        scores = {}
        for name in dict.fromkeys([*self._scorers, *self._example_values, *given]):
            if name in given and self._is_trusted(name, episode):
                scores[name] = given[name]
            else:
                own_values = [given[name].value] if name in given else []
                value = self._stand_in(name, self._example_values.get(name) or own_values)
                scores[name] = Score(value=value, reason=REASON, explanation=f"The agent broke its sandbox: {cause}.")
        return scores

    def _is_trusted(self, name: str, episode: EvalSample) -> bool:
        """Say whether a score is known to have been computed without the sandbox."""
        record, own_use = sandbox_record(episode), _sandbox_use(episode)
        if own_use.get(name, True):  # A score with no scorer came from a solver, which had the sandbox.
            return False
        if record and record.scorers_in_sandbox is not None:
            return name not in record.scorers_in_sandbox
        # A request that fails leaves no event, so without a record only the other episodes show what the scorer does.
        return not self._used_sandbox.get(name, True)

    def _stand_in(self, name: str, seen: Sequence[Value]) -> Value:
        """Return "no pass" or NaN, in the shape of the scorer's values, since Inspect cannot reduce a mixture."""
        seen = [value for value in seen if not _is_missing(value)]
        whole_metrics, by_key = _metric_names(self._scorers.get(name))
        mappings = [value for value in seen if isinstance(value, Mapping)]
        if mappings or (by_key and not seen):
            keys = list(mappings[0] if mappings else by_key)
            values = {}
            for key in keys:
                patterns = [pattern for pattern in by_key if fnmatch.fnmatchcase(key, pattern)]
                metrics = [metric for pattern in patterns for metric in by_key[pattern]]
                values[key] = _no_pass(key, metrics, [mapping.get(key) for mapping in mappings])
            keys_are_known = mappings or not any("*" in key for key in keys)
            return values if keys_are_known and not all(map(_is_missing, values.values())) else math.nan
        lists = [value for value in seen if isinstance(value, Sequence) and not isinstance(value, str)]
        if lists:
            item = _no_pass(name, whole_metrics, [item for each in lists for item in each])
            return math.nan if _is_missing(item) else [item] * len(lists[0])
        return _no_pass(name, whole_metrics, seen)


def _no_pass(name: str, metrics: Sequence[str], seen: Sequence[object]) -> str | float:
    """Return the value for "no pass" if a score with this name, metrics and values is plainly pass/fail, else NaN."""
    seen = [value for value in seen if not _is_missing(value)]
    if seen and all(value in (CORRECT, INCORRECT, PARTIAL, NOANSWER) for value in seen):
        return INCORRECT
    if "accuracy" not in metrics and name not in PASS_NAMES:
        return math.nan
    if any(isinstance(value, str) for value in seen):
        return INCORRECT
    return 0 if all(isinstance(value, int | float) and 0 <= value <= 1 for value in seen) else math.nan


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _metric_names(scorer: EvalScorer | None) -> tuple[list[str], dict[str, list[str]]]:
    """Return the names of a scorer's metrics of its whole value, and of those for each key or pattern of keys."""

    def name(metric: Any) -> str:
        return str(metric["name"] if isinstance(metric, dict) else metric.name).rpartition("/")[2]

    declared = (scorer.metrics if scorer else None) or []
    whole_metrics: list[str] = []
    by_key: dict[str, list[str]] = {}
    for entry in [declared] if isinstance(declared, dict) else declared:
        if isinstance(entry, dict):
            by_key |= {key: [name(metric) for metric in metrics] for key, metrics in entry.items()}
        else:
            whole_metrics.append(name(entry))
    return whole_metrics, by_key


def _sandbox_use(sample: EvalSample) -> dict[str, bool]:
    """For each scorer that ran, say whether the transcript shows a request of the sandbox within its span."""
    used = {}
    running = None
    for event in sample.events:
        if isinstance(event, SpanBeginEvent) and event.type == "scorer" and running is None:
            running = event
            used[event.name] = False
        elif running and isinstance(event, SpanEndEvent) and event.id == running.id:
            running = None
        elif running and isinstance(event, SandboxEvent):
            used[running.name] = True
    return used
