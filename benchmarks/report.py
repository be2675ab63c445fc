"""Results as tables and as a chart."""

import itertools
from pathlib import Path

PEERS = ("Stable-Baselines3", "TorchRL", "cpprb", "ptan", "tensordict", "a list, and pad_sequence")


def cells(row: dict) -> dict[str, str]:
    value, least, most = row["value"], row["at_least"], row["at_most"]
    times = "" if row["against"].startswith("bytes") else "x"
    bounds = [f"{sign} {bound:,g}{times}" for sign, bound in (("≥", least), ("≤", most)) if bound is not None]
    missed = (least is not None and value < least) or (most is not None and value > most)
    return {
        "work": row["work"],
        "against": row["against"],
        "result": f"{value:.2f}x" if times else f"{value:,}",
        "target": ", ".join(bounds) + (" (missed)" if missed else ""),
        "rates": f"{row['ours']:,} and {row['theirs']:,} {row['unit']}" if "unit" in row else "",
    }


def tables(results: list[dict]) -> str:
    """Markdown, with a heading and a table for each topic."""
    parts = []
    for topic, group in itertools.groupby(results, lambda row: row["topic"]):
        rows = [cells(row) for row in group]
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
        parts += [f"### {topic}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def chart(results: list[dict], path: Path) -> None:
    """For each piece of work, our speed over that of the fastest other library."""
    from matplotlib.figure import Figure

    closest: dict[str, dict] = {}
    for row in results:
        if row["against"] in PEERS and row["value"] < closest.get(row["work"], {"value": float("inf")})["value"]:
            closest[row["work"]] = row
    rows = list(closest.values())
    figure = Figure(figsize=(8, 0.36 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if row["value"] >= 1 else "#9aa5b1" for row in rows]
    bars = axes.barh([row["work"] for row in rows], [row["value"] for row in rows], color=colours, height=0.65)
    axes.bar_label(
        bars,
        [f"{row['value']:.1f}x {row['against']}" for row in rows],
        padding=4,
        fontsize=9,
        bbox={"color": "white", "pad": 0},
    )
    axes.axvline(1, color="#444", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(
        xlim=(0, 1.3 * max(row["value"] for row in rows)), xlabel="speed, against the fastest other library measured"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
