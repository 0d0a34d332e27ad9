"""The manual's links lead somewhere."""

import re

from support.bootstrap import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_names_a_file_and_a_heading_that_exist():
    found = [(page.name, target, anchor) for page in PAGES for target, anchor in links(page)]

    assert found
    assert [link for link in found if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []


def test_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
