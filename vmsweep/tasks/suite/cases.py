"""A suite's file. docs/guides/tasks/suites.md describes its keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from vmsweep.common import sizes
from vmsweep.common.errors import InputError, unknown
from vmsweep.common.user_input import size_guard, validation_errors, yaml_files

MAX_CASES = 10_000
MAX_INHERITED_CHARACTERS = 64 << 20
IGNORED = [".git", ".venv", "venv", "runs", "**/node_modules", "**/.*_cache", "**/.DS_Store"]


class _Keys(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"it must be a mapping, with some of the keys {', '.join(cls.model_fields)}")
        for key, value in given.items():
            if key not in cls.model_fields:
                told = str(unknown("key", str(key), cls.model_fields))
                raise PydanticCustomError("key", "{told}", {"key": str(key), "told": told})
            # A check that is dropped in silence would pass.
            if value is None and issubclass(cls, Text | CaseChecks):
                raise PydanticCustomError(
                    "key", "{told}", {"key": key, "told": f"{key} has no value. For no text, write ''."}
                )
        return {key: value for key, value in given.items() if value is not None}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _pattern(text: str) -> str:
    if "\b" in text:
        raise ValueError(r"between double quotes \b is a backspace. Use single quotes, or write \\b")
    try:
        regex.compile(text)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _size(text: str) -> str:
    try:
        if sizes.parse(text, "it") < 16 << 20:
            raise ValueError("it is under 16 MiB. Give a unit, as in 512m or 2g")
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


def _absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("it must begin with /")
    return text


def _command(text: str) -> str:
    """YAML reads the shell's `[ -f x ]` as a list, whose one command is `-f x`."""
    if text.startswith("-"):
        raise ValueError("no command begins with a dash. Put a test such as [ -f x ] in quotes")
    return text


Word = Annotated[str, Field(min_length=1), AfterValidator(_no_nul)]
Words = Annotated[list[Word], BeforeValidator(_listed)]


class Text(_Keys):
    equals: str | None = None
    contains: Annotated[Words, Field(min_length=1)] = []
    lacks: Annotated[Words, Field(min_length=1)] = []
    matches: Annotated[
        list[Annotated[Word, AfterValidator(_pattern)]], Field(min_length=1), BeforeValidator(_listed)
    ] = []

    @model_validator(mode="after")
    def _checks_something(self) -> "Text":
        if type(self) is Text and not self.model_fields_set:
            raise ValueError("it checks nothing")
        return self


class File(Text):
    exists: bool = True

    @model_validator(mode="after")
    def _possible(self) -> "File":
        if not self.exists and len(self.model_fields_set) > 1:
            raise ValueError("a file that must not exist can have no other check")
        return self


class CaseChecks(_Keys):
    exit_code: Annotated[list[Annotated[int, Field(ge=0, le=255)]], BeforeValidator(_listed), Field(min_length=1)] = [0]
    output: Text | None = None
    stdout: Text | None = None
    stderr: Text | None = None
    files: dict[Word, Annotated[File, BeforeValidator(lambda given: {} if given is None else given)]] = {}


class FileSource(_Keys):
    path: Word | None = None
    text: str | None = None

    @model_validator(mode="after")
    def _one(self) -> "FileSource":
        if (self.path is None) == (self.text is None):
            raise ValueError("it needs either a path or a text")
        return self


def _sources(given: object) -> object:
    listed = _listed(given)
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
        # What lies above the suite's folder goes into the working folder all the same.
        given = {"/".join(part for part in Path(each).parts if part != "..") or ".": each for each in listed}
        if len(given) < len(set(listed)):
            raise ValueError("two of them would have the same place. Write each as TARGET: SOURCE")
    if not isinstance(given, dict):
        raise ValueError("it must be a list of paths, or a mapping with a TARGET: SOURCE on each line")
    return {target: {"path": source} if isinstance(source, str) else source for target, source in given.items()}


