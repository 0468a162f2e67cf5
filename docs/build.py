"""Regenerates api.md from the docstrings, and the benchmark tables and plot from the results file."""

import inspect
import json
import re
from itertools import groupby
from pathlib import Path

import infernel
import infernel.models

DOCS = Path(__file__).parent
RESULTS = DOCS.parent / "benchmarks/results/h100.json"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def signature(name: str, item: object) -> str:
    """Without the annotations, which the docstring spells out and which Python versions print differently."""
    if isinstance(item, type) and issubclass(item, Exception):
        return name
    full = inspect.signature(item)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in full.parameters.values()]
    return f"{name}{full.replace(parameters=[p for p in bare if p.name != 'self'], return_annotation=full.empty)}"


def describe(name: str, item: object) -> str:
    text, *sections = re.split(r"\n\n(?=\w+:\n)", inspect.getdoc(item))
    for section in sections:
        heading, body = section.split(":\n", 1)
        entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", body, re.MULTILINE)
        rows = "".join(f"\n| `{key}` | {' '.join(value.split())} |" for key, value in entries)
        text += f"\n\n| {'Argument' if heading == 'Args' else heading} | |\n|---|---|{rows}"
    return f"## {name}\n\n```text\n{signature(name, item)}\n```\n\n{text}\n"


def api_reference() -> str:
    items = {name: getattr(infernel, name) for name in sorted(infernel.__all__, key=str.lower)}
    packing = vars(items.pop("packing"))
    items |= {f"packing.{name}": packing[name] for name in packing["__all__"]}
    for method in "all_reduce", "all_reduce_rms_norm", "check", "close":
        items[f"Communicator.{method}"] = getattr(infernel.Communicator, method)
    items["models.load_model"] = infernel.models.load_model
    items["models.LanguageModel.generate"] = infernel.models.LanguageModel.generate
    return "\n".join(describe(name, item) for name, item in items.items())


def table_row(row: dict) -> str:
    times = ["" if row[key] is None else f"{row[key]:.1f}" for key in ("us", "floor_us", "torch_us", "peer_us")]
    ratio = f"{row['peer_us'] / row['us']:.2f}" if row["peer"] else ""
    cells = f"`{row['op']}`", row["case"], *times[:3], row["peer"] or "", times[3], ratio
    return f"| {' | '.join(cells)} |\n"


def benchmark_tables(results: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    text = (
        f"{results['gpu']}, {results['date']}: {versions}. Measured ceilings: {results['bandwidth_gb_per_s']:.0f} GB/s"
        f" and {results['peak_tflop_per_s']:.0f} TFLOP/s in bf16.\n\n"
        "![The fastest peer's time divided by ours, for every case that has a peer](speed.svg)\n"
    )
    for family, rows in groupby(results["rows"], key=lambda row: row["family"]):
        text += f"\n### {family}\n\n| Op | Case | Ours | Floor | PyTorch | Fastest peer | Its time | Peer / ours |\n"
        text += "|---|---|--:|--:|--:|---|--:|--:|\n" + "".join(map(table_row, rows))
    return text


def plot(results: dict, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rows = [row for row in results["rows"] if row["peer"]][::-1]
    ratios = [row["peer_us"] / row["us"] for row in rows]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "infernel", "font.size": 8})
    figure, axes = pyplot.subplots(figsize=(9, 0.8 + 0.17 * len(rows)), layout="constrained")
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2)
    axes.set_yticks(range(len(rows)), [f"{row['op']}: {row['case']} ({row['peer']})" for row in rows])
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = [2.0**power for power in range(-4, 7) if min(ratios) / 1.6 <= 2.0**power <= max(ratios) * 1.6]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(min(ratios) / 1.6, max(ratios) * 1.6), ylim=(-1, len(rows)))
    axes.set_title(f"Fastest peer's time / ours, {results['gpu']}")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, metadata={"Date": None})


def generated_pages() -> dict[Path, str]:
    tables = benchmark_tables(json.loads(RESULTS.read_text())) if RESULTS.exists() else "None are recorded.\n"
    parts = {"api.md": api_reference(), "benchmarks.md": tables}
    return {
        DOCS / name: GENERATED.sub(lambda _, part=part: part, (DOCS / name).read_text()) for name, part in parts.items()
    }


if __name__ == "__main__":
    for page, text in generated_pages().items():
        page.write_text(text)
    if RESULTS.exists():
        plot(json.loads(RESULTS.read_text()), DOCS / "speed.svg")
