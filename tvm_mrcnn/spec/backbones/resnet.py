"""ResNet and ResNeXt.

stem                      7x7, stride 2, followed by ReLU and 3x3 max pooling. A deep one is three 3x3: stem0 to stem2
stage{s}.{b}.conv{1,2,3}  block b of stage s; a basic block has no conv3. Groups follow from the shapes
stage{s}.{b}.shortcut     where the block projects its input
"""

import itertools
import math
import operator
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.layer import Layer, Shapes
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Entry, Table

_NORMED = Entry(bias="norm")


@dataclass(frozen=True)
class Block:
    convs: tuple[Layer, ...]  # three in a bottleneck, two in a basic block
    shortcut: Layer | None
    stride: int
    dilation: int

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (*self.convs, *filter(None, [self.shortcut]))

    def enter(self, table: Table, inputs: int) -> int:
        outputs = table.layer(self.shortcut, inputs, 1, entry=_NORMED) if self.shortcut else inputs
        channels = inputs
        for layer, kernel in zip(self.convs, (1, 3, 1) if len(self.convs) == 3 else (3, 3), strict=True):
            if layer.offsets:
                table.offsets(layer.offsets, channels, kernel)
            count, per_group, *_ = (*table.shapes[layer.name], 0, 0)
            grouped = kernel == 3 and 0 < per_group <= channels and channels % per_group == 0
            reads = per_group if grouped and count % (channels // per_group) == 0 else channels
            channels = table.layer(layer, reads, kernel, outputs * (layer is self.convs[-1]), entry=_NORMED)
        return outputs


def found_stage(
    shapes: Shapes, name: str, stride: int, dilation: int = 1, first_shortcut: str | None = None
) -> tuple[Block, ...]:
    """The blocks `name.0`, `name.1` and so on. `first_shortcut` is that layer's section, if it is not `name`."""
    bottleneck, blocks = shapes.has(r"stage\d+\.\d+\.conv3"), []
    for index in range(max(1, shapes.count(rf"{name}\.(\d+)"))):
        convs = tuple(shapes.layer(f"{name}.{index}.conv{i + 1}", section=name) for i in range(2 + bottleneck))
        shortcut = shapes.layer(f"{name}.{index}.shortcut", section=(index == 0 and first_shortcut) or name)
        projects = shortcut.name in shapes.names or (index == 0 and (bottleneck or name != "stage0"))
        blocks.append(Block(convs, shortcut if projects else None, 1 if index else stride, dilation))
    return tuple(blocks)


@dataclass(frozen=True)
class ResNet:
    channels: int
    stem: tuple[Layer, ...]
    stages: tuple[tuple[Block, ...], ...]

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "ResNet":
        names = ["stem0", "stem1", "stem2"] if shapes.has(r"stem\d") else ["stem"]
        strides = itertools.chain(config.stage_strides, itertools.repeat(2))
        dilations = itertools.chain(config.stage_dilations, itertools.repeat(1))
        # The first shortcut hands the stem's output on to the whole stage, so the two are one section.
        stages = [
            found_stage(shapes, f"stage{stage}", next(strides), next(dilations), None if stage else "stem")
            for stage in range(max(1, shapes.count(r"stage(\d+)")))
        ]
        stem = tuple(shapes.layer(name, section="stem") for name in names)
        return cls(math.prod(shapes[names[0]][1:2] or [0]), stem, tuple(stages))

    @property
    def bottleneck(self) -> bool:
        return len(self.stages[0][0].convs) == 3

    @property
    def summary(self) -> str:
        convs = [layer for stage in self.stages for block in stage for layer in block.convs]
        deformable = sum(layer.offsets is not None for layer in convs)
        return f"a {len(convs) + 2}-layer backbone" + f" with {deformable} deformable convolutions" * (deformable > 0)

    @property
    def border(self) -> int:
        return 3 if len(self.stem) == 1 else 1

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate((stage[0].stride for stage in self.stages), operator.mul, initial=4))[1:]

    @property
    def sections(self) -> tuple[Section, ...]:
        layers = [*self.stem, *(layer for stage in self.stages for block in stage for layer in block.layers)]
        names = dict.fromkeys(layer.section for layer in layers)
        return tuple(Section(name, tuple(layer for layer in layers if layer.section == name)) for name in names)

    def enter(self, table: Table) -> list[int]:
        channels, widths = 0, []
        for layer in self.stem:
            channels = table.layer(layer, channels, 2 * self.border + 1, entry=_NORMED)
        for stage in self.stages:
            for block in stage:
                channels = block.enter(table, channels)
            widths.append(channels)
        return widths
