"""GroupNorm, as one pass for the statistics and one that applies them together with the residual and the activation."""

from tvm import te, tirx

from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, i64, pick, unravel
from tvm_mrcnn.ops.conv import Activation, activate, coarse_row

_RUN = 64  # pixels that are summed at a time, which stay in the first-level cache


def gains(
    x: te.Tensor,
    scale: te.Tensor,
    shift: te.Tensor,
    images: Expr,
    pixels: Expr,
    *,
    channels: int,
    groups: int,
    eps: float,
    run: int,
) -> te.Tensor:
    """(images, 3, channels): each value's mean, and the factor and the term for its distance from that.

    The sums are of distances from the image's first pixel, so that a large mean does not cancel the variance.
    """
    runs, stored, per_group = ceil_div(pixels, run), x.shape[1], channels // groups
    k, n, j = te.reduce_axis((0, run), "k"), te.reduce_axis((0, runs), "n"), te.reduce_axis((0, per_group), "j")

    def run_sum(at: Expr, power: Expr, c: Expr) -> Expr:
        image = tirx.truncdiv(at, runs)
        pixel, first = (at - image * runs) * run + k, image * pixels
        distance = f32(x[first + tirx.Select(pixel < pixels, pixel, i64(0)), c]) - f32(x[first, c])
        return te.sum(distance * tirx.Select(power == 0, f32(1), distance), k)

    partial = te.compute((images * runs, 2, stored), run_sum, "partial")
    sums = te.compute((images, 2, stored), lambda i, power, c: te.sum(partial[i * runs + n, power, c], n), "sums")

    def group_sum(i: Expr, g: Expr, power: Expr) -> Expr:
        """Of distances from the group's first value."""
        c, count = g * per_group + j, f32(pixels)
        step = f32(x[i * pixels, c]) - f32(x[i * pixels, g * per_group])
        first, second = sums[i, 0, c] / count, sums[i, 1, c] / count
        return te.sum(pick(power, [first + step, second + (2.0 * first + step) * step]) * (1 / per_group), j)

    moments = te.compute((images, groups, 2), group_sum, "moments")

    def gain(i: Expr, c: Expr, field: Expr) -> Expr:
        g = tirx.min(c // per_group, groups - 1)
        variance = tirx.max(moments[i, g, 1] - moments[i, g, 0] * moments[i, g, 0], 0.0)
        mean = moments[i, g, 0] + f32(x[i * pixels, g * per_group])
        return pick(field, [mean, scale[c] / tirx.sqrt(variance + eps), shift[c]])

    fields = te.compute((images, stored, 3), gain, "fields")
    return te.compute((images, 3, stored), lambda i, field, c: fields[i, c, field], "gains")


def run_length(pixels: Expr) -> int:
    return min(pixels, _RUN) if isinstance(pixels, int) else _RUN


def normalised(
    x: te.Tensor,
    gain: te.Tensor,
    pixels: Expr,
    height: Expr,
    width: Expr,
    *added: te.Tensor,
    upsample: bool,
    activation: Activation,
    dtype: str,
) -> te.Tensor:
    """Each row of `gain` serves so many `pixels`. `added` is a residual and its factor per channel, if there is one."""

    def element(row: Expr, c: Expr) -> Expr:
        image = tirx.truncdiv(row, pixels)
        value = (f32(x[row, c]) - gain[image, 0, c]) * gain[image, 1, c] + gain[image, 2, c]
        if added:
            source = coarse_row(*unravel(row, height, width), height, width) if upsample else row
            value += widened(added[0][source, c]) * added[1][c]
        return narrowed(activate(value, activation), dtype)

    return te.compute(x.shape, element, "normalised")
