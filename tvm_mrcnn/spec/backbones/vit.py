"""The plain vision transformer of ViTDet. It reads one square, whose side is `size_divisor`.

vit.embed                               a convolution over patches
vit.positions.array                     (1, a square of positions, channels), perhaps after a class token's; optional
vit.{b}                                 a block of blocks.py
vit.{b}.rows.array, .columns.array      (offsets, a head's channels); optional
"""

import math
from dataclasses import dataclass

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.spec.backbones.blocks import BARE, Mlp, SelfAttention, in_sections, stem_shape
from tvm_mrcnn.spec.layer import Layer, Role, Shapes
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Table

_SECTIONS = 4


@dataclass(frozen=True)
class Block:
    attention: SelfAttention
    axes: tuple[str, ...]  # the tables for vertical and horizontal offsets, or none
    mlp: Mlp


@dataclass(frozen=True)
class Vit:
    channels: int
    patch: int
    embed: Layer
    positions: str | None
    blocks: tuple[Block, ...]
    border = 0

    @classmethod
    def found(cls, shapes: Shapes, config: ModelConfig) -> "Vit | None":
        if not shapes.has(r"vit\."):
            return None
        count, blocks = max(shapes.count(r"vit\.(\d+)"), 1), []
        axes = ("rows", "columns") if shapes.has(r"vit\.\d+\.(rows|columns)") else ()
        for index in range(count):
            name, section = f"vit.{index}", f"quarter{index * _SECTIONS // count}"
            tables = tuple(f"{name}.{axis}.array" for axis in axes)
            blocks.append(Block(SelfAttention.named(name, section), tables, Mlp.named(name, section)))
        positions = "vit.positions.array" if shapes.has(r"vit\.positions") else None
        embed = Layer("vit.embed", Role.FLOAT, "quarter0")
        return cls(*stem_shape(shapes, embed.name), embed, positions, tuple(blocks))

    @property
    def summary(self) -> str:
        return f"a ViT of {len(self.blocks)} blocks"

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.patch,)

    @property
    def sections(self) -> tuple[Section, ...]:
        return in_sections([self.embed, *(layer for b in self.blocks for layer in b.attention.layers + b.mlp.layers)])

    def enter(self, table: Table) -> list[int]:
        width = table.layer(self.embed, 0, self.patch)
        self._check(table.config, width)
        if self.positions:
            count = table.array(self.positions, (1, 0, width), entry=BARE)[1]
            if count - math.isqrt(count) ** 2 > 1:
                table.report(self.positions, "a square number of positions, or one more")
        for block in self.blocks:
            block.attention.enter(table, width)
            for name in block.axes:
                heads = table.config.vit_heads
                table.array(name, (0, width // heads), entry=BARE, why=f" for vit_heads {heads}")
            block.mlp.enter(table, width)
        return [width]

    def _check(self, config: ModelConfig, width: int) -> None:
        if not config.square_input or config.size_divisor % (2 * self.patch):
            raise InputError(
                f"This ViT needs square_input=true, and a size_divisor that is a multiple of {2 * self.patch}."
            )
        if config.scale or config.max_size > config.size_divisor:
            raise InputError(
                f"This ViT reads a square of {config.size_divisor} pixels, which max_size must not exceed, and so it "
                "takes no fixed scale. Lower max_size, or enlarge the square with --set size_divisor=SIDE."
            )
        if len(config.vit_windows) != len(self.blocks):
            raise InputError(
                f"The ViT has {len(self.blocks)} blocks, and vit_windows {len(config.vit_windows)} values."
            )
        if width % config.vit_heads:
            raise InputError(f"vit_heads is {config.vit_heads}, which does not divide the ViT's {width} channels.")
