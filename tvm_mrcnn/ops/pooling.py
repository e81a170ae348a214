"""Max pooling."""

import functools

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, Tiled, placed
from tvm_mrcnn.ops.window import Window


def max_pool(x: te.Tensor, height: Expr, width: Expr, *, window: Window) -> Tiled:
    """A tap in the padding reads the nearest pixel, which is under the window too."""
    out_height, out_width = window.output_size(height, width)

    def largest(y: Expr, x_: Expr, c: Expr) -> Expr:
        rows, columns = (
            [tirx.max(tirx.min(window.tap(axis, at, tap), side - 1), 0) for tap in range(window.kernel[axis])]
            for axis, (at, side) in enumerate([(y, height), (x_, width)])
        )
        value = functools.reduce(tirx.max, (x[row * width + column, c] for row in rows for column in columns))
        return placed(value, True, y * out_width + x_, c)

    channels = x.shape[1]
    return Tiled(te.compute((out_height, out_width, channels), largest, "pooled"), (out_height * out_width, channels))
