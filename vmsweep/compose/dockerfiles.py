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
# BuildKit would pull the named front end. Its own understands the same instructions.
_SYNTAX = re.compile(r"\A#\s*syntax\s*=\s*(docker\.io/)?docker/dockerfile\b.*", re.IGNORECASE)
_PLATFORM = {"OS": "linux", "ARCH": "amd64", "PLATFORM": "linux/amd64"}


def read(
    spec: dict[str, Any], network: str, describe: Callable[[Path, tuple[str, ...], tuple[str, ...]], TaskFiles]
) -> Build:
    """`spec` is a service's `build`, in its long form."""
    for key in _UNSUPPORTED:
        if spec.get(key):
            raise InputError(f"`{key}` is not supported")
    context = Path(spec["context"])
    if not context.is_absolute() or not context.is_dir():
        raise InputError(f"its context {spec['context']} is not a folder on this machine")
    text = _SYNTAX.sub("", spec.get("dockerfile_inline") or _text(context / spec.get("dockerfile", "Dockerfile")))
    args = {name: json.dumps(value) if isinstance(value, bool) else str(value) for name, value in spec["args"].items()}
    bases, sources = needs(text, args)

    paths = {path for source in sources for path in _matching(context, source)}
    ignored: tuple[str, ...] = ()
    if paths and (context / ".dockerignore").is_file():
        lines = (line.strip() for line in _text(context / ".dockerignore").splitlines())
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


def needs(text: str, args: dict[str, str]) -> tuple[list[str], list[str]]:
    """The images that a Dockerfile names, and the patterns of the files that it takes from its context."""
    values = {f"{side}{name}": value for side in ("BUILD", "TARGET") for name, value in _PLATFORM.items()}
    stages = {"scratch"}
    images: list[str] = []
    sources: list[str] = []
    started = False
    for instruction, rest in _instructions(text):
        words = rest.split()
        count = next((place for place, word in enumerate(words) if not word.startswith("--")), len(words))
        flags, operands = [word[2:].partition("=")[::2] for word in words[:count]], words[count:]
        if instruction == "ARG" and not started:
            for name, value in re.findall(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""", rest):
                values[name] = args.get(name, Variables(values).fill(value.strip("\"'")) or values.get(name, ""))
        elif instruction == "FROM" and operands:
            started = True
            images.append(Variables(values).fill(operands[0].strip("\"'")))
            if images[-1].lower() in stages:
                images.pop()
            stages.update(word.lower() for word in operands[2:3])
        elif instruction in ("COPY", "ADD"):
            if origin := dict(flags).get("from"):
                images += [origin] * (origin.lower() not in stages and not origin.isdecimal())
            else:
                sources += _operands(" ".join(operands))[:-1]
        elif instruction == "RUN":
            for mount in (
                dict(part.partition("=")[::2] for part in value.split(",")) for name, value in flags if name == "mount"
            ):
                if origin := mount.get("from"):
                    images += [origin] * (origin.lower() not in stages and not origin.isdecimal())
                elif mount.get("type", "bind") == "bind":
                    sources.append(mount.get("source") or mount.get("src") or ".")
    if not started:
        raise InputError("its Dockerfile has no FROM")
    return list(dict.fromkeys(images)), [source for source in sources if "://" not in source and source[:2] != "<<"]


def _instructions(text: str) -> Iterator[tuple[str, str]]:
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
                # With no such line it was a shift, or some other use of `<<`.
                ends = (place for place in range(position, len(lines)) if lines[place].strip() == end)
                position = next(ends, position - 1) + 1 if end in stripped else position
        yield instruction.upper(), rest


def _operands(text: str) -> list[str]:
    try:
        return [str(word) for word in json.loads(text)] if text.startswith("[") else re.findall(r'"[^"]*"|\S+', text)
    except ValueError:
        return text.split()


def _matching(context: Path, source: str) -> Iterator[str]:
    """No more than the build can use: a context often has logs and a virtual environment in it too."""
    pattern = os.path.normpath("/" + source.strip('"')).lstrip("/")
    if not pattern or "$" in pattern or "**" in pattern:
        yield "."
        return
    for path in context.glob(pattern):
        # A link may lead to any other file of the context, and only BuildKit should follow it.
        yield str(path.relative_to(context)) if path.resolve() == path else "."


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB")
    return text
