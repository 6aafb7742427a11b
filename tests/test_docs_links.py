"""Every relative link in the manual, and every page that the source names, leads somewhere."""

import functools
import re

from markdown_it import MarkdownIt

from harness.host import REPOSITORY

PAGES = sorted(
    page
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md")
    for page in REPOSITORY.glob(pattern)
)


@functools.cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    parts = (part for token in parse(page) for part in token.children or ())
    targets = (part.attrs.get("href") or part.attrs.get("src") for part in parts)
    return [it for it in targets if it and not re.match(r"\w+:", it)]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, found = parse(page), []
    for at in (at for at, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(part.content for part in tokens[at + 1].children)
        found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {*found, *(f"{it}-{number}" for it in found for number in range(1, found.count(it)))}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `--disk` flag\n[a](#the---disk-flag) [b](page.md#disk) ![c](gone.svg)")
    assert [leads_somewhere(link, page) for link in links(page)] == [True, False, False]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(REPOSITORY)}: {link}"
        for page in PAGES
        for link in links(page)
        if not leads_somewhere(link, page)
    ]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_source_names_exists():
    named = [
        (file.relative_to(REPOSITORY), link)
        for file in REPOSITORY.glob("src/**/*")
        if file.suffix in (".rs", ".py", ".toml", ".js", ".mjs", ".md")
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert named
    top = REPOSITORY / "README.md"
    broken = [f"{file}: {link}" for file, link in named if not leads_somewhere(link, top)]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    linked = {REPOSITORY / link.partition("#")[0] for link in links(REPOSITORY / "README.md")}
    assert set(REPOSITORY.glob("docs/**/*.md")) - linked == set()
