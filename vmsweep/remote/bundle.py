"""Choose the files that a sweep needs on a cluster.

There they lie below one root, each at its path on this machine. So relative paths work as they are, absolute ones in
the settings get the root in front, and the plan takes it off again wherever it names something.
"""

import ast
import contextlib
import getpass
import os
import platform
import stat
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dotenv

from vmsweep.cluster.rpc_server.software import FILES_PREFIX, Bundle
from vmsweep.cluster.transport import python_packages
from vmsweep.cluster.transport.upload import FileSet
from vmsweep.common import file_lists, paths
from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.compose import image_substitutes
from vmsweep.contracts.grader import GradedTask
from vmsweep.driver.folder import run_pointer
from vmsweep.driver.operations.operation import Operation, ScoreAgain
from vmsweep.driver.plan import named_files, row_hashes, task_refs
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.settings import resolving
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.stack import TaskFiles
from vmsweep.records.settings.value_types import image_pairs
from vmsweep.vm_images.sources import names

MAX_FILES = 200_000
MAX_UNASKED_BYTES = 1 << 30  # of a task's folder
MAX_BYTES = 64 << 30


@dataclass(frozen=True)
class Packed:
    operation: Operation
    """This is the operation with each of its paths as the cluster will have it."""
    bundle: Bundle
    sources: dict[str, Path]
    images: str
    """VMSWEEP_IMAGES, as the cluster needs it."""
    summary: str


def pack(operation: Operation, plan: Plan, loaded: Iterable[str]) -> Packed:
    """Choose the files and packages to send. `loaded` names the modules that planning imported."""
    settings = operation.settings
    chosen, tasks = _Chosen(), sorted({path for cell in plan.cells if (path := _task_file(cell))})
    for stack in plan.stacks.values():
        for files in [stack.files, *(build.context for build in stack.builds.values())]:
            if files.paths and not files.gone and not _is_installed(Path(files.folder)):
                chosen.for_sandbox(files)
    for needed in (each for cell in plan.cells if isinstance(cell.task, GradedTask) for each in cell.task.files):
        chosen.named(_absolute(needed)) if isinstance(needed, Path) else chosen.for_sandbox(needed)
    code = [*tasks, *(path for name in loaded if (path := _own_module(name)))]
    for path in [*code, *(path for cell in plan.cells for path in used_paths(cell) if not _is_installed(path))]:
        chosen.named(path)
    for folder in {path for cell in plan.cells for path in _sample_folders(cell) if not _is_installed(path)}:
        chosen.for_sandbox(
            TaskFiles(folder=str(folder), paths=(".",))
        )  # with its hidden files, as a sample's hash has it
    archives = (other for stack in plan.stacks.values() for other in stack.substitutes.values())
    for archive in {Path(other.removeprefix(names.ARCHIVE)) for other in archives if other.startswith(names.ARCHIVE)}:
        chosen.named(archive)
    beside = [path for task in tasks if (path := task.with_name("requirements.txt")).is_file()]
    requirements = [_absolute(each) for each in settings.requirements] or beside
    for path in [*requirements, *map(_absolute, settings.send)]:
        if not path.exists() or chosen.is_secret(path):
            why = "holds keys. Use --send-env NAME for those" if path.exists() else "does not exist"
            raise InputError(f"{path} is to be sent to the cluster, but {why}.")
        chosen.named(path)
    _moved(operation, "", chosen.named)
    for folder in {task.parent for task in tasks}:
        chosen.task_folder(folder)

    # Inspect loads this plug-in for any task. It needs a later Python than a node may have, and no node needs it.
    modules = {name.partition(".")[0] for name in loaded} - {"inspect_harbor"}
    modules |= {name for path in code for name in _imports(path)}
    kit, packages = python_packages.build_bundle(modules | {cell.spec.task.partition("/")[0] for cell in plan.cells})
    contents = chosen.contents()
    kit["files"] = contents.listing
    kit["root"] = root = FILES_PREFIX + fingerprint([getpass.getuser(), platform.node(), contents.listing])
    kit["requirements"] = {f"{root}{path}": _requirements_digest(path, root) for path in requirements}
    moved = _moved(operation, root, lambda path: None)
    images = ",".join(_moved_image(each, root) for each in image_substitutes.from_environment())
    count = len(contents.sources)
    summary = f"{count:,} file{'s' * (count != 1)} of the sweep's ({chosen.bytes / 1e6:,.1f} MB)"
    return Packed(moved, kit, packages.sources | contents.sources, images, summary)


