import re
from pathlib import Path

import pytest

from tests.support import reference

CHECKOUT = Path(__file__).parents[1]
PAGES = [
    CHECKOUT / "README.md",
    *CHECKOUT.glob("docs/*.md"),
    *CHECKOUT.glob("agents_examples/*.md"),
]


def prose(page):
    return re.sub(r"```.*?```|`[^`\n]*]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)


def test_the_tool_reference_is_current():
    stored = (CHECKOUT / "docs" / "reference.md").read_text()
    assert stored == reference.page() + "\n", "run scripts/write-reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
