"""Test the choice of a source, logins, outages and the pull limit on a fake Docker Hub. No layer is converted."""

import asyncio
import contextlib
import gzip
import json
import os
from pathlib import Path
from unittest.mock import Mock

import docker.errors
import pytest

from tests.support.common import write
from tests.support.made_images import digest, layer, member
from tests.support.planning import sweep_of
from tests.support.services import fake_hub
from tests.support.services.fake_hub import AUTH, GITHUB, HUB, MIRROR, PASSWORD, USER, docker_config
from tests.support.tiny_repo import ID, IMAGE, rows_file
from vmsweep import api
from vmsweep.common import secrets
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.compose.image_substitutes import ImageSubstitutes
from vmsweep.compose.stacks import StackReader
from vmsweep.driver.folder import stored_stacks
from vmsweep.driver.folder.manifest import Manifest
from vmsweep.driver.operations.operation import RunSweep
from vmsweep.driver.plan.planner import make_plan
from vmsweep.driver.settings import resolving
from vmsweep.launch import start
from vmsweep.records.sandbox.image_source import ImageSource, epochs_build
from vmsweep.records.sandbox.pull_limits import PullAllowance, PullLimit
from vmsweep.remote import bundle, environment, submit
from vmsweep.vm_images.images import layers, pinning, pull_needs
from vmsweep.vm_images.sources import daemon, logins
from vmsweep.workers.sandbox.shared_state import SharedState

OUT = Path("out")
EPOCHS = f"epoch-research/swe-bench.eval.x86_64.{ID}"


@pytest.fixture
def hub(tmp_path, monkeypatch, own_cache):
    async def convert(blob, folder):
        return {"diff_id": digest(gzip.decompress(blob.read_bytes())), "links": []}

    monkeypatch.setattr(layers, "convert", convert)
    with fake_hub.in_this_process(tmp_path, monkeypatch) as serving:
        yield serving


def push(hub, name, host=HUB, text=""):
    return hub.push(host, name, [layer(member("name", f"{host}{name}{text}".encode()))])


async def pull(name, source=None):
    image = await pinning.resolve(name, name, chosen=ImageSource.parse(source))
    async with pinning.prepare(image, None):
        return image


def stack_of(image, **options):
    path = write("compose.yaml", json.dumps({"services": {"default": {"image": image}}}))
    return StackReader(**options).read(str(path), {}, None)


@pytest.mark.parametrize(
    ("given", "name", "expected"),
    [
        (["docker.io/*=m.example/*"], "python:3.12", "m.example/library/python:3.12"),
        (["docker.io/*=m.example/*"], f"a/b@sha256:{'0' * 64}", f"m.example/a/b@sha256:{'0' * 64}"),
        (["docker.io/*=m.example/*"], "quay.example/a", None),
        (["docker.io/*=m.example/*"], "vmsweep/python", None),
        (["python:*=m.example/py:*"], "docker.io/library/python:3.12", "m.example/py:3.12"),
        (["team/*-dev=m.example/*"], "team/app-dev", "m.example/app"),
        (["a.b/*=c"], "axb/d", None),
        (["swebench/*.*_1776_*=m.example/*.*__*"], "swebench/s.x_1776_y-1", "m.example/s.x__y-1:latest"),
        (["team/a=exact", "team/*=pattern"], "team/a", "exact"),
        (["team/*=first", "*/a=second"], "team/a", "second"),
    ],
)
def test_a_pattern_rewrites_the_names_that_it_matches(given, name, expected):
    assert ImageSubstitutes(given).find(name) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("team/*=a/*/*", "as many"),
        ("team/a=a/*", "as many"),
        ("taem/*=a/*", "Unknown pattern.*team/a"),
        ("team/*=A/*", "turns team/a:latest into A/a:latest"),
        ("team/*:latest=./images/*.tar", r"images/a\.tar does not exist"),
    ],
)
def test_a_bad_pattern_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        substitutes = ImageSubstitutes([given])
        substitutes.find("team/a")
        substitutes.require_used()


