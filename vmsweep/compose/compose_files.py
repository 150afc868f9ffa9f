"""Read a compose file into one document: variables filled in, paths absolute, `include` and `extends` merged."""

import copy
import functools
import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import Reader

from vmsweep.common.errors import InputError, unknown
from vmsweep.common.user_input import size_guard, yaml_files, yaml_syntax
from vmsweep.compose.variables import Variables, map_strings

MAX_CHAIN = 50  # This limits a chain of files that include each other, or of services that extend each other.
SECTIONS = ("services", "networks", "volumes", "configs", "secrets")
# A service that extends another replaces these lists, and appends to all other lists.
_REPLACED_LISTS = ("command", "entrypoint", "test")


class _Constructor(SafeConstructor):
    def integer(self, node: Any) -> Any:
        """Read an integer. Compose keeps one habit of YAML 1.1, which is that a mode such as 0755 is octal."""
        return int(node.value, 8) if re.fullmatch(r"0[0-7]+", node.value) else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.integer)
# A date stays as it was typed, since it can only be meant as text here.
for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda constructor, node: node.value)


class _Reader(yaml_syntax.SeparatingTabs, Reader):
    pass


class _Composer(Composer):
    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._guard = size_guard.SizeGuard("it")

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._guard.add(None)  # Counting each node stops the parsing of a file with far too many values early.
        event = self.parser.peek_event()
        tag, where = getattr(event, "tag", None), f"line {event.start_mark.line + 1}"
        if tag in ("!reset", "!override"):
            raise InputError(f"{where}: Compose's {tag} is not supported. Write the service out in full")
        yaml_syntax.refuse_tag(tag, where)
        return super().compose_node(parent, index)


def read(path: Path, variables: Variables, depth: int = 0, guard: size_guard.SizeGuard | None = None) -> dict[str, Any]:
    """Parse a compose file, and expand it as `expand` does."""
    raw = _parse(yaml_files.read_text(path))
    return expand(raw, path.parent, variables, depth=depth, own_path=path.resolve(), guard=guard)


def expand(
    raw: Any,
    folder: Path,
    variables: Variables,
    *,
    depth: int = 0,
    own_path: Path | None = None,
    guard: size_guard.SizeGuard | None = None,
) -> dict[str, Any]:
    """Fill in a parsed document's variables, make its paths absolute, and merge its `extends` and `include`.

    Relative paths start from `folder`. `own_path` is the document's file, if it has one, and `depth` counts the files
    that led to it. `guard` limits the size of the first file together with all that it includes and extends.
    """
    if depth > MAX_CHAIN:
        raise InputError("its files include or extend each other in a circle")
    if not isinstance(raw, dict):
        raise InputError("it is not a mapping with a `services` key")
    total_size = guard or size_guard.SizeGuard("it", "aliases, variables, `include` and `extends`")
    total_size.add(raw)

    def filled(text: str) -> str:
        result = variables.fill(text)
        if len(result) > len(text):
            total_size.add(result)
        return result

    @functools.cache
    def other_file(name: str) -> dict[str, Any]:
        return read(folder / name, variables, depth + 1, total_size)

    document: dict[str, Any] = map_strings(raw, filled)
    for section in SECTIONS:
        entries = _mapping(document.get(section), section)
        document[section] = {name: _mapping(entry, f"{section}.{name}") for name, entry in entries.items()}
    for service in document["services"].values():
        _normalize(service, folder, variables)
    for entry in [*document["configs"].values(), *document["secrets"].values()]:
        if "file" in entry:
            entry["file"] = _absolute(folder, entry["file"])

    def extended(name: str, chain: int = 0) -> dict[str, Any]:
        """Return a service, merged over the service that it extends."""
        service = dict(document["services"][name])
        parent = service.pop("extends", None)
        if parent is None:
            return service
        parent = {"service": parent} if isinstance(parent, str) else parent
        elsewhere = "file" in parent and (folder / parent["file"]).resolve() != own_path
        other = other_file(parent["file"]) if elsewhere else document
        if parent["service"] not in other["services"]:
            raise unknown("service to extend", parent["service"], other["services"])
        if chain > MAX_CHAIN:
            raise InputError(f"the service {name} extends itself")
        base = extended(parent["service"], chain + 1) if other is document else other["services"][parent["service"]]
        total_size.add(base)
        return _merge(copy.deepcopy(base), service)

    document["services"] = {name: extended(name) for name in document["services"]}
    for service in document["services"].values():
        if "build" in service:
            service["build"] = {"context": str(folder.resolve())} | service["build"]
    for entry in document.pop("include", None) or []:
        for name in _as_list(entry["path"] if isinstance(entry, dict) else entry):
            included = read(folder / name, variables, depth + 1, total_size)
            for section in SECTIONS:
                document[section] = included[section] | document[section]
    return document


