"""Sweeps and cache entries in S3, on moto's server."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from tests.support.common import TASKS, eventually, logs, results, vmsweep, write
from tests.support.services import fake_aws
from vmsweep.common.aws.s3 import S3Prefix
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import run_pointer
from vmsweep.driver.folder.run_pointer import RunOutcome, RunPointer
from vmsweep.remote import bucket_lease, buckets
from vmsweep.remote.follow_run import RunFollower
from vmsweep.vm_images import progress
from vmsweep.vm_images.cache import bucket_cache, cache_store


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, fake_aws.aws(patch) as requests:
        fake_aws.client("s3").create_bucket(
            Bucket="ours", CreateBucketConfiguration={"LocationConstraint": "us-west-2"}
        )
        yield requests


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(buckets, "COPY_SECONDS", 0.05)
    server.clear()
    return f"s3://ours/{tmp_path.name}"


def syncing(url, folder, notes=None):
    return buckets.syncing(url, Path(folder), [].append if notes is None else notes.append, threading.Event())


def test_attempts_reach_the_bucket_as_they_come_in_order_and_each_once(url, server):
    names = ["manifest.json", "changes/c/a.1.1.tar.gz", "store/c/a.1.1", "store/c/a.1.2"]
    with syncing(url, "a") as problems:
        for name in names:
            write(f"new/{name}", name)
        for part in ("manifest.json", "changes", "store"):
            Path("new", part).rename(Path("a", part))
        eventually(lambda: names[-1] in S3Prefix(url).sizes(), 60)
        Path("a/events.jsonl").write_bytes(large := os.urandom(9 << 20))
    with syncing(url, "b"):
        assert ([Path("b", name).read_text() for name in names], Path("b/events.jsonl").read_bytes()) == (names, large)
    put = [params["Key"].partition("/")[2] for name, params in server if name == "PutObject"]
    assert ([name for name in put if name.startswith(("changes", "store"))], problems) == (names[1:], [])


def test_a_second_driver_is_refused_and_a_dead_ones_sweep_is_taken_over(url, monkeypatch):
    with syncing(url, "a"), pytest.raises(InputError, match="Another vmsweep is running"), syncing(url, "b"):
        pass
    bucket_lease.Lease(S3Prefix(url), print)  # This lease is never renewed, as if its driver had died.
    monkeypatch.setattr(bucket_lease, "STALE_SECONDS", 1.0)
    monkeypatch.setattr(bucket_lease.Lease, "is_fresh", True)
    with syncing(url, "b", notes := []):
        assert "Waiting up to 1 s" in notes[0]


def test_a_driver_that_has_been_replaced_stops(url):
    halt = threading.Event()
    with buckets.syncing(url, Path("a"), print, halt) as problems:
        theirs = json.dumps({"run": "other", "held": True}).encode()

        def halts_after_takeover():
            S3Prefix(url).put(bucket_lease.FILE, theirs)
            return halt.is_set()

        eventually(halts_after_takeover)
        write("a/store/c/late.1.1", "x")
    assert "has taken over" in problems[0]
    assert (S3Prefix(url).get(bucket_lease.FILE)[0], "store/c/late.1.1" in S3Prefix(url).sizes()) == (theirs, False)


def test_a_copy_that_another_run_has_overtaken_is_put_aside_and_not_mixed_in(url):
    with syncing(url, "a"):
        write("a/manifest.json", "{}")
    write("a/store/c/x.1.1", "never reached the bucket")
    write("a/store/c/x.1.2", "its grade")
    with syncing(url, "b"):
        write("b/store/c/x.1.1", "made again")
    with syncing(url, "a"):
        assert {path.name: path.read_text() for path in Path("a/store/c").iterdir()} == {"x.1.1": "made again"}
    assert len(list(Path("a").glob("superseded-*/store/c/*"))) == 2


def test_once_its_cluster_has_gone_a_sweep_is_fetched_as_it_ended_and_a_stale_watcher_changes_nothing(url):
    with syncing(url, "head"):
        write("head/status.json", "final")
    buckets.store_outcome(url, "run", ending := RunOutcome(cells=[{"status": "success"}]))
    shutil.copytree("head", "here")
    write("here/status.json", "longer, from when it was running")
    pointer = RunPointer(cluster="gone", identity="1", run="run", request="", bucket=url, pending=True)
    pointer.save(Path("here"))
    follower, stale = (RunFollower(Path("here"), pointer.model_copy(), None) for _ in range(2))
    assert (follower.refresh(), follower.outcome, Path("here/status.json").read_text()) == (False, ending, "final")
    newer = pointer.model_copy(update={"run": "next"})
    newer.save(Path("here"))
    assert (stale.refresh(), run_pointer.read(Path("here"))) == (False, newer)


def test_a_missing_bucket_or_a_prefix_with_other_things_is_refused(url):
    S3Prefix(url).put("logs/mine.eval", b"x")
    for place, cause in [(url, "is not a sweep, yet holds logs/mine.eval"), ("s3://nowhere/a", "NoSuchBucket")]:
        with pytest.raises(InputError, match=cause), syncing(place, "a"):
            pass
    assert (os.listdir(), list(S3Prefix(url).sizes())) == ([], ["logs/mine.eval"])


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_resumes_from_the_bucket_alone(url, monkeypatch):
    command = ["run", f"{TASKS}@chatty", "-T", "samples=3", "--model", "scripted/honest", "--out", url]
    vmsweep(*command)
    folder = url.replace("s3://", "runs/s3/")
    first = {sample.uuid for sample in logs(folder)[0].samples}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "The sweep is finished: 3/3" in vmsweep("status", url).stdout
    vmsweep(*command, "--epochs", 2)
    assert (results(folder)[0]["attempts"], first < {sample.uuid for sample in logs(folder)[0].samples}) == (6, True)
    assert json.loads(S3Prefix(url).get("results.json")[0]) == results(folder)

    shutil.rmtree("runs")
    vmsweep("score", url, "--scorer", "includes")
    shutil.rmtree("runs")
    rows = map(json.loads, vmsweep("export", url, "--out", "-", "--format", "jsonl").stdout.splitlines())
    assert [(row["score_always_right"], "score_includes" in row) for row in rows] == [(1, True)] * 6


async def test_a_new_node_builds_nothing_that_another_has_and_builds_if_the_bucket_fails(url, monkeypatch):
    built, notes = [], []
    monkeypatch.setattr(progress, "_sink", notes.append)

    async def obtain(node, kind):
        async def build(folder):
            built.append((node, kind))
            write(folder / "a/disk", node)
            return {"name": node}

        monkeypatch.setenv("VMSWEEP_CACHE", node)
        (entry := await cache_store.obtain(kind, "key", build)).close()
        return (entry.path / "a/disk").read_text(), entry.about["name"]

    monkeypatch.setenv("VMSWEEP_SHARED_CACHE", url)
    found = [await obtain(node, kind) for kind in ("layer", "snapshot") for node in "12"]
    assert (found[1], built, notes) == (("1", "1"), [("1", "layer"), ("1", "snapshot"), ("2", "snapshot")], [])
    assert (await bucket_cache.keys("layer"), await bucket_cache.keys("image")) == ({"key"}, set())
    monkeypatch.setenv("VMSWEEP_SHARED_CACHE", "s3://nowhere/cache")
    assert await bucket_cache.keys("layer") == set()
    assert (await obtain("3", "layer"), "It is built here instead" in notes[0]) == (("3", "3"), True)