def test_a_pattern_skips_no_build_and_applies_to_its_base():
    write("Dockerfile", "FROM python:3.12")
    write("compose.yaml", json.dumps({"services": {"default": {"image": "mine", "build": "."}}}))
    stack = StackReader(substitutes=["docker.io/*=m.example/*"]).read("compose.yaml", {}, None)
    assert (len(stack.builds), stack.substitutes) == (1, {"python:3.12": "m.example/library/python:3.12"})


def test_a_pattern_applies_to_epochs_names_where_its_builds_are_used():
    given = ["ghcr.io/*=m.example/*"]
    assert stack_of(IMAGE, substitutes=given, image_source="epoch").substitutes == {IMAGE: f"m.example/{EPOCHS}:latest"}
    assert stack_of(IMAGE, substitutes=given, image_source="official").substitutes == {}


@pytest.mark.parametrize("given", ["epoc", "", "epoch,official", "a.example,b.example", "http://a.example", "a.b/C"])
def test_a_bad_source_is_refused(given):
    with pytest.raises(InputError, match="Give epoch, official, or a mirror"):
        ImageSource.parse(given)


def swe_request(**fields):
    params = {"dataset": str(rows_file()), "split": "original"}
    return sweep_of("impossiblebench-swebench", ["scripted/honest"], params, **fields)


def begin(request):
    """Pin a sweep's images and record them, as its set-up does. Return its cell's id and its image."""
    manifest = Manifest(OUT, make_plan(request))
    host = SharedState()
    ((key, stack),) = manifest.plan.stacks.items()
    host.keep_pins(stored_stacks.pinned_images(OUT, [stack]))
    pinned = {key: asyncio.run(host.pin(stack))}
    manifest.write(pinned, [])
    stored_stacks.write(OUT, pinned, [])
    return manifest.plan.cells[0].id, pinned[key].images[IMAGE]


@pytest.mark.parametrize(
    ("source", "hosts", "builds"),
    [
        (None, {GITHUB}, "epoch"),
        ("official", {HUB, AUTH}, "official"),
        (f"{MIRROR}/hub", {MIRROR}, "official"),
        (f"epoch,{MIRROR}/hub", {GITHUB}, "epoch"),
    ],
)
def test_one_setting_chooses_the_swe_images_and_the_manifest_records_it(hub, source, hosts, builds):
    digests = {"official": push(hub, IMAGE), "epoch": push(hub, EPOCHS, GITHUB)}
    origins = {"official": IMAGE, "epoch": f"{GITHUB}/{EPOCHS}:latest"}
    begin(swe_request(image_source=source or ()))
    manifest = json.loads((OUT / "manifest.json").read_text())
    assert (manifest["swe_images"], manifest["images"]) == (builds, {IMAGE: digests[builds]})
    assert (manifest["image_origins"], hub.hosts_asked()) == ({IMAGE: origins[builds]}, hosts)


async def test_an_image_that_epoch_lacks_is_the_official_one_but_an_outage_changes_no_source(hub, capsys):
    official = push(hub, IMAGE)
    default = ImageSource().preferring("epoch")
    assert (await pinning.resolve(IMAGE, IMAGE, chosen=default)).digest == official
    assert f"Epoch AI has no build of {IMAGE}" in capsys.readouterr().err
    hub.interfere = lambda method, host, path: (503, {}, b"") if host == GITHUB else None
    with pytest.raises(Unavailable, match=r"from ghcr\.io: HTTP 503.*--image-source"):
        await pinning.resolve(IMAGE, IMAGE, chosen=default)


async def test_a_user_who_asks_for_epochs_builds_gets_no_official_image_and_sends_no_login_for_one(hub):
    official = push(hub, IMAGE)
    way_out = f"{IMAGE}=docker://{IMAGE}"
    with pytest.raises(InputError, match=f"no build of {IMAGE}.*--image {way_out}"):
        await pull(IMAGE, "epoch")
    assert hub.hosts_asked() == {GITHUB}
    assert pull_needs.hosts_for_logins({"": stack_of(IMAGE, image_source="epoch")}) == set()
    substituted = stack_of(IMAGE, image_source="epoch", substitutes=[way_out])
    assert (await SharedState().pin(substituted)).digests == {IMAGE: official}
    assert pull_needs.hosts_for_logins({"": substituted}) == {"docker.io"}


