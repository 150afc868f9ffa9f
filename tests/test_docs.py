"""The manual's links lead somewhere, and every page can be found from the README."""

import functools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
# The folders are listed because a checkout may also hold .venv and runs/, whose files are not the project's.
FOLDERS = [".ci", "benchmarks", "docs", "examples", "scripts", "tests", "vmsweep"]
FILES = sorted(
    path
    for path in [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    if path.is_file() and "__pycache__" not in path.parts and path.name != ".env"
)
PAGES = [path for path in FILES if path.suffix == ".md"]


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


@functools.cache
def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    tokens, seen, found = parse(page), Counter(), set()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[place + 1].children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def links(page):
    """Yield the file and the anchor of each relative link and image on the page."""
    for token in parse(page):
        for part in token.children or []:
            target = part.attrs.get("href") or part.attrs.get("src")
            if target and not (url := urlsplit(target)).scheme:
                yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def broken(targets):
    return [
        f"{file}#{anchor}" if anchor else str(file)
        for file, anchor in targets
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    assert broken(links(page)) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `vm` sandbox's size\n\n```sh\n# comment\n```\n\n"
        "| [good](#the-vm-sandboxs-size) | [bad](page.md#comment) |\n|---|---|\n\n"
        "![bad](gone.png) [remote](https://example.com/gone.md) `[code](gone.md)`\n"
    )
    assert broken(links(page)) == [f"{page}#comment", str(tmp_path / "gone.png")]


def test_each_page_that_the_source_names_exists():
    named = {
        (ROOT / path, anchor)
        for file in FILES
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text(errors="ignore"))
    }
    assert named
    assert broken(sorted(named)) == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in (ROOT / "docs").rglob("*.md") if page.resolve() not in linked] == []


def test_every_source_or_test_file_that_the_manual_names_exists():
    """A page may leave out the leading `vmsweep/` or `tests/`. Other paths, such as a benchmark's own, are ignored."""
    parts = {path.name for top in ("vmsweep", "tests") for path in (ROOT / top).iterdir() if path.is_dir()}
    missing = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for top, name in re.findall(r"`(vmsweep/|tests/)?(\w+/[\w/]+\.py)", page.read_text()):
            places = [top] if top else ["vmsweep", "tests"]
            if name.partition("/")[0] in parts and not any((ROOT / place / name).exists() for place in places):
                missing.append(f"{page.name}: {name}")
    assert missing == []
