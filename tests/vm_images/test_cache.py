"""Test how the node's cache builds, holds and evicts its entries."""

import asyncio
import json
import os
import sys

import pytest
from click.testing import CliRunner

from tests.support.common import eventually, started
from vmsweep.cli.main import vmsweep
from vmsweep.common.errors import InputError
from vmsweep.vm_images.cache import cache_store, eviction

pytestmark = pytest.mark.usefixtures("own_cache")
built = []


def obtain(key, kind="layer"):
    async def build(folder):
        built.append(key)
        await asyncio.sleep(0.01)
        (folder / "disk").write_bytes(os.urandom(1 << 20))
        return {"name": key}

    return cache_store.obtain(kind, key, build)


async def use(*keys, kind="layer"):
    for key in keys:
        (await obtain(key, kind)).close()
        await asyncio.sleep(0.02)  # This is longer than one tick of the file system's clock.


def cached_names():
    return [entry.name for entry in eviction.listing()]


async def test_an_entry_is_built_once_however_many_ask():
    entries = await asyncio.gather(*(obtain("once") for _ in range(10)))
    assert (built.count("once"), len({entry.build for entry in entries})) == (1, 1)
    for entry in entries:
        entry.close()


async def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("VMSWEEP_CACHE_LIMIT", "3.5m")
    await use("a", "b", "c", "a", "d")
    assert cached_names() == ["c", "a", "d"]


async def test_what_is_in_use_is_never_evicted(monkeypatch):
    monkeypatch.setenv("VMSWEEP_CACHE_LIMIT", "1k")
    held = await obtain("held")
    await use("a", "b")
    assert cached_names() == ["held", "b"]
    assert [entry.name for entry in eviction.trim()] == ["b"]
    held.close()
    assert [entry.name for entry in eviction.trim()] == ["held"]


async def test_a_builder_that_is_killed_leaves_no_entry(own_cache):
    code = """if 1:
        import asyncio, time
        from vmsweep.vm_images.cache import cache_store
        async def build(folder):
            (folder / "disk").write_text("half")
            time.sleep(600)
        asyncio.run(cache_store.obtain("layer", "torn", build))
    """
    with started(sys.executable, "-c", code):
        (half,) = eventually(lambda: list(own_cache.glob("layer/.*/disk")))
        eviction.trim(0)
        assert half.exists() and cached_names() == []
    eviction.trim()
    assert not half.exists()
    await use("torn")
    assert (own_cache / "layer/torn/disk").stat().st_size == 1 << 20


async def test_the_command_line_lists_entries_and_prunes_those_not_in_use():
    def command(*words):
        result = CliRunner().invoke(vmsweep, ["images", *words], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    await use("guest", kind="system")
    await use("a", "b")
    held = await obtain("held")
    listed = json.loads(command("list", "--json"))
    assert [(entry["name"], entry["in_use"]) for entry in listed] == [
        ("held", True),
        ("b", False),
        ("a", False),
        ("guest", False),
    ]
    assert "4 MiB in" in command("list")
    assert (command("prune", "--keep", "3.5m"), cached_names()) == (
        "Removed 1 entries, 1 MiB.\n",
        ["guest", "b", "held"],
    )
    command("prune")
    assert cached_names() == ["guest", "held"]
    command("prune", "--all")
    assert cached_names() == ["held"]
    held.close()


def test_a_malformed_limit_is_refused_with_its_variables_name(monkeypatch):
    monkeypatch.setenv("VMSWEEP_CACHE_LIMIT", "big")
    with pytest.raises(InputError, match="VMSWEEP_CACHE_LIMIT is 'big'"):
        eviction.limit()
