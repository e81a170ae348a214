"""Convolution as a matrix product, with its bias, residual and activation. A dense layer is the 1x1 case."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.ops import rounding
from tvm_mrcnn.ops.activations import FURTHER
from tvm_mrcnn.ops.coding import FLOAT32, Coding, Dot, narrowed, widened
from tvm_mrcnn.ops.compute import (
    CHANNEL_MULTIPLE,
    Compute,
    DerivedSizes,
    Expr,
    as_type,
    ceil_div,
    f32,
    i64,
    matrix,
    placed,
    round_up,
    size,
    unravel,
)
from tvm_mrcnn.ops.deform_sampling import Deformation, sampled_columns
from tvm_mrcnn.ops.window import Window

Activation = Literal["none", "relu", "sigmoid", "relu6", "hardsigmoid", "hardswish", "silu", "gelu"]


@dataclass(frozen=True)
class Conv:
    """Called with the map, its offsets if deformable, the residual if any, weight and bias; then images, H and W."""

    channels: int
    outputs: int
    window: Window = Window()  # noqa: RUF009 (frozen)
    groups: int = 1
    activation: Activation = "none"
    # Added before the activation. upsampled: a map of half the output's size, rounded up, by nearest neighbour.
    residual: Literal["none", "same", "upsampled"] = "none"
    deformation: Deformation | None = None
    fixed_size: tuple[int, int] | None = None  # the input's height and width, where they never change
    dense_channels: bool = False  # the input's channels are not padded: it is the picture, always float32
    dtype: str = "float32"  # of the maps and weights. Sums, bias and offsets are float32 at every precision
    float32_output: bool = False  # for what box arithmetic and sampling positions read
    coding: Coding | None = None  # given where maps are in 8 bits or bfloat16; `dtype` is then the input's alone
    int16: bool = False  # products may be in 16-bit integers, as `rounding` describes, where those are faster
    # The input comes from a ReLU. That guides the default knobs, but any kernel serves any input.
    rectified: bool = field(default=False, compare=False)

    @property
    def output_dtype(self) -> str:
        if self.coding:
            return self.coding.output
        return "float32" if self.float32_output else self.dtype

    @property
    def residual_dtype(self) -> str:
        return self.coding.residual if self.coding else self.dtype

    @property
    def in_place(self) -> bool:
        """Whether the output can overwrite the residual."""
        return self.residual == "same" and self.residual_dtype == self.output_dtype

    @property
    def stored_channels(self) -> int:
        return self.channels if self.dense_channels else round_up(self.channels, CHANNEL_MULTIPLE)

    @property
    def stored_outputs(self) -> int:
        return round_up(self.outputs, CHANNEL_MULTIPLE)

    @property
    def gathers(self) -> bool:
        """Whether the product's left operand has to be built, since it cannot be read in place."""
        return self.deformation is not None or any(self.window.padding)

    @property
    def contiguous(self) -> bool:
        """Whether each output reads one run of the input, right after the last output's: a plain matrix product."""
        return self.deformation is None and self.window in (Window(), Window(self.fixed_size or (1, 1)))


@dataclass(frozen=True)
class Tiling:
    """How a product is cut up: a tile is `rows` by `panel`, and a block is up to `tiles` tiles, one below another."""

    rows: int
    panel: int
    tiles: int = 1
    block_multiple: int = 1  # the block count is rounded up to this, so that threads get equal shares
    depth: int = 0  # if given, the stage `partial` sums so many channels of one tap, and `product` adds those up
    dot: Dot = FLOAT32  # for an operator with a coding: how products are summed. The sum steps by its width
    lanes: int = 0  # given where the inputs are rounded to int16, by `depth` channels: the width of a vector

    def blocks(self, derived: DerivedSizes, rows: Expr) -> tuple[Expr, Expr]:
        """The number of blocks that cover `rows`, and how many tiles of each are in use.

        Blocks shrink to fit, all alike. A schedule stops its loops over tiles at the size `block_tiles`.
        """
        tiles = ceil_div(rows, self.rows)
        if self.tiles == 1:
            return derived("blocks", tiles), 1
        wanted = round_up(ceil_div(tiles, self.tiles), self.block_multiple)
        height = derived("block_tiles", tirx.max(ceil_div(tiles, tirx.max(wanted, 1)), 1))
        return derived("blocks", ceil_div(tiles, height)), height


