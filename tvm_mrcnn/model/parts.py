"""What passes between a model's parts, and the functions that build them. Each part's file registers its own."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.model.request import Request
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.spec.pooler import Pooler


class Pooled(NamedTuple):
    """The levels that a head pools from."""

    maps: list[Map]
    scales: tuple[float, ...]
    bounds: tuple[float, ...]  # as `roi_level_bounds`


@dataclass(frozen=True)
class Pyramid:
    """Finest level first. RoIs are pooled from the first `len(config.roi_level_bounds) + 1` levels."""

    maps: list[Map]
    strides: list[int]
    pooled: Mapping[str, Pooled] = field(default_factory=dict)  # by head, where it reads other levels than those

    def pooled_by(self, head: str, bounds: tuple[float, ...]) -> Pooled:
        scales = tuple(1 / stride for stride in self.strides[: len(bounds) + 1])
        return self.pooled.get(head) or Pooled(self.maps[: len(bounds) + 1], scales, bounds)


@dataclass(frozen=True)
class Rois:
    tensor: Tensor  # rows of (0, x1, y1, x2, y2), in the resized image
    count: Expr


@dataclass(frozen=True)
class Found:
    """The detections, best first."""

    rois: Rois
    scores: Tensor
    labels: Tensor
    added: Mapping[str, Tensor] = field(default_factory=dict)  # the heads' outputs by name, with a row per detection


@dataclass(frozen=True)
class Scene:
    """What every head works with."""

    layers: Layers
    request: Request
    pyramid: Pyramid
    added: Pooler | None = None  # what it pools is added to every head's input
    every_mask: bool = False  # a head reads the masks, so they are made even for a call that wants none


@functools.singledispatch
def backbone(part: object, layers: Layers, image: Map) -> Pyramid:
    raise NotImplementedError(f"nothing builds {part}")


@functools.singledispatch
def neck(part: object, layers: Layers, stages: Pyramid) -> Pyramid:
    raise NotImplementedError(f"nothing builds {part}")


@functools.singledispatch
def head(part: object, scene: Scene, found: Found) -> Found:
    raise NotImplementedError(f"nothing builds {part}")
