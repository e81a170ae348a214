"""ViTDet's simple pyramid, in which each level is made from the backbone's one map.

simple{l}.up{i}, .up_norm     2x2 transposed convolutions, (in, out, 2, 2), with a norm and GELU between two
simple{l}.lateral, .output    a 1x1 and a 3x3

Levels 0 to 3 have 4, 2, 1 and 1/2 times the map's size. One more takes every second pixel of the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Role, Shapes, indices
from tvm_mrcnn.spec.parts import Backbone
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Level:
    ups: tuple[Layer, ...]
    up_norm: Layer | None
    halved: bool  # by 2x2 max pooling
    lateral: Layer
    output: Layer

    @classmethod
    def found(cls, shapes: Shapes, level: int) -> "Level":
        name = f"simple{level}"
        ups = tuple(Layer(f"{name}.up{i}", Role.FLOAT) for i in range(2 - level))
        norm = Layer(f"{name}.up_norm") if len(ups) > 1 else None
        return cls(ups, norm, level == 3, shapes.layer(f"{name}.lateral"), shapes.layer(f"{name}.output", Role.LEVEL))


@dataclass(frozen=True)
class SimplePyramid:
    levels: tuple[Level, ...]
    strides: tuple[int, ...]
    summary = "a simple pyramid"

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig, backbone: Backbone) -> "SimplePyramid | None":
        if not (present := indices(shapes.names, r"simple([0-3])\.")):
            return None
        levels = range(present[0], present[-1] + 1)
        strides = tuple(max((backbone.strides[-1] << level) // 4, 1) for level in range(levels.start, levels.stop + 1))
        return cls(tuple(Level.found(shapes, level) for level in levels), strides)

    @property
    def pooled(self) -> int:
        return len(self.levels)

    def enter(self, table: Table, widths: Sequence[int], width: int) -> None:
        for level in self.levels:
            channels = widths[-1]
            for index, up in enumerate(level.ups):
                channels = table.transposed(up, channels, 2)
                if level.up_norm and index == 0:
                    table.array(level.up_norm.name, (channels,))
            table.layer(level.lateral, channels, 1, width)
            table.layer(level.output, width, 3, width)
