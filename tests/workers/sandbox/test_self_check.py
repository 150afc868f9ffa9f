"""The provider passes all of Inspect's own checks of a sandbox provider, with none excused."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from tests.support.common import sandboxes, write

pytestmark = pytest.mark.vm

# Some checks expect a file's permissions to stop the default user, which they cannot do to root.
COMPOSE = """
services:
  default: {image: vmsweep/python, init: true, network_mode: none, user: nobody, working_dir: /tmp}
"""


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with sandboxes(write(tmp_path_factory.mktemp("task") / "compose.yaml", COMPOSE)) as boxes:
        yield boxes["default"]


@pytest.fixture
def sandbox_env(shared):
    return shared
