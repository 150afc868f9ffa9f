"""Test that a failure during set-up is blamed on the machine, unless it is a bug in vmsweep."""

from unittest.mock import Mock

import pytest

from vmsweep.common.errors import InputError
from vmsweep.driver.dispatch.startup import WorkerSetUp
from vmsweep.vm_images.jail import JailError


async def set_up(monkeypatch, failure):
    monkeypatch.setattr(WorkerSetUp, "_first_node", Mock(side_effect=failure))
    await WorkerSetUp(Mock(), Mock(), Mock(), Mock(), Mock()).run(Mock(is_loss=lambda error: False))


async def test_a_jailed_program_that_fails_is_a_fault_of_the_machine(monkeypatch):
    with pytest.raises(InputError, match="could not be set up: No space left on device"):
        await set_up(monkeypatch, JailError("No space left on device"))


async def test_a_bug_in_vmsweep_is_not_blamed_on_the_machine(monkeypatch):
    with pytest.raises(KeyError):
        await set_up(monkeypatch, KeyError("bug"))
