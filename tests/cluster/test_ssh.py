"""Test logging in, against a real sshd on loopback."""

import getpass
import os
import socket
import subprocess
import types
from pathlib import Path

import pytest

from tests.support.common import eventually, started, write
from vmsweep.cluster.ssh import config, connecting
from vmsweep.cluster.transport.rpc_client import ConnectionLost
from vmsweep.common.errors import InputError


def new_key(path, *options):
    """Generate a key pair, and return the public key without its comment."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", *options, "-f", path], check=True)
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    keys = {name: new_key(folder / name, *options) for name, *options in [["host"], ["rsa", "-t", "rsa"], ["other"]]}
    write(folder / "allowed", f"{new_key(folder / 'mine')}\n{new_key(folder / 'locked', '-N', 'a secret')}\n")
    settings = f"ListenAddress 127.0.0.1:{port}\nAuthorizedKeysFile {folder}/allowed\nStrictModes no\nPidFile none\n"
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    hosts = ["-h", folder / "host", "-h", folder / "rsa"]
    with started("/usr/sbin/sshd", "-D", "-E", folder / "log", "-f", write(folder / "config", settings), *hosts):
        eventually(lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text(), 30)
        yield types.SimpleNamespace(folder=folder, port=port, name=f"[127.0.0.1]:{port}", **keys)


@pytest.fixture
def home(sshd, tmp_path, monkeypatch):
    """Return a function that writes the user's ~/.ssh/config and known_hosts, in which the test's sshd is "box"."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)

    def set_up(more="", known=f"{sshd.name} {sshd.host}", key="mine"):
        own = f"Host box\n HostName 127.0.0.1\n Port {sshd.port}\nHost *\n IdentityFile {sshd.folder / key}\n"
        write(".ssh/config", f"{more}\n{own}")
        write(".ssh/known_hosts", f"{known}\n")

    return set_up


def log_in(destination="box"):
    """Log in and run a script. Return its exit status and the name of the user that it ran as."""
    with connecting.connected(destination) as transport:
        status, output = connecting.run_script(transport, b"cat; id -un", lambda line: None)
        return status, output.splitlines()[-1]


SUCCESS = 0, getpass.getuser()


def test_a_host_is_known_by_any_line_that_openssh_would_take(home, sshd):
    noise = f"@cert-authority *.example {sshd.other}\nbroken\nother ssh-ed25519 !!!\n|1|x|y {sshd.other}\n# comment"
    for known in [f"{noise}\nx,{sshd.name}\t {sshd.host} a comment\r", f"[127.0.0.?]:* {sshd.rsa}"]:
        home(known=known)
        assert log_in() == SUCCESS
    home()
    subprocess.run(["ssh-keygen", "-H", "-f", ".ssh/known_hosts"], check=True, capture_output=True)
    assert log_in() == SUCCESS
    home("HostKeyAlias alias\nUserKnownHostsFile /nonexistent ~/.ssh/known_hosts", known=f"alias {sshd.host}")
    assert log_in() == SUCCESS


def test_an_unknown_changed_or_revoked_key_is_refused_with_the_fix_whatever_the_configuration_says(home, sshd):
    for known, cause in [
        ("", "is unknown: ssh-ed25519 SHA256:.* Run `ssh box` once"),
        (f"*,!{sshd.name} {sshd.host}", "is unknown"),
        (f"{sshd.name} {sshd.other}", r"has changed.*`ssh-keygen -f \S+known_hosts -R '\[127.0.0.1\]:\d+'`"),
        (f"{sshd.name} {sshd.host}\n@revoked * {sshd.host}", "is revoked"),
    ]:
        home("StrictHostKeyChecking no", known)
        with pytest.raises(InputError, match=cause):
            log_in()
        assert Path(".ssh/known_hosts").read_text() == f"{known}\n"


