"""The end of the mask head, and pasting its maps into the picture as packed bits."""

from dataclasses import dataclass
from typing import Literal

from tvm import te, tirx

from tvm_mrcnn.ops.compute import (
    CHANNEL_MULTIPLE,
    Compute,
    DerivedSizes,
    Expr,
    ceil_div,
    clamp,
    f32,
    i64,
    pick,
    placed,
    size,
)


def probabilities(
    upsampled: te.Tensor, labels: te.Tensor, weight: te.Tensor, bias: te.Tensor, *, pooled: int, first_label: int
) -> te.Tensor:
    """The predictor, for each detection's own class alone. A row of `upsampled` holds the 2 x 2 pixels of a cell."""
    channels, lanes = weight.shape[1], CHANNEL_MULTIPLE
    step, lane = te.reduce_axis((0, channels // lanes), "step"), te.reduce_axis((0, lanes), "lane")

    def row(d: Expr) -> Expr:
        return labels[d] - first_label if weight.shape[0] > 1 else 0

    def partial_sum(d: Expr, cell: Expr, part: Expr, k: Expr) -> Expr:
        c = step * lanes + k
        return te.sum(f32(upsampled[d * pooled * pooled + cell, part * channels + c]) * weight[row(d), c], step)

    partial = te.compute((labels.shape[0], pooled * pooled, 4, lanes), partial_sum, "partial")
    logits = te.compute(partial.shape[:3], lambda d, cell, part: te.sum(partial[d, cell, part, lane], lane), "logits")
    return te.compute(
        (labels.shape[0], 2 * pooled, 2 * pooled),
        lambda d, y, x: tirx.sigmoid(logits[d, y // 2 * pooled + x // 2, y % 2 * 2 + x % 2] + bias[row(d)]),
        "probabilities",
    )


@dataclass(frozen=True)
class Paste:
    """Called with the probabilities, boxes, windows and offsets; then the picture's H and W."""

    side: int  # of a map of probabilities
    rule: Literal["padded", "sampled"]  # as `ModelConfig.mask_paste`
    threshold: float

    def pixel_range(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """The first and last pixel, along one axis, that the mask of a box can cover."""
        if self.rule == "sampled":
            return tirx.floor(low) - 1.0, tirx.ceil(high)
        # The maximum keeps the product from being fused into the sums: whole-picture boxes land on whole numbers.
        half = tirx.max((high - low) * 0.5 * ((self.side + 2) / self.side), -1e30)
        return tirx.trunc((high + low) * 0.5 - half), tirx.trunc((high + low) * 0.5 + half)

    def source(self, low: Expr, high: Expr, pixel: Expr) -> Expr:
        """Where a pixel reads the map, counted from the ring of zeros around it."""
        if self.rule == "sampled":
            share = tirx.Select(high > low, (f32(pixel) + 0.5 - low) / (high - low), f32(0.5))
            return clamp(share * float(self.side) + 0.5, 0, self.side + 1)
        first, last = self.pixel_range(low, high)
        step = float(self.side + 2) / tirx.max(last - first + 1.0, 1.0)
        return clamp(step * (f32(pixel) - first + 0.5) - 0.5, 0, self.side + 1)


def windows(boxes: te.Tensor, height: Expr, width: Expr, *, paste: Paste) -> te.Tensor:
    """(x, y, width, height) of the part of the picture that each mask can cover."""

    def field(d: Expr, column: Expr) -> Expr:
        axis = column % 2
        first, last = paste.pixel_range(boxes[d, axis], boxes[d, axis + 2])
        start = clamp(first, 0, pick(axis, [width, height]))
        end = clamp(last + 1.0, start, pick(axis, [width, height]))
        return tirx.Select(column < 2, start, end - start).astype("int32")

    return te.compute(boxes.shape, field, "windows")


def offsets(window: te.Tensor) -> te.Tensor:
    """Where each mask's bytes start, and then where the last one's end."""
    other = te.reduce_axis((0, window.shape[0] + 1), "other")  # a sum over nothing would leave its result unset
    length = i64(ceil_div(window[other, 2], 8)) * i64(window[other, 3])
    return te.compute(
        (window.shape[0] + 1,), lambda d: te.sum(tirx.if_then_else(other < d, length, i64(0)), other), "offsets"
    )


def last_offset(offset: te.Tensor) -> te.Tensor:
    return te.compute((1,), lambda _: offset[offset.shape[0] - 1], "total")


def paste(op: Paste) -> Compute:
    """Stages, per detection: `ringed` is the map with its ring of zeros, `stretched` has the window's width, and
    `result` its height too, thresholded and packed. Loops over the picture are void beyond the window.
    """
    derived, count, height, width = DerivedSizes(), size("count"), size("height"), size("width")
    maps = te.placeholder((count, op.side, op.side), name="maps")
    boxes = te.placeholder((count, 4), name="boxes")
    window = te.placeholder((count, 4), "int32", "windows")
    offset = te.placeholder((size("offsets"),), "int64", "offsets")
    most_bytes = derived("most_bytes", ceil_div(width, 8))

    def row_bytes(d: Expr) -> Expr:
        return i64(ceil_div(window[d, 2], 8))

    def between(at: Expr, element: Expr) -> Expr:
        near = tirx.min(at.astype("int32"), op.side)
        return (element(near + 1) - element(near)) * (at - f32(near)) + element(near)

    def ring(d: Expr, y: Expr, x: Expr) -> Expr:
        return tirx.if_then_else(tirx.all(y >= 1, y <= op.side, x >= 1, x <= op.side), maps[d, y - 1, x - 1], 0.0)

    ringed = te.compute((count, op.side + 2, op.side + 2), ring, "ringed")

    def stretch(d: Expr, y: Expr, bit: Expr, byte: Expr) -> Expr:
        x = byte * 8 + bit
        value = between(op.source(boxes[d, 0], boxes[d, 2], x + window[d, 0]), lambda near: ringed[d, y, near])
        spare = f32(-1)  # below any threshold
        return tirx.if_then_else(byte < row_bytes(d), tirx.Select(x < window[d, 2], value, spare), spare)

    stretched = te.compute((count, op.side + 2, 8, most_bytes), stretch, "stretched")

    def pack(d: Expr, y: Expr, byte: Expr) -> Expr:
        at, bits = op.source(boxes[d, 1], boxes[d, 3], y + window[d, 1]), tirx.const(0, "int32")
        for bit in range(8):
            value = between(at, lambda near, bit=bit: stretched[d, near, bit, byte])
            covered = value >= op.threshold if op.rule == "sampled" else value > op.threshold
            bits |= tirx.Select(covered, 1 << bit, 0)
        exists = tirx.all(y < i64(window[d, 3]), byte < row_bytes(d))
        return placed(bits.astype("uint8"), exists, offset[d] + y * row_bytes(d) + byte)

    result = te.compute((count, height, most_bytes), pack, "result")
    return Compute([maps, boxes, window, offset], [height, width], result, (size("total"),), derived)