def apply_overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge the sections of `over` into those of `base`. For any other top-level key, `base` wins."""
    return over | base | {section: _merge(base[section], over[section]) for section in SECTIONS}


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> Any:
    # Compose reads YAML 1.2, in which `no` is a string and `22:22` is not a number.
    loader = YAML(typ="safe", pure=True)
    loader.Reader = _Reader
    loader.Composer = _Composer
    loader.Constructor = _Constructor
    loader.reader.separating = yaml_syntax.separating_tabs(text)
    try:
        root = yaml_syntax.only_document(loader.compose_all(text), "line {}".format)
        # The nodes are measured before any value is made from them, because making it writes merge keys out.
        size_guard.SizeGuard("it").add(root)
        return None if root is None else _as_json(loader.constructor.construct_document(root))
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = yaml_syntax.syntax_advice(text, line, str(error.problem))
        raise InputError(f"it is not valid YAML at line {line}: {error.problem}. {advice}") from None
    except YAMLError as error:
        raise InputError(f"it is not valid YAML: {error}".replace('in "<unicode string>", ', "at ")) from None
    except RecursionError:
        raise size_guard.too_deep("it") from None
    except (ValueError, LookupError, OverflowError):
        raise InputError("it has an impossible number, tag or escape. Put that value in single quotes") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return yaml_syntax.whole_characters(value) if isinstance(value, str) else value


def _normalize(service: dict[str, Any], folder: Path, variables: Variables) -> None:
    """Put the keys that the host looks into in their long forms."""
    if "environment" in service:
        service["environment"] = _assignments(service["environment"], variables)
    if isinstance(service.get("depends_on"), list):
        service["depends_on"] = {name: {"condition": "service_started"} for name in service["depends_on"]}
    if "volumes" in service:
        service["volumes"] = [_normalize_volume(volume, folder) for volume in _as_list(service["volumes"])]
    if "env_file" in service:
        files = [entry if isinstance(entry, dict) else {"path": entry} for entry in _as_list(service["env_file"])]
        service["env_file"] = [entry | {"path": _absolute(folder, entry["path"])} for entry in files]
    if "build" in service:
        build = service["build"] if isinstance(service["build"], dict) else {"context": service["build"]}
        service["build"] = build | {"args": _assignments(build.get("args"), variables)}
        if "context" in build and not ("://" in build["context"] or build["context"].startswith("git@")):
            service["build"]["context"] = _absolute(folder, build["context"])


def _assignments(entries: Any, variables: Variables) -> dict[str, Any]:
    """Turn a `NAME=value` list or a mapping into a mapping. A name with no value takes that of the variable."""
    if isinstance(entries, list):
        pairs = (str(entry).partition("=") for entry in entries)
        entries = {name: value if equals else None for name, equals, value in pairs}
    entries = _mapping(entries, "environment")
    given = {name: variables.get(name) if value is None else value for name, value in entries.items()}
    variables.blank.update(name for name, value in given.items() if value is None)
    return {name: value for name, value in given.items() if value is not None}


def _normalize_volume(volume: Any, folder: Path) -> Any:
    """Give a bind mount its long form and an absolute source. Return any other volume as it is."""
    if isinstance(volume, str):
        source, colon, rest = volume.partition(":")
        if not colon or not source.startswith((".", "/", "~")):
            return volume
        target, _, options = rest.partition(":")
        volume = {"type": "bind", "source": source, "target": target, "bind": {"create_host_path": True}}
        volume["read_only"] = "ro" in options.split(",")
    if volume.get("type") == "bind":
        return volume | {"source": _absolute(folder, volume["source"])}
    return volume


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merge `own` over `base`. Mappings are merged key by key, and most lists are joined without repeats."""
    merged = base | own
    for key in base.keys() & own.keys():
        if isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = _merge(base[key], own[key])
        elif isinstance(base[key], list) and isinstance(own[key], list) and key not in _REPLACED_LISTS:
            repeated = {json.dumps(item, sort_keys=True) for item in own[key]}
            merged[key] = [item for item in base[key] if json.dumps(item, sort_keys=True) not in repeated] + own[key]
    return merged


def _absolute(folder: Path, path: str) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"`{where}` must be a mapping")
    return value or {}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
