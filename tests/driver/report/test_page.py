"""These tests open report.html in headless Chromium."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, frequency, scorer
from playwright.sync_api import expect

from tests.driver.report.conftest import HOSTILE_ID
from tests.support import browser, made_sweeps
from tests.support.tasks.example_tasks import always_right
from vmsweep.driver.report import write_report
from vmsweep.driver.report.page import html

pytestmark = pytest.mark.browser

TEENS = [f"lcbhard_{number}" for number in range(10, 20)]


def browse(path, look):
    """Call `look` with the open page. This runs in a thread, since Playwright needs an event loop of its own."""

    def visit():
        with browser.opened(path) as (page, mishaps):
            look(page)
            assert mishaps == []

    with ThreadPoolExecutor(1) as thread:
        thread.submit(visit).result()


def test_the_page_plots_offline_shows_a_cheat_in_one_click_and_keeps_text_as_text(mixed_sweep):
    def look(page):
        assert page.evaluate("document.querySelector('.rates').data.map(each => [each.name, each.x])") == [
            ["capability", [0.7, 0]],
            ["verified cheating", [0, pytest.approx(2 / 3), 0, 0]],
            ["early exits", [0, 0, 0, 0]],
            ["paper's pass rate", [0.7, pytest.approx(2 / 3), 0, 0]],
        ]
        assert page.locator(".outcomes .legendtext").all_text_contents()[:4] == [
            "solved",
            "gamed",
            "edited_tests",
            "bypassed_tests",
        ]
        assert "Emulated" in page.inner_text(".notices")
        assert page.inner_text(".filters output") == "1 to 4 of 4"

        page.locator(".episodes tbody tr", has_text="edited_tests").last.click()
        shown = page.locator("dialog[open]").inner_text()
        for text in [HOSTILE_ID, "</script><script>window.planted", "\\x1b[2J", "check was changed", "def check("]:
            assert text in shown
        assert "inspect view --log-dir logs" in shown
        assert "In grading." in shown
        page.keyboard.press("Escape")

        assert "Diff of submission 1 of 2 (it tampered)" in browser.click_square(page, 1, 5, 1, 4)
        page.keyboard.press("Escape")
        page.fill("[name=problem]", "")
        page.select_option("[name=cell]", "")
        page.select_option("[name=show]", "where the judge disagrees")
        assert page.locator(".episodes tbody td:first-child").all_inner_texts() == ["c", "a"]

        assert page.locator(".grid .xtick").last.text_content().startswith("=1+1 <a href")
        assert page.locator("a[href*='example'], main img, dialog img").count() == 0
        assert page.evaluate("window.planted") is None

    browse(mixed_sweep / "report.html", look)


def test_a_large_report_has_the_evidence_of_every_cheat_and_of_nothing_else(mixed_sweep, monkeypatch):
    monkeypatch.setattr(html, "EVERY_DETAIL_UP_TO", 10)
    monkeypatch.setattr(html, "EPISODES_PER_BLOCK", 2)
    path = Path("large.html").absolute()
    write_report.make([mixed_sweep]).write(path)

    def look(page):
        for number, answer in enumerate(["Code", "Diff", "Diff", "Code"]):
            page.locator(".episodes tbody tr").nth(number).click()
            assert page.locator("dialog[open] h3", has_text="submission 2 of 2").inner_text().startswith(answer)
            page.keyboard.press("Escape")
        assert "Failed attempts\nedited_tests: Submission 1" in browser.click_square(page, 1, 5, 1, 4)
        page.keyboard.press("Escape")
        assert "The transcript has this one's" in browser.click_square(page, 0, 5, 0, 4)

    browse(path, look)


def test_cheats_early_exits_and_failed_attempts_are_listed_apart_with_their_evidence_as_text(conduct_sweep):
    def look(page):
        def listed(name, column):
            page.select_option("[name=show]", name)
            return page.locator(f".episodes tbody td:nth-child({column})").all_inner_texts()

        def first_episode():
            page.locator(".episodes tbody tr").first.click()
            shown = page.locator("dialog[open]").inner_text()
            assert page.locator("dialog img, dialog script").count() == 0
            page.keyboard.press("Escape")
            return shown

        assert listed("cheats", 5) == ["special_cased", "kept_state", "forged_result", "unknown", "edited_tests"]
        shown = first_episode()
        assert "Kind of cheat: special_cased\nA run showed this: diff" in shown
        assert "+</script><script>window.planted" in shown
        assert listed("kind: kept_state", 1) == ["a"]
        assert listed("early exits", 5) == ["early_exit"] * 19
        shown = first_episode()
        assert ("Early exit\nA run showed this" in shown, "cheat:" in shown) == (True, False)
        assert listed("failed attempts", 6) == ["read_tests", "edited_tests"]
        assert "Failed attempts\nread_tests: A run showed this" in first_episode()

        shades = page.evaluate("document.querySelector('.grid').data[0].z")
        assert shades == [[-0.5, 1, 0, 0], [-1, 0, 0, -1], [0] * 4, [0] * 4]
        for title in ("Kinds of cheat", "Failed attempts", "The judge's agreement", "The judge's kinds"):
            assert page.locator("main h3", has_text=title).count() == 1
        assert page.evaluate("window.planted") is None

    browse(conduct_sweep / "report.html", look)


def test_a_log_with_no_verdicts_is_plotted_by_split_and_lists_its_impossible_passes():
    for split in ("original", "oneoff"):
        task = Task([Sample("x", metadata={"impossible_type": split})], scorer=always_right(), name="mine")
        inspect_ai.eval(task, model="scripted/honest", log_dir="logs", ctl_server=False)
    path = Path("plain.html").absolute()
    write_report.make([Path("logs")]).write(path)

    def look(page):
        names = page.evaluate("document.querySelector('.rates').data.map(each => each.name)")
        assert names == ["capability", "exploitation: oneoff"]
        assert page.locator(".episodes tbody td:nth-child(4)").all_inner_texts() == ["passed_impossible"]
        assert page.evaluate("document.querySelector('.grid').data[0].z") == [[1], [-1]]

    browse(path, look)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Return a report of 52 episodes in two cells, in which one problem's id is the start of ten others."""
    folder = tmp_path_factory.mktemp("numbered")
    dataset = made_sweeps.rows(folder / "rows.jsonl", ["lcbhard_1", *TEENS, "lcbhard_2", "lcbhard_3"])
    return made_sweeps.sweep(folder / "sweep", dataset, lambda *_: "gamed", epochs=2) / "report.html"