def origins_of(plan):
    async def pin():
        host = SharedState()
        return [await host.pin(stack) for stack in plan.stacks.values()]

    return {(stack.source.swe, image.origin) for stack in asyncio.run(pin()) for image in stack.images.values()}


@pytest.mark.parametrize("in_daemon", [1, 2])
def test_the_daemons_official_images_serve_only_a_sweep_for_which_it_has_them_all(hub, monkeypatch, in_daemon):
    def inspect_image(name):
        if name not in [IMAGE, IMAGE.replace(":", "0:")][:in_daemon]:
            raise docker.errors.ImageNotFound(name)
        return {"Id": digest(name.encode())}

    monkeypatch.setattr(daemon, "_client", lambda: contextlib.nullcontext(Mock(inspect_image=inspect_image)))
    push(hub, EPOCHS, GITHUB)
    push(hub, f"{EPOCHS}0", GITHUB)
    request = swe_request()
    rows = Path(request.params["dataset"])
    rows.write_text(f"{rows.read_text().strip()}\n{rows.read_text().replace(ID, f'{ID}0')}")
    epochs = {("epoch", f"{GITHUB}/{name}:latest") for name in (EPOCHS, f"{EPOCHS}0")}
    assert origins_of(make_plan(request)) == ({("official", "docker-daemon")} if in_daemon == 2 else epochs)


def test_a_task_that_names_an_official_image_gets_it_beside_a_built_in_task(hub):
    push(hub, IMAGE)
    push(hub, EPOCHS, GITHUB)
    stack_of(IMAGE)
    write(
        "own.py",
        """
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample

        @task
        def own():
            return Task([Sample("x")], sandbox=("docker", "compose.yaml"))
        """,
    )
    built_in = swe_request()
    tasks = [{"task": built_in.tasks[0].task, "params": built_in.params}, "own.py"]
    plan = make_plan(resolving.resolve(api.Sweep(tasks=tasks, models=built_in.models)))
    assert (len(plan.stacks), origins_of(plan)) == (2, {("official", IMAGE)})


async def test_a_users_own_compose_file_gets_the_image_that_it_names_unless_told_otherwise(hub):
    official = push(hub, IMAGE)
    epochs = push(hub, EPOCHS, GITHUB)
    assert (await SharedState().pin(stack_of(IMAGE))).digests == {IMAGE: official}
    assert (await SharedState().pin(stack_of(IMAGE, image_source="epoch"))).digests == {IMAGE: epochs}
    assert epochs_build("swebench/sweb.eval.x86_64.a_1776_b-1:v2") is None


@pytest.mark.parametrize("has_pins", [True, False])
def test_a_sweep_from_before_the_choice_resumes_on_the_official_images_in_the_same_cell(hub, has_pins):
    push(hub, IMAGE)
    push(hub, EPOCHS, GITHUB)
    begun = begin(swe_request(image_source="official"))
    manifest = json.loads((OUT / "manifest.json").read_text())
    del manifest["swe_images"], manifest["image_origins"]
    write(OUT / "manifest.json", json.dumps(manifest))
    if not has_pins:
        (OUT / stored_stacks.FILE).unlink()
    assert begin(swe_request()) == begun
    assert GITHUB not in hub.hosts_asked()
    with pytest.raises(InputError, match=r"begun with the official builds.*--image-source official"):
        begin(swe_request(image_source="epoch"))


def test_a_sweep_goes_on_through_a_mirror_with_the_digest_that_it_pinned(hub):
    push(hub, IMAGE)
    cell, image = begin(swe_request(image_source="official"))
    push(hub, IMAGE, text="pushed again")
    hub.leave(0)
    hub.requests.clear()
    again, mirrored = begin(swe_request(image_source=f"{MIRROR}/hub"))
    asyncio.run(pinning.fetch(mirrored))
    assert (again, mirrored.digest, hub.hosts_asked()) == (cell, image.digest, {MIRROR})
    assert pinning.is_cached(image)


