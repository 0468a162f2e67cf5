"""The manual's plots, from the results files."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot, rcParams
from tables import by_family, compared_rows, ratio

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "infernel", "font.size": 9})


def colours(ratios: list[float]) -> list[str]:
    return ["#2a7ab0" if value >= 1 else "#c8553d" for value in ratios]


def plot_kernels(results: dict, path: Path) -> None:
    rows = compared_rows(results)
    groups = by_family(rows)
    families, ratios = list(groups), list(map(ratio, rows))
    # A little scatter keeps equal ratios apart.
    heights = [families.index(row["family"]) + 0.12 * (index % 5 - 2) for index, row in enumerate(rows)]
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.24 * len(families)), layout="constrained")
    axes.scatter(ratios, heights, 12, colours(ratios), zorder=2)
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


def plot_engine(results: dict, path: Path) -> None:
    """A panel for each model, and in it a bar from 1 to each ratio."""
    rows = results["rows"]
    models, cases = ([*dict.fromkeys(row[key] for row in rows)] for key in ("op", "case"))
    size = 9, 1.0 + 0.22 * len(cases)
    figure, (panels,) = pyplot.subplots(
        1, len(models), sharex=True, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for axes, model in zip(panels, models, strict=True):
        places, ratios = zip(*((cases.index(r["case"]), ratio(r)) for r in rows if r["op"] == model), strict=True)
        axes.barh(places, [value - 1 for value in ratios], 0.7, left=1, color=colours(ratios))
        for place, value in zip(places, ratios, strict=True):
            axes.annotate(f"{value:.2f}", (max(value, 1), place), (3, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=model, xticks=[], frame_on=False)
        axes.tick_params(left=False)
        axes.margins(x=0.35)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Stock's time / infernel's on an {results['gpu']}. Above 1, infernel is faster", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
