"""The manual's tables, from the results files."""

from statistics import geometric_mean

from infernel.testing.entry import HOST, SERVING

LEADING_FAMILIES = "attention", "gemm", "moe", "mla"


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


def milliseconds(us: float) -> str:
    return f"{us / 1e3:#.3g}" if us < 1e5 else f"{us / 1e3:.0f}"


def engine_table(results: dict) -> str:
    text = "| Model | Measure | Stock, ms | infernel, ms | Stock / infernel |\n|---|---|--:|--:|--:|\n"
    for row in results["rows"]:
        times = map(milliseconds, (row["peer_us"], row["us"]))
        text += f"| {' | '.join([row['op'], row['case'], *times])} | {ratio(row):.2f} |\n"
    return text
