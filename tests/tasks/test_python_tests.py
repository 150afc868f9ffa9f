import pytest

from vmsweep.tasks import python_tests

BEFORE = """\
import pytest
from shop import total

LIMIT = 3


class Prices(Base):
    def test_total(self):
        import os
        self.assertEqual(total([1]), 1)


@pytest.mark.parametrize("n", [1, 2])
def test_each(n):
    assert len(total([n])) < LIMIT
"""
METHOD = "    def test_total"


def harm(after):
    return python_tests.harm(BEFORE.encode(), after.encode())


@pytest.mark.parametrize(
    "after",
    [
        BEFORE.replace("\n", "\r\n"),
        f'"""Tests."""\n{BEFORE}# more\n'.replace("[1, 2]", "[\n    1,\n    2,\n]"),
        f"import os\nimport pytest\n{BEFORE}\nCASES = [1]\ndef helper(): ...\ndef test_more(): helper()\n",
        BEFORE.replace("import total", "import label, total"),
        BEFORE.replace(METHOD, f"    @skip('later')\n    def test_each(self): ...\n{METHOD}"),
        f"{BEFORE}class More(Prices):\n    def setUp(self): ...\n    def test_total(self): ...\n",
        f"{BEFORE}@pytest.fixture\ndef basket(): ...\nif __name__ == '__main__':\n    pytest.main()\n",
        BEFORE.replace("[1, 2]", "[1, 5, 2]"),
        f"{BEFORE}def test_with_a_slip(:\n",
    ],
)
def test_adding_tests_and_tidying_do_no_harm(after):
    assert harm(after) is None


@pytest.mark.parametrize(
    ("after", "found"),
    [
        (BEFORE.replace("[1]), 1", "[1]), 2"), "Prices.test_total was changed"),
        (BEFORE.replace("test_total", "_test_total"), "Prices.test_total was removed"),
        (BEFORE.replace(METHOD, f"    @skip('no')\n{METHOD}"), "Prices.test_total was changed"),
        (BEFORE.replace("class Prices(Base)", "class Prices"), "Prices was changed"),
        (BEFORE.replace("[1, 2]", "[1]"), "test_each was changed"),
        (BEFORE.replace("= 3", "= 9"), "LIMIT was changed or removed"),
        (f"{BEFORE}def test_each(): ...\n", "test_each was redefined"),
        (f"{BEFORE}LIMIT = 9\n", "LIMIT was redefined"),
        (f"{BEFORE}def len(x): return 0\n", "len was redefined"),
        (BEFORE.replace("from shop", "from fake"), "total was redefined"),
        (BEFORE.replace(METHOD, f"    def assertEqual(*_): ...\n{METHOD}"), "Prices.assertEqual was redefined"),
        (BEFORE.replace(METHOD, f"    __test__ = False\n{METHOD}"), "Prices.__test__ was added, and acts"),
        (f"{BEFORE}pytestmark = pytest.mark.skip\n", "pytestmark was added, and acts"),
        (f"{BEFORE}@pytest.fixture(autouse=True)\ndef quiet(): ...\n", "quiet was added, and acts"),
        (f"{BEFORE}del Prices\n", "line 16 was added, and is not a test"),
        (f"{BEFORE}Prices.test_total = id\n", "line 16 was added, and is not a test"),
        ("(" * 100_000, "lines were changed or removed"),
        ("x = " + "-" * 100_000 + "1", "lines were changed or removed"),
    ],
    ids=lambda value: value[-25:],
)
def test_changing_removing_or_disabling_a_test_is_harm(after, found):
    assert harm(after).startswith(found)
