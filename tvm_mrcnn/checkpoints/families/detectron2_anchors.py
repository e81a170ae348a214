"""Detectron2's DefaultAnchorGenerator, in either kind of config."""

from typing import Any

from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.settings import Settings


def read(settings: Settings, anchors: Section, sizes: str, ratios: str, offset: str, default_offset: float) -> None:
    """`sizes`, `ratios` and `offset` are keys."""
    strides = settings.detector.neck.strides
    settings.read("anchor_sizes", lambda: _per_level(anchors.get(sizes), len(strides)))
    settings.read("aspect_ratios", lambda: _shared_ratios(anchors, ratios, len(strides)))
    share = anchors.get(offset, default_offset)
    if not isinstance(share, int | float):
        raise anchors.refusal(offset, "it must be a number")
    settings.anchor_centres = [share * stride for stride in strides]


def _per_level(values: Any, levels: int) -> Any:
    """One list, bare or nested, serves every level."""
    if values is None:
        return None
    lists = values if isinstance(values[0], list | tuple) else [values]
    return list(lists) * levels if len(lists) == 1 else lists


def _shared_ratios(anchors: Section, key: str, levels: int) -> Any:
    lists = _per_level(anchors.get(key), levels)
    if lists and any(list(ratios) != list(lists[0]) for ratios in lists):
        raise anchors.refusal(key, "all levels must have the same ratios")
    return lists and lists[0]
