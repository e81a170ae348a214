"""ResNet and ResNeXt, and the feature pyramid on top."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.ops.window import Window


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


def stem_border(layers: Layers) -> int:
    """The zeros that the stem's input must bring along on each side."""
    return layers.weights("stem")[0].shape[-1] // 2


def resnet(layers: Layers, picture: Map) -> list[Map]:
    """The output of each stage."""
    side = 2 * stem_border(layers) + 1
    x = layers.conv(picture, "stem", "relu", window=Window((side, side), (2, 2)))
    x = layers.max_pool(x, Window.square(3, 2))
    outputs = []
    for stage in itertools.takewhile(lambda s: layers.has(f"stage{s}.0.conv1"), itertools.count()):
        for block in range(len(layers.numbered(f"stage{stage}.{{}}.conv1"))):
            x = _block(layers, x, f"stage{stage}.{block}", 2 if stage and not block else 1)
        outputs.append(x)
    return outputs


def _block(layers: Layers, x: Map, name: str, stride: int) -> Map:
    if layers.has(f"{name}.conv3"):
        first, second = (stride, 1) if layers.config.stride_in_1x1 else (1, stride)
        y = layers.conv(x, f"{name}.conv1", "relu", stride=first)
        y, last = layers.conv(y, f"{name}.conv2", "relu", stride=second), f"{name}.conv3"
    else:
        y, last = layers.conv(x, f"{name}.conv1", "relu", stride=stride), f"{name}.conv2"
    if layers.has(f"{name}.shortcut"):
        x = layers.conv(x, f"{name}.shortcut", stride=stride)
    return layers.conv(y, last, "relu", plus=x)


def fpn(layers: Layers, stages: list[Map]) -> Pyramid:
    used = [stage for stage in range(len(stages)) if layers.has(f"fpn.lateral{stage}")]
    maps: list[Map] = []
    merged = None
    for stage in reversed(used):
        merged = layers.conv(stages[stage], f"fpn.lateral{stage}", plus=merged, upsample=True)
        maps.insert(0, layers.conv(merged, f"fpn.output{stage}"))
    maps.append(layers.max_pool(maps[-1], Window.square(1, 2)))
    return Pyramid(maps, [4 << stage for stage in [*used, used[-1] + 1]])
