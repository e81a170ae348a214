"""Averaging, resizing and adding feature maps."""

import functools
import itertools
import operator

from tvm import te, tirx

from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import Expr, Tiled, ceil_div, f32, i64, placed, unravel


def averaged(x: te.Tensor, images: Expr, height: Expr, width: Expr, *, side: int) -> Tiled:
    """Over squares of `side` pixels. Past the edge the last pixel counts again, which for 2 is as if it did not."""
    down, across = ceil_div(height, side), ceil_div(width, side)

    def mean(row: Expr, c: Expr) -> Expr:
        image, y, x_ = unravel(row, down, across)
        lines = [image * height + tirx.min(y * side + i, height - 1) for i in range(side)]
        rows = [line * width + tirx.min(x_ * side + j, width - 1) for line in lines for j in range(side)]
        total = functools.reduce(operator.add, (widened(x[at, c]) for at in rows))
        return placed(narrowed(total * (1 / side**2), str(x.dtype)), True, row, c)

    shape = (images * down * across, x.shape[1])
    return Tiled(te.compute(shape, mean, "averaged"), shape)


def resized(x: te.Tensor, height: Expr, width: Expr, new_height: Expr, new_width: Expr) -> Tiled:
    """One image, bilinearly, with the centres of the corner pixels kept in place."""

    def positions(old: Expr, new: Expr, name: str) -> te.Tensor:
        return te.compute((new,), lambda at: f32(old - 1) / f32(tirx.max(new - 1, 1)) * f32(at), name)

    def taps(exact: Expr, old: Expr) -> list[tuple[Expr, Expr]]:
        near = tirx.min(i64(exact), old - 1)
        return [(near, 1.0 - (exact - f32(near))), (tirx.min(near + 1, old - 1), exact - f32(near))]

    rows, columns = positions(height, new_height, "rows"), positions(width, new_width, "columns")

    def pixel(y: Expr, x_: Expr, c: Expr) -> Expr:
        corners = itertools.product(taps(rows[y], height), taps(columns[x_], width))
        terms = (widened(x[row * width + column, c]) * (down * across) for (row, down), (column, across) in corners)
        return placed(narrowed(functools.reduce(operator.add, terms), str(x.dtype)), True, y * new_width + x_, c)

    return Tiled(
        te.compute((new_height, new_width, x.shape[1]), pixel, "resized"), (new_height * new_width, x.shape[1])
    )


def added(*maps: te.Tensor) -> te.Tensor:
    """Of floating-point maps, in the first one's type."""

    def total(row: Expr, c: Expr) -> Expr:
        return functools.reduce(operator.add, (f32(x[row, c]) for x in maps)).astype(maps[0].dtype)

    return te.compute(maps[0].shape, total, "added")
