"""Test that each source's layers become disks. These tests use the jail, and no VM."""

import asyncio
import base64
import gzip
import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import zstandard

from tests.support import made_images
from tests.support.common import http_server, write
from tests.support.machines.native_docker import native_docker
from tests.support.made_images import digest, docker_archive, layer, member
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.vm_images.images import pinning
from vmsweep.vm_images.sources import logins, names

pytestmark = pytest.mark.vm

BASE, ONE, TWO = (layer(member(name, name.encode())) for name in ("base", "one", "two"))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with made_images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


async def contents(source):
    """Return the names of the files on each of an image's disks."""
    image = await pinning.resolve("name", names.from_user(source)) if isinstance(source, str) else source
    async with pinning.prepare(image, None) as ready:
        listed = [
            subprocess.check_output(["unsquashfs", "-lc", "-d", "", e.path / "disk"], text=True) for e in ready.layers
        ]
    return [text.strip() for text in listed]


def downloads(registry, data):
    return registry.blob_downloads().count(digest(gzip.compress(data, 1, mtime=0)))


async def test_each_layer_is_fetched_once_however_many_ask(registry, own_cache):
    registry.push("shared/one", [BASE, ONE])
    registry.push("shared/two:v2", [BASE, TWO])
    asked = [f"{registry.host}/shared/one", f"{registry.host}/shared/two:v2"] * 10
    assert await asyncio.gather(*map(contents, asked)) == [["/base", "/one"], ["/base", "/two"]] * 10
    assert [downloads(registry, each) for each in (BASE, ONE, TWO)] == [1, 1, 1]


async def test_a_pinned_image_stays_the_same_when_its_tag_moves(registry, own_cache):
    first = registry.push("moving", [ONE], Cmd=["1"])
    image = await pinning.resolve("name", f"{registry.host}/moving")
    registry.push("moving", [TWO], compress=zstandard.compress)
    assert image.digest == first
    assert await contents(image) == await contents(f"{registry.host}/moving@{first}") == ["/one"]
    assert await contents(f"{registry.host}/moving") == ["/two"]


async def test_an_index_gives_its_amd64_image(registry, own_cache):
    entries = []
    for architecture, data in [("arm64", TWO), ("amd64", ONE)]:
        made = registry.push(f"multi:{architecture}", [data], architecture=architecture)
        platform = {"os": "linux", "architecture": architecture}
        entries.append(
            {"mediaType": "application/vnd.oci.image.manifest.v1+json", "digest": made, "platform": platform}
        )
    kind = {"Content-Type": "application/vnd.oci.image.index.v1+json"}
    index = {"schemaVersion": 2, "manifests": entries}
    httpx.put(f"http://{registry.host}/v2/multi/manifests/both", json=index, headers=kind).raise_for_status()
    assert await contents(f"{registry.host}/multi:both") == ["/one"]
    with pytest.raises(InputError, match="is for linux/arm64"):
        await contents(f"{registry.host}/multi:arm64")


async def test_a_missing_image_points_to_the_flag(registry):
    with pytest.raises(InputError, match=r"does not exist.*--image NAME=OTHER"):
        await contents(f"{registry.host}/absent")


def guarded_proxy(registry, guard):
    """Run a proxy in front of the registry. `guard` may answer a request in the registry's place."""

    def answer(request, _):
        if answered := guard(request):
            return answered
        passed = httpx.request(
            request.command, f"http://{registry.host}{request.path}", headers={"Accept": request.headers["Accept"]}
        )
        return (
            passed.status_code,
            {"Docker-Content-Digest": passed.headers.get("Docker-Content-Digest", "")},
            passed.content,
        )

    return http_server(answer)


