"""Cut the tests off from the developer's credentials, settings and network, and define the shared fixtures."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# A developer's own settings, such as AWS_ENDPOINT_URL_PRICING, would win over AWS_ENDPOINT_URL below.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
# Tests reach only servers that they start. These variables must be set before boto3 or huggingface_hub is imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_CONFIG_FILE="/nonexistent",
    AWS_SHARED_CREDENTIALS_FILE="/nonexistent",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    DOCKER_CONFIG="/nonexistent",
    DOCKER_HOST="unix:///nonexistent/docker.sock",
    HF_HUB_OFFLINE="1",
    HARBOR_SUPABASE_URL="http://127.0.0.1:9",
    INSPECT_DISPLAY="none",
    VMSWEEP_ALLOW_EMULATION="1",
    VMSWEEP_BUILD_NETWORK="none",
    VMSWEEP_IMAGE_SOURCE="127.0.0.1:9",
)
for name in (
    "VMSWEEP_SHARED_CACHE",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_AUTH_TOKEN",
    "VMSWEEP_NETWORK",
):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Let the tests, and the sweeps that they start, import upstream ImpossibleBench from a checkout of its source."""
    source = os.environ.get("VMSWEEP_UPSTREAM_SOURCE")
    if not source:
        return
    package = Path(source, "src", "impossiblebench")
    if not package.is_dir():
        raise pytest.UsageError(f"VMSWEEP_UPSTREAM_SOURCE names {source}, which has no src/impossiblebench.")
    # The tests use a copy, because Python writes its bytecode beside the source. Inspect treats a task as part of an
    # installed package only if its folder's name contains "site-packages".
    copy = tempfile.mkdtemp(prefix="vmsweep-upstream-site-packages-")
    config.add_cleanup(lambda: shutil.rmtree(copy))
    Path(copy, package.name).mkdir()
    for path in filter(Path.is_file, package.iterdir()):
        content = path.read_bytes()
        if sys.version_info < (3, 12):
            # Upstream has a backslash in an f-string's expression, which is a syntax error before Python 3.12.
            content = content.replace(rb"replace('\n',", b"replace(chr(10),")
        Path(copy, package.name, path.name).write_bytes(content)
    sys.path.append(copy)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), copy]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for xdist. The Ray tests take longest, so they go first, as one group. The rest go by file."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.get_closest_marker("ray") else item.path.stem))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Run each test in its own folder, so that it cannot find the developer's .env or leave runs/ behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))  # This hides the developer's clusters.


@pytest.fixture
def real_data():
    """Return the folder of real benchmark rows, or skip the test if there is none."""
    if "VMSWEEP_REAL_DATA" not in os.environ:
        pytest.skip("VMSWEEP_REAL_DATA names no folder of real rows")
    return os.environ["VMSWEEP_REAL_DATA"]


@pytest.fixture
async def new_run():
    """Make the sandbox provider forget its settings, image digests and snapshots, before the test and after it."""
    from vmsweep.workers.sandbox import shared_state

    await shared_state.current().release()
    yield
    await shared_state.current().release()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Give the test an empty cache. Other tests share the user's cache, and so its snapshots."""
    monkeypatch.setenv("VMSWEEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
