"""The manual as a whole: its links lead somewhere, a test runs each page's commands, and it stays short."""

import re

import pytest
from support.manual import PAGES, blocks_of
from support.programs import ROOT

MOST_WORDS = 30_000


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """The file and the anchor of each link that stays within the checkout."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page.name, *link) for page in PAGES for link in links_of(page)]
    assert len(links) > 100
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors_of(link[1]))] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links_of(PAGES[0])}


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MOST_WORDS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_of_commands_has_a_test(page):
    """A block that names no language, or is indented, would hide its commands from the tests."""
    fences = re.findall(r"^( *)```(.*)$", page.read_text(), re.MULTILINE)[::2]
    assert set(fences) <= {
        ("", language) for language in ("sh", "text", "c", "python", "json", "yaml", "diff", "latex")
    }
    own_test = f"tests/manual/test_{page.stem.lower().replace('-', '_')}.py"
    tests = {block.run_by or own_test for block in blocks_of(page) if not block.not_run}
    assert [test for test in tests if not (ROOT / test).exists()] == []
