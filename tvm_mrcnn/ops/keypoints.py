"""From the keypoint head's logits to positions. A heatmap belongs to one detection and keypoint, in that order."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, Tiled, f32, pick, placed
from tvm_mrcnn.ops.points import doubling_taps

# Of the two outer bicubic weights, neither falls below minus this.
OVERSHOOT = 0.1112


def heatmaps(cells: te.Tensor, count: Expr, *, keypoints: int, pooled: int) -> Tiled:
    """The logits, doubled bilinearly. A row of `cells` holds the 2x2 pixels of one pooled cell, one after the other."""
    side = 2 * pooled

    def logit(at: Expr, y: Expr, x: Expr) -> Expr:
        return cells[
            (at // keypoints * pooled + y // 2) * pooled + x // 2, (y % 2 * 2 + x % 2) * keypoints + at % keypoints
        ]

    small = te.compute((count * keypoints, side, side), logit, "small")

    def doubled(at: Expr, y: Expr, x: Expr) -> Expr:
        corners = itertools.product(doubling_taps(y, side), doubling_taps(x, side))
        value = functools.reduce(operator.add, (small[at, i, j] * (a * b) for (i, a), (j, b) in corners))
        return placed(value, True, at, y, x)

    shape = (count * keypoints, 2 * side, 2 * side)
    return Tiled(te.compute(shape, doubled, "heatmaps"), shape)


@dataclass(frozen=True)
class Peaks:
    """The first maximum of each heatmap, once that is resized bicubically to its box in whole pixels, rounded up.

    Called with the heatmaps and the RoIs. The output has x, y and the value for each heatmap.
    """

    side: int
    keypoints: int


def bicubic_weights(share: Expr) -> Sequence[Expr]:
    """Of the four cells around a position that lies `share` past the second, with a = -0.75."""

    def inner(t: Expr) -> Expr:
        return (1.25 * t - 2.25) * t * t + 1.0

    def outer(t: Expr) -> Expr:
        return ((-0.75 * t + 3.75) * t - 6.0) * t + 3.0

    return outer(share + 1.0), inner(share), inner(1.0 - share), outer(2.0 - share)


def located(
    peaks: te.Tensor,
    maps: te.Tensor,
    count: Expr,
    height: Expr,
    width: Expr,
    old_height: Expr,
    old_width: Expr,
    *,
    keypoints: int,
    probability: bool,
) -> te.Tensor:
    """(n, keypoints, 3) in the original image. With `probability`, a score is the peak's softmax over its heatmap."""
    y, x = te.reduce_axis((0, maps.shape[1]), "y"), te.reduce_axis((0, maps.shape[2]), "x")
    total = te.compute(peaks.shape[:1], lambda at: te.sum(tirx.exp(maps[at, y, x] - peaks[at, 2]), [y, x]), "total")

    def field(d: Expr, k: Expr, column: Expr) -> Expr:
        at = d * keypoints + k
        position = [peaks[at, 0] * (f32(old_width) / f32(width)), peaks[at, 1] * (f32(old_height) / f32(height))]
        return pick(column, [*position, 1.0 / total[at] if probability else peaks[at, 2]])

    return te.compute((count, keypoints, 3), field, "keypoints")
