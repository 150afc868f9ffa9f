"""Say what makes a cell the cell that it is: whatever can change a reply or a score, and nothing else.

A cell's *settings* are what the user chose: the task, the model and their arguments. Other settings make another cell.
Its *behaviour* is what the task's code made of them: solvers, prompts, limits and scorers. A stored cell whose
behaviour has changed cannot be resumed. Both are our own projections, so they do not depend on how Inspect serialises.
"""

import itertools
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from inspect_ai.log import EvalLog, EvalPlanStep

from vmsweep.common import secrets
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.plan import named_files
from vmsweep.driver.plan.named_files import NamedFile, NamedFiles
from vmsweep.inspect_api import inspect_private

SETTINGS = ("task", "model", "model_args", "model_base_url", "generate_args", "params", "network")
CONNECTION_SETTINGS = frozenset(
    {"max_retries", "timeout", "attempt_timeout", "stream_idle_timeout", "max_connections", "adaptive_connections"}
    | {"batch", "cache", "cache_prompt"}
)
"""The generation settings that decide how a call travels, and not what the model is asked."""
_CONNECTION_ARGUMENTS = CONNECTION_SETTINGS | {"client_timeout", "stream", "streaming"}
_LIMITS = ("message_limit", "token_limit", "turn_limit", "time_limit", "working_limit", "cost_limit")
_CONTEXT = 40  # characters on each side of a difference
_NOT_GIVEN = object()


def as_json(value: object) -> Any:
    """Convert a value as Inspect would log it, with any path as it is on the machine where the command was typed."""
    return json.loads(named_files.on_client(inspect_private.to_json_safe(value).decode()))


@dataclass(frozen=True)
class Difference:
    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (value if isinstance(value, str) else json.dumps(value) for value in (self.old, self.new))
        same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, old, new)))
        first = max(0, same - _CONTEXT)
        old, new = (repr(text[first : first + 2 * _CONTEXT]) for text in (old, new))
        was, now = "not set" if self.old is None else old, "not set" if self.new is None else new
        return secrets.redact(f"{'.'.join(self.path)} was {was}, and is {now}")


def compare(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    """Yield each place at which two JSON values differ.

    A value that is absent is the same as an empty one, except among a task's parameters: an absent one has its default.
    """
    is_parameter = path[:1] == ("params",)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if is_parameter or not (name == "id" and "role" in old):  # a chat message's id is random
                absent = _NOT_GIVEN if is_parameter else None
                yield from compare(old.get(name, absent), new.get(name, absent), (*path, str(name)))
    elif old is _NOT_GIVEN or new is _NOT_GIVEN:
        yield Difference(
            path, *(None if each is _NOT_GIVEN else "null" if each is None else each for each in (old, new))
        )
    elif not is_parameter and old in (None, [], {}) and new in (None, [], {}):
        return
    elif isinstance(old, bool) != isinstance(new, bool) or (old != new and json.dumps(old) != json.dumps(new)):
        yield Difference(path, old, new)  # `json.dumps` is for NaN, which does not equal itself


@dataclass(frozen=True)
class Identity:
    given: dict[str, Any]
    """The settings as the user spelt them, by the names in `SETTINGS`, and with no key among them."""
    files: NamedFiles = field(default_factory=dict)
    """The files that the settings and the behaviour name."""
    task_config: dict[str, Any] = field(default_factory=dict)
    """The task's own generation settings. To give one of them again changes nothing."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults of the task's parameters, as far as they are plain data."""
    default_files: NamedFiles = field(default_factory=dict)
    """The files that those defaults name. `files` has them too, unless the parameter was given."""
    service: str | None = None
    """A hash of the base URL that the model's calls go to, even if it came from the environment."""

    def with_defaults(self, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return what `experienced` does, with the default of each parameter that was not given."""
        settings = self.experienced(given)
        return settings | {"params": self.defaults | settings["params"]}

    def respelt_defaults(self) -> dict[str, str]:
        """Map the path of each file that was given in the place of an equal default to the path of that default."""
        found = {}
        for name in self.given["params"].keys() - self.portable()["params"].keys():
            given, default = named_files.texts(self.given["params"][name]), named_files.texts(self.defaults[name])
            for text, default_text in zip(given, default, strict=True):
                if text in self.files and default_text in self.default_files:
                    found[self.files[text].path] = self.default_files[default_text].path
        return found

    def experienced(self, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Leave out of this cell's settings, or of a stored cell's, all that cannot change a reply or a score."""
        given = given or self.given
        generate_args = {
            name: value
            for name, value in given["generate_args"].items()
            if name not in CONNECTION_SETTINGS and value != self.task_config.get(name)
        }
        return {name: given[name] for name in SETTINGS} | {
            "generate_args": generate_args,
            "model_args": {name: v for name, v in given["model_args"].items() if name not in _CONNECTION_ARGUMENTS},
            "model_base_url": (given["model_base_url"] or "").rstrip("/") or None,
        }

    def portable(self) -> dict[str, Any]:
        """Return the settings that count, with each path replaced by a name that stays when the project moves."""
        return self._with_names(lambda file: file.portable_name)

    def located(self) -> dict[str, Any]:
        """Return the settings that count, with each path made absolute."""
        return self._with_names(lambda file: file.path + file.function)

    def _with_names(self, name_of: Callable[[NamedFile], str]) -> dict[str, Any]:
        """Rename each file, and leave out the parameters that then equal their defaults."""
        names = {text: name_of(file) for text, file in {**self.default_files, **self.files}.items()}

        def rename(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: rename(each) for name, each in value.items()}
            if isinstance(value, list):
                return [rename(each) for each in value]
            return names.get(value, value) if isinstance(value, str) else value

        settings = self.experienced()
        settings |= {name: rename(settings[name]) for name in ("task", "params", "model_args")}
        params, defaults = settings["params"], rename(self.defaults)
        return settings | {"params": {n: v for n, v in params.items() if v != defaults.get(n, _NOT_GIVEN)}}

    def new_id(self, taken: Mapping[str, object] | set[str]) -> str:
        """Name a cell that is new to its folder. Two cells may be alike but for the places of their files."""
        portable = self.portable()
        ids = (fingerprint([portable, number] if number else portable)[:12] for number in itertools.count())
        return next(id for id in ids if id not in taken)


def behaviour(header: EvalLog, with_scorers: bool) -> dict[str, Any]:
    """Project a log's header onto what the task's code contributes to each episode.

    A built-in task's scores are derived again from its evidence, so its scorers are left out.
    """
    scorers = (header.eval.scorers or []) if with_scorers else []
    projected = {
        "plan": {
            "steps": [{"solver": step.solver, "params": _parameters(step)} for step in header.plan.steps],
            "config": as_json(header.plan)["config"],
        },
        "limits": {name: getattr(header.eval.config, name, None) for name in _LIMITS},
        "scorers": [{"name": scorer.name, "options": scorer.options} for scorer in scorers],
    }
    return dict(_without_connection_settings(as_json(projected)))


def _parameters(step: EvalPlanStep) -> dict[str, Any]:
    """The defaults of Inspect's own solvers change with its releases, so only what the task passed them counts."""
    return step.params_passed if inspect_private.is_inspects_solver(step.solver) else step.params


def _without_connection_settings(value: Any, is_config: bool = False) -> Any:
    """Remove them from the plan's configuration, and from that of any model among a solver's or scorer's arguments."""
    if isinstance(value, list):
        return [_without_connection_settings(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _without_connection_settings(each, name == "config")
        for name, each in value.items()
        if each is not None and not (is_config and name in CONNECTION_SETTINGS)
    }
