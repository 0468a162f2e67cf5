import re
import runpy
from pathlib import Path

import pytest
from processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
DOWNLOADS = re.compile("load_model|from_pretrained")


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(ROOT / "docs/build.py")["generated_pages"]().items():
        assert page.read_text() == text, f"{page.name} is out of date: run make docs"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.network] if DOWNLOADS.search(code) else [])
        for page in PAGES
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    ],
)
def test_an_example_runs(code):
    # `install` lasts for the process, and would answer to other tests' imports of the real libraries.
    if "compat.install" in code:
        run_python("-c", code)
    else:
        exec(code, {})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"`.*?`", "", prose(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
