"""The end of the mask head, and pasting its maps into the image as packed bits."""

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
    matrix,
    placed,
    size,
)
from tvm_mrcnn.ops.selection import MASK_THRESHOLD, buffer, stored


@dataclass(frozen=True)
class Predictor:
    """The mask head's last layer and its sigmoid, for each detection's own class alone.

    Called with the upsampled maps, in which a row holds the 2 x 2 pixels of a cell; the labels; a row of weights per
    class, or one for all; and the biases.
    """

    channels: int  # of a pixel, as stored
    classes: int
    pooled: int  # the side of a map before it was upsampled
    first_label: int
    dtype: str = "float32"


def probabilities(op: Predictor) -> Compute:
    """Stages: `partial` has a sum for each lane of the channels, and `logits` the sum of those."""
    channels, pooled, lanes = op.channels, op.pooled, CHANNEL_MULTIPLE
    upsampled, labels = matrix("upsampled", 4 * channels, op.dtype), te.placeholder((size("count"),), "int64", "labels")
    weight, bias = te.placeholder((op.classes, channels), name="weight"), te.placeholder((op.classes,), name="bias")
    step, lane = te.reduce_axis((0, channels // lanes), "step"), te.reduce_axis((0, lanes), "lane")

    def row(d: Expr) -> Expr:
        return labels[d] - op.first_label if op.classes > 1 else 0

    def partial_sum(d: Expr, cell: Expr, part: Expr, k: Expr) -> Expr:
        c = step * lanes + k
        return te.sum(f32(upsampled[d * pooled * pooled + cell, part * channels + c]) * weight[row(d), c], step)

    partial = te.compute((labels.shape[0], pooled * pooled, 4, lanes), partial_sum, "partial")
    logits = te.compute(partial.shape[:3], lambda d, cell, part: te.sum(partial[d, cell, part, lane], lane), "logits")
    result = te.compute(
        (labels.shape[0], 2 * pooled, 2 * pooled),
        lambda d, y, x: tirx.sigmoid(logits[d, y // 2 * pooled + x // 2, y % 2 * 2 + x % 2] + bias[row(d)]),
        "result",
    )
    return Compute([upsampled, labels, weight, bias], [], result)


@dataclass(frozen=True)
class Paste:
    """Called with the probabilities, boxes, windows, offsets and `thresholds`; then the image's H and W."""

    side: int  # of a map of probabilities
    rule: Literal["padded", "sampled"]  # as `ModelConfig.mask_paste`

    def pixel_range(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """The first and last pixel, along one axis, that the mask of a box can cover."""
        if self.rule == "sampled":
            return tirx.floor(low) - 1.0, tirx.ceil(high)
        # The maximum keeps the product from being fused into the sums: whole-image boxes land on whole numbers.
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


@dataclass(frozen=True)
class Windows:
    """The part of the image that each mask can cover, and its place among the packed bits.

    Called with the boxes, and the image's H and W. The outputs are the int32 windows (x, y, width, height), the int64
    offset of each mask's bytes, and the int64 count of all bytes, of shape (1,).
    """

    paste: Paste


class Layout:
    """The parameters of a `Windows` kernel, and its arithmetic for one mask."""

    def __init__(self, op: Windows) -> None:
        self._paste, self.count, self._limits = op.paste, size("count"), [size("width"), size("height")]
        self._boxes, self._windows = buffer("boxes", [self.count, 4]), buffer("windows", [self.count, 4], "int32")
        self.offsets, self.total = buffer("offsets", [self.count], "int64"), buffer("total", [1], "int64")
        self.parameters = [self._boxes, *reversed(self._limits), self._windows, self.offsets, self.total]

    def store_window(self, d: Expr) -> tirx.Stmt:
        starts, lengths = [], []
        for axis, limit in enumerate(self._limits):
            first, last = self._paste.pixel_range(self._boxes[d, axis], self._boxes[d, axis + 2])
            starts.append(clamp(first, 0, limit))
            lengths.append(clamp(last + 1.0, starts[-1], limit) - starts[-1])
        return stored(self._windows, [d], [field.astype("int32") for field in (*starts, *lengths)])

    def byte_count(self, d: Expr) -> Expr:
        """Of a mask whose window is stored."""
        return i64(ceil_div(self._windows[d, 2], 8)) * i64(self._windows[d, 3])


def paste(op: Paste) -> Compute:
    """Stages, per detection: `ringed` is the map with its ring of zeros, `stretched` has the window's width, and
    `result` its height too, thresholded and packed. Loops over the image are void beyond the window.
    """
    derived, count, height, width = DerivedSizes(), size("count"), size("height"), size("width")
    maps = te.placeholder((count, op.side, op.side), name="maps")
    boxes = te.placeholder((count, 4), name="boxes")
    window = te.placeholder((count, 4), "int32", "windows")
    offset, thresholds = te.placeholder((count,), "int64", "offsets"), te.placeholder((3,), name="thresholds")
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

    level = te.compute((count,), lambda _: thresholds[MASK_THRESHOLD], "level")

    def pack(d: Expr, y: Expr, byte: Expr) -> Expr:
        at, bits = op.source(boxes[d, 1], boxes[d, 3], y + window[d, 1]), tirx.const(0, "int32")
        for bit in range(8):
            value = between(at, lambda near, bit=bit: stretched[d, near, bit, byte])
            covered = value >= level[d] if op.rule == "sampled" else value > level[d]
            bits |= tirx.Select(covered, 1 << bit, 0)
        exists = tirx.all(y < i64(window[d, 3]), byte < row_bytes(d))
        return placed(bits.astype("uint8"), exists, offset[d] + y * row_bytes(d) + byte)

    result = te.compute((count, height, most_bytes), pack, "result")
    return Compute([maps, boxes, window, offset, thresholds], [height, width], result, (size("total"),), derived)
