"""The gradients of a deformable convolution, a band of output pixels at a time.

A band's columns are a matrix with a row per pixel, holding the stored channels of each tap in turn. Kernels that
take sizes are given images, H, W and the band's first pixel. Only the columns and their gradient are cut to the band.
Beside the stages that they name, those kernels have the stages of a `Band`.
"""

import math
from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.ops.compute import (
    CHANNEL_MULTIPLE,
    Compute,
    DerivedSizes,
    Expr,
    ceil_div,
    matrix,
    pick,
    placed,
    round_up,
    size,
)
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Band, Taps, interpolated
from tvm_mrcnn.ops.packing import Packing


@dataclass(frozen=True)
class ColumnGradient:
    """From a band of the output's gradient and the weight, packed transposed, to the gradient of its columns."""

    forward: Conv


@dataclass(frozen=True)
class MapGradient:
    """From the columns' gradient and the offsets. It adds to its output; many elements of `result` go to one place."""

    forward: Conv


@dataclass(frozen=True)
class OffsetGradient:
    """From the columns' gradient, the map and the offsets to the band's rows of a matrix laid out like the offsets."""

    forward: Conv


@dataclass(frozen=True)
class Columns:
    """From the map and the offsets to a band's columns. It is given the band's length as a fifth size."""

    forward: Conv


@dataclass(frozen=True)
class WeightGradient:
    """From a band of the output's gradient and its columns. It adds to its output, a weight packed transposed."""

    forward: Conv


def column_gradient(op: Conv, rows: int, panel: int) -> Compute:
    """Stages `product` and `result`, indexed (panel, ky, kx, tile, row, k)."""
    packing, derived = Packing(op, panel, transposed=True), DerivedSizes()
    gradient, weight = matrix("gradient", op.stored_outputs), te.placeholder(packing.packed_shape, name="weight")
    pixels, d = gradient.shape[0], te.reduce_axis((0, weight.shape[3]), "d")

    def multiply(p: Expr, ky: Expr, kx: Expr, t: Expr, r: Expr, k: Expr) -> Expr:
        return te.sum(gradient[tirx.min(t * rows + r, pixels - 1), packing.first(p) + d] * weight[p, ky, kx, d, k], d)

    def finish(p: Expr, ky: Expr, kx: Expr, t: Expr, r: Expr, k: Expr) -> Expr:
        column = _column(op, ky, kx, p * panel + k)
        return placed(product[p, ky, kx, t, r, k], t * rows + r < pixels, t * rows + r, column)

    shape = (*weight.shape[:3], derived("tiles", ceil_div(pixels, rows)), rows, panel)
    product = te.compute(shape, multiply, "product")
    return Compute([gradient, weight], [], te.compute(shape, finish, "result"), (pixels, _width(op)), derived)


def weight_gradient(op: Conv, rows: int, panel: int) -> Compute:
    """Stages `product` and `result`, indexed (panel, ky, kx, tile, row, k). Here a row is an output channel."""
    packing = Packing(op, panel, transposed=True)
    gradient = matrix("gradient", op.stored_outputs)
    columns = te.placeholder((gradient.shape[0], _width(op)), name="columns")
    pixel, depth = te.reduce_axis((0, gradient.shape[0]), "pixel"), packing.packed_shape[3]

    def multiply(p: Expr, ky: Expr, kx: Expr, t: Expr, r: Expr, k: Expr) -> Expr:
        output = packing.first(p) + tirx.min(t * rows + r, depth - 1)
        return te.sum(gradient[pixel, output] * columns[pixel, _column(op, ky, kx, p * panel + k)], pixel)

    def finish(p: Expr, ky: Expr, kx: Expr, t: Expr, r: Expr, k: Expr) -> Expr:
        return placed(product[p, ky, kx, t, r, k], t * rows + r < depth, p, ky, kx, t * rows + r, k)

    shape = (*packing.packed_shape[:3], ceil_div(depth, rows), rows, panel)
    product = te.compute(shape, multiply, "product")
    return Compute([gradient, columns], [], te.compute(shape, finish, "result"), packing.packed_shape)


def _band(op: Conv, pixels: Expr) -> tuple[Band, list[tirx.Var], DerivedSizes]:
    assert op.deformation is not None and op.deformation.mask != "logit"
    sizes = _, height, width, first = [size("images"), size("height"), size("width"), size("first")]
    offsets, derived = matrix("offsets", round_up(op.deformation.channels(op.window), CHANNEL_MULTIPLE)), DerivedSizes()
    output = list(map(derived, ("out_height", "out_width"), op.window.output_size(height, width)))
    return Band(Taps(offsets, op.window, op.deformation, (height, width)), output, first, pixels), sizes, derived


