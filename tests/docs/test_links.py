"""Every relative link and anchor in the Markdown files resolves."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


@cache
def list_anchors(page):
    """Return the explicit anchors, and those that GitHub derives from the headings."""
    anchors, counts = set(re.findall(r'<a id="(.+?)"', page.read_text(encoding="utf-8"))), Counter()
    for index, token in enumerate(tokens := parse_page(page)):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return anchors


def list_broken_links(page):
    broken_links = []
    for child in (child for token in parse_page(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if not link or (url := urlsplit(link)).scheme:
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (
            has_anchor and unquote(url.fragment) not in list_anchors(target)
        ):
            broken_links.append(link)
    return broken_links


def test_relative_links_resolve():
    assert PAGES
    assert not [f"{page.name}: {link}" for page in PAGES for link in list_broken_links(page)]


def test_missing_files_and_anchors_are_listed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The paper's `demo`\n\n[a](#the-papers-demo) [b](page.md#other) ![c](missing.png)\n"
        "[d](https://example.org/page) `[e](code.md)`"
    )
    assert list_broken_links(page) == ["page.md#other", "missing.png"]
