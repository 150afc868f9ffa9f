"""Test that nodes share one build of the bundled image, although each has its own cache and builds differ."""

import os
from pathlib import Path
from unittest import mock

import pytest

from vmsweep.common.errors import InputError
from vmsweep.compose.stacks import StackReader
from vmsweep.driver.dispatch.bundled_image import BundledImage
from vmsweep.records.jobs import WorkerStart
from vmsweep.records.settings.run_settings import Settings
from vmsweep.vm_images import debian
from vmsweep.workers.sandbox import shared_state


@pytest.fixture
def node(monkeypatch, own_cache):
    # This is imported late, because it registers a hook that the process's first eval would announce.
    from vmsweep.workers import actor

    async def bootstrap(what, packages, script, archive):
        archive.write_bytes(os.urandom(100))

    monkeypatch.setattr(debian, "bootstrap", bootstrap)
    monkeypatch.setattr(actor.EvalLoop, "take_over_connections", lambda self: None)
    monkeypatch.setattr(actor.progress, "send_to", lambda note: None)

    def make(name):
        worker = actor.Worker(WorkerStart(".", Settings(allow_emulation=True)))
        own = shared_state.SharedState()

        async def ask(method, *arguments):
            with (
                mock.patch.dict(os.environ, VMSWEEP_CACHE=name),
                mock.patch.object(shared_state, "current", lambda: own),
            ):
                if method == "pin":
                    return [await own.pin(StackReader().read(None, {}, None))]
                return await getattr(worker, method)(*arguments)

        return ask

    return make


async def test_every_node_gets_the_first_ones_build_in_this_run_and_the_next(node):
    first, second, later = node("first"), node("second"), node("later")
    pinned = await first("pin")
    assert await node("second")("pin") != pinned
    copy = BundledImage(Path("sweep"))
    await copy.take(first, pinned)
    await copy.send_to(second)
    assert await second("pin") == pinned

    copy.store()
    await BundledImage(Path("sweep")).send_to(later)
    assert await later("pin") == pinned
    assert not list(Path("later").glob("bundled/[!.]*"))

    (stored,) = Path("sweep/images").iterdir()
    another = BundledImage(Path("another"))
    await another.take(first, pinned)
    another.store()
    assert Path("another/images", stored.name).samefile(stored)

    stored.write_bytes(stored.read_bytes()[:-30])
    await BundledImage(Path("sweep")).send_to(node("first"))  # This node has the build, so it needs no copy.
    with pytest.raises(InputError, match="copy of vmsweep/python is damaged"):
        await BundledImage(Path("sweep")).send_to(node("new"))
