"""Pooling and resizing of (N, C, H, W)."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import tirx

from tvm_mrcnn.importers.lowering import sizes
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, map_shape
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Size, Unfit, axes_in, simple, sizes_in
from tvm_mrcnn.importers.lowering.values import CHANNELS_LAST, Index, Memory, Value
from tvm_mrcnn.ops.compute import Expr, ceil_div, clamp, f32, i64
from tvm_mrcnn.ops.window import Window

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Upsampled:
    """A value is `coarse`, enlarged by nearest neighbour as a convolution can do it while it adds."""

    coarse: Value


def window_and_pads(
    x: Value, kernel: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> tuple[Window, list[Size]]:
    """A window without padding, and the padding at the top, left, bottom and right."""
    map_shape(x)
    (down, across), steps, gaps = kernel, strides or (1, 1), dilations or (1, 1)
    window = Window((down, across), (steps[0], steps[1]), (0, 0), (gaps[0], gaps[1]))
    if min(*window.kernel, *window.stride, *window.dilation) < 1 or min(pads or [0]) < 0:
        raise Unfit("its window, strides and dilations must be positive, and its padding must not be negative")
    if not auto_pad.startswith("SAME"):
        return window, list(pads or [0] * 4)
    totals = [
        sizes.larger(simple((ceil_div(side, step) - 1) * step + (taps - 1) * gap + 1 - side), 0)
        for side, taps, step, gap in zip(x.shape[2:], kernel, steps, gaps, strict=True)
    ]
    small, large = [simple(total // 2) for total in totals], [simple((total + 1) // 2) for total in totals]
    return window, [*small, *large] if auto_pad == "SAME_UPPER" else [*large, *small]


def _pooled(low: Emitter, operand: Operand, kernel: Any, ceil_mode: int, average: str, **geometry: Any) -> Value:
    """`average` is "" for a maximum, "padded" if the padding counts, and "inside" if it does not."""
    x = low.stored(low.value(operand))
    window, pads = window_and_pads(x, kernel, **geometry)
    sides = []
    for axis, side in enumerate(x.shape[2:]):
        room = side + pads[axis] + pads[axis + 2] - (kernel[axis] - 1) * window.dilation[axis] - 1
        steps = simple(room // window.stride[axis])
        if ceil_mode:  # the last window must start before the far padding
            last = simple((side + pads[axis] - 1) // window.stride[axis])
            steps = sizes.smaller(simple(ceil_div(room, window.stride[axis])), last)
        sides.append(simple(steps + 1))
        low.positive(sides[-1])

    def at(memory: Memory, index: Index) -> Expr:
        taps = [[window.tap(a, index[2 + a], tap) - pads[a] for tap in range(kernel[a])] for a in (0, 1)]
        terms = []
        for position in itertools.product(*taps):
            held = [tirx.max(tirx.min(at, i64(side - 1)), 0) for at, side in zip(position, x.shape[2:], strict=True)]
            term = x.at(memory, [*index[:2], *held])
            if average or window.dilation != (1, 1):  # otherwise the nearest pixel is under the window too
                inside = tirx.all(*map(tirx.EQ, position, held))
                term = tirx.Select(inside, term, f32(0 if average else float("-inf")))
            terms.append(term)
        if not average:
            return functools.reduce(tirx.max, terms)
        margins = pads if average == "padded" else [0] * 4
        rows, columns = (
            sum(f32(tirx.all(at >= -margins[a], at < x.shape[2 + a] + margins[a + 2])) for at in taps[a])
            for a in (0, 1)
        )
        return functools.reduce(operator.add, terms) / (rows * columns)

    return low.stored(Value((*x.shape[:2], *sides), x.dtype, at, CHANNELS_LAST, window.taps))


@lowers("MaxPool", auto_pad=AUTO_PADS)
def max_pool(
    low: Emitter,
    x: Operand,
    *,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Value:
    geometry = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    return _pooled(low, x, kernel_shape, ceil_mode, "", **geometry)


@lowers("AveragePool", auto_pad=AUTO_PADS)
def average_pool(
    low: Emitter,
    x: Operand,
    *,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    geometry = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    return _pooled(low, x, kernel_shape, ceil_mode, "padded" if count_include_pad else "inside", **geometry)


@dataclass(frozen=True)
class _Axis:
    """One axis of a resize. `step` is the distance between outputs, in inputs, as a numerator and a denominator."""

    old: Size
    new: Size
    step: tuple[Size, Size]

    def copied_if_equal(self) -> "_Axis":
        above, below = self.step
        if not 1 < below / above < 2:
            return self
        grows = sizes.smaller(simple(self.new - self.old), 1)
        return _Axis(self.old, self.new, (simple(below + (above - below) * grows), below))

    def source(self, at: Expr, rule: str) -> tuple[Expr, Expr]:
        """Where an output reads, as a fraction of whole numbers, so that no rounding can move it over a border."""
        above, below = map(i64, self.step)
        if rule == "asymmetric":
            return at * above, below
        if rule == "align_corners":
            return at * (self.old - 1), i64(sizes.larger(simple(self.new - 1), 1))
        centred = (2 * at + 1) * above - below
        return centred * sizes.smaller(simple(self.new - 1), 1) if rule == "pytorch_half_pixel" else centred, 2 * below

    def nearest(self, at: Expr, rule: str, rounding: str) -> Expr:
        above, below = self.source(at, rule)
        nudge = {"floor": 0, "ceil": 2 * below - 1, "round_prefer_ceil": below, "round_prefer_floor": below - 1}
        return tirx.min(tirx.truncdiv(tirx.max(2 * above + nudge[rounding], 0), 2 * below), i64(self.old - 1))

    def nearest_in_float(self, at: Expr) -> Expr:
        """PyTorch's "nearest", whose rounding can fall just short of a border."""
        return tirx.min(i64(f32(at) * (f32(self.step[0]) / f32(self.step[1]))), i64(self.old - 1))

    def nearest_by_direction(self, at: Expr) -> Expr:
        """Opset 10 rounds up along an axis that shrinks."""
        if self.step[0] <= self.step[1]:
            return self.nearest_in_float(at)
        return tirx.min(i64(tirx.ceil(f32(at) / f32(self.step[1] / self.step[0]))), i64(self.old - 1))

    def neighbours(self, at: Expr, rule: str) -> list[tuple[Expr, Expr]]:
        """Two inputs, each with its weight."""
        above, below = self.source(at, rule)
        near = self.nearest(at, rule, "floor")
        share = clamp(f32(above - near * below) / f32(below), 0, 1)
        return [(near, 1.0 - share), (tirx.min(near + 1, i64(self.old - 1)), share)]


