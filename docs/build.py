"""Regenerates the parts of the manual that come from docstrings and from the results files."""

import json
import re
from pathlib import Path

from api_reference import api_reference
from plots import plot_engine, plot_kernels
from tables import all_reduce_table, benchmark_tables, engine_table, family_table

DOCS = Path(__file__).parent
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def recorded(name: str) -> dict:
    return json.loads((DOCS.parent / f"benchmarks/results/{name}.json").read_text())


def generated_pages() -> dict[Path, str]:
    parts = {
        DOCS / "api.md": api_reference(),
        DOCS / "benchmarks.md": benchmark_tables(recorded("h100")),
        DOCS.parent / "README.md": family_table(recorded("h100")),
        DOCS / "vllm.md": engine_table(recorded("vllm_h100")),
        DOCS / "all-reduce.md": all_reduce_table(recorded("all_reduce_h100")),
    }
    return {page: GENERATED.sub(lambda _, part=part: part, page.read_text()) for page, part in parts.items()}


if __name__ == "__main__":
    for page, text in generated_pages().items():
        page.write_text(text)
    plot_kernels(recorded("h100"), DOCS / "speed.svg")
    plot_engine(recorded("vllm_h100"), DOCS / "vllm.svg")