def conv(op: Conv, tiling: Tiling) -> Compute:
    """Stages, all indexed (block, tile, row, ...): `origin`, `columns`, `product`, `coarse` and `result`.

    With int16 products, the stages of `rounding.rounded` follow `columns`.
    """
    derived = DerivedSizes()
    sizes = images, height, width = size("images"), size("height"), size("width")
    if op.fixed_size:
        height, width = op.fixed_size
    out_height, out_width = map(derived, ("out_height", "out_width"), op.window.output_size(height, width))
    rows = derived("rows", images * out_height * out_width)
    blocks, tiles = tiling.blocks(derived, rows)
    grid, panel = (blocks, tiling.tiles, tiling.rows), tiling.panel
    panels, depth = op.stored_outputs // panel, panel_depth(op, panel)

    def row(b: Expr, t: Expr, r: Expr) -> Expr:
        return (b * tiles + t) * tiling.rows + r

    def pixel(b: Expr, t: Expr, r: Expr) -> Expr:
        return tirx.min(row(b, t, r), rows - 1)

    def position(b: Expr, t: Expr, r: Expr) -> tuple[Expr, Expr, Expr]:
        return unravel(pixel(b, t, r), out_height, out_width)

    x = matrix("x", op.stored_channels, "float32" if op.dense_channels else op.dtype)
    inputs = [x]
    if op.deformation:
        offsets = matrix("offsets", round_up(op.deformation.channels(op.window), CHANNEL_MULTIPLE))
        inputs.append(offsets)
        columns = sampled_columns(
            x, offsets, op.channels, op.window, op.deformation, (height, width), grid, pixel, position
        )
    else:
        columns = _columns(x, op, (height, width), grid, pixel, position)

    dot, epilogue, stored, lengths = tiling.dot, Epilogue(op, scaled=bool(tiling.lanes)), columns, None
    if tiling.lanes:
        columns, lengths = rounding.rounded(
            lambda *at: widened(stored[at]), stored.shape[:-1], depth, tiling.depth, tiling.lanes
        )
    elif op.coding and dot.operand != op.dtype:
        columns = te.compute(
            stored.shape, lambda b, t, r, y, x, c: dot.operand_of(stored[b, t, r, y, x, c]), "operands"
        )
    shape = (panels, *op.window.kernel, depth // dot.width, panel * dot.width)
    weight = te.placeholder(shape, dot.weight if op.coding or tiling.lanes else op.dtype, "weight")
    ky, kx = te.reduce_axis((0, op.window.kernel[0]), "ky"), te.reduce_axis((0, op.window.kernel[1]), "kx")
    c = te.reduce_axis((0, (tiling.depth or depth) // dot.width), "c")

    def term(b: Expr, t: Expr, r: Expr, p: Expr, k: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
        channel = c * dot.width if op.groups == 1 else _first_channel(op, panel, p, tirx.min) + c * dot.width
        pairs = [
            (columns[b, t, r, ky, kx, channel + j], weight[p, ky, kx, c, k * dot.width + j]) for j in range(dot.width)
        ]
        return functools.reduce(operator.add, (dot.factor(left) * dot.factor(right) for left, right in pairs))

    shape = (*grid, panels, panel)
    if tiling.depth:
        part = te.reduce_axis((0, depth // tiling.depth), "part")
        partial = te.compute(
            (*op.window.kernel, depth // tiling.depth, *shape),
            lambda y, x, n, b, t, r, p, k: te.sum(term(b, t, r, p, k, y, x, n * (tiling.depth // dot.width) + c), c),
            "partial",
        )

        def whole(b: Expr, t: Expr, r: Expr, p: Expr, k: Expr) -> Expr:
            value = partial[ky, kx, part, b, t, r, p, k]
            return te.sum(value if lengths is None else f32(value) * lengths[b, t, r, ky, kx, part], [ky, kx, part])

        product = te.compute(shape, whole, "product")
    else:
        product = te.compute(
            shape, lambda b, t, r, p, k: te.sum(term(b, t, r, p, k, ky, kx, c), [ky, kx, c]), "product"
        )

    residual_row = pixel
    if op.residual == "upsampled":
        residual_row = te.compute(grid, lambda b, t, r: coarse_row(*position(b, t, r), out_height, out_width), "coarse")

    def finish(b: Expr, t: Expr, r: Expr, p: Expr, k: Expr) -> Expr:
        value = epilogue(product[b, t, r, p, k], residual_row(b, t, r), p * panel + k)
        exists = tirx.all(t < tiles, row(b, t, r) < rows)
        return placed(value, exists, row(b, t, r), p * panel + k)

    result = te.compute(product.shape, finish, "result")
    return Compute([*inputs, *epilogue.inputs(weight)], sizes, result, (rows, op.stored_outputs), derived)


class Epilogue:
    """From a finished sum to the value that is stored. Sums are `scaled` by a step per output, as with a coding."""

    def __init__(self, op: Conv, scaled: bool = False) -> None:
        self._op, self._scaled, outputs = op, scaled or op.coding is not None, op.stored_outputs
        self._residual = matrix("residual", outputs, op.residual_dtype)
        self._factor, self._step, self._bias = (te.placeholder((outputs,), name=n) for n in ("factor", "step", "bias"))

    def inputs(self, *weights: te.Tensor) -> list[te.Tensor]:
        """The kernel's inputs after the map and its offsets."""
        coded, adds = self._op.coding is not None, self._op.residual != "none"
        residual = [*[self._residual] * adds, *[self._factor] * (adds and coded)]
        return [*residual, *weights, *[self._step] * self._scaled, self._bias]

    def __call__(self, total: Expr, residual_row: Expr, channel: Expr) -> Expr:
        op = self._op
        value = (f32(total) * self._step[channel] if self._scaled else total) + self._bias[channel]
        if op.residual != "none":
            residual = widened(self._residual[residual_row, channel])
            value = residual * self._factor[channel] + value if op.coding else value + residual
        clamps_anyway = op.output_dtype == "uint8" and op.activation == "relu"
        return narrowed(value if clamps_anyway else activate(value, op.activation), op.output_dtype)


def activate(value: Expr, activation: Activation) -> Expr:
    if activation in FURTHER:
        return FURTHER[activation](value)
    if activation == "relu":
        return tirx.max(value, f32(0))
    return tirx.sigmoid(value) if activation == "sigmoid" else value


def _columns(
    x: te.Tensor, op: Conv, extent: tuple[Expr, Expr], grid: tuple, pixel: Callable, position: Callable
) -> te.Tensor:
    """The input values under each output pixel's window."""
    window, width = op.window, extent[1]
    shape = (*grid, *window.kernel, op.stored_channels)
    if op.contiguous:
        down, across = window.kernel

        def in_place(b: Expr, t: Expr, r: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
            return x[(pixel(b, t, r) * down + ky) * across + kx, c]

        return te.compute(shape, in_place, "columns")
    if not op.gathers:
        corner = te.compute(grid, lambda b, t, r: window.source_row(position(b, t, r), 0, 0, extent), "origin")
        dy, dx = window.dilation
        return te.compute(
            shape,
            lambda b, t, r, ky, kx, c: x[corner[b, t, r] + ky * dy * width + kx * dx, c].astype(op.dtype),
            "columns",
        )
    origin = te.compute(
        shape[:-1], lambda b, t, r, ky, kx: window.source_row(position(b, t, r), ky, kx, extent), "origin"
    )
    return te.compute(
        shape,
        lambda b, t, r, ky, kx, c: tirx.if_then_else(
            origin[b, t, r, ky, kx] >= 0, x[origin[b, t, r, ky, kx], c], as_type(0, op.dtype)
        ),
        "columns",
    )


def coarse_row(image: Expr, y: Expr, x: Expr, height: Expr, width: Expr) -> Expr:
    coarse_height, coarse_width = (i64(ceil_div(side, 2)) for side in (height, width))
    line = image * coarse_height + tirx.truncdiv(y * coarse_height, height)
    return line * coarse_width + tirx.truncdiv(x * coarse_width, width)


def panel_depth(op: Conv, panel: int) -> int:
    """How many input channels a panel of outputs reads: those of every group that it touches."""
    if op.groups == 1:
        return op.stored_channels
    per_group = op.outputs // op.groups
    spans = [
        (min(first + panel, op.outputs) - 1) // per_group - first // per_group for first in range(0, op.outputs, panel)
    ]
    return (max(spans) + 1) * (op.channels // op.groups)


def _first_channel(op: Conv, panel: int, index: Expr, smaller: Callable) -> Expr:
    group = index * panel // (op.outputs // op.groups)
    return smaller(group * (op.channels // op.groups), op.channels - panel_depth(op, panel))


def pack_weight(op: Conv, panel: int, weight: np.ndarray) -> np.ndarray:
    """PyTorch's (outputs, channels / groups, kh, kw) as `conv` reads it. Zeros keep the groups of a panel apart."""
    depth, per_group = panel_depth(op, panel), op.outputs // op.groups
    spread = np.zeros((op.stored_outputs, depth, *op.window.kernel), weight.dtype if op.coding else op.dtype)
    if op.groups == 1:
        spread[: op.outputs, : op.channels] = weight
    else:
        for output, kernel in enumerate(weight):
            first = output // per_group * len(kernel) - _first_channel(op, panel, output // panel, min)
            spread[output, first : first + len(kernel)] = kernel
    return np.ascontiguousarray(spread.reshape(-1, panel, *spread.shape[1:]).transpose(0, 3, 4, 2, 1))


def pack(op: Conv, tiling: Tiling, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    """A layer's weight and bias as the last inputs of `conv`."""
    if tiling.lanes:
        return _pack_int16(op, tiling, weight, bias)
    if op.coding is None:
        return [pack_weight(op, tiling.panel, weight), pack_bias(op, bias)]
    weight, steps, bias = tiling.dot.encode(weight, bias, op.dtype)
    packed = pack_weight(op, tiling.panel, weight)
    words = packed.reshape(*packed.shape[:3], -1, tiling.dot.width, tiling.panel).swapaxes(-1, -2)
    return [words.reshape(*words.shape[:4], -1), pack_bias(op, steps), pack_bias(op, bias)]


def _pack_int16(op: Conv, tiling: Tiling, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    columns = np.zeros((op.stored_outputs, *op.window.kernel, op.stored_channels), np.float32)
    columns[: op.outputs, ..., : op.channels] = weight.transpose(0, 2, 3, 1)
    codes, steps = rounding.weight_codes(columns.reshape(len(columns), -1), tiling.depth)
    pairs = codes.view(np.int32).reshape(-1, tiling.panel, *op.window.kernel, op.stored_channels // 2)
    return [np.ascontiguousarray(np.moveaxis(pairs, 1, -1)).view(np.int16), steps, pack_bias(op, bias)]


def pack_bias(op: Conv, bias: np.ndarray) -> np.ndarray:
    return np.pad(bias.astype(np.float32), (0, op.stored_outputs - op.outputs))
