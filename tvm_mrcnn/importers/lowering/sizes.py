"""Arithmetic on sizes, each a Python int or an expression of the graph's size variables."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, i64, substituted

Size = Any
Shape = tuple[Size, ...]


class Unfit(Exception):
    """A node cannot be compiled as it stands. The message completes "The node ... cannot be compiled: "."""


def simple(value: Expr) -> Size:
    if isinstance(value, int | np.integer):
        return int(value)
    value = substituted(value, {})
    return value.value if isinstance(value, tirx.IntImm) else value


def is_fixed(size: Size, value: int | None = None) -> bool:
    return isinstance(size, int) and value in (None, size)


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal for every input."""
    return first is second or is_fixed(simple(first - second), 0)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def product(sizes: Iterable[Size]) -> Size:
    return simple(math.prod(sizes))


def smaller(first: Size, second: Size) -> Size:
    return min(first, second) if is_fixed(first) and is_fixed(second) else simple(tirx.min(i64(first), i64(second)))


def larger(first: Size, second: Size) -> Size:
    return max(first, second) if is_fixed(first) and is_fixed(second) else simple(tirx.max(i64(first), i64(second)))


def truncated_quotient(dividend: Size, divisor: Size) -> Size:
    """Rounded towards 0. Where it is the same, it is spelled as `//`, of which more can be proved."""
    if is_fixed(divisor, 0):
        raise Unfit("it divides a size by 0")
    if _never_negative(dividend) and _never_negative(divisor):
        return simple(dividend // (divisor if is_fixed(divisor) else larger(divisor, 1)))
    above, below = (larger(size, simple(-size)) for size in (dividend, divisor))
    signs = (larger(smaller(size, 1), -1) for size in (dividend, divisor))
    return product([*signs, above // larger(below, 1)])


def _never_negative(size: Size) -> bool:
    if is_fixed(size):
        return size >= 0
    analyzer = tvm.sym.Analyzer()
    with contextlib.ExitStack() as known:

        def note(variable: tirx.Var) -> tirx.Var:
            known.enter_context(analyzer.constraint_scope(variable >= 0))
            return variable

        tvm_ffi.structural_map(size, (tirx.Var, note))
        return bool(analyzer.can_prove(size >= 0))


def slice_indices(side: int, start: int, end: int, step: int) -> range:
    """As in Python, but a slice that runs backwards from before the axis takes its first element."""
    return range(side)[max(start, -side) : end : step]


def ravel(index: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    flat = None
    for at, side in zip(index, shape, strict=True):
        if not is_fixed(side, 1):
            flat = at if flat is None else flat * side + at
    return i64(0 if flat is None else flat)


def unravel(flat: Expr, shape: Sequence[Size]) -> list[Expr]:
    index = [i64(0)] * len(shape)
    axes = [axis for axis, side in enumerate(shape) if not is_fixed(side, 1) and not is_fixed(side, 0)]
    for axis in reversed(axes[1:]):
        flat, index[axis] = tirx.truncdiv(flat, i64(shape[axis])), tirx.truncmod(flat, i64(shape[axis]))
    if axes:
        index[axes[0]] = flat
    return index


def sizes_in(values: Any) -> list[Size]:
    """The numbers in an attribute, or in an input that must follow from constants and shapes."""
    if not isinstance(values, np.ndarray | list | tuple | int):
        raise Unfit("one of its sizes or axes depends on the data, or on fractions of a size that can change")
    return [simple(value) for value in np.asarray(values, object).reshape(-1)]


def axes_in(values: Any, rank: int) -> list[int]:
    axes = sizes_in(values)
    if not all(is_fixed(axis) and -rank <= axis < rank for axis in axes):
        raise Unfit(f"its axes {axes} do not fit a tensor of {rank} dimensions")
    return [axis % rank for axis in axes]


def size_array(sizes: Sequence[Size], shape: Sequence[int] | None = None) -> np.ndarray:
    """An int64 array, or one of objects if a size is not fixed."""
    array = np.empty(len(sizes), np.int64 if all(map(is_fixed, sizes)) else object)
    for position, size in enumerate(sizes):
        array[position] = size
    return array if shape is None else array.reshape(shape)