class CaseSettings(_Keys):
    image: Word | None = None
    dockerfile: Word | None = None
    context: Word | None = None
    memory: Annotated[str, AfterValidator(_size)] | None = None
    cpus: Annotated[float, Field(gt=0, le=64)] | None = None
    workdir: Annotated[Word, AfterValidator(_absolute)] | None = None
    env: dict[Word, Annotated[str, AfterValidator(_no_nul)]] = {}
    files: Annotated[dict[Word, FileSource], BeforeValidator(_sources)] = {}
    ignore: Words = IGNORED
    setup: Annotated[list[Annotated[Word, AfterValidator(_command)]], BeforeValidator(_listed)] = []
    prompt: Word | None = None
    command: Word | None = None
    timeout: Annotated[float, Field(gt=0, le=24 * 3600)] = 600
    checks: CaseChecks = CaseChecks()


class Case(CaseSettings):
    id: Annotated[Word, Field(max_length=200)]


class _Suite(_Keys):
    defaults: CaseSettings = CaseSettings()
    cases: Annotated[list[Case], Field(min_length=1, max_length=MAX_CASES)]


@dataclass(frozen=True)
class Placed:
    case: Case
    """With the suite's defaults."""
    _document: yaml_files.Document
    _number: int

    def error(self, text: str, *keys: str) -> InputError:
        """About these keys of the case, or of the defaults if it has them from there."""
        is_own = not keys or keys[0] in self._document.value["cases"][self._number]
        place = self._document.place([*(["cases", self._number] if is_own else ["defaults"]), *keys])
        return InputError(f"{place}: in the case {self.case.id}, {text}")


def read(path: Path) -> list[Placed]:
    document = yaml_files.read(path, as_written=True)
    try:
        suite = _Suite.model_validate(document.value)
    except ValidationError as error:
        raise _explained(document, error) from None
    found: dict[str, Placed] = {}
    # Each case is a sample with its own copy of the defaults. Only their text is bounded, since 10,000 cases may
    # rightly share a list of many files.
    allowance = size_guard.SizeGuard(str(path), "defaults", MAX_INHERITED_CHARACTERS)
    defaults = {name: str(value) for name, value in (document.value.get("defaults") or {}).items()}
    for number, own in enumerate(suite.cases):
        inherited = suite.defaults.model_fields_set - own.model_fields_set
        if own.image or own.dockerfile:
            inherited -= {"image", "dockerfile", *["context"] * bool(own.image)}
        allowance.add("".join(defaults[name] for name in inherited))
        case = own.model_copy(update={name: getattr(suite.defaults, name) for name in inherited})
        placed = Placed(case, document, number)
        if found.setdefault(case.id, placed) is not placed:
            raise placed.error("the id is that of an earlier case.", "id")
        _require_sense(placed)
    return list(found.values())


def _explained(document: yaml_files.Document, error: ValidationError) -> InputError:
    problem = max(error.errors(), key=lambda each: each["type"] == "key")  # a misspelt key explains a missing one
    keys = [key for key in problem["loc"] if key != "[key]"]
    name = next((key for key in reversed(keys) if isinstance(key, str)), "The suite")
    if problem["type"] == "key":
        return InputError(f"{document.place([*keys, problem['ctx']['key']])}: {problem['msg']}")
    if problem["type"] == "missing":
        return InputError(f"{document.place(keys)}: {name} is missing.")
    return InputError(f"{document.place(keys)}: {name} is wrong: {validation_errors.cause(problem)}.")


def _require_sense(placed: Placed) -> None:
    case, checks = placed.case, placed.case.checks
    if case.image and case.dockerfile:
        raise placed.error("give an image or a dockerfile, not both.", "dockerfile")
    if case.context and not case.dockerfile:
        raise placed.error("a context needs a dockerfile.", "context")
    if not case.command and not case.prompt:
        raise placed.error("there is neither a command nor a prompt.")
    of_a_command = sorted(checks.model_fields_set & {"exit_code", "stdout", "stderr"})
    if of_a_command and not case.command:
        name = of_a_command[0]
        raise placed.error(f"{name} is a command's, and there is none. `output` is the agent's answer.", "checks", name)
    if not case.command and not checks.files and not checks.output:
        raise placed.error("nothing is checked. Give it a command, or checks on its output or files.")
