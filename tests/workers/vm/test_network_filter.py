"""Test the network filter from real containers, against the tests' own servers on loopback.

Only the host's look-ups are faked, so that names under .test lead to those servers and none reaches DNS.
"""

import asyncio
import hashlib
import io
import os
import random
import socket
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.support.common import http_server, output, sandboxes, write
from vmsweep.contracts.network_policy import NODE, NetworkPolicy, as_address
from vmsweep.workers.vm import network_filter

pytestmark = pytest.mark.vm

COMPOSE = """
services:
  default: {image: vmsweep/python, init: true, network_mode: none}
  open: {image: vmsweep/python, init: true}
  inner: {image: vmsweep/python, init: true, networks: [inside]}
networks:
  inside: {internal: true}
"""
MADE_UP = "198.18.9.9"  # This is in the range from which the guest makes up addresses.
LARGE = random.Random(0).randbytes(3_000_000)


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    return write(tmp_path_factory.mktemp("task") / "compose.yaml", COMPOSE)


@pytest.fixture
def looked_up(monkeypatch):
    """Resolve every name to loopback, and return the list in which the names are recorded."""
    names = []
    real = network_filter.resolve

    async def resolve(host):
        if host == NODE or as_address(host):
            return await real(host)
        names.append(host)
        return [as_address("127.0.0.1")]

    monkeypatch.setattr(network_filter, "resolve", resolve)
    return names


@pytest.fixture
def server(looked_up):
    """Serve the test's folder over HTTP. Yield the port, and the list of the paths that were requested."""
    asked = []

    def answer(request, body):
        asked.append(request.path)
        if body:
            return 200, {}, hashlib.sha256(body).hexdigest().encode()
        path = Path(request.path.partition("?")[0].lstrip("/").replace("./", ""))
        path = path / "index.html" if path.is_dir() else path
        kind = "text/html" if path.suffix == ".html" else "application/octet-stream"
        return (200, {"Content-Type": kind}, path.read_bytes()) if path.is_file() else (404, {}, b"")

    write("hello", "hello")
    with http_server(answer) as url:
        yield int(url.rpartition(":")[2]), asked


async def fetch(box, host, port):
    result = await box.exec(["curl", "-s", "--max-time", "60", f"http://{host}:{port}/hello"])
    return result.stdout if result.success else None


async def test_none_overrides_an_open_compose_network_records_each_attempt_and_looks_nothing_up(
    compose, server, looked_up
):
    port, asked = server
    async with sandboxes(compose) as boxes:
        for box in boxes.values():
            results = [await box.exec(["curl", "-s", f"{host}:{port}"]) for host in ("files.test", NODE, MADE_UP)]
            # These are curl's codes for a failed look-up and a failed `connect`, so no connection ever seemed open.
            assert [result.returncode for result in results] == [6, 6, 7]
        assert not (await boxes["default"].exec(["getent", "hosts", "no-dot", MADE_UP])).success
        seen = boxes["default"].session.record.connections
    assert [each.target for each in seen] == ["files.test", NODE, f"{MADE_UP}:{port}"] * 3
    assert {(each.allowed, each.problem) for each in seen} == {(False, "the network is closed")}
    assert (asked, looked_up) == ([], [])


async def test_a_list_allows_its_names_from_every_service_and_records_each_connection(
    compose, server, looked_up, monkeypatch
):
    port, asked = server
    monkeypatch.setenv("VMSWEEP_NETWORK", f"files.test,*.cdn.test,127.0.0.1:{port}")
    async with sandboxes(compose) as boxes:
        assert [await fetch(box, "files.test", port) for box in boxes.values()] == ["hello"] * 3
        hosts = ["a.cdn.test", NODE, "secret-data.other.test"]
        assert [await fetch(boxes["default"], host, port) for host in hosts] == ["hello", "hello", None]
        assert await fetch(boxes["default"], "files.test", 1) is None
        boxes["default"].narrow(NetworkPolicy.parse("*.cdn.test,*.other.test"))
        hosts = ["files.test", "secret-data.other.test"]
        assert [await fetch(boxes["open"], host, port) for host in hosts] == [None, None]
        await output(boxes["default"], "getent ahostsv4 only-looked-up.cdn.test")
        seen = boxes["default"].session.record.connections
    assert [(each.host, each.allowed, each.problem) for each in seen[3:]] == [
        ("a.cdn.test", True, None),
        (NODE, True, None),
        ("secret-data.other.test", False, "it is not on the list"),
        ("files.test", False, "127.0.0.1 is not a public address"),
        ("files.test", False, "it is not on the task's own list"),
        ("secret-data.other.test", False, "it is not on the list"),
        ("only-looked-up.cdn.test", True, None),
    ]
    assert (seen[0].address, seen[0].port, seen[0].bytes_sent > 0, seen[0].bytes_received > 5) == (
        "127.0.0.1",
        port,
        True,
        True,
    )
    assert (len(asked), "secret-data.other.test" in looked_up) == (5, False)


