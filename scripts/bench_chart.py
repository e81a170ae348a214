"""Draws time and peak memory from the JSON files of `bench --peers`, a row for each file."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _PEER = "#1f6fb4", "#b4b9c0"


def _title(results: dict[str, Any]) -> str:
    artifact, threads = results["artifact"], results["threads"]
    size = f"{artifact['min_size']}/{artifact['max_size']}"
    return f"{size}, {artifact['target']}, {artifact['precision']}, {threads} thread{'s' * (threads != 1)}"


def _name(row: dict[str, Any]) -> str:
    if row.get("same_answers") is False:
        return f"{row['name']} (other answers)"
    return row["name"] + " (not held to AVX2)" * bool(row.get("uncapped"))


def _bars(axes: Axes, rows: list[dict[str, Any]], values: list[float], labels: list[str], ends: list[float]) -> None:
    """Each label stands to the right of its entry in `ends`."""
    axes.barh(
        list(map(_name, rows)), values, 0.65, color=[_OURS if row["name"] == "tvm_mrcnn" else _PEER for row in rows]
    )
    for index, (label, end) in enumerate(zip(labels, ends, strict=True)):
        axes.annotate(label, (end, index), (5, 0), textcoords="offset points", va="center")
    axes.set(xlim=(0, 1.3 * max(ends)), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _draw(time_axes: Axes, memory_axes: Axes, results: dict[str, Any], title: str) -> None:
    rows = sorted((row for row in results["runtimes"] if "median" in row), key=lambda row: row["median"])
    lows, medians, highs = ([row[measure] * 1e3 for row in rows] for measure in ("min", "median", "max"))
    _bars(time_axes, rows, medians, [f"{median:,.0f} ms" for median in medians], highs)
    time_axes.hlines(range(len(rows)), lows, highs, color="black", linewidth=1)
    time_axes.set_title(title, loc="left", fontweight="bold", parse_math=False)
    peaks = [row["peak_bytes"] / 1e6 for row in rows]
    _bars(memory_axes, rows, peaks, [f"{peak:,.0f} MB" for peak in peaks], peaks)
    memory_axes.set_yticks([])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help="an .svg or a .png")
    parser.add_argument("--title", action="append", help="of each row in turn (default: its settings)")
    args = parser.parse_args()
    if args.title and len(args.title) != len(args.files):
        parser.error("give --title once for each file, or not at all")
    runs = [json.loads(path.read_text(encoding="utf-8")) for path in args.files]
    if not all("runtimes" in results for results in runs):
        parser.error("each file must come from `bench --json` without --scaling")

    matplotlib.rcParams.update({"font.size": 9, "axes.titlesize": 10, "svg.hashsalt": "bench"})
    heights = [len(results["runtimes"]) for results in runs]
    figure = Figure((8, 0.4 + sum(0.4 + 0.27 * height for height in heights)), dpi=150, layout="constrained")
    grid = figure.subplots(len(runs), 2, squeeze=False, width_ratios=[2, 1], height_ratios=heights)
    for (time_axes, memory_axes), results, title in zip(grid, runs, args.title or map(_title, runs), strict=True):
        _draw(time_axes, memory_axes, results, title)
    grid[-1, 0].set_xlabel(f"Median time and range. {', '.join(dict.fromkeys(results['cpu'] for results in runs))}")
    grid[-1, 1].set_xlabel("Peak memory")
    figure.savefig(args.out, metadata={"Date": None} if args.out.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
