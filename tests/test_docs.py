"""The manual's links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """The headings, as GitHub names them in a link."""
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose(page))}


@each_page
def test_every_link_has_its_file_and_its_heading(page):
    dead = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{name}#{anchor}")
    assert not dead


@each_page
def test_every_named_path_exists(page):
    text, source = page.read_text(), ROOT / "src/logitless"
    paths = [ROOT / each for each in re.findall(r"(?<![\w/])(?:docs|examples|scripts|tests)/[\w./-]*\w", text)]
    paths += [source / each for each in re.findall(r"`((?:bench|compat|finetune|hf|kernels|ops)/[\w./]*)`", text)]
    assert not [path for path in paths if not path.exists()]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(PAGES[0])))
    assert linked == {page.name for page in PAGES[2:]}
