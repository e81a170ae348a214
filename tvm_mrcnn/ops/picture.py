"""From an image to the network's input: resized as the source framework does, normalised and padded."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops.compute import Expr, Tiled, as_type, dtype_of, f32, i64, pick, placed, round_up

Pixels = Callable[[Expr, Expr, Expr], Expr]  # (y, x, channel) of the resized image, on the scale of its pixels


def resized_size(config: ModelConfig, height: Expr, width: Expr) -> tuple[Expr, Expr]:
    """The rules of `ModelConfig.resize_rule` and `scale_rule`, in float64 and in the sources' order of operations."""
    sides = [_f64(height), _f64(width)]
    short, long = tirx.min(*sides), tirx.max(*sides)
    least, most = _f64(config.min_size), _f64(config.max_size)
    if config.scale:
        whole = _truncated if config.scale_rule == "floor_then_fit" else _rounded
        scaled = [tirx.max(whole(side * _f64(config.scale)), _f64(1)) for side in sides]
        if config.scale_rule == "round":
            return i64(scaled[0]), i64(scaled[1])
        least, most = tirx.min(*scaled), tirx.max(*scaled)
    if config.resize_rule == "short_side":
        target = tirx.Select(long / short * least > most, _rounded_to_even(most * short / long), least)
        sides = [tirx.Select(side == short, target, target * long / short) for side in sides]
    elif config.resize_rule == "two_step":
        sides = [tirx.Select(side == short, least, least / short * side) for side in sides]
        shrink = tirx.Select(tirx.max(*sides) > most, most / tirx.max(*sides), _f64(1))
        sides = [_rounded(side * shrink) for side in sides]
    else:
        sides = [side * tirx.min(least / short, most / long) for side in sides]
        sides = [_rounded(side) for side in sides] if config.resize_rule == "round" else sides
    return tirx.max(i64(sides[0]), 1), tirx.max(i64(sides[1]), 1)


def network_input(picture: te.Tensor, height: Expr, width: Expr, *, config: ModelConfig, border: int) -> Tiled:
    """Zeros pad it to `config.size_divisor`, and a further `border` on every side spares the stem its own padding."""
    # Pillow resizes only bytes in colour, so the frameworks that use it hand other pixels to torch.
    antialiased = _antialiased if str(picture.dtype) == "uint8" else _float
    resize = {"float": _float, "antialiased": antialiased, "fixed_point": _opencv}[config.interpolation]
    pixels, channels = resize(picture, height, width), int(picture.shape[2])
    rows, columns = (round_up(side, config.size_divisor) + 2 * border for side in (height, width))
    order = [2, 1, 0, *range(3, channels)] if config.channel_order == "bgr" and channels >= 3 else range(channels)
    gains = [f32(1 / (config.pixel_range * std)) for std in config.pixel_std]
    means = [f32(config.pixel_range * mean) for mean in config.pixel_mean]

    def normalised(row: Expr, column: Expr, c: Expr) -> Expr:
        y, x = row - border, column - border
        value = (f32(pixels(y, x, pick(c, [i64(source) for source in order]))) - pick(c, means)) * pick(c, gains)
        inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
        return placed(tirx.if_then_else(inside, value, 0.0), True, row * columns + column, c)

    return Tiled(te.compute((rows, columns, channels), normalised, "normalised"), (rows * columns, channels))


def _f64(value: Expr) -> Expr:
    return as_type(value, "float64")


def _unfused(product: Expr) -> Expr:
    """A product that is rounded before the next addition, where the compiler would fuse the two."""
    return tirx.max(product, as_type(0, dtype_of(product)))


def _truncated(value: Expr) -> Expr:
    """Of a value that is not negative. By a cast, since Relax cannot type a call to `floor` inside a shape."""
    return _f64(i64(value))


def _rounded(product: Expr) -> Expr:
    return _truncated(_unfused(product) + _f64(0.5))


def _rounded_to_even(value: Expr) -> Expr:
    up = _rounded(value)
    return tirx.Select(tirx.all(up - value == _f64(0.5), i64(up) % 2 == 1), up - _f64(1), up)


def _float(picture: te.Tensor, height: Expr, width: Expr) -> Pixels:
    """Bilinear between pixel centres, as `torch.nn.functional.interpolate`."""

    def taps(old: Expr, new: Expr, name: str) -> tuple[te.Tensor, te.Tensor]:
        def exact(i: Expr) -> Expr:
            return tirx.max(f32(old) / f32(new) * (f32(i) + 0.5) - 0.5, 0.0)

        index = te.compute((new, 2), lambda i, tap: tirx.min(i64(exact(i)) + tap, old - 1), f"{name}_index")
        return index, te.compute((new,), lambda i: exact(i) - tirx.floor(exact(i)), f"{name}_share")

    (rows, down), (columns, right) = taps(picture.shape[0], height, "y"), taps(picture.shape[1], width, "x")

    def pixels(y: Expr, x: Expr, c: Expr) -> Expr:
        a, b, d, e = (f32(picture[rows[y, i], columns[x, j], c]) for i in (0, 1) for j in (0, 1))
        top, bottom = (b - a) * right[x] + a, (e - d) * right[x] + d
        return (bottom - top) * down[y] + top

    return pixels


