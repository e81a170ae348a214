"""Mask scoring's input, and putting detections back in order once their scores have changed."""

import functools

from tvm import te, tirx

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, Tiled, f32, i64, placed, unravel


def halved_masks(maps: te.Tensor, *, dtype: str) -> Tiled:
    """The largest of each 2x2 probabilities, as a feature map of one channel."""
    side = maps.shape[1] // 2

    def largest(row: Expr, c: Expr) -> Expr:
        d, y, x = unravel(row, side, side)
        value = functools.reduce(tirx.max, (maps[d, 2 * y + i, 2 * x + j] for i in (0, 1) for j in (0, 1)))
        return placed(tirx.Select(c == 0, value, f32(0)).astype(dtype), True, row, c)

    shape = (maps.shape[0] * side * side, CHANNEL_MULTIPLE)
    return Tiled(te.compute(shape, largest, "halved"), shape)


def rescored(scores: te.Tensor, ious: te.Tensor, labels: te.Tensor, *, first_label: int) -> te.Tensor:
    return te.compute(scores.shape, lambda d: scores[d] * ious[d, labels[d] - first_label], "rescored")


def best_first(scores: te.Tensor) -> te.Tensor:
    """The rows by falling score, the lower first among equals."""
    other, row = (te.reduce_axis((0, scores.shape[0]), name) for name in ("other", "row"))

    def ahead(d: Expr) -> Expr:
        return te.sum(i64(tirx.any(scores[other] > scores[d], tirx.all(scores[other] == scores[d], other < d))), other)

    rank = te.compute(scores.shape, ahead, "rank")
    # A maximum, so that the result is a row even where NaN leaves a rank empty or doubled.
    return te.compute(scores.shape, lambda place: te.max(i64(rank[row] == place) * row, row), "order")


def reordered(x: te.Tensor, order: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *index: x[(order[index[0]], *index[1:])], "reordered")