def _sample_folders(cell: Cell) -> list[Path]:
    folder = Path(inspect_private.task_run_dir(cell.task))
    sources = {source for row in cell.rows for source in (row.sample.files or {}).values()}
    return [_absolute(path) for source in sources if (path := row_hashes.local_path(source, folder)) and path.is_dir()]


def used_paths(cell: Cell) -> list[Path]:
    """Those that its samples are known to read. Inspect takes a path that does not exist for a file's text."""
    folder, samples = Path(inspect_private.task_run_dir(cell.task)), [row.sample for row in cell.rows]
    texts = {text for sample in samples for text in [*(sample.files or {}).values(), sample.setup]}
    texts |= {
        spec.config
        for spec in [cell.task.sandbox, *(sample.sandbox for sample in samples)]
        if spec and isinstance(spec.config, str)
    }
    paths = (os.path.join(folder, text) for text in texts | {cell.task.dataset.location} if text and len(text) < 4096)
    return [_absolute(path) for path in paths if os.path.exists(path)]


class _Chosen:
    def __init__(self) -> None:
        self._paths: dict[Path, bool] = {Path.cwd(): True}  # and whether a link is to be followed
        self._keys = os.path.realpath(dotenv.find_dotenv(usecwd=True) or "/dev/null")
        self._taken: set[TaskFiles] = set()
        self.bytes = 0

    def is_secret(self, path: Path) -> bool:
        return os.path.realpath(path) == self._keys or python_packages.is_dotenv_file(path)

    def for_sandbox(self, files: TaskFiles) -> None:
        """Exactly as they are, since a sample's hash is of them."""
        if files not in self._taken:
            self._taken.add(files)
            folder = Path(files.folder)
            for name in file_lists.walk(folder, files.paths, files.ignored):
                self._add(_absolute(folder / name), follow=False)
            for path in filter(Path.is_file, [folder / "Dockerfile", folder / ".dockerignore"]):
                self._add(path)

    def named(self, path: Path) -> None:
        if not self.is_secret(path):
            for each in self._walk(path, ()):
                self._add(each)

    def task_folder(self, folder: Path) -> None:
        if Path.home().is_relative_to(folder):
            return  # far more than a task
        limit = self.bytes + MAX_UNASKED_BYTES
        for path in self._walk(folder, ()):
            self._add(path)
            if self.bytes > limit:
                raise InputError(
                    f"The task's folder {folder} holds over {MAX_UNASKED_BYTES >> 30} GiB, which would go to every "
                    "node. Give the task a folder of its own or, if it needs all that, add: --send FOLDER"
                )

    def _walk(self, path: Path, above: tuple[str, ...]) -> Iterator[Path]:
        yield path
        if path.is_dir() and (real := os.path.realpath(path)) not in above:
            for child in sorted(path.iterdir()):
                if os.path.exists(child) and not self.is_secret(child) and not _is_left_out(child):
                    yield from self._walk(child, (*above, real))

    def _add(self, path: Path, follow: bool = True) -> None:
        if path not in self._paths:
            self._paths[path] = follow
            self.bytes += path.stat(follow_symlinks=follow).st_size * path.is_file()
            if len(self._paths) > MAX_FILES or self.bytes > MAX_BYTES:
                raise InputError(f"With {path}, the sweep's files are over {MAX_FILES:,}, or {MAX_BYTES >> 30} GiB.")

    def contents(self) -> FileSet:
        contents, links = FileSet(), {path for path, follow in self._paths.items() if not follow and path.is_symlink()}
        for path, follow in self._paths.items():
            if links.isdisjoint(path.parents) and path != path.parent:
                contents.add(str(path)[1:], path, follow)
        contents.listing["~"] = stat.S_IFLNK, str(Path.home())[1:] or "."
        if any(path.parent.parent == cache for cache in [paths.cache()] for path in self._paths):
            contents.listing[paths.CACHE_LINK] = stat.S_IFLNK, str(paths.cache())[1:]
        return contents


