"""Regenerates api.md from the docstrings, and the benchmark tables and plot from the results files."""

import inspect
import json
import re
from pathlib import Path
from statistics import geometric_mean

import infernel
import infernel.models
from infernel.testing.entry import HOST, SERVING

DOCS = Path(__file__).parent
RESULTS = DOCS.parent / "benchmarks/results/h100.json"
ALL_REDUCE_RESULTS = RESULTS.with_name("all_reduce_h100.json")
VLLM_RESULTS = RESULTS.with_name("vllm_h100.json")
LEADING_FAMILIES = "attention", "gemm", "moe", "mla"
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
    for method in "generate", "warm_up":
        items[f"models.LanguageModel.{method}"] = getattr(infernel.models.LanguageModel, method)
    items["models.Generation"] = infernel.models.Generation
    items["models.CachedSequence"] = infernel.models.CachedSequence
    for method in "append", "truncate", "score_tree", "keep_path":
        items[f"models.CachedSequence.{method}"] = getattr(infernel.models.CachedSequence, method)
    items["models.ModelError"] = infernel.models.ModelError
    return "\n".join(describe(name, item) for name, item in items.items())


def ratio(row: dict) -> float:
    return row["peer_us"] / row["us"]


def compared_rows(results: dict) -> list[dict]:
    """Those that count: the GPU is timed, an engine would call the peer, and no time is under the floor."""
    rows = [row for row in results["rows"] if not row["case"].startswith(HOST)]
    return [row for row in rows if row["peer"] and not row.get("stand_in") and not row.get("error")]


def by_family(rows: list[dict]) -> dict[str, list[dict]]:
    families = dict.fromkeys([*LEADING_FAMILIES, *(row["family"] for row in rows)])
    return {family: own for family in families if (own := [row for row in rows if row["family"] == family])}


