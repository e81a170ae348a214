"""The results as text. Plain tables, since `bench` also runs on devices that have only the runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

Results = Mapping[str, Any]


def text(results: Results, kernels: int) -> str:
    """`kernels` is how many of the slowest to list."""
    picture, artifact = results["picture"], results["artifact"]
    heading = (
        f"{artifact['path']} ({artifact['target']}, {artifact['precision']}) on {results['cpu']}\n"
        f"{picture['path']} ({picture['width']}x{picture['height']}); threads {results['threads']}, "
        f"warm-up runs {results['warmup']}, timed runs {results['runs']}"
    )
    if "scaling" in results:
        return "\n\n".join([heading, *_scaling(results["scaling"])])
    return "\n\n".join(filter(None, [heading, *_profile(results["profile"], kernels), *_runtimes(results)]))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are text, the others numbers."""
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{'<' if index < left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


def _mb(size: int) -> str:
    return f"{size / 1e6:.0f}"


def _runtimes(results: Results) -> list[str]:
    runtimes, measures = results["runtimes"], ("min", "median", "mean", "max")
    header = ["runtime", "version", *(f"{name} ms" for name in measures), "time/ours", "peak MB", "running MB", "found"]
    rows = [
        [
            row["name"],
            row["version"],
            *(_ms(row[name]) for name in measures),
            f"{row['median'] / runtimes[0]['median']:.2f}",
            _mb(row["peak_bytes"]),
            _mb(row["running_peak_bytes"]),
            row["detections"],
        ]
        for row in runtimes
        if "median" in row
    ]
    return [_table(header, rows, left=2), "\n".join(_verdicts(results))]


def _verdicts(results: Results) -> list[str]:
    runtimes, speedup = results["runtimes"], results["speedup"]
    if len(runtimes) == 1:
        return []
    lines = ["The peers are held to AVX2."] if results["peers_capped_to_avx2"] else []
    if reduced := [f"{row['name']} ({row['precision']})" for row in runtimes if row.get("precision", "fp32") != "fp32"]:
        lines.append(f"At a reduced precision: {', '.join(reduced)}.")
    for row in runtimes:
        if "error" in row:
            lines.append(f"{row['name']} cannot run: {row['error']}")
        elif row.get("same_answers") is False:
            lines.append(f"{row['name']} against torchvision: {row['agreement']}")
        elif row.get("uncapped"):
            lines.append(f"{row['name']} has no setting that holds it to AVX2, so the ratio leaves it out.")
    if same := [row["name"] for row in runtimes if row.get("same_answers")]:
        lines.append(f"Same answers as the source checkpoint in torchvision: {', '.join(same)}.")
    if speedup is None:
        return [*lines, "No ratio: it needs the same answers from the artifact and from a peer on equal terms."]
    return [*lines, f"{speedup['ratio']:.2f}x the speed of the fastest peer, {speedup['peer']}."]


def _profile(profile: Results, most: int) -> list[str]:
    peak, kernels = profile["fma_peak_gflops"], profile["kernels"]
    header = ["calls", "ms", "share", "GFLOP/s", *(["of peak"] if peak else [])]

    def figures(row: Results) -> list[object]:
        rate = [f"{row['gflops']:.1f}", f"{row['of_peak'] or 0:.0%}"] if row["gflops"] else ["", ""]
        return [row["calls"], _ms(row["seconds"]), f"{row['share']:.1%}", *rate][: len(header)]

    def layers(row: Results) -> str:
        return row["layers"][0] + (f" +{len(row['layers']) - 1}" if len(row["layers"]) > 1 else "")

    shown = kernels[:most]
    table = _table(["kernel", "layers", *header], [[row["name"], layers(row), *figures(row)] for row in shown], left=2)
    if rest := kernels[len(shown) :]:
        table += f"\n{len(rest)} more kernels take {_ms(sum(row['seconds'] for row in rest))} ms."
    if peak:
        table += f"\nThe measured FMA peak is {peak:.0f} GFLOP/s."
    return [table, _table(["stage", *header], [[row["name"], *figures(row)] for row in profile["stages"]])]


def _scaling(scaling: Results) -> list[str]:
    header = ["artifact", "image Mpx", "working Mpx", "found", "median ms", "ms/working Mpx"]
    pixels = [
        [
            row["artifact"],
            f"{row['picture_pixels'] / 1e6:.2f}",
            f"{row['working_pixels'] / 1e6:.2f}",
            row["detections"],
            _ms(row["median"]),
            _ms(row["median"] / max(row["working_pixels"], 1) * 1e6),
        ]
        for row in scaling["pixels"]
    ]
    sizes = scaling["sizes"]
    marks = sorted({1, *(max(len(sizes) * eighth // 8, 1) for eighth in range(1, 9))})
    memory = [[mark, _mb(sizes[mark - 1]["resident_bytes"]), _mb(sizes[mark - 1]["peak_bytes"])] for mark in marks]
    return [
        _table(header, pixels),
        _table(["sizes seen", "resident MB", "peak MB"], memory, left=0),
        f"A new size takes {scaling['new_over_repeated']:.3f} times as long as the same size repeated.",
    ]
