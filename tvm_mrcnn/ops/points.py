"""PointRend's sampling and subdivision. A point is a cell of a square grid over its detection's box."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.ops.activations import exp
from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import Expr, Tiled, clamp, f32, i64, placed


@dataclass(frozen=True)
class Uncertain:
    """Picks the `points` cells of each map whose logits are nearest 0, the first among equals.

    Called with (n, cells) logits. A row of the int32 output has each cell's place among them or -1, then those cells.
    """

    cells: int
    points: int


def doubling_taps(at: Expr, side: int) -> list[tuple[Expr, Expr]]:
    """The two cells, each with its weight, that a map of `side` cells gives a cell of its bilinear double."""
    near = at // 2
    return [(near, f32(0.75)), (tirx.max(tirx.min(near + at % 2 * 2 - 1, side - 1), 0), f32(0.25))]


def _sampled(
    rows: Expr,
    channels: Expr,
    position: Callable[[Expr, int], Expr],
    sides: tuple[Expr, Expr],
    element: Callable[[Expr, Expr, Expr], Expr],
    dtype: str,
) -> Tiled:
    """Bilinear, zeros outside. `position` takes a row and an axis, y first; `element` a row, pixel and channel."""

    def neighbour(row: Expr, corner: Expr) -> tuple[Expr, Expr]:
        pixel, weight = i64(0), f32(1)
        for axis, (side, far) in enumerate(zip(sides, (corner // 2, corner % 2), strict=True)):
            exact = clamp(position(row, axis), -1, f32(side))
            at, share = i64(tirx.floor(exact)) + far, exact - tirx.floor(exact)
            weight *= tirx.Select(tirx.all(at >= 0, at < side), tirx.Select(far == 1, share, 1.0 - share), f32(0))
            pixel = pixel * side + tirx.max(tirx.min(at, i64(side) - 1), 0)
        return pixel, weight

    pixels = te.compute((rows, 4), lambda row, corner: neighbour(row, corner)[0], "pixels")
    weights = te.compute((rows, 4), lambda row, corner: neighbour(row, corner)[1], "weights")

    def sample(row: Expr, c: Expr) -> Expr:
        total = functools.reduce(operator.add, (element(row, pixels[row, n], c) * weights[row, n] for n in range(4)))
        return placed(narrowed(total, dtype), True, row, c)

    return Tiled(te.compute((rows, channels), sample, "samples"), (rows, channels))


def _across_box(chosen: tuple[te.Tensor, ...], side: int, points: int) -> Callable[[Expr, int], Expr]:
    """Where a row's point lies, from 0 to 1. Without the output of `Uncertain`, the points are the whole grid."""

    def share(row: Expr, axis: int) -> Expr:
        cell = i64(chosen[0][row // points, side * side + row % points]) if chosen else row % points
        return (f32(cell % side if axis else cell // side) + 0.5) / float(side)

    return share


def point_features(
    x: te.Tensor, rois: te.Tensor, height: Expr, width: Expr, *chosen: te.Tensor, side: int, points: int, stride: int
) -> Tiled:
    share = _across_box(chosen, side, points)

    def position(row: Expr, axis: int) -> Expr:
        low, high = (rois[row // points, column - axis] for column in (2, 4))
        return (share(row, axis) * (high - low) + low) / float(stride) - 0.5

    rows = rois.shape[0] * points
    return _sampled(rows, x.shape[1], position, (height, width), lambda _, at, c: widened(x[at, c]), str(x.dtype))


def coarse_logits(coarse: te.Tensor, *chosen: te.Tensor, side: int, points: int, coarse_side: int, dtype: str) -> Tiled:
    """A row of `coarse` is one detection's map: pixel by pixel, with the classes padded as channels are."""
    share, channels = _across_box(chosen, side, points), coarse.shape[1] // coarse_side**2
    return _sampled(
        coarse.shape[0] * points,
        channels,
        lambda row, axis: share(row, axis) * float(coarse_side) - 0.5,
        (coarse_side, coarse_side),
        lambda row, at, c: coarse[row // points, at * channels + c],
        dtype,
    )


def own_logits(logits: te.Tensor, labels: te.Tensor, *, points: int, first_label: int | None) -> te.Tensor:
    """(n, points), for each detection's class. `first_label` is None where the classes share a mask."""
    return te.compute(
        (labels.shape[0], points),
        lambda d, p: logits[d * points + p, 0 if first_label is None else labels[d] - first_label],
        "own",
    )


def doubled(maps: te.Tensor, *, side: int) -> Tiled:
    """From (n, side²) to (n, 4 side²)."""

    def cell(d: Expr, y: Expr, x: Expr, half: Expr) -> Expr:
        corners = itertools.product(doubling_taps(y, side), doubling_taps(2 * x + half, side))
        value = functools.reduce(operator.add, (maps[d, i * side + j] * (a * b) for (i, a), (j, b) in corners))
        return placed(value, True, d, (y * side + x) * 2 + half)

    return Tiled(te.compute((maps.shape[0], 2 * side, side, 2), cell, "doubled"), (maps.shape[0], 4 * side * side))


def replaced(maps: te.Tensor, chosen: te.Tensor, logits: te.Tensor) -> te.Tensor:
    def cell(d: Expr, at: Expr) -> Expr:
        return tirx.Select(chosen[d, at] < 0, maps[d, at], logits[d, tirx.max(chosen[d, at], 0)])

    return te.compute(maps.shape, cell, "replaced")


def as_probabilities(maps: te.Tensor, *, side: int) -> te.Tensor:
    return te.compute(
        (maps.shape[0], side, side), lambda d, y, x: 1.0 / (exp(-maps[d, y * side + x]) + 1.0), "probabilities"
    )