def _opencv(picture: te.Tensor, height: Expr, width: Expr) -> Pixels:
    """OpenCV's INTER_LINEAR. On bytes it is bit for bit: weights of 11 bits, and its shifts between the two passes.
    Other pixels are blended in float32, and whole numbers rounded again.
    """
    dtype = str(picture.dtype)

    def taps(old: Expr, new: Expr, name: str) -> tuple[te.Tensor, te.Tensor]:
        def exact(i: Expr) -> Expr:
            return f32(_unfused((_f64(i) + _f64(0.5)) * (_f64(1) / (_f64(new) / _f64(old)))) - _f64(0.5))

        def weight(i: Expr, tap: Expr) -> Expr:
            share = exact(i) - tirx.floor(exact(i))
            if name == "x":
                share = tirx.Select(tirx.all(exact(i) >= 0.0, exact(i) < f32(old - 1)), share, f32(0))
            share = pick(tap, [1.0 - share, share])
            return tirx.nearbyint(share * 2048.0).astype("int32") if dtype == "uint8" else share

        index = te.compute(
            (new, 2), lambda i, tap: tirx.max(tirx.min(i64(tirx.floor(exact(i))) + tap, old - 1), 0), f"{name}_index"
        )
        return index, te.compute((new, 2), weight, f"{name}_weight")

    (rows, down), (columns, right) = taps(picture.shape[0], height, "y"), taps(picture.shape[1], width, "x")

    def pixels(y: Expr, x: Expr, c: Expr) -> Expr:
        top, bottom = (
            sum(picture[rows[y, i], columns[x, j], c].astype(str(right.dtype)) * right[x, j] for j in (0, 1))
            for i in (0, 1)
        )
        if dtype == "uint8":
            return (((top >> 4) * down[y, 0] >> 16) + ((bottom >> 4) * down[y, 1] >> 16) + 2) >> 2
        blend = top * down[y, 0] + bottom * down[y, 1]
        return blend if dtype == "float32" else tirx.nearbyint(blend)

    return pixels


def _antialiased(picture: te.Tensor, height: Expr, width: Expr) -> Pixels:
    """Pillow's BILINEAR, bit for bit: a triangle as wide as the reduction, weights of 22 bits, bytes between passes."""
    bits = 22

    def to_byte(total: Expr) -> Expr:
        return tirx.min((total + (1 << bits - 1)) >> bits, 255).astype("uint8")

    def taps(old: Expr, new: Expr, name: str) -> tuple[te.Tensor, te.Tensor]:
        ratio, count = _f64(old) / _f64(new), 2 * tirx.truncdiv(old + new - 1, new) + 1
        reach = tirx.max(ratio, _f64(1))

        def centre(i: Expr) -> Expr:
            return _unfused((_f64(i) + _f64(0.5)) * ratio)

        first = te.compute((new,), lambda i: tirx.max(i64(centre(i) - reach + _f64(0.5)), 0), f"{name}_first")

        def triangle(i: Expr, tap: Expr) -> Expr:
            distance = _unfused(tirx.abs(_f64(first[i] + tap) - centre(i) + _f64(0.5)) * (_f64(1) / reach))
            return tirx.Select(first[i] + tap < old, tirx.max(_f64(1) - distance, _f64(0)), _f64(0))

        k = te.reduce_axis((0, count), "k")
        total = te.compute((new,), lambda i: te.sum(triangle(i, k), k), f"{name}_total")
        weight = te.compute(
            (new, count),
            lambda i, tap: _rounded(triangle(i, tap) / total[i] * _f64(1 << bits)).astype("int32"),
            f"{name}_weight",
        )
        return first, weight

    old, new = picture.shape[:2], (height, width)
    tables = [taps(old[axis], new[axis], "yx"[axis]) for axis in (0, 1)]

    def along(axis: int, source: Pixels, other_side: Expr, used: Expr, name: str) -> Pixels:
        first, weight = tables[axis]
        tap = te.reduce_axis((0, weight.shape[1]), "tap")

        def total(y: Expr, x: Expr, c: Expr) -> Expr:
            at = x if axis else y
            index = tirx.min(first[at] + tap, old[axis] - 1)
            return te.sum((source(y, index, c) if axis else source(index, x, c)).astype("int32") * weight[at, tap], tap)

        rows, columns = (other_side, width) if axis else (height, other_side)
        sums = te.compute((tirx.Select(used, rows, i64(0)), columns, picture.shape[2]), total, name)
        return lambda y, x, c: to_byte(sums[y, x, c])

    # Pillow 13 starts with the vertical pass where that removes over twice as many rows as the other does columns.
    tall = old[0] - height > 2 * tirx.max(old[1] - width, 0)
    wide = tirx.Not(tall)
    across_first = along(0, along(1, picture, old[0], wide, "across"), width, wide, "across_down")
    down_first = along(1, along(0, picture, old[1], tall, "down"), height, tall, "down_across")
    return lambda y, x, c: tirx.if_then_else(tall, down_first(y, x, c), across_first(y, x, c))
