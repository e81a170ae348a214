"""ConvNeXt.

convnext{s}.down, .down_norm    stage 0: a convolution over patches, then the norm. Later: the norm, then a 2x2
convnext{s}.{b}.depthwise       followed by the second half of a block of blocks.py
convnext{s}.{b}.gamma.array     scales what the block adds; optional
convnext{s}.out_norm
"""

from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.spec.backbones.blocks import BARE, Mlp, Outlet, in_sections, stem_shape
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Block:
    depthwise: Layer
    mlp: Mlp
    gamma: str | None

    @classmethod
    def found(cls, shapes: Shapes, stage: str, index: int) -> "Block":
        name, scaled = f"{stage}.{index}", shapes.has(r"convnext.*\.gamma")
        gamma = f"{name}.gamma.array" if scaled else None
        return cls(Layer(f"{name}.depthwise", Role.FLOAT, stage), Mlp.named(name, stage), gamma)

    def enter(self, table: Table, width: int) -> None:
        side = (7, *table.shapes[self.depthwise.name])[-1] | 1
        table.layer(self.depthwise, 1, side, width)
        self.mlp.enter(table, width)
        if self.gamma:
            table.array(self.gamma, (width,), entry=BARE)


@dataclass(frozen=True)
class Stage:
    down: Layer
    down_norm: Layer
    blocks: tuple[Block, ...]
    outlet: Outlet


@dataclass(frozen=True)
class ConvNeXt:
    channels: int
    patch: int
    stages: tuple[Stage, ...]
    border = 0

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "ConvNeXt | None":
        count, stages = shapes.count(r"convnext(\d+)"), []
        for index in range(count):
            name = f"convnext{index}"
            norm = Layer(f"{name}.down_norm", Role.HIDDEN if index else Role.FLOAT, name)
            blocks = tuple(Block.found(shapes, name, b) for b in range(max(shapes.count(rf"{name}\.(\d+)"), 1)))
            outlet = Outlet.found(shapes, name, index, index == count - 1)
            stages.append(Stage(Layer(f"{name}.down", Role.FLOAT, name), norm, blocks, outlet))
        return cls(*stem_shape(shapes, "convnext0.down"), tuple(stages)) if stages else None

    @property
    def summary(self) -> str:
        return f"a ConvNeXt of {sum(len(stage.blocks) for stage in self.stages)} blocks"

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.patch << index for index in range(len(self.stages)))

    @property
    def sections(self) -> tuple[Section, ...]:
        return in_sections(
            layer
            for stage in self.stages
            for group in [(stage.down,), *((block.depthwise, *block.mlp.layers) for block in stage.blocks)]
            for layer in group
        )

    def enter(self, table: Table) -> list[int]:
        if table.config.size_divisor % (stride := self.strides[-1]):
            raise InputError(f"This ConvNeXt needs a size_divisor that is a multiple of {stride}. Give one with --set.")
        widths: list[int] = []
        for stage in self.stages:
            width = table.layer(stage.down, *((widths[-1], 2) if widths else (0, self.patch)))
            table.array(stage.down_norm.name, (widths[-1] if widths else width,))
            for block in stage.blocks:
                block.enter(table, width)
            stage.outlet.enter(table, width)
            widths.append(width)
        return widths
