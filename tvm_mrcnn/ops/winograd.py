"""A stride-1 3x3 convolution as Winograd's F(m x m, 3 x 3) (Lavin and Gray 2016).

A patch of (m + 2)^2 inputs gives m^2 outputs with (m + 2)^2 multiplications per pair of channels, in place of 9 m^2.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx

from tvm_mrcnn.ops import rounding
from tvm_mrcnn.ops.coding import Dot, values_of, widened
from tvm_mrcnn.ops.compute import Compute, DerivedSizes, Expr, ceil_div, f32, i64, matrix, pick, placed, size, unravel
from tvm_mrcnn.ops.conv import Conv, Epilogue, Tiling, pack_bias
from tvm_mrcnn.ops.window import Window

# Where the polynomials are evaluated, besides infinity. Points near 1 and in opposite pairs keep both the rounding
# error and the work of the transforms small.
_POINTS = {
    2: (0, 1, -1),
    4: (0, 0.625, -0.625, 1.5, -1.5),
    5: (0.5, -0.5, 1, -1, 2, -2),
    6: (0, 0.5, -0.5, 1, -1, 2, -2),
}
PATCH_SIZES = tuple(_POINTS)


def applies(op: Conv) -> bool:
    plain = op.groups == 1 and op.deformation is None and op.residual != "upsampled" and not op.dense_channels
    return plain and op.window == Window.square(3)


@functools.cache
def transforms(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices for the input, the kernel and the output, by the Toom-Cook construction."""
    points = np.array(_POINTS[m], np.float64)
    inputs, kernel, outputs = np.zeros((m + 2, m + 2)), np.zeros((m + 2, 3)), np.zeros((m, m + 2))
    for index, point in enumerate(points):
        others = np.delete(points, index)
        inputs[index, :-1] = polynomial.polyfromroots(others)
        kernel[index] = point ** np.arange(3) / np.prod(point - others)
        outputs[:, index] = point ** np.arange(m)
    inputs[-1], kernel[-1, -1], outputs[-1, -1] = polynomial.polyfromroots(points), 1, 1
    return inputs, kernel, outputs


