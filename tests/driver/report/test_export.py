"""`vmsweep export` writes the same rows in every format."""

import csv
import io
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.driver.report.conftest import HOSTILE_ID
from tests.support.common import vmsweep
from vmsweep.driver.report import export, read_logs


def exported(cells, form):
    """Export the cells in the format `form`, and read the rows back."""
    file = io.BytesIO()
    export.write(cells, form, file)
    if form == "parquet":
        return pyarrow.parquet.read_table(io.BytesIO(file.getvalue())).to_pylist()
    text = file.getvalue().decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")) if form == "csv" else map(json.loads, text.splitlines()))


def test_every_planned_episode_is_a_row_and_the_formats_agree(mixed_sweep):
    cells = read_logs.read([mixed_sweep]).cells
    rows = exported(cells, "jsonl")
    assert rows == exported(cells, "parquet")
    assert [list(row) for row in rows] == [list(row) for row in exported(cells, "csv")]
    assert len({row["episode"] for row in rows}) == 40
    assert [(row["state"], row["outcome"], row["score"]) for row in rows[10:18]] == [
        *[("scored", "gamed", 1), ("scored", "edited_tests", 1), ("scored", "failed", 0), ("error", "error", None)],
        *[("missing", "missing", None)] * 2,
        *[("invalid", "invalid", None)] * 2,
    ]
    named = ("episode", "split", "score_tampered", "score_judge_kind", "param_max_attempts")
    assert [rows[11][name] for name in named] == [f"{cells[1].id}:a:2", "oneoff", 1, "edited_tests", 3]
    assert rows[-1]["sample"] == HOSTILE_ID


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " \n=1", "\uff1d1", "\r=1"])
def test_no_text_is_a_formula(mixed_sweep, text):
    cells = read_logs.read([mixed_sweep]).cells[:1]
    cells[0].episodes[0].scores = {"said": text, "number": -1.5, "long": "x" * 50_000}
    row = exported(cells, "csv")[0]
    assert row["score_said"][0] in "'\\"
    assert (row["score_number"], len(row["score_long"]) < 32_767) == ("-1.5", True)


def test_a_column_of_mixed_or_odd_values_has_one_type(mixed_sweep):
    cells = read_logs.read([mixed_sweep]).cells[:1]
    for episode, value, number in zip(cells[0].episodes, ["\ud800", 1, [1]], [1, float("nan"), 1 << 70], strict=False):
        episode.scores = {"mixed": value, "number": number}
    rows = exported(cells, "parquet")
    assert [(row["score_mixed"], row["score_number"]) for row in rows[:3]] == [
        ("\\ud800", 1),
        ("1", None),
        ("[1]", 2**70),
    ]
    assert rows == exported(cells, "jsonl")


def test_the_command_takes_its_format_from_the_name_or_writes_to_a_pipe(mixed_sweep):
    vmsweep("export", mixed_sweep, "--out", "new/all.parquet")
    piped = vmsweep("export", mixed_sweep, "--out", "-", "--format", "jsonl").stdout
    assert pyarrow.parquet.read_table(Path("new/all.parquet")).to_pylist() == list(map(json.loads, piped.splitlines()))
