import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(ROOT / "docs/build.py")["generated_pages"]().items():
        assert page.read_text() == text, f"{page.name} is out of date: run make docs"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.network] if "load_model" in code else [])
        for page in PAGES
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    ],
)
def test_an_example_runs(code):
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(
        r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    ):
        assert (page.parent / target).exists()
