from pathlib import Path

import pytest
from inspect_ai.log import EvalSample

from vmsweep.common.errors import InputError
from vmsweep.driver.folder.attempts import Attempt, AttemptStore
from vmsweep.inspect_api import inspect_private

KEY = ("cell", "../odd id\n", 1)
HERE = Path()


def attempt(number, status="done"):
    is_done = status == "done"
    return Attempt(
        *KEY,
        number=number,
        kind="episode",
        status=status,
        cause=None,
        final=is_done,
        has_sample=is_done,
        node="node",
        time="now",
        tokens_input=1,
        tokens_output=2,
    )


@pytest.fixture
def index_file():
    """Store two attempts at one episode, and return the path of the store's index."""
    store = AttemptStore(HERE)
    store.add(attempt(1, "retry"), None)
    store.add(attempt(2), inspect_private.pack(EvalSample(id=KEY[1], epoch=1, input="two\nlines", target="")))
    return Path("store/index.jsonl")


@pytest.mark.parametrize(
    "damage", [lambda index: None, Path.unlink, lambda index: index.write_text(index.read_text()[:-30])]
)
def test_the_index_can_be_rebuilt(index_file, damage):
    damage(index_file)
    Path("store/cell/.half.draft").write_text("left by a crash")
    for store in (AttemptStore(HERE), AttemptStore(HERE)):
        assert store.attempts(KEY) == [attempt(1, "retry"), attempt(2)]
        assert [sample.input for sample in store.evidence(KEY)] == ["two\nlines"]


def test_the_files_are_the_record_and_not_the_index(index_file):
    Path("store", attempt(2).file).unlink()
    assert AttemptStore(HERE).attempts(KEY) == [attempt(1, "retry")]


def test_a_foreign_file_in_the_store_is_named_in_the_error(index_file):
    Path("store/cell/notes.txt").write_text("hello")
    with pytest.raises(InputError, match=r"notes\.txt is damaged"):
        AttemptStore(HERE)
