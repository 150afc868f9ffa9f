"""The package's layout keeps to the rules that docs/internals/architecture.md gives."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import vmsweep
from tests.support.common import TASKS

PACKAGE = Path(vmsweep.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
FOLDERS = sorted({path.parent for path in SOURCES})
MOST_ENTRIES = 12
MAY_IMPORT = {
    "common": set(),
    "records": {"common"},
    "contracts": {"common", "records"},
    "inspect_api": {"common", "records"},
    "vm_images": {"common", "records"},
    "cluster": {"common", "records"},
    "tasks": {"common", "records", "contracts", "inspect_api"},
    "compose": {"common", "records", "contracts", "vm_images"},
    "workers": {"common", "records", "contracts", "inspect_api", "vm_images", "compose"},
    "driver": {"common", "records", "contracts", "inspect_api", "vm_images", "compose", "tasks", "workers"},
    "remote": {"common", "records", "contracts", "inspect_api", "vm_images", "compose", "driver", "cluster"},
    "launch": {"common", "records", "vm_images", "workers", "driver", "cluster", "remote"},
}


def imports(path):
    """Yield the full name of everything that a file imports, with relative imports resolved."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


def imports_below(folder, prefix="vmsweep."):
    return {name for path in (PACKAGE / folder).rglob("*.py") for name in imports(path) if name.startswith(prefix)}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    assert {name.split(".")[1] for name in imports_below(folder)} - {folder} <= MAY_IMPORT[folder]


def test_the_driver_takes_only_the_two_actors_from_the_workers():
    assert imports_below("driver", "vmsweep.workers") == {
        "vmsweep.workers.anchor",
        "vmsweep.workers.process.WorkerProcess",
    }


def test_the_driver_imports_no_benchmark():
    benchmarks = re.compile(r"vmsweep\.tasks\.(livecodebench|swe|harbor|suite)\b")
    assert [name for name in imports_below("driver") if benchmarks.match(name)] == []


@pytest.mark.parametrize("folder", ["vm_images/guest", "cluster/rpc_server", "tasks/livecodebench/programs"])
def test_a_program_that_is_sent_elsewhere_imports_nothing_else_of_ours(folder):
    own = f"vmsweep.{folder.replace('/', '.')}."
    assert [name for name in imports_below(folder) if not name.startswith(own)] == []


@pytest.mark.parametrize(("library", "module"), [("inspect_ai", "inspect_private.py"), ("ray", "ray_private.py")])
def test_private_names_of_a_library_are_imported_by_one_module(library, module):
    private = re.compile(rf"{library}(\.\w+)*\._")
    assert {path.name for path in SOURCES if any(map(private.match, imports(path)))} == {module}


def test_a_folder_is_small():
    """Two folders are lists: the package holds each part, and `tasks` gains a folder for each benchmark."""
    lists = {PACKAGE, PACKAGE / "tasks"}
    sizes = {
        folder: sum(not entry.name.startswith("__") for entry in folder.iterdir()) for folder in set(FOLDERS) - lists
    }
    assert {folder: size for folder, size in sizes.items() if size > MOST_ENTRIES} == {}


def test_each_folder_and_module_says_what_it_is_for():
    files = {*SOURCES, *(folder / "__init__.py" for folder in FOLDERS)} - {PACKAGE / "__main__.py"}
    assert [path for path in sorted(files) if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_no_two_public_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(str(path.relative_to(PACKAGE)))
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


@pytest.mark.ray
def test_a_local_run_does_not_load_the_remote_package():
    program = f"""if True:
        import sys, vmsweep
        results = vmsweep.run(vmsweep.Sweep(tasks="{TASKS}@arithmetic", models="scripted/honest", limit=1))
        print(results.complete, vmsweep.status(results.folder).state, "vmsweep.remote" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "finished", "False"]
