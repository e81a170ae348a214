"""16-bit integer products of float32 values, with nothing to calibrate.

A sum is cut into stretches. Each stretch of an input row is scaled to one length as the kernel runs, and each stretch
of a weight column to at most another. By Cauchy-Schwarz no partial sum then passes the product of the two lengths,
which is under 2^31 even after rounding. The stretches are added up in float32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.ops.coding import Dot
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, f32

INT16 = Dot(2, "int16", "int16", "int32")
LONGEST_STRETCH = 512  # rounding noise grows with its square root
_USUAL_STRETCH, _SHORT_STRETCH = 256, 64
_ROW_LENGTH, _COLUMN_LENGTH, _LARGEST_CODE = 32700, 65000, 32766
_LEAST_SQUARE = 1e-30  # added to each squared length, so that squares that underflow cannot make a code overflow
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


class Rounded(NamedTuple):
    """The stages `operands` and `length`. A code stands for its stretch's length over `_ROW_LENGTH`."""

    codes: te.Tensor
    lengths: te.Tensor


def stretch_of(channels: int) -> int:
    """How many of a map's stored channels are scaled together."""
    fitting = [size for size in range(CHANNEL_MULTIPLE, LONGEST_STRETCH + 1, CHANNEL_MULTIPLE) if channels % size == 0]
    usual = max(size for size in fitting if size <= _USUAL_STRETCH)
    return usual if usual >= _SHORT_STRETCH else fitting[-1]


def rounded(value: Callable[..., Expr], rows: Sequence[Expr], channels: int, stretch: int, lanes: int) -> Rounded:
    """`value(*row, channel)` in 16 bits. The stage `squares` sums each stretch in so many `lanes`."""
    parts, vector = channels // stretch, te.reduce_axis((0, stretch // lanes), "vector")

    def square(*at: Expr) -> Expr:
        *row, part, lane = at
        element = value(*row, part * stretch + vector * lanes + lane)
        return te.sum(element * element, vector)

    def length(*at: Expr) -> Expr:
        sums = [squares[(*at, lane)] for lane in range(lanes)]
        while half := len(sums) // 2:
            sums = [left + right for left, right in zip(sums[:half], sums[half:], strict=True)]
        return tirx.sqrt(sums[0] + f32(_LEAST_SQUARE))

    def code(*at: Expr) -> Expr:
        scale = f32(_ROW_LENGTH) / lengths[(*at[:-1], at[-1] // stretch)]
        return nearest_code(value(*at) * scale)

    squares = te.compute((*rows, parts, lanes), square, "squares")
    lengths = te.compute((*rows, parts), length, "length")
    return Rounded(te.compute((*rows, channels), code, "operands"), lengths)


def weight_scales(columns: np.ndarray, stretch: int) -> tuple[np.ndarray, np.ndarray]:
    """For weights whose last axis is summed over: what turns each column into codes, and its step.

    A sum of codes, times its row's length and its column's step, is the real sum. Both are 0 for a column of zeros.
    """
    stretches = columns.reshape(*columns.shape[:-1], -1, stretch)
    longest = np.sqrt(np.einsum("...i,...i", stretches, stretches, dtype=np.float64).max(-1))
    unit = np.maximum(longest / _COLUMN_LENGTH, np.maximum(columns.max(-1), -columns.min(-1)) / _LARGEST_CODE)
    scale = np.divide(1, unit, out=np.zeros_like(unit), where=unit > np.finfo(np.float32).tiny)
    return scale.astype(np.float32), (unit / _ROW_LENGTH).astype(np.float32)


def weight_codes(columns: np.ndarray, stretch: int) -> tuple[np.ndarray, np.ndarray]:
    """The same weights in 16 bits, and each column's step."""
    scale, step = weight_scales(columns, stretch)
    return np.rint(columns * scale[..., None]).astype(np.int16), step


def nearest_code(value: Expr) -> Expr:
    return tirx.reinterpret("int32", value + f32(_ROUNDER)).astype("int16")
