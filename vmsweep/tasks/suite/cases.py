"""Define the format of a suite's YAML file, and read one. docs/guides/tasks/suites.md describes the keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.user_input import size_guard, sizes, validation_errors, yaml_files

MAX_CASES = 10_000
MIN_MEMORY_BYTES = 16 << 20
MAX_INHERITED_CHARACTERS = 64 << 20
DEFAULT_IGNORED = [".git", ".venv", "venv", "runs", "**/node_modules", "**/.*_cache", "**/.DS_Store"]


class _StrictMapping(BaseModel):
    """This is the base of each mapping in a suite. It refuses unknown keys, and treats an empty value as absent."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"it must be a mapping, with some of the keys {', '.join(cls.model_fields)}")
        for key, value in given.items():
            if key not in cls.model_fields:
                raise _key_error(str(key), str(unknown("key", str(key), cls.model_fields)))
            # A check with an empty value is refused, because it would always pass if it were silently dropped.
            if value is None and issubclass(cls, TextChecks | CaseChecks):
                raise _key_error(key, f"{key} has no value. For no text, write ''.")
        return {key: value for key, value in given.items() if value is not None}


def _key_error(key: str, message: str) -> PydanticCustomError:
    """Return a validation error that carries the key at fault, so that the message can give that key's line."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


def _text_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _valid_pattern(text: str) -> str:
    if "\b" in text:
        raise ValueError(r"between double quotes \b is a backspace. Use single quotes, or write \\b")
    try:
        regex.compile(text)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _valid_memory(text: str) -> str:
    try:
        if sizes.parse(text, "it") < MIN_MEMORY_BYTES:
            raise ValueError(f"it is under {MIN_MEMORY_BYTES >> 20} MiB. Give a unit, as in 512m or 2g")
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


def _absolute_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("it must begin with /")
    return text


def _valid_command(text: str) -> str:
    """Refuse a command that starts with a dash. YAML reads an unquoted `[ -f x ]` as a list that holds `-f x`."""
    if text.startswith("-"):
        raise ValueError("no command begins with a dash. Put a test such as [ -f x ] in quotes")
    return text


NonEmptyText = Annotated[str, Field(min_length=1), AfterValidator(_no_nul)]
TextList = Annotated[list[NonEmptyText], BeforeValidator(_text_as_list)]


class TextChecks(_StrictMapping):
    """These are the checks on one text, such as a command's output."""

    equals: str | None = None
    contains: Annotated[TextList, Field(min_length=1)] = []
    lacks: Annotated[TextList, Field(min_length=1)] = []
    matches: Annotated[
        list[Annotated[NonEmptyText, AfterValidator(_valid_pattern)]],
        Field(min_length=1),
        BeforeValidator(_text_as_list),
    ] = []

    @model_validator(mode="after")
    def _checks_something(self) -> "TextChecks":
        if type(self) is TextChecks and not self.model_fields_set:
            raise ValueError("it checks nothing")
        return self


class FileChecks(TextChecks):
    """These are the checks on one file: whether it exists, and what it holds."""

    exists: bool = True

    @model_validator(mode="after")
    def _is_satisfiable(self) -> "FileChecks":
        if not self.exists and len(self.model_fields_set) > 1:
            raise ValueError("a file that must not exist can have no other check")
        return self


class CaseChecks(_StrictMapping):
    exit_code: Annotated[
        list[Annotated[int, Field(ge=0, le=255)]], BeforeValidator(_text_as_list), Field(min_length=1)
    ] = [0]
    output: TextChecks | None = None
    stdout: TextChecks | None = None
    stderr: TextChecks | None = None
    files: dict[NonEmptyText, Annotated[FileChecks, BeforeValidator(lambda given: {} if given is None else given)]] = {}


class FileSource(_StrictMapping):
    """This gives a file's contents, either as a path from the suite's folder or as literal text."""

    path: NonEmptyText | None = None
    text: str | None = None

    @model_validator(mode="after")
    def _has_path_or_text(self) -> "FileSource":
        if (self.path is None) == (self.text is None):
            raise ValueError("it needs either a path or a text")
        return self


def _as_file_sources(given: object) -> object:
    """Convert the short forms of `files` to a mapping from each target to the fields of a `FileSource`."""
    listed = _text_as_list(given)
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
        given = {_default_target(source): source for source in listed}
        if len(given) < len(set(listed)):
            raise ValueError("two of them would have the same place. Write each as TARGET: SOURCE")
    if not isinstance(given, dict):
        raise ValueError("it must be a list of paths, or a mapping with a TARGET: SOURCE on each line")
    return {target: {"path": source} if isinstance(source, str) else source for target, source in given.items()}


def _default_target(source: str) -> str:
    """Return the path without its `..` parts, so that files above the suite's folder land in the working folder."""
    return "/".join(part for part in Path(source).parts if part != "..") or "."


