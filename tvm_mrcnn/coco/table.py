"""Scores as a table of plain text, for one model or two side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm_mrcnn.system.terminal import printable

_OVERALL = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")


def format_scores(models: Sequence[Mapping[str, Any]]) -> str:
    kinds = [kind for kind in ("box", "mask") if all(kind in scores for scores in models)]
    suffixes = [""] if len(models) == 1 else [" A", " B", " B-A"]
    header = "".join(f"{kind + suffix:>10}" for kind in kinds for suffix in suffixes)
    lines = [header]
    for metric in _OVERALL:
        lines.append(_line([[scores[kind][metric] for scores in models] for kind in kinds], metric))
    lines += ["", f"{header}  AP per class"]
    for index, entry in enumerate(models[0]["box"]["per_class"]):
        if entry["AP"] is not None:
            groups = [[scores[kind]["per_class"][index]["AP"] for scores in models] for kind in kinds]
            lines.append(_line(groups, entry["name"]))
    return "\n".join(lines)


def _line(groups: list[list[Any]], name: str) -> str:
    """The name comes last, so that no script or length can upset the columns."""
    cells = []
    for values in groups:
        cells += ["-" if value is None else f"{value:.2f}" for value in values]
        if len(values) == 2:
            cells.append("-" if None in values else f"{values[1] - values[0]:+.2f}")
    return "".join(f"{cell:>10}" for cell in cells) + f"  {printable(name)}"
