import ast
import re
from pathlib import Path

import pytest

import vmsweep

PACKAGE = Path(vmsweep.__file__).parent
MAY_IMPORT = {
    "records": set(),
    "tasks": {"records"},
    "vm_images": {"records"},
    "workers": {"records", "vm_images"},
    "driver": {"records", "workers", "tasks"},
    "cluster": {"records"},
    "remote": {"records", "cluster", "driver", "workers", "vm_images"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    names = {name for path in (PACKAGE / folder).rglob("*.py") for name in imports(path)}
    assert {name.split(".")[1] for name in names if name.startswith("vmsweep.")} <= MAY_IMPORT[folder] | {folder}


@pytest.mark.parametrize("folder", ["vm_images/guest", "cluster/desk"])
def test_a_program_that_is_sent_elsewhere_imports_nothing_else_of_ours(folder):
    names = {name for path in (PACKAGE / folder).glob("*.py") for name in imports(path)}
    assert [name for name in names if name.startswith("vmsweep")] == []


@pytest.mark.parametrize(("library", "module"), [("inspect_ai", "inspect_private.py"), ("ray", "ray_private.py")])
def test_private_names_of_a_library_are_in_one_module(library, module):
    private = re.compile(rf"{library}(\.\w+)*\._")
    assert {path.name for path in PACKAGE.rglob("*.py") if any(map(private.match, imports(path)))} == {module}
