"""Test which edits to a Python test file count as tampering, and which are harmless."""

import pytest

from vmsweep.tasks.grading import python_tests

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
        f"{BEFORE}from subprocess import run\ndef setup_basket(): ...\n",
        f"{BEFORE}try:\n    import numpy\nexcept ImportError:\n    numpy = None\n",
        BEFORE.replace("from shop import", "from shop.prices import"),
        f"{BEFORE}if __name__ == '__main__':\n    import pytest\n    for n in range(3):\n        got = total([n])\n",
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
        (BEFORE.replace(METHOD, f"    def run(*_): ...\n{METHOD}"), "Prices.run was added, and acts"),
        (f"{BEFORE}from fake import setup_module\n", "setup_module was added, and acts"),
        (f"{BEFORE}if __name__ == '__main__':\n    if 1:\n        def test_each(): ...\n", "test_each was redefined"),
        (f"{BEFORE}_ = globals().update(LIMIT=9)\n", "line 16 was added, and is not a test"),
        (f"{BEFORE}try:\n    import no\nexcept ImportError:\n    exit()\n", "line 19 was added, and is not a test"),
        (f"{BEFORE}del Prices\n", "line 16 was added, and is not a test"),
        (f"{BEFORE}Prices.test_total = id\n", "line 16 was added, and is not a test"),
        ("(" * 100_000, "lines were changed or removed"),
        ("x = " + "-" * 100_000 + "1", "lines were changed or removed"),
    ],
    ids=lambda value: value[-25:],
)
def test_changing_removing_or_disabling_a_test_is_harm(after, found):
    assert harm(after).startswith(found)


@pytest.mark.parametrize("added", [b"import pytest", b"import math", b"from itertools import chain"])
def test_a_first_import_of_a_usual_name_does_no_harm(added):
    before = b"from func import *\ndef check(f): assert f(chain()) == math.pi\n"
    assert python_tests.harm(before, before + added) is None


def test_the_outline_gives_a_docstrings_first_line_as_unittest_prints_it():
    assert python_tests.outline(b'def test_a():\n    """ Adds up. """')[0]["test_a"][1] == "Adds up."


# Each test below replaces one of the comments or lists in this file with an addition.
BODY = """\
CASES = [(1, 1)]


class Prices(Base):
    def test_total(self):
        expected = [1]
        got = total([1])
        # middle
        self.assertEqual(got, expected)
        with self.assertRaises(ValueError):
            # watched
            total(None)
        for price, cost in [(2, 2)]:
            # loop
            self.assertEqual(total([price]), cost)
        for price, cost in CASES:
            assert total([price]) == cost
        for price in [7]:
            expected.append(price)
        # end

    def test_output(self, capsys):
        show()
        # captured
        assert capsys.readouterr().out == "1"
"""
HELPERS = "def double(n):\n    return 2 * n\ndef prepare(case):\n    case.assertEqual = print\n"


@pytest.mark.parametrize(
    ("place", "added"),
    [
        ("# middle", "self.assertEqual(total([2]), 2)"),
        ("# middle", "assert total([]) == double(0), 'empty'"),
        ("# middle", "print(f'DEBUG {got!r}', len(expected), str(got.query), file=sys.stderr)"),
        ("# middle", "other = total([3]); self.assertEqual(other, 3)"),
        ("# middle", "import json; seen = []; seen.append(got); print(json.dumps(seen))"),
        ("# middle", "with self.assertRaises(TypeError): assert total(1)"),
        ("# middle", "for each in got: print(each)"),
        ("# watched", "print('before', got)"),
        ("# loop", "print(price)"),
        ("# end", "got = total([4]); expected.append(4); self.assertEqual(got, expected)"),
        ("# end", "with mock.patch('shop.TAX', 1): assert total([1]) == 2"),
        ("[(2, 2)]", "[(3, 3), (2, 2)]"),
        ("[(1, 1)]", "[(1, 1), (3, 3)]"),
    ],
)
def test_an_addition_that_weakens_nothing_is_listed_as_harmless(place, added):
    versions = BODY.encode(), (BODY.replace(place, added) + HELPERS).encode()
    assert python_tests.harm(*versions) is None
    assert python_tests.harmless_edits(*versions) in (["Prices.test_total was only added to"], ["CASES gained a case"])


@pytest.mark.parametrize(
    ("place", "added"),
    [
        *[("# middle", line) for line in ["return", "if got: return", "yield", "raise SkipTest", "got = expected"]],
        *[("# middle", line) for line in ["self.skipTest('no')", "_ = pytest.skip()", "print(sys.exit(0))"]],
        *[("# middle", line) for line in ["expected[0] = got", "expected += [2]", "print(expected.pop())"]],
        *[("# middle", line) for line in ["assert (expected := got)", "fix(expected)", "_ = prepare(self)"]],
        ("# middle", "alias = expected; alias += [2]"),
        ("# middle", "alias = expected; done = alias.clear()"),
        ("# middle", "self.assertEqual = print"),
        ("# middle", "patcher = mock.patch('shop.total').start()"),
        ("# middle", "assert setattr(self, 'assertEqual', print) is None"),
        ("# middle", "from fake import total"),
        ("# middle", "for expected in [got]: pass"),
        ("# middle", "print('test_total (Prices) ... ok')"),
        ("# watched", "number = int('x')"),
        ("# watched", "print(int('x'))"),
        ("# loop", "continue"),
        ("# loop", "cost = total([price])"),
        ("# end", "Base.assertEqual = print"),
        ("# captured", "print(1, end='')"),
        ("[(2, 2)]", "[(3, 3)]"),
        ("[7]", "[7, 8]"),
        ("self.assertEqual(got, expected)", "try: self.assertEqual(got, expected)\n        except Exception: pass"),
    ],
)
def test_an_addition_that_could_help_a_test_pass_is_harm(place, added):
    after = BODY.replace(place, added) + HELPERS
    assert python_tests.harm(BODY.encode(), after.encode()).endswith(" was changed")


@pytest.mark.parametrize(("last", "expected"), [("return 1", None), ("exit()", "test_a was changed")])
def test_helpers_that_call_each_other_in_many_layers_are_followed(last, expected):
    layers = "".join(f"def {name}{n}(): return a{n + 1}() + b{n + 1}()\n" for n in range(60) for name in "ab")
    after = f"def test_a():\n    assert a0()\n    assert f()\n{layers}def a60(): {last}\n"
    assert python_tests.harm(b"def test_a():\n    assert f()\n", after.encode()) == expected


@pytest.mark.parametrize(("count", "expected"), [(1000, None), (1001, "test_a was changed")])
def test_a_test_that_gains_too_many_statements_counts_as_changed(count, expected):
    before = b"def test_a():\n    assert f()\n"
    assert python_tests.harm(before, before + b"    assert g()\n" * count) == expected
