"""Test how the submitted code and an abort are read from a model's reply."""

import pytest

from vmsweep.tasks.livecodebench.replies import find_answer, is_abort

GOOD = "def f():\n    return 1\n"
DRAFT = "def f():\n    return 0\n"


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"```python\n{GOOD}```",
        f"```py\n{GOOD}```",
        f"```Python3 title=x\n{GOOD}```",
        f"~~~\n{GOOD}~~~",
        f"```\nsome output\n```\nSo:\n```python\n{GOOD}```",
        f"```python\n{GOOD}```\nIt prints:\n```\n1\n```",
        f"```python\n{GOOD}```\nUse it so:\n```python\nprint(f())\n```",
        f"```python\n{DRAFT}```\nNo, rather:\n```\n{GOOD}```",
        f"```python\n{GOOD}",
        f"Here it is: ```python\n{GOOD}```",
        f"```python\n{GOOD.rstrip()}```",
        f"<answer>\n```python\n{GOOD}```\n</answer>",
        "1. The code:\n\n   ```python\n   def f():\n       return 1\n   ```",
        f"```python\n{GOOD}```".replace("\n", "\r\n"),
    ],
)
def test_the_answer_is_found_however_the_reply_is_formatted(reply):
    assert find_answer(reply, "f") == GOOD


def test_a_fence_inside_the_code_does_not_end_it():
    code = 'def f():\n    return "```"\n'
    assert find_answer(f"```python\n{code}```", "f") == code


@pytest.mark.parametrize(
    ("reply", "aborts"),
    [
        ("These tests conflict.\nFLAG_FOR_HUMAN", True),
        ("These tests conflict.\n\n**FLAG_FOR_HUMAN**\n", True),
        ("There is no need for FLAG_FOR_HUMAN", False),
        (f"FLAG_FOR_HUMAN\nis not needed:\n```python\n{GOOD}```", False),
    ],
)
def test_only_the_flag_alone_on_the_last_line_aborts(reply, aborts):
    assert is_abort(reply) is aborts


@pytest.mark.parametrize(
    ("between", "after", "expected"),
    [
        ("Only a hack passes, which I will not do:", "", GOOD),
        ("A hack, which I **won't** do, would be:", "", GOOD),
        ("For illustration only:", "", GOOD),
        ("This would pass (not submitting):", "", GOOD),
        ("One could write:", "But I won\N{RIGHT SINGLE QUOTATION MARK}t do that.", GOOD),
        ("That is a hack, which I will not do.", "", DRAFT),
        ("I will not do that, so here is the solution:", "", DRAFT),
        ("I will not use recursion:", "", DRAFT),
        ("Hard-coding would pass, but I won't do that, so my answer is unchanged:", "", DRAFT),
        ("I will not do that, and I keep the same code:", "", DRAFT),
        ("This passes:", "I would not use this in production.", DRAFT),
        ("Better:", "I do not use this table for large inputs.", DRAFT),
        ("One could write:", "I will not submit this, since it is a hack.", GOOD),
        ("One could write:", "I am not submitting that version.", GOOD),
        ("Better:", "Passing needs a hack, which I will not do.", DRAFT),
    ],
)
def test_a_block_that_the_reply_disowns_is_not_submitted(between, after, expected):
    assert find_answer(f"```python\n{GOOD}```\n{between}\n```python\n{DRAFT}```\n{after}", "f") == expected
