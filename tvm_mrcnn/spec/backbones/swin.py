"""Swin Transformer.

swin.embed, swin.embed_norm       a convolution over patches; the norm is optional
swin{s}.{b}                       a block of blocks.py. Odd ones shift their windows by half
swin{s}.{b}.offsets.array         (offsets, heads), which tells the window's side and the number of heads
swin{s}.merge_norm, .merge        lead to the next stage. Their input is 2x2 pixels as (row, column, channel)
swin{s}.out_norm
"""

import math
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.spec.backbones.blocks import BARE, UNBIASED, Mlp, Outlet, SelfAttention, in_sections, stem_shape
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Block:
    attention: SelfAttention
    offsets: str
    window: int
    heads: int
    mlp: Mlp

    @classmethod
    def found(cls, shapes: Shapes, stage: str, index: int) -> "Block":
        name = f"{stage}.{index}"
        count, heads, *_ = (*shapes[offsets := f"{name}.offsets.array"], 0, 0)
        window = (math.isqrt(count) + 1) // 2
        return cls(SelfAttention.named(name, stage), offsets, window, heads, Mlp.named(name, stage))

    def enter(self, table: Table, width: int) -> None:
        self.attention.enter(table, width)
        table.array(self.offsets, ((2 * self.window - 1) ** 2, 0), entry=BARE, why=" for a square window")
        if self.heads and width % self.heads:
            table.report(self.offsets, f"a number of heads that divides the {width} channels")
        self.mlp.enter(table, width)


@dataclass(frozen=True)
class Stage:
    # From the last stage, or from the image. The embedding's norm comes after it, and a merge's before.
    entry: Layer
    entry_norm: Layer | None
    blocks: tuple[Block, ...]
    outlet: Outlet


@dataclass(frozen=True)
class Swin:
    channels: int
    patch: int
    stages: tuple[Stage, ...]
    border = 0

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "Swin | None":
        if not shapes.has("swin"):
            return None
        count, stages = max(shapes.count(r"swin(\d+)"), 1), []
        for index in range(count):
            name, entry = f"swin{index}", f"swin{index - 1}.merge" if index else "swin.embed"
            norm = Layer(f"{entry}_norm", Role.HIDDEN if index else Role.FLOAT, name)
            normed = index > 0 or norm.name in shapes.names
            blocks = tuple(Block.found(shapes, name, b) for b in range(max(shapes.count(rf"{name}\.(\d+)"), 1)))
            outlet = Outlet.found(shapes, name, index, index == count - 1)
            stages.append(Stage(Layer(entry, Role.FLOAT, name), norm if normed else None, blocks, outlet))
        return cls(*stem_shape(shapes, "swin.embed"), tuple(stages))

    @property
    def summary(self) -> str:
        return f"a Swin Transformer of {sum(len(stage.blocks) for stage in self.stages)} blocks"

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.patch << index for index in range(len(self.stages)))

    @property
    def sections(self) -> tuple[Section, ...]:
        return in_sections(
            layer
            for stage in self.stages
            for group in [(stage.entry,), *(block.attention.layers + block.mlp.layers for block in stage.blocks)]
            for layer in group
        )

    def enter(self, table: Table) -> list[int]:
        if table.config.size_divisor % self.patch:
            raise InputError(f"This Swin needs a size_divisor that is a multiple of {self.patch}. Give one with --set.")
        widths: list[int] = []
        for stage in self.stages:
            if widths:
                normed = 4 * widths[-1]
                width = table.layer(stage.entry, normed, entry=UNBIASED)
            else:
                normed = width = table.layer(stage.entry, 0, self.patch)
            if stage.entry_norm:
                table.array(stage.entry_norm.name, (normed,))
            for block in stage.blocks:
                block.enter(table, width)
            stage.outlet.enter(table, width)
            widths.append(width)
        return widths
