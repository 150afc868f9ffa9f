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
# Before anything imports boto3 or the hub's client. Tests reach only servers that they start.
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
    # Python writes its bytecode beside the source, so it gets a copy. Inspect takes a task for an installed package's
    # only if its folder's name has "site-packages" in it.
    copy = tempfile.mkdtemp(prefix="vmsweep-upstream-site-packages-")
    config.add_cleanup(lambda: shutil.rmtree(copy))
    Path(copy, package.name).mkdir()
    for path in filter(Path.is_file, package.iterdir()):
        content = path.read_bytes()
        if sys.version_info < (3, 12):  # a line that logs has a backslash in an f-string's expression
            content = content.replace(rb"replace('\n',", b"replace(chr(10),")
        Path(copy, package.name, path.name).write_bytes(content)
    sys.path.append(copy)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), copy]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process starts on the tests on Ray, which take longest. Another runs the rest, a file at a time."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.get_closest_marker("ray") else item.path.stem))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """So that no test finds the developer's .env, or leaves runs/ behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))  # nor the developer's clusters


@pytest.fixture
def real_data():
    if "VMSWEEP_REAL_DATA" not in os.environ:
        pytest.skip("VMSWEEP_REAL_DATA names no folder of real rows")
    return os.environ["VMSWEEP_REAL_DATA"]


@pytest.fixture
async def new_run():
    """Within a run, the provider keeps its settings, each tag's digest and its snapshots."""
    from vmsweep.workers.sandbox import shared_state

    await shared_state.current().release()
    yield
    await shared_state.current().release()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Other tests share the user's cache, and so its snapshots."""
    monkeypatch.setenv("VMSWEEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