@pytest.mark.parametrize(
    ("where", "trouble"),
    [
        ("CONNECT", "drop"),
        ("HEAD", "drop"),
        ("HEAD", (503, {}, b"")),
        ("HEAD", (429, {}, b"")),
        ("GET", (200, {}, b"<")),
    ],
    ids=["no connection", "broken connection", "503", "slow down", "no token"],
)
async def test_a_tag_is_pinned_though_the_registry_fails_five_times(hub, where, trouble):
    pushed = push(hub, "team/app")
    failures = iter(range(5))

    def interfere(method, host, path):
        if method == where and next(failures, None) is not None:
            return trouble

    hub.interfere = interfere
    assert (await pinning.resolve("app", "team/app")).digest == pushed
    assert (next(failures, None), hub.pulls.total()) == (None, 0)


async def test_a_login_is_used_and_counts_against_its_own_limit(hub, monkeypatch, tmp_path):
    push(hub, "team/app")
    hub.leave(0)
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(tmp_path / "docker"))
    await pull("team/app")
    assert hub.pulls[USER] == 1


async def test_a_login_never_goes_to_a_realm_that_the_target_of_a_redirect_names(hub, monkeypatch, tmp_path):
    def answer(method, host, path, authorization):
        sent.add((host, authorization.partition(" ")[0]))
        if host == MIRROR:
            return 307, {"Location": f"https://{HUB}{path}"}, b""
        return direct(method, host, path, authorization)

    pushed = push(hub, "team/app")
    sent = set()
    direct = hub.answer
    hub.answer = answer
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(tmp_path / "docker", host=MIRROR))
    assert (await pull("team/app", MIRROR)).digest == pushed
    assert sent == {(MIRROR, ""), (AUTH, ""), (HUB, ""), (HUB, "Bearer")}


HELPERS = {"failing": "exit 1", "garbled": f"echo {PASSWORD}", "hanging": "sleep 1"}


@pytest.mark.parametrize("fault", ["absent", *HELPERS, "damaged", "stale"])
async def test_a_broken_login_blocks_no_public_pull_and_is_named_for_a_private_one(
    hub, monkeypatch, tmp_path, capsys, fault
):
    config = {"damaged": {"auths": {"docker.io": {"auth": "%"}}}, "stale": None}.get(fault, {"credsStore": fault})
    if fault in HELPERS:
        write(f"docker-credential-{fault}", f"#!/bin/sh\n{HELPERS[fault]}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(tmp_path / "docker", config, password="expired"))
    monkeypatch.setattr(logins, "HELPER_SECONDS", 0.2 if fault == "hanging" else 30)
    for name in ("team/one", "team/two", "team/private"):
        push(hub, name)
    hub.private.add("team/private")
    await pull("team/one")
    await pull("team/two")
    (told,) = [line for line in capsys.readouterr().err.splitlines() if "login" in line]
    assert (hub.pulls[None], "without" in told, PASSWORD in told) == (2, True, False)
    with pytest.raises(InputError, match="may have expired" if fault == "stale" else "login cannot be read"):
        await pull("team/private")


@pytest.mark.parametrize("status", [400, 403])
async def test_a_login_that_gets_a_token_and_is_then_refused_blocks_no_public_pull(hub, monkeypatch, tmp_path, status):
    push(hub, "team/app")
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(tmp_path / "docker"))
    answer = hub.answer
    hub.answer = lambda *asked: (status, {}, b"") if asked[3].startswith(f"Bearer {USER}") else answer(*asked)
    await pull("team/app")
    assert hub.pulls == {None: 1}


def test_a_cluster_gets_only_the_logins_that_the_sweep_needs_and_treats_them_as_keys(hub, monkeypatch, tmp_path):
    push(hub, "team/private")
    hub.private.add("team/private")
    folder = Path(docker_config(tmp_path / "docker"))
    config = json.loads((folder / "config.json").read_text())
    config["auths"] |= dict.fromkeys([GITHUB, "other.example"], next(iter(config["auths"].values())))
    monkeypatch.setenv("DOCKER_CONFIG", docker_config(folder, config))
    planned = start.plan(RunSweep(swe_request()))
    assert submit.what_is_sent(planned).endswith("your login to docker.io")
    sent = environment.needed(planned.operation, planned.plan)

    monkeypatch.setenv("DOCKER_CONFIG", "/nonexistent")  # From here on, this process acts as a node.
    monkeypatch.setattr(secrets, "_known", {})
    logins.forget()
    with pytest.raises(InputError, match="is private"):
        asyncio.run(pull("team/private"))
    for name, value in sent.items():
        monkeypatch.setenv(name, value)
    logins.forget()
    secrets.remember_environment()
    asyncio.run(pull("team/private"))
    assert (hub.pulls[USER], logins.for_host("other.example").found) == (1, [])
    assert secrets.redact(f"docker.io {PASSWORD}") == "docker.io [redacted VMSWEEP_LOGIN_1_PASSWORD]"