def test_a_key_with_a_passphrase_works_only_through_the_agent(home, sshd, monkeypatch, tmp_path_factory):
    home(key="locked")
    with pytest.raises(InputError, match=r"accepts none of your keys.*ssh-add"):
        log_in()
    path = tmp_path_factory.mktemp("a") / "s"
    write("ask", "#!/bin/sh\necho a secret").chmod(0o755)
    with started("ssh-agent", "-D", "-a", path, stdout=subprocess.DEVNULL):
        eventually(path.exists)
        asking = {"SSH_AUTH_SOCK": str(path), "SSH_ASKPASS": "./ask", "SSH_ASKPASS_REQUIRE": "force"}
        subprocess.run(["ssh-add", "-q", sshd.folder / "locked"], env=os.environ | asking, check=True)
        home(f"IdentityAgent {path}\nIdentitiesOnly yes", key="locked")
        assert log_in() == SUCCESS
        monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        home(key="missing")
        assert log_in() == SUCCESS
        home("IdentitiesOnly yes", key="other")
        with pytest.raises(InputError, match="accepts none of your keys"):
            log_in()


def test_jump_hosts_and_proxy_commands_are_used(home, sshd):
    far = f"Host far\n HostName 127.0.0.1\n Port {sshd.port}\n"
    before = (sshd.folder / "log").read_text().count("Accepted publickey")
    home(f"{far} ProxyJump box,{getpass.getuser()}@127.0.0.1:{sshd.port}")
    assert (log_in("far"), (sshd.folder / "log").read_text().count("Accepted publickey") - before) == (SUCCESS, 3)
    own = Path(".ssh").absolute()
    home(f"{far} ProxyCommand ssh -F {own}/config -o UserKnownHostsFile={own}/known_hosts -W %h:%p box")
    assert log_in("far") == SUCCESS
    home(f"{far} ProxyCommand false")
    with pytest.raises(ConnectionLost, match="Cannot log in to far"):
        log_in("far")
    home(f"{far} ProxyJump far")
    with pytest.raises(InputError, match="go round in a circle"):
        log_in("far")


def test_the_configuration_is_read_as_openssh_reads_it(home):
    write(".ssh/more/a", "Host included\n  HostName=10.0.0.1   # the lab's\n  User x\nHost never\n Port 1\n")
    blocks = "Host *.lab !bad.lab\n\tuser lab\nMatch user root2\n HostName 10.0.0.2"
    home(f"Include {Path.cwd()}/.ssh/more/*\nPort 2222\n{blocks}")
    for destination in ["included", "a.lab", "bad.lab", "me@included", "root2@x", "ssh://me@a.lab:23"]:
        lines = subprocess.check_output(["ssh", "-T", "-F", ".ssh/config", "-G", destination], text=True).splitlines()
        theirs, ours = dict(line.split(" ", 1) for line in lines), config.resolve(destination)
        assert (ours.host, str(ours.port), ours.user) == (theirs["hostname"], theirs["port"], theirs["user"])


def test_an_unknown_match_criterion_is_not_met_and_the_first_proxy_option_wins(home):
    home('Match tagged x\n User bad\nHost box\n ProxyCommand "/bin/false" "%h"\nHost *\n ProxyJump 127.0.0.1:9')
    target = config.resolve("box")
    assert (target.user, target.options["proxycommand"]) == (getpass.getuser(), 'exec "/bin/false" "127.0.0.1"')
    with pytest.raises(ConnectionLost, match="Cannot log in to box"):
        log_in()


@pytest.mark.parametrize("destination", ["-oProxyCommand=x", "a b", "box;id", "$(id)", "me@", "box:0", ""])
def test_a_malformed_destination_is_refused(destination):
    with pytest.raises(InputError, match="is not a host"):
        config.resolve(destination)


def test_an_rpc_server_answers_over_ssh_and_its_loss_is_noticed(home):
    home()
    with connecting.connected("box") as transport:
        rpc = connecting.start_rpc_server(transport, "box")
        assert connecting.server_address(rpc) == "127.0.0.1"
        with pytest.raises(InputError, match=r"On box: '\.\./x{5000000}' does not name a run"):
            rpc.call("runs.poll", "../" + "x" * 5_000_000, 0)
    with pytest.raises(ConnectionLost):
        rpc.call("nodes.machine_id")
