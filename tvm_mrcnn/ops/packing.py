"""`conv.pack_weight` as a compute, for weights that are only known at run time, and its inverse."""

import dataclasses
from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Compute, Expr, Tiled, f32, placed
from tvm_mrcnn.ops.conv import Conv, _first_channel, panel_depth


@dataclass(frozen=True)
class Packing:
    """From PyTorch's (outputs, channels / groups, kh, kw) to (panel, ky, kx, c, k), or back if `inverse`."""

    conv: Conv
    panel: int
    transposed: bool = False  # packed for the product that leads from the outputs back to the channels
    inverse: bool = False

    @property
    def product(self) -> Conv:
        conv = self.conv
        return dataclasses.replace(conv, channels=conv.outputs, outputs=conv.channels) if self.transposed else conv

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return (self.conv.outputs, self.conv.channels // self.conv.groups, *self.conv.window.kernel)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        op = self.product
        return (op.stored_outputs // self.panel, *op.window.kernel, panel_depth(op, self.panel), self.panel)

    def first(self, panel: Expr) -> Expr:
        """The first of the product's channels that a panel reads."""
        return 0 if self.conv.groups == 1 else _first_channel(self.product, self.panel, panel, tirx.min)

    def source(self, p: Expr, c: Expr, k: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether a packed element is a weight and not a filling zero, and its first two indices if so."""
        op = self.product
        output, channel = p * self.panel + k, self.first(p) + c
        exists = tirx.all(output < op.outputs, channel < op.channels)
        if op.groups > 1:
            exists = tirx.all(exists, output // (op.outputs // op.groups) == channel // (op.channels // op.groups))
        output, channel = tirx.min(output, op.outputs - 1), tirx.min(channel, op.channels - 1)
        row, column = (channel, output) if self.transposed else (output, channel)
        return exists, row, column % self.plain_shape[1] if op.groups > 1 else column


def packing(op: Packing) -> Compute:
    weight = te.placeholder(op.packed_shape if op.inverse else op.plain_shape, name="weight")
    return Compute([weight], [], *repacked(weight, op=op))


def repacked(weight: te.Tensor, *, op: Packing) -> Tiled:
    """One stage. It runs in the order of the plain weight, a cache line of the packed one at a time."""
    panels, *kernel, depth, panel = op.packed_shape
    line = CHANNEL_MULTIPLE if panel % CHANNEL_MULTIPLE == 0 else panel

    def move(run: Expr, c: Expr, ky: Expr, kx: Expr, lane: Expr) -> Expr:
        p, k = run // (panel // line), run % (panel // line) * line + lane
        exists, row, column = op.source(p, c, k)
        if op.inverse:
            return placed(weight[p, ky, kx, c, k], exists, row, column, ky, kx)
        return placed(tirx.Select(exists, weight[row, column, ky, kx], f32(0)), True, p, ky, kx, c, k)

    result = te.compute((panels * panel // line, depth, *kernel, line), move, "result")
    return Tiled(result, op.plain_shape if op.inverse else op.packed_shape)
