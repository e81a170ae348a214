"""LayerNorm over the channels of each pixel. A row is read from memory once, and its variance is of centred values."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, f32, i64, round_up, size, unravel
from tvm_mrcnn.ops.conv import Activation, activate


@dataclass(frozen=True)
class LayerNorm:
    """Called with the map, and its scale and shift if `affine`; then images, H and W."""

    channels: int
    epsilon: float
    affine: bool = True  # false where the next layer's weights hold the scale and shift
    activation: Activation = "none"
    # So many pixels down and across become one first, whose channels are (row, column, `stored_channels`). The map
    # counts as padded with zeros, at the bottom and right.
    merge: int = 1
    dtype: str = "float32"  # of the input. Arithmetic is float32
    output_dtype: str = "float32"

    @property
    def stored_channels(self) -> int:
        return round_up(self.channels, CHANNEL_MULTIPLE)

    @property
    def parts(self) -> int:
        return self.merge**2

    @property
    def stored_outputs(self) -> int:
        return self.parts * self.stored_channels

    @property
    def overwrites(self) -> int | None:
        return 0 if self.merge == 1 and self.dtype == self.output_dtype else None

    @property
    def name(self) -> str:
        return f"layer_norm_{self.parts * self.channels}"


def pack(op: LayerNorm, scale: np.ndarray, shift: np.ndarray) -> list[np.ndarray]:
    """From two vectors in the order (row, column, channel)."""
    spare = ((0, 0), (0, op.stored_channels - op.channels))
    return [np.pad(vector.reshape(op.parts, -1), spare).astype(np.float32) for vector in (scale, shift)]


class Operands:
    """A kernel's parameters, and the arithmetic on one value."""

    def __init__(self, op: LayerNorm) -> None:
        self.op, self.rows = op, size("output_rows")
        self._sizes = size("images"), size("height"), size("width")
        self._x = _buffer("x", size("rows"), op.stored_channels, op.dtype)
        self._affine = [_buffer(name, op.parts, op.stored_channels) for name in ("scale", "shift") if op.affine]
        self._output = _buffer("output", self.rows, op.stored_outputs, op.output_dtype)

    @property
    def parameters(self) -> list[tirx.Var]:
        return [self._x, *self._affine, *self._sizes, self._output]

    def source(self, row: Expr, part: int) -> Expr:
        """The input row of one part of an output row, or -1 in the padding."""
        merge, (_, height, width) = self.op.merge, self._sizes
        if merge == 1:
            return row
        image, y, x = unravel(row, ceil_div(height, merge), ceil_div(width, merge))
        y, x = y * merge + part // merge, x * merge + part % merge
        return tirx.Select(tirx.all(y < height, x < width), (image * height + y) * width + x, i64(-1))

    def read(self, source: Expr, channel: Expr) -> Expr:
        if self.op.merge == 1:
            return widened(self._x[source, i64(channel)])
        return tirx.if_then_else(source >= 0, widened(self._x[source, i64(channel)]), f32(0))

    def real(self, channel: Expr, value: Expr) -> Expr:
        """`value`, and zero in the channels that are padding."""
        op = self.op
        return value if op.channels == op.stored_channels else tirx.Select(channel < op.channels, value, f32(0))

    def mean(self, total: Expr) -> Expr:
        return total / f32(self.op.parts * self.op.channels)

    def factor(self, squares: Expr) -> Expr:
        return 1.0 / tirx.sqrt(self.mean(squares) + self.op.epsilon)

    def written(self, row: Expr, part: int, channel: Expr, standardised: Expr) -> tirx.Stmt:
        op, value, at = self.op, standardised, i64(channel)
        if op.affine:
            value = value * self._affine[0][i64(part), at] + self._affine[1][i64(part), at]
        value = narrowed(self.real(channel, activate(value, op.activation)), op.output_dtype)
        return tirx.BufferStore(self._output, value, [row, part * op.stored_channels + at])


def _buffer(name: str, rows: Expr, columns: int, dtype: str = "float32") -> tirx.Buffer:
    return tirx.decl_buffer([i64(rows), i64(columns)], dtype, name, layout=None)
