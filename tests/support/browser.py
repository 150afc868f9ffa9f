"""Open a report's page in headless Chromium, with no network."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def opened(path):
    """Yield the page and a list that collects every error and every request for another file."""
    errors = []

    def on_console(message):
        if message.type == "error":
            errors.append(message.text)

    def on_request(request):
        if not request.url.startswith(("data:", path.as_uri())):
            errors.append(request)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.on("pageerror", errors.append)
        page.on("console", on_console)
        page.on("request", on_request)
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        yield page, errors


def click_square(page, column, columns, row, rows):
    """Click a square of the report's first grid, and return the text of the dialog that opens."""
    grid = page.locator(".grid .nsewdrag").first
    grid.scroll_into_view_if_needed()
    box = grid.bounding_box()
    place = box["x"] + box["width"] * (column + 0.5) / columns, box["y"] + box["height"] * (row + 0.5) / rows
    page.evaluate("document.querySelector('.grid').title = ''")
    page.mouse.move(*place)
    # Plotly sends a click to the square that it last saw hovered, so wait until it has seen this one.
    page.wait_for_function("() => document.querySelector('.grid').title")
    page.mouse.click(*place)
    return page.locator("dialog[open]").inner_text()