def columns(op: Conv) -> Compute:
    """Stages `corner_row`, `corner_weight` and `result`, indexed (pixel, ky, kx, ...)."""
    pixels, x = size("pixels"), matrix("x", op.stored_channels)
    band, sizes, derived = _band(op, pixels)
    rows, weights = band.corners()

    def sample(m: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
        value = interpolated(x, rows, weights, (m, ky, kx, band.taps.deformation.group_of(c, op.channels)), c)
        return placed(value, True, m, _column(op, ky, kx, c))

    result = te.compute((*band.grid, op.stored_channels), sample, "result")
    return Compute([x, band.taps.offsets], [*sizes, pixels], result, (pixels, _width(op)), derived)


def map_gradient(op: Conv) -> Compute:
    """Stages `corner_row`, `corner_weight` and `result`, indexed (pixel, ky, kx, group, corner, channel in it)."""
    gradient = matrix("gradient", _width(op))
    (band, sizes, derived), span = _band(op, gradient.shape[0]), group_width(op)
    rows, weights = band.corners()

    def term(m: Expr, ky: Expr, kx: Expr, g: Expr, n: Expr, c: Expr) -> Expr:
        value = gradient[m, _column(op, ky, kx, g * span + c)] * weights[m, ky, kx, g, n]
        return placed(value, True, rows[m, ky, kx, g, n], g * span + c)

    result = te.compute((*rows.shape, span), term, "result")
    return Compute([gradient, band.taps.offsets], sizes, result, (size("rows"), op.stored_channels), derived)


def offset_gradient(op: Conv) -> Compute:
    """Stages, indexed (pixel, ky, kx, group, ...): `corner_row`, `lanes`, `dots`, `corner_slope` and `result`."""
    gradient, x = matrix("gradient", _width(op)), matrix("x", op.stored_channels)
    (band, sizes, derived), span = _band(op, gradient.shape[0]), group_width(op)
    rows, width = band.table("corner_row", lambda n: n.row), math.gcd(span, CHANNEL_MULTIPLE)
    v, lane = te.reduce_axis((0, span // width), "v"), te.reduce_axis((0, width), "lane")
    fields = 2 if band.taps.deformation.mask == "none" else 3

    def by_lane(m: Expr, ky: Expr, kx: Expr, g: Expr, n: Expr, k: Expr) -> Expr:
        c = g * span + v * width + k
        return te.sum(x[rows[m, ky, kx, g, n], c] * gradient[m, _column(op, ky, kx, c)], v)

    def slope(m: Expr, ky: Expr, kx: Expr, g: Expr, field: Expr, n: Expr) -> Expr:
        _, mask, shares, slopes = band.neighbour(m, ky, kx, g, n)
        return pick(field, [mask * slopes[0] * shares[1], mask * shares[0] * slopes[1], shares[0] * shares[1]])

    lanes = te.compute((*rows.shape, width), by_lane, "lanes")
    dots = te.compute(rows.shape, lambda m, ky, kx, g, n: te.sum(lanes[m, ky, kx, g, n, lane], lane), "dots")
    slopes = te.compute((*rows.shape[:-1], fields, 4), slope, "corner_slope")

    def finish(m: Expr, ky: Expr, kx: Expr, g: Expr, field: Expr) -> Expr:
        terms = [dots[m, ky, kx, g, n] * slopes[m, ky, kx, g, field, n] for n in range(4)]
        tap = band.taps.index(ky, kx, g)
        column = pick(field, [2 * tap, 2 * tap + 1, band.taps.mask_column((ky, kx, g))])
        return placed(sum(terms[1:], terms[0]), True, band.first + m, column)

    result = te.compute(slopes.shape[:-1], finish, "result")
    return Compute([gradient, x, band.taps.offsets], sizes, result, band.taps.offsets.shape, derived)


def group_width(op: Conv) -> int:
    """How many channels share their offsets."""
    assert op.deformation is not None
    return op.stored_channels if op.deformation.groups == 1 else op.channels // op.deformation.groups


def _width(op: Conv) -> int:
    return op.window.taps * op.stored_channels


def _column(op: Conv, ky: Expr, kx: Expr, channel: Expr) -> Expr:
    return (ky * op.window.kernel[1] + kx) * op.stored_channels + channel
