"""How the client's copy of a sweep's folder is kept up to date with the head's."""

import os
import random
import shutil
from pathlib import Path

import pytest

from vmsweep.cluster.rpc_server import folder_sync, wire
from vmsweep.common.errors import InputError
from vmsweep.remote.follow_run import mirror


def side(folder, sent=None):
    """Return a function that calls a folder's sync methods through the wire format. `sent` collects what it sends."""
    tree = folder_sync.SyncedFolder(Path(folder))

    def call(name, *given):
        result = wire.decode(wire.encode(getattr(tree, name)(*wire.decode(wire.encode(given)))))
        if name == "more" and sent is not None:
            sent.extend(result)
        return result

    return call


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def put(name, data, mode="wb"):
    """Write a file in the head's folder, and make sure that its modification time moves forward."""
    path = Path("head", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.stat().st_mtime_ns if path.exists() else 0
    with path.open(mode) as file:
        file.write(data)
    os.utime(path, ns=(0, max(before + 1, path.stat().st_mtime_ns)))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(folder_sync, "BLOCK", 1000)
    monkeypatch.setattr(folder_sync, "BATCH_BYTES", 3000)


def test_only_what_has_changed_is_sent_even_over_a_new_connection():
    log = os.urandom(50_500)
    for name, data in [
        ("events.jsonl", b"x" * 50_000),
        ("logs/a.eval", log),
        ("store/c/a.1.1", b"1"),
        ("manifest.json", b"{}"),
    ]:
        put(name, data)
    mirror(side("head"), side("here"))
    put("events.jsonl", b"more", "ab")
    put("logs/a.eval", log[:50_200] + b"another ending")
    put("store/c/a.1.2", b"2")
    mirror(side("head", sent := []), side("here"))
    assert {piece[0]: len(piece[2]) for piece in sent} == {"store/c/a.1.2": 1, "events.jsonl": 4, "logs/a.eval": 214}
    assert files("here") == files("head")


@pytest.mark.parametrize("seed", range(15))
def test_a_copy_that_is_cut_short_is_an_earlier_sweep_and_the_next_makes_it_whole(seed):
    chance, attempts = random.Random(seed), dict.fromkeys("abc", 0)
    source = side("head")
    for _ in range(8):
        for sample in chance.choices("abc", k=4):
            attempts[sample] += 1
            put(f"changes/c/{sample}.1.{attempts[sample]}.tar.gz", chance.randbytes(chance.randrange(5000)))
            put(f"store/c/{sample}.1.{attempts[sample]}", chance.randbytes(chance.randrange(5000)))
        put("events.jsonl", chance.randbytes(chance.randrange(9000)), chance.choice(["ab", "ab", "wb"]))
        put("logs/a.eval", chance.randbytes(chance.randrange(4000)), chance.choice(["ab", "wb"]))
        batches = iter(range(chance.randrange(20)))
        try:
            mirror(source, side("here"), batches.__next__)
        except StopIteration:
            source = side("head")
        here, there = files("here"), files("head")
        for name in (name for name in here if name.startswith("store/")):
            stem, _, number = name.rpartition(".")
            assert here[name] == there[name] and f"{name.replace('store', 'changes')}.tar.gz" in here
            assert number == "1" or f"{stem}.{int(number) - 1}" in here
    mirror(source, side("here"))
    assert files("here") == files("head")


def test_only_a_sweeps_own_files_go_either_way():
    for name in (".env", "notes.txt", "remote.json", "store/c/.a.draft", "manifest.json"):
        put(name, b"x")
    mirror(side("head"), side("here"))
    assert os.listdir("here") == ["manifest.json"]
    shutil.rmtree("here")
    for name in ("../x", "/tmp/x", "logs/../../x", "logs//x", "remote.json", "task.py", "logs/.bashrc"):
        replies = {"scan": [("manifest.json", 1, 1)], "more": [(name, 0, b"x", 1)]}
        with pytest.raises(InputError, match="is no part of a sweep's folder"):
            mirror(lambda method, *_, replies=replies: replies.get(method), side("here"))
    assert os.listdir() == ["head"]
