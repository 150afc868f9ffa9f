"""Test scripts/make-venv.sh, on machines that have only the stand-in programs that each test gives them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.common import write

SCRIPT = Path(__file__).parents[1] / "scripts/make-venv.sh"
# This stand-in for Python answers the script's version check. Its `-m venv` copies the stand-in into the environment,
# and its `-m pip` installs the stand-in for uv.
PYTHON = """#!/bin/bash
case "$1 $2" in
    "-c import ensurepip") true ;;
    "-c "*) [[ $2 =~ \\(3,\\ ([0-9]+)\\)\\ \\<= ]] && [ {minor} -ge "${{BASH_REMATCH[1]}}" ] && [ {minor} -lt 15 ] ;;
    "-m venv") mkdir -p "${{!#}}/bin" && cp "$0" "${{!#}}/bin/python" && cp "$0" "${{!#}}/bin/pip" ;;
    "-m pip") cp uv "${{0%/*}}" ;;
    *) echo "Python 3.{minor}.0" ;;
esac
"""


def write_python(path, minor):
    write(path, PYTHON.format(minor=minor)).chmod(0o755)


def machine(minor, uname="Linux x86_64", online=True):
    """Fill bin/ with the programs of a machine that has Python 3.`minor`. If it is online, uv can download 3.13."""
    write_python("bin/python3", minor)
    write_python(f"bin/python3.{minor}", minor)
    write("bin/uname", f"#!/bin/sh\necho {uname}\n").chmod(0o755)
    for name in ("bash", "cp", "mkdir", "mktemp", "mv", "rm"):
        Path("bin", name).symlink_to(shutil.which(name))
    write_python("download/cpython-3.13.9-linux-x86_64-gnu/bin/python", 13)
    install = "mkdir -p ~/.local/share/uv && cp -r download ~/.local/share/uv/python"
    write("uv", f"#!/bin/bash\n{install if online else 'exit 1'}\n").chmod(0o755)


def make_venv(*arguments, status=0):
    env = {"PATH": str(Path("bin").absolute()), "HOME": str(Path("home").absolute())}
    done = subprocess.run([SCRIPT, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def version(folder):
    return subprocess.check_output([f"{folder}/bin/python", "--version"], text=True).strip()


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_the_only_python_of_each_supported_system_is_used(minor):
    machine(minor)
    assert make_venv(11) == f"Making .venv with Python 3.{minor}.0\n"
    assert (make_venv(11), Path("home").exists()) == ("", False)


def test_on_debian_12_an_extra_gets_a_newer_python_and_the_earlier_environment_is_kept():
    machine(11)
    make_venv(11)
    make_venv(12)
    assert (version(".venv"), version(".venv.old")) == ("Python 3.13.0", "Python 3.11.0")


def test_a_failed_download_or_a_wrong_python_leaves_the_environment_as_it_was():
    machine(11, online=False)
    make_venv(11)
    assert "add PYTHON=PATH" in make_venv(12, status=2)
    assert "PYTHON=python3 is not a Python from 3.12 to 3.14" in make_venv(12, "python3", status=2)
    assert version(".venv") == "Python 3.11.0"


def test_a_debian_whose_python_lacks_venv_is_told_the_package_and_one_that_has_it_is_not():
    machine(11)
    write("bin/apt-get", "#!/bin/sh\nexit 1\n").chmod(0o755)
    assert "python3-venv" not in make_venv(12)
    for folder in (".venv", "home"):
        shutil.rmtree(folder)
    for name in ("python3", "python3.11"):
        write(f"bin/{name}", "#!/bin/sh\nexit 1\n")
    assert "sudo apt-get install python3-venv" in make_venv(11, status=2)


def test_a_mac_with_only_apples_python_gets_a_newer_one():
    machine(9, "Darwin arm64")
    assert "make system" not in make_venv(11)
    assert version(".venv") == "Python 3.13.0"


def test_an_intel_mac_is_told_that_ray_has_no_build_for_it():
    machine(13, "Darwin x86_64")
    assert "Ray has no build for Intel Macs" in make_venv(11, status=2)