def family_table(results: dict) -> str:
    def figures(rows: list[dict]) -> list[str]:
        ratios = list(map(ratio, rows))
        return [str(len(rows)), f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if rows else [""] * 3

    text = "| Family | Cases | Mean | Worst | Serving cases | Mean | Worst | The worst case |\n"
    text += "|---|--:|--:|--:|--:|--:|--:|---|\n"
    for family, rows in by_family(compared_rows(results)).items():
        serving, worst = [row for row in rows if row["case"].startswith(SERVING)], min(rows, key=ratio)
        cells = family, *figures(rows), *figures(serving), f"`{worst['op']}`, {worst['case']}"
        text += f"| {' | '.join(cells)} |\n"
    return text


def table_row(row: dict) -> str:
    times = ["" if row[key] is None else f"{row[key]:.1f}" for key in ("us", "floor_us", "torch_us", "peer_us")]
    peer = [row["peer"], times[3], f"{ratio(row):.2f}"] if row["peer"] else [""] * 3
    if row.get("stand_in"):
        peer = [f"{peer[0]} (stand-in)", peer[1], f"({peer[2]})"]
    return f"| `{row['op']}` | {' | '.join([row['case'], *times[:3], *peer])} |\n"


def failures(results: dict) -> list[str]:
    return [
        f"- `{row['op']}`, {row['case']}: {side}`{reason.replace('`', '')}`\n"
        for row in [*results["rows"], *results.get("failed_rows", [])]
        for side, reason in [("", row.get("error")), *((f"{n}, ", r) for n, r in row.get("failed_peers", {}).items())]
        if reason
    ]


def benchmark_tables(results: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    others = {item for row in results["rows"] for item in row.get("peer_versions", {}).items()}
    for name, version in sorted(others - results["versions"].items()):
        ops = dict.fromkeys(row["op"] for row in results["rows"] if row.get("peer_versions", {}).get(name) == version)
        versions += f"; {name} {version} for {', '.join(f'`{op}`' for op in ops)}"
    text = (
        f"{results['gpu']}, {results['date']}: {versions}. Measured ceilings: {results['bandwidth_gb_per_s']:.0f} GB/s"
        f" and {results['peak_tflop_per_s']:.0f} TFLOP/s in bf16.\n\n"
        f"{len(compared_rows(results))} of the {len(results['rows'])} cases count in the means.\n\n"
        f"{family_table(results)}\n"
        "![The fastest peer's time divided by ours, for every case that counts](speed.svg)\n"
    )
    if lines := failures(results):
        text += "\n### Failures\n\n" + "".join(lines)
    for family, rows in by_family(results["rows"]).items():
        text += f"\n### {family}\n\n| Op | Case | Ours | Floor | PyTorch | Fastest peer | Its time | Peer / ours |\n"
        text += "|---|---|--:|--:|--:|---|--:|--:|\n" + "".join(map(table_row, rows))
    return text


def all_reduce_table(results: dict) -> str:
    text = f"{results['gpu']}, {results['date']}, Triton {results['versions']['triton']}.\n\n"
    sizes = sorted({row["bytes"] for row in results["rows"]})
    ranks = sorted({row["ranks"] for row in results["rows"]})
    rows = {(row["bytes"], row["ranks"]): row for row in results["rows"]}
    text += f"| KiB | {' | '.join(f'{count} ranks' for count in ranks)} |\n|--:|{'---|' * len(ranks)}\n"
    forms = "staged_us", "registered_us", "with_norm_us"
    for size in sizes:
        cells = (" / ".join(f"{rows[size, n][form]:.1f}" for form in forms if form in rows[size, n]) for n in ranks)
        text += f"| {size // 1024} | {' | '.join(cells)} |\n"
    return text


def engine_table(results: dict) -> str:
    """Only stock with its own choice of back ends gives a ratio."""
    text = "| Model | Measure | Stock, ms | infernel, ms | Stock / infernel |\n|---|---|--:|--:|--:|\n"
    for row in results["rows"]:
        times = ["" if us is None else f"{us / 1e3:#.3g}".rstrip(".") for us in (row["peer_us"], row["us"])]
        gain = f"{ratio(row):.2f}" if row["peer"] == "stock vLLM" else ""
        text += f"| {' | '.join([row['op'], row['case'], *times, gain])} |\n"
    return text


def plot(results: dict, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rows = compared_rows(results)
    groups = by_family(rows)
    families, ratios = list(groups), list(map(ratio, rows))
    # A little scatter keeps equal ratios apart.
    heights = [families.index(row["family"]) + 0.12 * (index % 5 - 2) for index, row in enumerate(rows)]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "infernel", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.24 * len(families)), layout="constrained")
    axes.scatter(ratios, heights, 12, ["#2a7ab0" if value >= 1 else "#c8553d" for value in ratios], zorder=2)
    means = [geometric_mean(map(ratio, group)) for group in groups.values()]
    axes.scatter(means, range(len(families)), 160, "black", marker="|", zorder=3)
    axes.set_yticks(range(len(families)), [family.replace("_", " ") for family in families])
    axes.invert_yaxis()
    axes.grid(axis="y", color="#e5e5e5")
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = [2.0**power for power in range(-4, 7) if min(ratios) / 1.6 <= 2.0**power <= max(ratios) * 1.6]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(
        title=results["gpu"],
        xlabel="Fastest peer's time / ours: a dot for each case, a bar for the mean. Above 1, infernel is faster",
    )
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, metadata={"Date": None})


def generated_pages() -> dict[Path, str]:
    results = json.loads(RESULTS.read_text())
    parts = {
        DOCS / "api.md": api_reference(),
        DOCS / "benchmarks.md": benchmark_tables(results),
        DOCS.parent / "README.md": family_table(results),
        DOCS / "vllm.md": engine_table(json.loads(VLLM_RESULTS.read_text())),
        DOCS / "all-reduce.md": all_reduce_table(json.loads(ALL_REDUCE_RESULTS.read_text())),
    }
    return {page: GENERATED.sub(lambda _, part=part: part, page.read_text()) for page, part in parts.items()}


if __name__ == "__main__":
    for page, text in generated_pages().items():
        page.write_text(text)
    plot(json.loads(RESULTS.read_text()), DOCS / "speed.svg")