def _is_left_out(path: Path) -> bool:
    if path.name.startswith(".") and not path.name.endswith(".dockerignore"):
        return True
    marks = ("pyvenv.cfg", "conda-meta", run_pointer.FILE)
    return (
        path.name == "node_modules" or file_lists.is_output(path) or any(os.path.exists(path / mark) for mark in marks)
    )


def _absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _task_file(cell: Cell) -> Path | None:
    return _absolute(file) if (file := task_refs.file_of(cell.spec.task)) else None


def _is_installed(path: Path) -> bool:
    places = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    return any(part.endswith("-packages") for part in path.parts) or any(map(path.is_relative_to, places))


def _own_module(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return path if isinstance(file, str) and not _is_installed(path := _absolute(file)) and path.is_file() else None


def _imports(path: Path) -> Iterator[str]:
    """Those inside functions too, which planning does not run."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _requirements_digest(path: Path, root: str) -> str:
    """A line that is an option or a path may depend on any file."""
    data = path.read_bytes()
    return fingerprint(
        [data.hex(), root * any(line.lstrip()[:1] in b"-./" for line in data.split(b"\n") if line.strip())]
    )


def _moved(operation: Operation, root: str, found: Callable[[Path], None]) -> Operation:
    """Put `root` before each absolute path in the operation, and pass every path that it names to `found`."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: move(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(move, value))
        if not isinstance(value, str | Path) or not _is_a_path(text := str(value)):
            return str(value) if isinstance(value, Path) else value  # two Pythons may pickle a path differently
        found(_absolute(text))
        return root + text if text.startswith("/") else f"{root}/{text}" if text.startswith("~/") else text

    def move_reference(reference: str) -> str:
        return root + reference if reference.startswith("/") else reference

    changes: dict[str, Any] = {
        "out": None,
        "model_cost_config": operation.settings.model_cost_config and str(operation.settings.model_cost_config),
        "model_args": move(operation.settings.model_args),
        "images": image_pairs([_moved_image(each, root) for each in operation.settings.substitutes]),
    }
    if isinstance(operation, ScoreAgain):
        scorer = operation.scorer and move_reference(operation.scorer)
        return ScoreAgain(replace(operation.settings, **changes), scorer, move(operation.scorer_args))
    tasks = [
        replace(each, task=move_reference(task), params=move(each.params), vary=move(each.vary))
        for each in resolving.tasks_of(operation.settings)
        for task in task_refs.expand(each.task)
    ]
    return replace(operation, settings=resolving.with_tasks(replace(operation.settings, **changes), tasks))


def _is_a_path(text: str) -> bool:
    if len(text) > 4096 or not text.strip("./~") or not os.path.exists(os.path.expanduser(text)):
        return False
    path = _absolute(text)
    if path.is_dir() and (len(path.parts) < 3 or Path.home().is_relative_to(path)):
        return False
    return not (text.startswith("/") and path.parts[1] in named_files.SYSTEM_FOLDERS)


def _moved_image(text: str, root: str) -> str:
    name, _, other = text.partition("=")
    archive = names.archive_path(other.strip())
    return f"{name}={names.ARCHIVE}{root}{_absolute(archive)}" if archive else text