class CaseSettings(_StrictMapping):
    """These are the keys that a case and the suite's `defaults` can both have."""

    image: NonEmptyText | None = None
    dockerfile: NonEmptyText | None = None
    context: NonEmptyText | None = None
    memory: Annotated[str, AfterValidator(_valid_memory)] | None = None
    cpus: Annotated[float, Field(gt=0, le=64)] | None = None
    workdir: Annotated[NonEmptyText, AfterValidator(_absolute_path)] | None = None
    env: dict[NonEmptyText, Annotated[str, AfterValidator(_no_nul)]] = {}
    files: Annotated[dict[NonEmptyText, FileSource], BeforeValidator(_as_file_sources)] = {}
    ignore: TextList = DEFAULT_IGNORED
    setup: Annotated[list[Annotated[NonEmptyText, AfterValidator(_valid_command)]], BeforeValidator(_text_as_list)] = []
    prompt: NonEmptyText | None = None
    command: NonEmptyText | None = None
    timeout: Annotated[float, Field(gt=0, le=24 * 3600)] = 600
    checks: CaseChecks = CaseChecks()


class Case(CaseSettings):
    id: Annotated[NonEmptyText, Field(max_length=200)]


class _Suite(_StrictMapping):
    defaults: CaseSettings = CaseSettings()
    cases: Annotated[list[Case], Field(min_length=1, max_length=MAX_CASES)]


@dataclass(frozen=True)
class LocatedCase:
    """This holds a case and its position in the suite's file, so that an error can give a line number."""

    case: Case
    """The suite's defaults are already filled in."""
    _document: yaml_files.Document
    _number: int

    def error(self, text: str, *keys: str) -> InputError:
        """Return an error that points at these nested keys, in the case or in the defaults that it inherits."""
        is_own = not keys or keys[0] in self._document.value["cases"][self._number]
        section: list[str | int] = ["cases", self._number] if is_own else ["defaults"]
        place = self._document.place([*section, *keys])
        return InputError(f"{place}: in the case {self.case.id}, {text}")


def read(path: Path) -> list[LocatedCase]:
    """Read and check a suite's file, and return its cases with the defaults filled in."""
    document = yaml_files.read(path, as_written=True)
    try:
        suite = _Suite.model_validate(document.value)
    except ValidationError as error:
        raise _as_input_error(document, error) from None
    found: dict[str, LocatedCase] = {}
    # Each case is a sample with its own copy of the defaults. Only their text is bounded, since 10,000 cases may
    # rightly share a list of many files.
    inherited_size = size_guard.SizeGuard(str(path), "defaults", MAX_INHERITED_CHARACTERS)
    defaults = {name: str(value) for name, value in (document.value.get("defaults") or {}).items()}
    for number, own in enumerate(suite.cases):
        inherited = suite.defaults.model_fields_set - own.model_fields_set
        if own.image or own.dockerfile:
            inherited -= {"image", "dockerfile"}
        if own.image:
            inherited -= {"context"}
        inherited_size.add("".join(defaults[name] for name in inherited))
        case = own.model_copy(update={name: getattr(suite.defaults, name) for name in inherited})
        located = LocatedCase(case, document, number)
        if case.id in found:
            raise located.error("the id is that of an earlier case.", "id")
        found[case.id] = located
        _require_consistent(located)
    return list(found.values())


def _as_input_error(document: yaml_files.Document, error: ValidationError) -> InputError:
    """Turn pydantic's errors into one message that gives the line at fault."""
    # An error about a key is preferred, because a misspelt key also explains why another key is missing.
    problems = error.errors()
    problem = next((each for each in problems if each["type"] == "key"), problems[0])
    keys = [key for key in problem["loc"] if key != "[key]"]
    name = next((key for key in reversed(keys) if isinstance(key, str)), "The suite")
    if problem["type"] == "key":
        return InputError(f"{document.place([*keys, problem['ctx']['key']])}: {problem['msg']}")
    if problem["type"] == "missing":
        return InputError(f"{document.place(keys)}: {name} is missing.")
    return InputError(f"{document.place(keys)}: {name} is wrong: {validation_errors.cause(problem)}.")


def _require_consistent(located: LocatedCase) -> None:
    """Raise `InputError` if the case's keys contradict each other, or leave nothing to run or to check."""
    case, checks = located.case, located.case.checks
    if case.image and case.dockerfile:
        raise located.error("give an image or a dockerfile, not both.", "dockerfile")
    if case.context and not case.dockerfile:
        raise located.error("a context needs a dockerfile.", "context")
    if not case.command and not case.prompt:
        raise located.error("there is neither a command nor a prompt.")
    command_checks = sorted(checks.model_fields_set & {"exit_code", "stdout", "stderr"})
    if command_checks and not case.command:
        name = command_checks[0]
        raise located.error(
            f"{name} is a command's, and there is none. `output` is the agent's answer.", "checks", name
        )
    if not case.command and not checks.files and not checks.output:
        raise located.error("nothing is checked. Give it a command, or checks on its output or files.")
