import re
from pathlib import Path

import pytest

from tests.support import reference, state_diagram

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


def test_the_diagram_of_states_is_current():
    assert state_diagram.PAGE.read_text() == state_diagram.page(), "run scripts/write-reference"


def test_the_files_on_an_execs_way_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", state_diagram.PAGE.read_text())
    roots = (CHECKOUT, CHECKOUT / "sandbox_core")
    assert named
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
