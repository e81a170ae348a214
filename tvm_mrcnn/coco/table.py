"""Scores as a table of plain text, for one model or two side by side."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm_mrcnn.system.terminal import printable

_OVERALL = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def format_scores(models: Sequence[Mapping[str, Any]]) -> str:
    kinds = [kind for kind in ("box", "mask", "keypoint") if all(kind in scores for scores in models)]
    suffixes = [""] if len(models) == 1 else [" A", " B", " B-A"]
    width = max(10, 2 + max(map(len, kinds)) + len(suffixes[-1]))
    header = "".join(f"{kind + suffix:>{width}}" for kind in kinds for suffix in suffixes)
    lines = [header]
    limits = {max(int(name[2:]) for name in models[0][kind] if re.fullmatch(r"AR\d+", name)) for kind in kinds}
    for metric in (*_OVERALL, *(f"AR{limit}" for limit in sorted(limits))):
        lines.append(_line([[scores[kind].get(metric) for scores in models] for kind in kinds], metric, width))
    lines += ["", f"{header}  AP per class"]
    for index, entry in enumerate(models[0]["box"]["per_class"]):
        if entry["AP"] is not None:
            groups = [[scores[kind]["per_class"][index]["AP"] for scores in models] for kind in kinds]
            lines.append(_line(groups, entry["name"], width))
    return "\n".join(lines)


def _line(groups: list[list[Any]], name: str, width: int) -> str:
    """The name comes last, so that no script or length can upset the columns."""
    cells = []
    for values in groups:
        cells += ["-" if value is None else f"{value:.2f}" for value in values]
        if len(values) == 2:
            cells.append("-" if None in values else f"{values[1] - values[0]:+.2f}")
    return "".join(f"{cell:>{width}}" for cell in cells) + f"  {printable(name)}"
