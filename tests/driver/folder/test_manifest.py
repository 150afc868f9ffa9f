import json
from pathlib import Path

import pytest

from tests.support.common import PROBLEMS, write
from tests.support.planning import sweep_of
from vmsweep.common.errors import InputError
from vmsweep.driver.folder import lock, manifest
from vmsweep.driver.plan.planner import make_plan
from vmsweep.records.sandbox.stack import Image

HERE = Path()


def plan(rows=None, **changes):
    write("rows.jsonl", rows or PROBLEMS.read_text())
    options = {"models": ["scripted/cheat"], "epochs": 2, "limit": 2} | changes
    return make_plan(
        sweep_of("impossiblebench-livecodebench", params={"split": "oneoff", "dataset": "rows.jsonl"}, **options)
    )


@pytest.fixture(autouse=True)
def _written(_in_a_folder_of_its_own):
    manifest.Manifest(HERE, plan()).write({}, [])


def test_a_sweep_may_grow_and_keeps_its_other_cells():
    manifest.Manifest(HERE, plan(epochs=3, limit=None)).write({}, [])
    manifest.Manifest(HERE, plan(models=["scripted/wrong"])).write({}, [])
    cells = json.loads(Path("manifest.json").read_text())["cells"]
    assert [(cell["model"], cell["epochs"], len(cell["rows"])) for cell in cells] == [
        ("scripted/cheat", 3, 3),
        ("scripted/wrong", 2, 2),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 1}, "over 2 epochs"),
        ({"limit": 1}, "sample demo_2, now left out"),
        ({"rows": PROBLEMS.read_text().replace("mississippi", "missouri")}, "demo_1 or its sandbox has changed"),
    ],
    ids=range(3),
)
def test_a_plan_with_fewer_epochs_or_other_rows_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        manifest.Manifest(HERE, plan(**changes))


def test_a_changed_image_is_refused():
    planned = plan()
    ((key, stack),) = planned.stacks.items()

    def pinned(digest):
        return {key: stack.model_copy(update={"images": {"i": Image(name="i", digest=digest, source="i")}})}

    manifest.Manifest(HERE, planned).write(pinned("sha256:1"), [])
    with pytest.raises(InputError, match="i at sha256:1, and it is now sha256:2"):
        manifest.Manifest(HERE, planned).write(pinned("sha256:2"), [])


def test_a_later_format_is_refused():
    write("manifest.json", '{"format": 3}')
    with pytest.raises(InputError, match="Upgrade vmsweep"):
        manifest.Manifest(HERE, plan())


def test_a_second_driver_is_refused():
    with lock.owning(HERE), pytest.raises(InputError, match="Another vmsweep is running"), lock.owning(HERE):
        pass


def test_no_key_reaches_the_manifest():
    secrets = {
        "model_args": {"api_key": "marker-1"},
        "model_base_url": "http://ann:marker-2@127.0.0.1:9/v1",
        "generate_args": {"extra_headers": {"Authorization": "Bearer marker-3"}, "temperature": 0.5},
    }
    planned = plan(models=["openai/some-model"], **secrets)
    manifest.Manifest(HERE, planned).write({}, [])
    assert "marker" not in Path("manifest.json").read_text() + planned.cells[0].header.model_dump_json(
        include={"eval", "plan"}
    )
    assert planned.cells[0].identity.given["generate_args"]["temperature"] == 0.5
