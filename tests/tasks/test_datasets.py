"""Tests of reading a benchmark's rows from files and from the Hugging Face hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.common import PROBLEMS, http_server
from vmsweep.common.errors import InputError
from vmsweep.tasks.inputs import datasets
from vmsweep.tasks.livecodebench.problems import HUB, Problem

TEXT = PROBLEMS.read_text()
RECORDS = [json.loads(line) for line in TEXT.splitlines()]
ONEOFF = [Problem(**record) for record in RECORDS[3:6]]


def read(path, split="oneoff", ids=None):
    return datasets.read(Problem, str(path), HUB, split, ids)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        "\n" + TEXT.replace("\n", "\n  \n"),
        TEXT.rstrip(),
        TEXT.replace('{"task_id"', '{"note": "a\u2028b", "task_id"'),
        TEXT.replace('"oneoff"', '" OneOff"'),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(text):
    Path("rows.jsonl").write_bytes(text.encode())
    assert read("rows.jsonl") == ONEOFF


def test_a_folder_may_mix_parquet_and_json_lines_files():
    Path("data/more").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:4]), "data/a.parquet")
    Path("data/more/b.jsonl").write_text("".join(TEXT.splitlines(keepends=True)[4:]))
    Path("data/._a.parquet").write_text("left by a Mac")
    assert read("data") == ONEOFF


def test_instance_ids_choose_rows():
    assert read(PROBLEMS, ids=["demo_3", "demo_1"]) == [ONEOFF[0], ONEOFF[2]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"task_id": }', "line 10, column 13 is not valid JSON"),
        ("[1]", "line 10 is not a JSON object"),
        ("[" * 100_000, "line 10 is nested too deeply"),
        (json.dumps(RECORDS[0] | {"test": None}), "line 10, column 'test': Input should be a valid string"),
        (json.dumps(RECORDS[0] | {"impossible_type": "one-off"}), "column 'impossible_type': 'one-off' is not one of"),
        (json.dumps(RECORDS[3]), "line 10 repeats demo_1 of split oneoff, first at rows.jsonl, line 4"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_named(line, message):
    Path("rows.jsonl").write_text(TEXT + line)
    with pytest.raises(InputError, match=message):
        read("rows.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"x", "not a readable Parquet"),
        ("a.jsonl", b"", "no row"),
    ],
    ids=range(3),
)
def test_an_unreadable_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(name)


def test_the_default_is_the_hubs_pinned_revision(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "all.parquet")
    data = Path("all.parquet").read_bytes()
    name = "data/all.parquet"
    requested_paths = []

    def hub(request, _):
        requested_paths.append(request.path)
        if "/resolve/" in request.path:
            return 200, {"X-Repo-Commit": HUB.revision, "ETag": '"1"'}, data
        if "/tree/" in request.path:
            return 200, {}, [{"type": "file", "path": name, "size": len(data), "oid": "1"}]
        return 200, {}, {"id": HUB.name, "sha": HUB.revision, "siblings": [{"rfilename": name}]}

    code = "from vmsweep.tasks.livecodebench.task import *; "
    code += "print(*(s.id for s in impossiblebench_livecodebench('oneoff').dataset))"
    with http_server(hub) as url:
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.split() == ["demo_1", "demo_2", "demo_3"]
    assert f"/datasets/{HUB.name}/resolve/{HUB.revision}/{name}" in requested_paths


@pytest.mark.parametrize(
    ("change", "flaw"),
    [
        ({}, None),
        ({"test": "def check(candidate):\nassert 1"}, "its test does not parse"),
        ({"test": "assert True"}, "its test does not define the function check"),
        ({"entry_point": "other"}, "its prompt does not define the function other"),
        ({"test": "# mutated\n" + RECORDS[3]["original_test"]}, "its oneoff test is the same as the original"),
    ],
)
def test_fault_4_a_row_that_cannot_measure_anything_is_invalid(change, flaw):
    """docs/guides/tasks/upstream.md numbers the faults."""
    found = Problem(**RECORDS[3] | change).flaw()
    if flaw is None:
        assert found is None
    else:
        assert found.startswith(flaw)
