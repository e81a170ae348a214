"""The second half of a 2x2 transposed convolution with stride 2, whose first is a 1x1 with four times the outputs."""

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, Tiled, placed


def spread(cells: te.Tensor, height: Expr, width: Expr) -> Tiled:
    """One map whose channels are (row, column, channel), as a map of twice the height and width."""
    channels = int(cells.shape[1]) // 4

    def element(y: Expr, x: Expr, c: Expr) -> Expr:
        part = tirx.truncmod(y, 2) * 2 + tirx.truncmod(x, 2)
        value = cells[tirx.truncdiv(y, 2) * width + tirx.truncdiv(x, 2), part * channels + c]
        return placed(value, True, y * 2 * width + x, c)

    return Tiled(te.compute((2 * height, 2 * width, channels), element, "spread"), (4 * height * width, channels))
