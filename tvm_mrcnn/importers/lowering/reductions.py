"""Sums, extremes and matrix products."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.importers.lowering import elementwise, indexing, products, sizes
from tvm_mrcnn.importers.lowering.elementwise import apply
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, Reader, in_matrix
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Unfit, axes_in, is_fixed, product, unravel
from tvm_mrcnn.importers.lowering.values import CHANNELS_LAST, Value, from_array, view
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, f32, round_up


def _nothing(kind: str, dtype: str) -> Expr:
    if kind in ("sum", "prod"):
        return tirx.const(int(kind == "prod"), dtype)
    if dtype == "float32":
        return f32(-math.inf if kind == "max" else math.inf)
    return tirx.min_value(dtype) if kind == "max" else tirx.max_value(dtype)


def _reducer(kind: str, join: Any) -> Any:
    """TVM's own maximum and minimum start from finite numbers, which they return in place of infinity."""
    return te.comm_reducer(lambda a, b: join(a, b), lambda dtype: _nothing(kind, str(dtype)))


_REDUCERS = {
    kind: _reducer(kind, join) for kind, join in {"max": tirx.max, "min": tirx.min, "prod": operator.mul}.items()
}
_REDUCERS["sum"] = te.sum


def reduced(low: Emitter, x: Value, axes: Sequence[int], kind: str) -> Value:
    """With the axes kept, at length 1. `kind` is "sum", "prod", "max", "min" or "mean"."""
    if x.rank == 4 and sorted(axes) == [2, 3] and x.dtype == "float32" and is_fixed(x.shape[1]):
        return _over_pixels(low, x, kind)
    if x.dtype == "bool":
        numbers = reduced(low, apply(low, lambda flag: flag, x, dtype="uint8"), axes, kind)
        return apply(low, indexing.is_set, numbers, dtype="bool")
    if kind == "mean":
        count = sizes.size_array([product(x.shape[axis] for axis in axes)], ())
        return apply(low, lambda total, count: f32(total) / f32(count), reduced(low, x, axes, "sum"), count)
    shape = tuple(1 if axis in axes else side for axis, side in enumerate(x.shape))
    inner = [side if axis in axes else 1 for axis, side in enumerate(x.shape)]

    def make(read: Reader) -> te.Tensor:
        count = read.size(product(inner))
        step = te.reduce_axis((0, count + 1), "step")  # a sum over nothing would leave its result unset

        def total(at: Expr) -> Expr:
            index = list(map(operator.add, unravel(at, shape), unravel(step, inner)))
            return _REDUCERS[kind](tirx.if_then_else(step < count, read(x, index), _nothing(kind, x.dtype)), step)

        return te.compute((read.size(product(shape)),), total, "reduced")

    flat = from_array(low.kernel(f"reduce_{kind}", [x], make), (product(shape),), x.dtype)
    return view(flat, shape, lambda index: [sizes.ravel(index, shape)])


def _over_pixels(low: Emitter, x: Value, kind: str) -> Value:
    """Along each line first, which gives the threads work and keeps the sums short."""
    images, channels, height, width = x.shape
    reducer, stored = _REDUCERS["sum" if kind == "mean" else kind], round_up(channels, CHANNEL_MULTIPLE)
    for side in (height, width):
        low.positive(side)

    def make(read: Reader) -> te.Tensor:
        row, column = te.reduce_axis((0, read.size(height)), "row"), te.reduce_axis((0, read.size(width)), "column")

        def along_line(line: Expr, c: Expr) -> Expr:
            image, y = unravel(line, [images, height])
            return reducer(read(x, [image, read.column(c, channels), y, column]), column)

        lines = te.compute((read.size(product([images, height])), stored), along_line, "lines")
        shape = (read.size(images), stored)
        totals = te.compute(shape, lambda n, c: reducer(lines[n * read.size(height) + row, c], row), "totals")
        divisor = f32(read.size(product([height, width])) if kind == "mean" else 1)
        return te.compute(shape, lambda n, c: tirx.Select(c < channels, totals[n, c] / divisor, f32(0)), "pooled")

    return in_matrix(low.kernel(f"global_{kind}", [x], make), (images, channels, 1, 1), CHANNELS_LAST)


def _reduce(
    kind: str, low: Emitter, x: Operand, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    x = low.value(x)
    chosen = [] if axes is None else axes_in(axes, x.rank)
    if not chosen and noop_with_empty_axes:
        return x
    chosen = chosen or list(range(x.rank))
    result = reduced(low, x, chosen, kind)
    return result if keepdims else indexing.squeeze(low, result, chosen)


for _kind in ("sum", "prod", "mean", "max", "min"):
    lowers(f"Reduce{_kind.title()}")(functools.partial(_reduce, _kind))
for _op, _kind in (("GlobalAveragePool", "mean"), ("GlobalMaxPool", "max")):
    lowers(_op)(functools.partial(lambda kind, low, x: _reduce(kind, low, x, list(range(2, len(x.shape)))), _kind))


@lowers("MatMul")
def matmul(low: Emitter, a: Operand, b: Operand) -> Value:
    left = low.value(a)
    if isinstance(b, np.ndarray) and b.ndim == 2 and left.dtype == "float32":
        return products.dense(low, left, products.known(b, "weight"))
    if min(left.rank, len(b.shape)) < 2:
        raise Unfit("a product with a vector is not supported")
    left, right = low.stored(left), low.stored(low.value(b))
    low.equal(left.shape[-1], right.shape[-2], "its matrices do not fit")
    terms = apply(low, operator.mul, indexing.unsqueeze(low, left, [-1]), indexing.unsqueeze(low, right, [-3]))
    return _reduce("sum", low, terms, [-2], keepdims=0)


@lowers("Gemm")
def gemm(
    low: Emitter,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def turned(x: Operand) -> Operand:
        if len(x.shape) != 2:
            raise Unfit("transA and transB are supported only for matrices")
        return x.T if isinstance(x, np.ndarray) else indexing.transpose(low, x)

    def scaled(x: Any, factor: float) -> Any:
        return x if factor == 1 else elementwise.multiply(low, x, np.array(factor, np.float32))

    result = scaled(matmul(low, turned(a) if transA else a, turned(b) if transB else b), alpha)
    return result if c is None else elementwise.add(low, result, scaled(c, beta))