async def test_public_does_not_reach_the_node_even_by_a_name(compose, server, monkeypatch):
    port, asked = server
    monkeypatch.setenv("VMSWEEP_NETWORK", "public")
    async with sandboxes(compose) as boxes:
        assert [await fetch(boxes["default"], host, port) for host in ("rebound.test", NODE)] == [None, None]
        assert [each.problem for each in boxes["default"].session.record.connections] == [
            "127.0.0.1 is not a public address"
        ] * 2
    assert asked == []


async def test_a_reset_breaks_a_connection_only_before_its_exchange_has_finished(compose, monkeypatch):
    async def answer(reader, writer):
        is_whole = b"/whole" in await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n" + (b"four" if is_whole else b"fo"))
        if is_whole:
            await reader.read()
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as listening:
        port = listening.sockets[0].getsockname()[1]
        monkeypatch.setenv("VMSWEEP_NETWORK", f"{NODE}:{port}")
        async with sandboxes(compose) as boxes:
            box = boxes["default"]
            results = [await box.exec(["curl", "-s", f"{NODE}:{port}/{path}"]) for path in ("whole", "half")]
    assert [result.success for result in results] == [True, False]
    assert [each.problem for each in box.session.record.connections] == [None, "Connection reset by peer"]


async def test_large_and_many_transfers_are_exact_and_the_count_is_limited(compose, server, monkeypatch):
    port, _ = server
    Path("large").write_bytes(LARGE)
    monkeypatch.setenv("VMSWEEP_NETWORK", f"files.test,127.0.0.1:{port}")
    monkeypatch.setattr(network_filter, "MAX_CONNECTIONS", 82)
    url = f"http://files.test:{port}"
    async with sandboxes(compose) as boxes:
        box = boxes["default"]
        script = f"curl -sO {url}/large && curl -s -H Expect: --data-binary @large {url}"
        assert await output(box, script) == hashlib.sha256(LARGE).hexdigest()
        assert (
            await output(box, f"curl -s --parallel --parallel-immediate --parallel-max 4 '{url}/hello?[1-80]'")
            == "hello" * 80
        )
        assert not (await box.exec(["curl", "-s", "--max-time", "3", f"{url}/hello"])).success
        assert len(box.session.record.connections) == 82


@pytest.mark.slow
async def test_pip_apt_and_git_work_unchanged(compose, server, monkeypatch):
    port, _ = server
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("made.py", "print('from pip')")
        archive.writestr("made-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made\nVersion: 1\n")
        archive.writestr("made-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("made-1.dist-info/RECORD", "")
    write("simple/made/index.html", '<a href="/made-1-py3-none-any.whl">made</a>')
    Path("made-1-py3-none-any.whl").write_bytes(wheel.getvalue())
    control = "Package: made\nVersion: 1\nArchitecture: all\nMaintainer: vmsweep\nDescription: made\n"
    write("deb/DEBIAN/control", control)
    write("deb/from-apt", "from apt\n")
    write("repo/file", "from git\n")
    script = """
        dpkg-deb --root-owner-group -b deb made.deb
        cd repo; git init -q; git add .; git -c user.name=t -c user.email=t@example.test commit -qm made
        git update-server-info
    """
    subprocess.run(["sh", "-ec", script], check=True, env={"PATH": os.environ["PATH"]})
    deb = Path("made.deb").read_bytes()
    write("Packages", f"{control}Filename: made.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n")

    monkeypatch.setenv("VMSWEEP_NETWORK", f"files.test,127.0.0.1:{port}")
    url = f"http://files.test:{port}"
    scripts = [
        f"""pip install -q --no-compile --disable-pip-version-check --trusted-host files.test -i {url}/simple made
            python -m made""",
        f"""rm -rf /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {url} ./' > /etc/apt/sources.list
            (apt-get update && apt-get install -y made) >&2; cat /from-apt
            git clone -q {url}/repo/.git cloned; cat cloned/file""",
    ]

    async def run(script):
        async with sandboxes(compose) as boxes:
            return await output(boxes["default"], script)

    assert await asyncio.gather(*map(run, scripts)) == ["from pip", "from apt\nfrom git"]


@pytest.mark.slow
async def test_a_build_has_a_network_of_its_own(server, new_run, monkeypatch):
    port, _ = server
    monkeypatch.setenv("VMSWEEP_BUILD_NETWORK", f"files.test,127.0.0.1:{port}")
    text = f"FROM vmsweep/python\nRUN curl -sO files.test:{port}/hello && ! curl -s other.test:{port}/hello"
    async with sandboxes(write("Dockerfile", text)) as boxes:
        assert await boxes["default"].read_file("hello") == "hello"
        assert await fetch(boxes["default"], "files.test", port) is None
