"""The manual's links lead somewhere, its Rust samples are doctests, and its reference is fresh."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")])
PAGES = [page for page in [*PAGES, ROOT / "xtask/README.md"] if "target" not in page.parts[-3:]]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not heading or heading in anchors(target), (file, heading)


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {*listed, "README.md"} == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_python_reference_is_that_of_the_docstrings():
    subprocess.run([sys.executable, ROOT / "scripts/python_reference.py", "--check"], check=True)


@each_page
def test_rust_samples_are_doctests(page):
    library = page.parent / "src/lib.rs"
    if not library.exists():
        library = ROOT / "tests/docs/lib.rs"
    included = re.findall(r'doc = include_str!\("(.*?)"\)', library.read_text())
    is_included = page.resolve() in [(library.parent / path).resolve() for path in included]
    assert is_included or "```rust" not in page.read_text()
    assert "```rust,ignore" not in page.read_text()
