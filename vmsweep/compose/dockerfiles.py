"""Find what a Dockerfile needs from outside: its base images, and the files that it copies."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.compose.variables import Variables
from vmsweep.records.sandbox.stack import Build, TaskFiles

MAX_BYTES = 1 << 20
_UNSUPPORTED = ("additional_contexts", "secrets", "ssh", "privileged", "entitlements")
_HEREDOC = re.compile(r"""(?<![^\s\d])<<-?[ \t]*(["']?)([A-Za-z_][\w.-]*)\1(?!\S)""")
# This line is removed, since BuildKit would pull the front end that it names. The built-in one has the same syntax.
_SYNTAX = re.compile(r"\A#\s*syntax\s*=\s*(docker\.io/)?docker/dockerfile\b.*", re.IGNORECASE)
_PLATFORM = {"OS": "linux", "ARCH": "amd64", "PLATFORM": "linux/amd64"}


def read(
    spec: dict[str, Any], network: str, describe: Callable[[Path, tuple[str, ...], tuple[str, ...]], TaskFiles]
) -> Build:
    """Turn a service's `build`, in its long form, into a `Build`. `describe` hashes the files that it copies."""
    for key in _UNSUPPORTED:
        if spec.get(key):
            raise InputError(f"`{key}` is not supported")
    context = Path(spec["context"])
    if not context.is_absolute() or not context.is_dir():
        raise InputError(f"its context {spec['context']} is not a folder on this machine")
    text = _SYNTAX.sub("", spec.get("dockerfile_inline") or _read_text(context / spec.get("dockerfile", "Dockerfile")))
    args = {name: json.dumps(value) if isinstance(value, bool) else str(value) for name, value in spec["args"].items()}
    bases, sources = find_inputs(text, args)

    paths = {path for source in sources for path in _matching_paths(context, source)}
    ignored: tuple[str, ...] = ()
    if paths and (context / ".dockerignore").is_file():
        lines = (line.strip() for line in _read_text(context / ".dockerignore").splitlines())
        ignored = tuple(line for line in lines if line and not line.startswith("#"))
        paths.add(".dockerignore")
    files = describe(context, (".",) if "." in paths else tuple(sorted(paths)), ignored)
    return Build(
        dockerfile=text,
        context=files,
        args=args,
        target=spec.get("target"),
        bases=tuple(bases),
        network="none" if spec.get("network") == "none" else network,
    )


def find_inputs(text: str, args: dict[str, str]) -> tuple[list[str], list[str]]:
    """Return the images that a Dockerfile names, and the patterns of the files that it takes from its context."""
    values = {f"{side}{name}": value for side in ("BUILD", "TARGET") for name, value in _PLATFORM.items()}
    stages = {"scratch"}
    images: list[str] = []
    sources: list[str] = []
    seen_from = False

    def add_unless_stage(origin: str) -> None:
        # `from` may name an earlier stage, or give its number, in place of an image.
        if origin.lower() not in stages and not origin.isdecimal():
            images.append(origin)

    for instruction, rest in _instructions(text):
        flags, operands = _split_flags(rest)
        if instruction == "ARG" and not seen_from:
            for name, value in re.findall(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""", rest):
                default = Variables(values).fill(value.strip("\"'")) or values.get(name, "")
                values[name] = args.get(name, default)
        elif instruction == "FROM" and operands:
            seen_from = True
            base = Variables(values).fill(operands[0].strip("\"'"))
            if base.lower() not in stages:
                images.append(base)
            if len(operands) > 2:  # The line is `FROM image AS stage`.
                stages.add(operands[2].lower())
        elif instruction in ("COPY", "ADD"):
            if origin := dict(flags).get("from"):
                add_unless_stage(origin)
            else:
                sources += _operands(" ".join(operands))[:-1]
        elif instruction == "RUN":
            for mount in _mounts(flags):
                if origin := mount.get("from"):
                    add_unless_stage(origin)
                elif mount.get("type", "bind") == "bind":
                    sources.append(mount.get("source") or mount.get("src") or ".")
    if not seen_from:
        raise InputError("its Dockerfile has no FROM")
    # A URL or a here-document is not a file of the context.
    local_sources = [source for source in sources if "://" not in source and not source.startswith("<<")]
    return list(dict.fromkeys(images)), local_sources


def _split_flags(arguments: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Split an instruction's arguments into its leading `--name=value` flags and the words that follow them."""
    words = arguments.split()
    count = next((index for index, word in enumerate(words) if not word.startswith("--")), len(words))
    return [_name_and_value(word.removeprefix("--")) for word in words[:count]], words[count:]


def _mounts(flags: list[tuple[str, str]]) -> Iterator[dict[str, str]]:
    """Yield the options of each `--mount` flag."""
    for name, value in flags:
        if name == "mount":
            yield dict(_name_and_value(option) for option in value.split(","))


def _name_and_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's name and arguments. Join continued lines, and skip comments and here-documents."""
    lines = text.splitlines()
    stripped = {line.strip() for line in lines}
    whole = ""
    position = 0
    while position < len(lines):
        line = lines[position]
        position += 1
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        whole += line.rstrip().removesuffix("\\")
        if line.rstrip().endswith("\\"):
            continue
        instruction, rest = [*whole.split(maxsplit=1), "", ""][:2]
        whole = ""
        if instruction.upper() in ("RUN", "COPY", "ADD"):
            for _, end in _HEREDOC.findall(rest):
                # If no later line holds the end marker, the `<<` was a shift or something else, and nothing is skipped.
                if end in stripped:
                    after_ends = (index + 1 for index in range(position, len(lines)) if lines[index].strip() == end)
                    position = next(after_ends, position)
        yield instruction.upper(), rest


def _operands(text: str) -> list[str]:
    """Split the operands of COPY or ADD, which are either a JSON list or words."""
    try:
        return [str(word) for word in json.loads(text)] if text.startswith("[") else re.findall(r'"[^"]*"|\S+', text)
    except ValueError:
        return text.split()


def _matching_paths(context: Path, source: str) -> Iterator[str]:
    """Yield the paths in the context that a source pattern matches, or "." if the whole context may be needed.

    The build gets no more than it can use, since a context often has logs and a virtual environment in it too.
    """
    pattern = os.path.normpath("/" + source.strip('"')).lstrip("/")
    if not pattern or "$" in pattern or "**" in pattern:
        yield "."
        return
    for path in context.glob(pattern):
        # A link may lead to any other file of the context, and only BuildKit should follow it.
        yield str(path.relative_to(context)) if path.resolve() == path else "."


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB")
    return text
