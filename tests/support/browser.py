"""Headless Chromium, offline."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def opened(path):
    """Yields the page, and a list that gets every error and every request but for the page itself."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, mishaps = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
        page.on("pageerror", mishaps.append)
        page.on("console", lambda message: message.type == "error" and mishaps.append(message.text))
        page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or mishaps.append(request))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        yield page, mishaps


def click_square(page, column, columns, row, rows):
    (grid := page.locator(".grid .nsewdrag").first).scroll_into_view_if_needed()
    box = grid.bounding_box()
    place = box["x"] + box["width"] * (column + 0.5) / columns, box["y"] + box["height"] * (row + 0.5) / rows
    page.evaluate("document.querySelector('.grid').title = ''")
    page.mouse.move(*place)
    page.wait_for_function("() => document.querySelector('.grid').title")  # Plotly clicks what it has seen hovered
    page.mouse.click(*place)
    return page.locator("dialog[open]").inner_text()