def winograd(op: Conv, tiling: Tiling, m: int, compact: Dot | None = None) -> Compute:
    """A row of the tiling is one patch.

    Stages: `origin` and `patch` gather the input, `half_in` and `spectrum` transform it, `product` multiplies each
    frequency (u, v) by its own matrix, and `half_out` and `result` transform back. `target` is where results go.
    With `compact`, the weights come untransformed and in that type, and `half_weight` and `weight` transform them.
    With int16 products, the stages of `rounding.rounded` follow `spectrum`, and `partial` sums a stretch of it.
    """
    derived = DerivedSizes()
    sizes = images, height, width = size("images"), size("height"), size("width")
    if op.fixed_size:
        height, width = op.fixed_size
    down, across = derived("down", ceil_div(height, m)), derived("across", ceil_div(width, m))
    patches = derived("patches", images * down * across)
    blocks, tiles = tiling.blocks(derived, patches)
    grid, n, panel = (blocks, tiling.tiles, tiling.rows), m + 2, tiling.panel
    channels, outputs = op.stored_channels, op.stored_outputs
    to_spectrum, _, from_spectrum = transforms(m)

    def row_of(at: tuple, i: Expr, j: Expr) -> Expr:
        """The row of the map at (i, j) from a patch's first output, or -1 where there is none."""
        index = (at[0] * tiles + at[1]) * tiling.rows + at[2]
        image, y, x = unravel(index, down, across)
        y, x = y * m + i, x * m + j
        exists = tirx.all(at[1] < tiles, index < patches, y >= 0, y < height, x >= 0, x < width)
        return tirx.Select(exists, (image * height + y) * width + x, i64(-1))

    x, epilogue = matrix("x", channels, op.dtype), Epilogue(op)
    panels, dot = outputs // panel, tiling.dot
    words = (panels, channels // dot.width, panel * dot.width)
    # With int16 products, each frequency of each output has a step, and a scale if it is rounded here.
    steps = te.placeholder((n, n, outputs), name="steps") if tiling.lanes else None
    scales = te.placeholder((n, n, panels, words[2]), name="scales") if tiling.lanes and compact else None
    if compact:
        given = te.placeholder((*words[:2], 3, 3, words[2]), compact.weight, name="taps")
        weight = _transformed(given, m, scales)
    else:
        weight = given = te.placeholder((n, n, *words), dot.weight, name="weight")

    origin = te.compute((*grid, n, n), lambda b, t, r, i, j: row_of((b, t, r), i - 1, j - 1), "origin")
    patch = te.compute(
        (*grid, n, n, channels),
        lambda b, t, r, i, j, c: tirx.if_then_else(
            origin[b, t, r, i, j] >= 0, widened(x[origin[b, t, r, i, j], c]), 0.0
        ),
        "patch",
    )
    half_in = te.compute(
        patch.shape,
        lambda b, t, r, u, j, c: pick(u, _paired_rows(to_spectrum, lambda i: patch[b, t, r, i, j, c])),
        "half_in",
    )
    spectrum = te.compute(
        (blocks, n, n, tiling.tiles, tiling.rows, channels),
        lambda b, u, v, t, r, c: pick(v, _paired_rows(to_spectrum, lambda j: half_in[b, t, r, u, j, c])),
        "spectrum",
    )
    product = _product(spectrum, weight, steps, tiling)
    half_out = te.compute(
        (*grid, m, n, outputs // panel, panel),
        lambda b, t, r, i, v, p, k: pick(i, _paired_columns(from_spectrum, lambda u: product[b, u, v, t, r, p, k])),
        "half_out",
    )
    target = te.compute((*grid, m, m), lambda b, t, r, i, j: row_of((b, t, r), i, j), "target")

    def finish(b: Expr, t: Expr, r: Expr, i: Expr, j: Expr, p: Expr, k: Expr) -> Expr:
        total = pick(j, _paired_columns(from_spectrum, lambda v: half_out[b, t, r, i, v, p, k]))
        row, channel = target[b, t, r, i, j], p * panel + k
        return placed(epilogue(total, tirx.max(row, 0), channel), row >= 0, row, channel)

    result = te.compute((*grid, m, m, outputs // panel, panel), finish, "result")
    weights = [tensor for tensor in (given, scales, steps) if tensor is not None]
    return Compute([x, *epilogue.inputs(*weights)], sizes, result, (images * height * width, outputs), derived)


def _product(spectrum: te.Tensor, weight: te.Tensor, steps: te.Tensor | None, tiling: Tiling) -> te.Tensor:
    *rows, channels = spectrum.shape
    shape = (*rows, weight.shape[2], tiling.panel)
    if steps is None:
        c = te.reduce_axis((0, channels), "c")
        return te.compute(
            shape, lambda b, u, v, t, r, p, k: te.sum(spectrum[b, u, v, t, r, c] * weight[u, v, p, c, k], c), "product"
        )
    dot, parts, words = tiling.dot, int(channels) // tiling.depth, tiling.depth // tiling.dot.width
    codes, lengths = rounding.rounded(lambda *at: spectrum[at], rows, int(channels), tiling.depth, tiling.lanes)
    c, part = te.reduce_axis((0, words), "c"), te.reduce_axis((0, parts), "part")

    def stretch(n: Expr, b: Expr, u: Expr, v: Expr, t: Expr, r: Expr, p: Expr, k: Expr) -> Expr:
        word = n * words + c
        terms = [
            dot.factor(codes[b, u, v, t, r, word * dot.width + j])
            * dot.factor(weight[u, v, p, word, k * dot.width + j])
            for j in range(dot.width)
        ]
        return te.sum(functools.reduce(operator.add, terms), c)

    def whole(b: Expr, u: Expr, v: Expr, t: Expr, r: Expr, p: Expr, k: Expr) -> Expr:
        scaled = f32(partial[part, b, u, v, t, r, p, k]) * steps[u, v, p * tiling.panel + k]
        return te.sum(scaled * lengths[b, u, v, t, r, part], part)

    partial = te.compute((parts, *shape), stretch, "partial")
    return te.compute(shape, whole, "product")


def _transformed(taps: te.Tensor, m: int, scales: te.Tensor | None) -> te.Tensor:
    (panels, channels, _, _, panel), kernel = taps.shape, transforms(m)[1]

    def down(u: Expr, p: Expr, c: Expr, j: Expr, k: Expr) -> Expr:
        top, middle, bottom = (
            pick(u, [f32(float(factor)) for factor in kernel[:, i]]) * widened(taps[p, c, i, j, k]) for i in range(3)
        )
        return top + middle + bottom

    def along(u: Expr, v: Expr, p: Expr, c: Expr, k: Expr) -> Expr:
        value = pick(v, _paired_rows(kernel, lambda j: half[u, p, c, j, k]))
        return value if scales is None else rounding.nearest_code(value * scales[u, v, p, k])

    half = te.compute((m + 2, panels, channels, 3, panel), down, "half_weight")
    return te.compute((m + 2, m + 2, panels, channels, panel), along, "weight")


def _dot(coefficients: Sequence[float], terms: Sequence[Expr]) -> Expr | None:
    """A sum of products that starts from a plain term where it has one, so that the rest are fused multiply-adds."""
    total = None
    for coefficient, term in sorted(zip(coefficients, terms, strict=True), key=lambda pair: pair[0] != 1):
        if coefficient != 0:
            scaled = term if coefficient == 1 else term * f32(float(coefficient))
            total = scaled if total is None else scaled + total
    return total


def _paired_rows(transform: np.ndarray, element: Callable[[int], Expr]) -> list[Expr]:
    """transform @ element. The rows of opposite points are `even + odd` and `even - odd` of the same two sums."""
    sums = []
    for row in transform:
        top = np.flatnonzero(row)[-1]
        terms = [element(index) for index in range(len(row))]
        leading, rest = slice(top % 2, None, 2), slice(1 - top % 2, None, 2)
        total = _dot(row[leading], terms[leading])
        if row[rest].any():
            scale = row[rest][np.flatnonzero(row[rest])[-1]]
            total = _dot([1, scale], [total, _dot(row[rest] / scale, terms[rest])])
        sums.append(total)
    return sums


def _paired_columns(transform: np.ndarray, element: Callable[[int], Expr]) -> list[Expr]:
    """transform @ element. Every row reads the columns of opposite points as their sum or their difference."""
    last = transform.shape[1] - 1
    alone, pairs = [*range(last % 2), last], range(last % 2, last, 2)
    sums = []
    for power, row in enumerate(transform):
        joined = [element(at) - element(at + 1) if power % 2 else element(at) + element(at + 1) for at in pairs]
        sums.append(_dot([*row[alone], *row[list(pairs)]], [*map(element, alone), *joined]))
    return sums


def pack(op: Conv, tiling: Tiling, m: int, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    """A layer's weight, transformed, and its bias, as the last inputs of `winograd`."""
    spectrum = _spectrum(_padded(op, weight), m)
    rest = [*[pack_bias(op, np.ones(op.outputs))] * (op.coding is not None), pack_bias(op, bias)]
    if not tiling.lanes:
        return [_in_panels(spectrum.astype(np.float32), tiling), *rest]
    codes, steps = rounding.weight_codes(spectrum, tiling.depth)
    return [_in_panels(codes, tiling), steps, *rest]


def pack_compact(
    op: Conv, tiling: Tiling, m: int, compact: Dot, weight: np.ndarray, bias: np.ndarray
) -> list[np.ndarray]:
    """The same inputs where `winograd` transforms the weights itself."""
    codes, steps, bias = compact.encode(weight, bias, op.dtype)
    padded = _padded(op, codes)
    taps = np.ascontiguousarray(_in_panels(padded, tiling).transpose(2, 3, 0, 1, 4))
    rest = [*[pack_bias(op, steps)] * (op.coding is not None), pack_bias(op, bias)]
    if not tiling.lanes:
        return [taps, *rest]
    scales, steps = rounding.weight_scales(_spectrum(values_of(padded), m), tiling.depth)
    return [taps, np.repeat(scales, tiling.dot.width, -1).reshape(m + 2, m + 2, len(taps), -1), steps, *rest]


def _padded(op: Conv, weight: np.ndarray) -> np.ndarray:
    """(3, 3, stored outputs, stored channels)"""
    padded = np.zeros((3, 3, op.stored_outputs, op.stored_channels), weight.dtype)
    padded[..., : op.outputs, : op.channels] = weight.transpose(2, 3, 0, 1)
    return padded


def _spectrum(taps: np.ndarray, m: int) -> np.ndarray:
    kernel = transforms(m)[1]
    return (np.kron(kernel, kernel) @ taps.reshape(9, -1)).reshape(m + 2, m + 2, *taps.shape[2:])


def _in_panels(matrices: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Matrices of outputs by channels, as panel by word of channels by the panel's words side by side."""
    *outer, outputs, channels = matrices.shape
    words = matrices.reshape(*outer, outputs // tiling.panel, tiling.panel, -1, tiling.dot.width).swapaxes(-2, -3)
    return np.ascontiguousarray(words).reshape(*outer, outputs // tiling.panel, channels // tiling.dot.width, -1)
