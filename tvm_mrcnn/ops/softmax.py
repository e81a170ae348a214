"""Softmax by itself. Attention and the box head have their own, fused."""

import math

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, f32

# TVM's own maximum starts from a finite number.
_largest = te.comm_reducer(lambda a, b: tirx.max(a, b), lambda dtype: f32(-math.inf))


def softmax(x: te.Tensor) -> te.Tensor:
    """Along the middle one of three axes."""
    outer, length, inner = x.shape
    first, second = (te.reduce_axis((0, length), name) for name in ("first", "second"))

    def odds(i: Expr, k: Expr, j: Expr) -> Expr:
        return tirx.exp(x[i, k, j] - peaks[i, j])

    peaks = te.compute((outer, inner), lambda i, j: _largest(x[i, first, j], first), "peaks")
    weights = te.compute(x.shape, odds, "weights")
    totals = te.compute((outer, inner), lambda i, j: te.sum(weights[i, second, j], second), "totals")
    return te.compute(x.shape, lambda i, k, j: weights[i, k, j] / totals[i, j], "shares")