def _resized_axes(x: Value, scales: Any, wanted: Any, axes: Any) -> list[_Axis]:
    result = [_Axis(side, side, (1, 1)) for side in map_shape(x)]
    axes = range(4) if axes is None else axes_in(axes, 4)
    if wanted is not None and wanted.shape[0]:
        for axis, new in zip(axes, sizes_in(wanted), strict=True):
            result[axis] = _Axis(x.shape[axis], new, (x.shape[axis], new))
        return result
    if not isinstance(scales, np.ndarray):
        raise Unfit("its scales must be constants")
    for axis, scale in zip(axes, scales.tolist(), strict=True):
        ratio = Fraction(scale).limit_denominator(10000)
        new = simple(x.shape[axis] * ratio.numerator // ratio.denominator)
        result[axis] = _Axis(x.shape[axis], new, (ratio.denominator, ratio.numerator))
    return result


@lowers(
    "Resize",
    mode=["nearest", "linear"],
    coordinate_transformation_mode=["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"],
    antialias=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def resize(
    low: Emitter,
    operand: Operand,
    roi: Any = None,
    scales: Any = None,
    wanted: Any = None,
    *,
    axes: Any = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    copies_equal_sides: bool = False,
    **_for_other_modes: Any,
) -> Value:
    """`copies_equal_sides`: an axis whose scale is too near 1 to change its length stays as it is."""
    x, rule = low.stored(low.value(operand)), coordinate_transformation_mode
    images, channels, *plane = _resized_axes(x, scales, wanted, axes)
    for axis in (images, channels):
        low.equal(axis.old, axis.new, "it resizes more than the height and the width")
    if copies_equal_sides:
        plane = [axis.copied_if_equal() for axis in plane]
    if all(sizes.same(*axis.step) for axis in plane):
        return x
    if nearest_mode == "by_direction" and all(axis.step[0] <= axis.step[1] for axis in plane):
        nearest_mode = "floor"

    def at(memory: Memory, index: Index) -> Expr:
        if (mode, nearest_mode) == ("nearest", "by_direction"):
            return x.at(memory, [*index[:2], *(plane[a].nearest_by_direction(index[2 + a]) for a in (0, 1))])
        if (mode, rule, nearest_mode) == ("nearest", "asymmetric", "floor"):
            return x.at(memory, [*index[:2], *(plane[a].nearest_in_float(index[2 + a]) for a in (0, 1))])
        if mode == "nearest":
            return x.at(memory, [*index[:2], *(plane[a].nearest(index[2 + a], rule, nearest_mode) for a in (0, 1))])
        corners = itertools.product(*(plane[a].neighbours(index[2 + a], rule) for a in (0, 1)))
        terms = [x.at(memory, [*index[:2], row, column]) * (down * across) for (row, down), (column, across) in corners]
        return functools.reduce(operator.add, terms)

    simplest = (mode, rule, nearest_mode) == ("nearest", "asymmetric", "floor")
    simplest &= all(sizes.same(axis.step[0] * axis.new, axis.step[1] * axis.old) for axis in plane)
    shape = (*x.shape[:2], *(axis.new for axis in plane))
    return Value(shape, x.dtype, at, CHANNELS_LAST, 4, fusible=Upsampled(x) if simplest else None)
