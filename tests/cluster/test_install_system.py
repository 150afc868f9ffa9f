"""Test install-system.sh with stand-ins for the system's folders and programs. test_apparmor.py uses real ones."""

import subprocess
from pathlib import Path

import pytest

from tests.support.common import write
from vmsweep.cluster.ssh.hosts import SYSTEM_SCRIPT
from vmsweep.vm_images import jail

pytestmark = pytest.mark.vm

LOADED = Path("security/apparmor/profiles")
COPY = Path("local", jail.OWN_BWRAP.relative_to("/usr/local"))
EARLIER = "abi <abi/4.0>,\nprofile vmsweep-{0} /usr/bin/{0} flags=(unconfined) {{\n  userns,\n}}\n"
STAND_INS = {
    "sudo": 'echo "$*" >> sudo.log; exec "$@"',
    "dpkg-query": 'grep -qsx "$4" missing || printf installed',
    "apt-get": """
        [ "$1" != update ] || exit 0
        echo "Unpacking a package"
        if [ -e broken ]; then echo "E: The archive is down" >&2; exit 100; fi""",
    "apparmor_parser": f"""
        for name in $(sed -n 's/^profile \\([^ ]*\\) .*/\\1/p' "$2"); do
            sed -i "/^$name /d" {LOADED}
            [ "$1" = --remove ] || echo "$name (enforce)" >> {LOADED}
        done""",
}
# As under Ubuntu's limit, bubblewrap works only at a path that a loaded profile names.
BWRAP = f"""#!/bin/sh
case $0 in
    /usr/bin/bwrap) grep -qE '^(vmsweep-)?bwrap ' {LOADED} ;;
    *) grep -q '^vmsweep-jail ' {LOADED} ;;
esac
"""


@pytest.fixture(autouse=True)
def _ubuntu_24_04():
    for name, script in STAND_INS.items():
        write(f"local/bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    write("bwrap", BWRAP).chmod(0o755)
    write("etc/passwd", "me:x:1000:1000::/home/me:/bin/sh\n")
    write("etc/subuid", "me:100000:65536\n")
    write("kernel/apparmor_restrict_unprivileged_userns", "1\n")
    write(LOADED, "")
    Path("etc/apparmor.d").mkdir()


def install(status=0):
    """Run the script, and return what it printed and whether it used sudo."""
    Path("sudo.log").unlink(missing_ok=True)
    command = [jail.bubblewrap(), "--unshare-user", "--uid", "1000", "--ro-bind", "/", "/", "--dev", "/dev"]
    command += ["--tmpfs", "/tmp", "--tmpfs", "/sys", "--bind", Path.cwd(), Path.cwd()]
    places = {"etc": "/etc", "local": "/usr/local", "bwrap": "/usr/bin/bwrap", "kernel": "/proc/sys/kernel"}
    for ours, theirs in (places | {"security": "/sys/kernel/security"}).items():
        command += ["--bind", Path(ours).absolute(), theirs]
    command += ["bash", "-c", SYSTEM_SCRIPT.read_text()]
    done = subprocess.run(command, env={"PATH": "/usr/local/bin:/usr/bin"}, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr, Path("sudo.log").exists()


def profiles():
    """Return the names of the profiles' files, and of the profiles in the kernel."""
    return {path.name for path in Path("etc/apparmor.d").iterdir()}, set(LOADED.read_text().split()[::2])


def test_on_ubuntu_24_04_only_a_copy_of_bubblewrap_gets_a_profile_and_the_earlier_ones_go():
    for program in ("bwrap", "mmdebstrap"):
        write(f"etc/apparmor.d/vmsweep-{program}", EARLIER.format(program))
    LOADED.write_text("vmsweep-bwrap (unconfined)\nvmsweep-mmdebstrap (unconfined)\n")
    install()
    assert profiles() == ({"vmsweep-jail"}, {"vmsweep-jail", "vmsweep-jailed"})
    profile = Path("etc/apparmor.d/vmsweep-jail").read_text()
    assert "unconfined" not in profile and "/usr/bin/bwrap" not in profile
    assert COPY.read_text() == BWRAP
    assert install() == ("", False)

    Path("bwrap").write_text(f"{BWRAP}# A security update\n")
    install()
    assert COPY.read_text().endswith("# A security update\n")


def test_once_the_system_has_a_profile_that_serves_ours_is_taken_away():
    install()
    write("etc/apparmor.d/bwrap-userns-restrict", "")
    LOADED.write_text(f"{LOADED.read_text()}bwrap (enforce)\n")
    install()
    assert (profiles(), COPY.exists()) == (({"bwrap-userns-restrict"}, {"bwrap"}), False)
    assert install() == ("", False)


def test_a_system_with_no_limit_gets_no_profile_and_loses_an_earlier_one_that_is_not_loaded():
    Path("kernel/apparmor_restrict_unprivileged_userns").unlink()
    assert install() == ("", False)
    write("etc/apparmor.d/vmsweep-bwrap", EARLIER.format("bwrap"))
    install()
    assert (profiles(), COPY.exists()) == ((set(), set()), False)


def test_a_containers_image_can_be_built_on_an_ubuntu_host():
    LOADED.unlink()
    LOADED.parent.rmdir()
    output, used_sudo = install()
    assert ("its host must allow user namespaces" in output, used_sudo) == (True, False)


def test_the_package_managers_output_is_shown_only_when_it_fails():
    install()
    write("missing", "zstd\n")
    assert install() == ("Installing zstd\n", True)
    write("broken", "")
    assert install(status=1)[0].endswith("Unpacking a package\nE: The archive is down\n")


@pytest.mark.parametrize("machine", ["Darwin arm64", "Linux aarch64"])
def test_a_machine_that_cannot_run_vms_is_left_alone_and_told_what_works(machine):
    write("local/bin/uname", f"#!/bin/sh\necho {machine}\n").chmod(0o755)
    write("missing", "zstd\n")
    output, used_sudo = install(status=2)
    assert ("run 'make install'" in output, used_sudo) == (True, False)