def test_a_pattern_of_archives_travels_to_a_cluster():
    archive = write(f"images/{IMAGE.partition('x86_64.')[2].removesuffix(':latest')}.tar", "an archive")
    request = swe_request(images={"swebench/sweb.eval.x86_64.*:latest": "./images/*.tar"})
    packed = bundle.pack(RunSweep(request), make_plan(request), [])
    assert packed.operation.settings.substitutes[0].endswith(f"=archive:{packed.bundle['root']}{archive.parent}/*.tar")
    assert archive in packed.sources.values()


async def test_the_pulls_needed_are_compared_with_what_is_left_at_no_cost(hub):
    for number in range(5):
        push(hub, f"team/app{number}")
    await pull("team/app0")
    stacks = {str(number): stack_of(f"team/app{number}") for number in range(5)}
    hub.leave(4)
    assert [need.shortfall() for need in await pull_needs.needs(stacks, {})] == [None]
    hub.leave(3)
    (need,) = await pull_needs.needs(stacks, {})
    assert (need.stacks, hub.pulls[None]) == (set("1234"), 97)
    first, *ways = need.shortfall().splitlines()
    assert "needs 4 pulls from docker.io, which has 3 left (it allows 100 in 6 hours without a login)" in first
    assert "for up to 6 hours" in first
    assert ("docker login docker.io" in ways[0], "--image-source HOST" in ways[1], len(ways)) == (True, True, 2)


def test_a_dry_run_says_that_the_pulls_do_not_fit_or_that_the_registry_is_down_or_lacks_the_image(hub, capsys):
    def told(source):
        request = swe_request()
        api.preview(api.Sweep(tasks=request.tasks, models=request.models, params=request.params, image_source=source))
        return capsys.readouterr().err

    assert "from docker.io, which refused the first of them" in told("official")
    push(hub, IMAGE)
    push(hub, EPOCHS, GITHUB)
    hub.leave(0)
    assert "--image-source epoch" in told("official")
    assert "pull" not in told(())
    hub.interfere = lambda *_: "drop"
    assert "from docker.io, which did not answer" in told("official")


def test_a_dry_run_shows_what_a_pattern_made_of_each_image(hub):
    request = swe_request()
    pattern = {"docker.io/*": f"{MIRROR}/*"}
    sweep = api.Sweep(tasks=request.tasks, models=request.models, params=request.params, images=pattern)
    assert api.preview(sweep)[0]["substitutes"] == {IMAGE: f"{MIRROR}/{IMAGE}"}


def test_the_ways_out_at_a_mirrors_limit_are_another_source_or_epochs_builds():
    _, other, epochs = PullAllowance(MIRROR).ways_out(has_swe_images=True)
    assert (f"If your --image-source or --image names {MIRROR}" in other, "source epoch" in epochs) == (True, True)


async def test_at_the_limit_a_cached_image_is_pinned_and_the_others_are_left_for_later(hub):
    pushed = push(hub, "team/cached")
    push(hub, "team/seen")
    push(hub, "team/new")
    await pull("team/cached")
    await pinning.resolve("seen", "team/seen")
    hub.leave(0)
    hub.requests.clear()
    host = SharedState()
    found = [await host.pin_or_leave(stack_of(f"team/{name}")) for name in ("cached", "seen", "new")]
    assert [stack.digests for stack in found] == [{"team/cached": pushed}, {}, {}]
    assert len(hub.requests) == 3  # Only the first image was asked for: a challenge, a token and a refusal.
    with pytest.raises(PullLimit, match=r"pull limit of docker\.io is reached.*\n.*docker login"):
        await pull("team/new")
