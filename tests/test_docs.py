"""The manual's links lead somewhere, and its Rust samples are doctests."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")])
PAGES = [page for page in [*PAGES, ROOT / "xtask/README.md"] if "target" not in page.parts[-3:]]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@each_page
def test_rust_samples_are_doctests(page):
    library = page.parent / "src/lib.rs"
    if not library.exists():
        library = ROOT / "tests/docs/lib.rs"
    included = re.findall(r'doc = include_str!\("(.*?)"\)', library.read_text())
    is_included = page.resolve() in [(library.parent / path).resolve() for path in included]
    assert is_included or "```rust" not in page.read_text()
    assert "```rust,ignore" not in page.read_text()