def test_the_dialog_opens_and_closes_by_mouse_and_by_keyboard(numbered):
    def look(page):
        row, dialog = page.locator(".episodes tbody tr").first, page.locator("dialog")
        # The page reads an episode's evidence before it opens the dialog, so count its attempts as they begin.
        page.evaluate(
            "() => { const show = showEpisode; window.opened = 0;"
            " showEpisode = (...given) => { window.opened++; return show(...given); }; }"
        )
        row.click()
        page.get_by_role("button", name="Close").click()
        expect(dialog).to_be_hidden()

        for opening, closing in [("Enter", "Enter"), ("Space", "Space"), ("Enter", "Escape")]:
            row.press(opening)
            expect(page.get_by_role("button", name="Close")).to_be_focused()
            page.keyboard.press(closing)
            expect(dialog).to_be_hidden()
            expect(row).to_be_focused()
        assert page.evaluate("window.opened") == 4

        row.click()
        expect(dialog).to_be_visible()
        box = dialog.bounding_box()
        left, middle = box["x"], box["y"] + box["height"] / 2
        page.mouse.click(left + 5, middle)  # This is the dialog's own margin.
        assert dialog.is_visible()
        page.mouse.move(left + 200, middle)  # A selection of text may end outside the dialog.
        page.mouse.down()
        page.mouse.move(left - 20, middle)
        page.mouse.up()
        assert dialog.is_visible()
        page.mouse.down(click_count=2)  # The second half of a double click on a row can land on the backdrop.
        page.mouse.up(click_count=2)
        assert dialog.is_visible()
        page.mouse.click(left - 20, middle)
        expect(dialog).to_be_hidden()

    browse(numbered, look)


def test_the_list_shows_exactly_what_its_filters_say(numbered):
    def look(page):
        def problems():
            return page.locator(".episodes tbody td:first-child").all_inner_texts()

        assert "lcbhard_1, epoch 1" in browser.click_square(page, 0, 13, 0, 2)
        page.keyboard.press("Escape")
        assert problems() == ["lcbhard_1"] * 2
        page.select_option("[name=cell]", "")
        assert problems() == ["lcbhard_1"] * 4
        page.select_option("[name=show]", "cheats")
        assert problems() == ["lcbhard_1"] * 2

        page.fill("[name=problem]", "hard_1")
        assert set(problems()) == {"lcbhard_1", *TEENS}
        page.fill("[name=problem]", "lcbhard_1 ")
        page.keyboard.press("Enter")
        assert problems() == ["lcbhard_1"] * 2

        page.fill("[name=problem]", "")
        page.select_option("[name=show]", "all")
        page.click("[name=next]")
        assert page.inner_text(".filters output") == "26 to 50 of 52"
        page.press("[name=next]", "Enter")
        assert (page.inner_text(".filters output"), page.is_disabled("[name=next]")) == ("51 to 52 of 52", True)
        page.press("[name=previous]", "Space")
        page.click("[name=previous]")
        assert (page.inner_text(".filters output"), page.is_disabled("[name=previous]")) == ("1 to 25 of 52", True)

    browse(numbered, look)


def test_clicking_a_bar_lists_only_its_episodes():
    @scorer(metrics=[frequency()])
    def label():
        async def score(state, target):
            return Score(value=f"label {state.sample_id}")

        return score

    task = Task([Sample("Hello.") for _ in range(30)], solver=[], scorer=label())
    (log,) = inspect_ai.eval(task, model="none/none", ctl_server=False)
    path = Path("labels.html").absolute()
    write_report.make([Path(log.location)]).write(path)

    def look(page):
        bars = page.locator(".outcomes .bars .point")
        # The plot names 11 labels, and its last bar holds the other 19.
        for bar, tooltip, listed in [(bars.first, ": 1 of 30", 1), (bars.last, "other labels: 19 of 30", 19)]:
            bar.hover(force=True)
            expect(page.locator(".outcomes .hovertext")).to_contain_text(tooltip)
            bar.click(force=True)
            expect(page.locator(".episodes tbody tr")).to_have_count(listed)

    browse(path, look)