async def test_429_is_waited_out_with_20_episodes_waiting(registry, own_cache):
    data = layer(member("limited", b""))
    registry.push("limited", [data])
    refusals = iter(range(5))

    def guard(request):
        if "/blobs/" in request.path and next(refusals, None) is not None:
            return 429, {"Retry-After": 0}, b""

    with guarded_proxy(registry, guard) as url:
        assert (
            await asyncio.gather(*(contents(f"{url.removeprefix('http://')}/limited") for _ in range(20)))
            == [["/limited"]] * 20
        )
    assert (next(refusals, None), downloads(registry, data)) == (None, 1)
    with (
        guarded_proxy(registry, lambda _: (429, {"Retry-After": 0}, b"")) as url,
        pytest.raises(Unavailable, match="HTTP 429"),
    ):
        await contents(f"{url.removeprefix('http://')}/limited")


@pytest.mark.parametrize("scheme", ["Basic", "Bearer"])
@pytest.mark.parametrize("kept_by", ["config", "helper"])
async def test_the_users_docker_credentials_are_used(registry, own_cache, monkeypatch, scheme, kept_by):
    registry.push("private", [layer(member("private", b""))])
    login = base64.b64encode(b"ann:secret").decode()

    def guard(request):
        given = request.headers["Authorization"]
        if request.path.startswith("/token?service=s&scope=repository%3Aprivate%3Apull"):
            return (200, {}, {"token": "granted"}) if given == f"Basic {login}" else (401, {}, b"")
        if given != {"Basic": f"Basic {login}", "Bearer": "Bearer granted"}[scheme]:
            return 401, {"WWW-Authenticate": f'{scheme} realm="{url}/token",service="s"'}, b""

    with guarded_proxy(registry, guard) as url:
        host = url.removeprefix("http://")
        with pytest.raises(InputError, match=f"docker login {host}"):
            await contents(f"{host}/private")
        write("docker-credential-mine", """#!/bin/sh\necho '{"Username": "ann", "Secret": "secret"}'""").chmod(0o755)
        config = {"auths": {host: {"auth": login}}} if kept_by == "config" else {"credHelpers": {host: "mine"}}
        monkeypatch.setenv("DOCKER_CONFIG", str(write("config.json", json.dumps(config)).parent))
        monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
        logins.forget()
        assert await contents(f"{host}/private") == ["/private"]


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive", "oci", "gzip"])
async def test_each_kind_of_archive_that_skopeo_writes_is_read(own_cache, form):
    made = docker_archive("made.tar", [BASE, ONE])
    if form == "gzip":
        Path("copy").write_bytes(gzip.compress(made.read_bytes()))
    else:
        subprocess.run(["skopeo", "copy", "-q", f"docker-archive:{made}", f"{form}:copy"], check=True)
    assert await contents("./copy") == ["/base", "/one"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: data.replace(b"one\0\0\0\0\0\0\0\0\0\0\0\0" + bytes(500), b"two" + bytes(512)), "is corrupt"),
        (lambda data: b"not an archive", "Cannot read an image"),
    ],
    ids=["swapped layer", "not a tar"],
)
async def test_a_damaged_archive_is_refused_and_leaves_nothing(own_cache, harm, message):
    made = docker_archive("made.tar", [ONE])
    made.write_bytes(harm(made.read_bytes()))
    with pytest.raises(InputError, match=message):
        await contents("made.tar")
    assert [path for path in own_cache.glob("layer/*") if path.name != ".locks"] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="a native Docker Engine needs root")
def test_the_local_daemon_is_asked_before_any_registry(monkeypatch, tmp_path):
    # The name points to a closed port on loopback, so the test fails if a registry is asked in place of the daemon.
    name = f"127.0.0.1:{made_images.free_port()}/mine:1"
    with native_docker() as env:
        subprocess.run(
            ["docker", "load", "-q", "-i", docker_archive("made.tar", [BASE, TWO], name)], env=env, check=True
        )
        monkeypatch.setenv("DOCKER_HOST", env["DOCKER_HOST"])
        monkeypatch.setenv("VMSWEEP_CACHE", str(tmp_path / "cache"))
        assert asyncio.run(contents(name)) == ["/base", "/two"]
        with pytest.raises(InputError, match="has no image other"):
            asyncio.run(contents("docker-daemon:other"))
