"""Depthwise convolution: each channel has a window of weights to itself."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.ops.compute import (
    CHANNEL_MULTIPLE,
    Compute,
    DerivedSizes,
    Expr,
    as_type,
    ceil_div,
    f32,
    matrix,
    placed,
    round_up,
    size,
)
from tvm_mrcnn.ops.conv import Activation, activate
from tvm_mrcnn.ops.window import Window


@dataclass(frozen=True)
class Depthwise:
    """Called with the map, weight and bias; then images, H and W."""

    channels: int
    window: Window
    activation: Activation = "none"
    dtype: str = "float32"  # of the maps. Weights and sums are float32

    @property
    def stored_channels(self) -> int:
        return round_up(self.channels, CHANNEL_MULTIPLE)

    def reach(self, pixels: int) -> int:
        """How many inputs of one line lie under so many neighbouring outputs."""
        return (pixels - 1) * self.window.stride[1] + (self.window.kernel[1] - 1) * self.window.dilation[1] + 1


def depthwise(op: Depthwise, pixels: int, staged: bool = True) -> Compute:
    """Stages, indexed (line, tile, ...), where a tile is `pixels` outputs side by side: `strip`, `sums` and `result`.

    `strip` holds the inputs that a tile reads under one row of the window. It is left out unless `staged`.
    """
    derived, window, channels = DerivedSizes(), op.window, op.stored_channels
    sizes = images, height, width = size("images"), size("height"), size("width")
    out_height, out_width = map(derived, ("out_height", "out_width"), window.output_size(height, width))
    grid = derived("lines", images * out_height), derived("tiles", ceil_div(out_width, pixels))
    x = matrix("x", channels, op.dtype)
    weight = te.placeholder((*window.kernel, channels), name="weight")
    bias = te.placeholder((channels,), name="bias")

    def source(line: Expr, tile: Expr, ky: Expr, step: Expr, c: Expr) -> Expr:
        image = tirx.truncdiv(line, out_height)
        top, left = window.tap(0, line - image * out_height, ky), window.tap(1, tile * pixels, 0) + step
        inside = tirx.all(top >= 0, top < height, left >= 0, left < width)
        return f32(tirx.if_then_else(inside, x[(image * height + top) * width + left, c], as_type(0, op.dtype)))

    strip = te.compute((*grid, window.kernel[0], op.reach(pixels), channels), source, "strip") if staged else source
    ky, kx = te.reduce_axis((0, window.kernel[0]), "ky"), te.reduce_axis((0, window.kernel[1]), "kx")

    def total(line: Expr, tile: Expr, p: Expr, c: Expr) -> Expr:
        step = p * window.stride[1] + kx * window.dilation[1]
        return te.sum(strip(line, tile, ky, step, c) * weight[ky, kx, c], [ky, kx])

    sums = te.compute((*grid, pixels, channels), total, "sums")

    def finish(line: Expr, tile: Expr, p: Expr, c: Expr) -> Expr:
        value, column = activate(sums[line, tile, p, c] + bias[c], op.activation), tile * pixels + p
        return placed(value.astype(op.dtype), column < out_width, line * out_width + column, c)

    result = te.compute(sums.shape, finish, "result")
    return Compute([x, weight, bias], sizes, result, (images * out_height * out_width, channels), derived)


def pack(op: Depthwise, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    """From PyTorch's (channels, 1, kh, kw)."""
    spare = (0, op.stored_channels - op.channels)
    arrays = np.pad(weight[:, 0].transpose(1, 2, 0), ((0, 0), (0, 0), spare)), np.pad(bias, spare)
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


def kernel_name(op: Depthwise) -> str:
    return f"depthwise{op.window.kernel[0]}x{op.window.kernel[1]}_{op.channels}"
