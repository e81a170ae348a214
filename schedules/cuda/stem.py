"""The stem with its max pooling, in float16.

A block reads its patch of the image once, into shared memory with 4 values to a pixel. A line of a window is then 32
consecutive values, on a 16-byte boundary since the stride is 2, and `ldmatrix` reads the left factor in place.
"""

import functools
import math

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, size
from tvm_mrcnn.ops.fused import PooledStem
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.code import WARP, Code, i32, load, parameter
from tvm_mrcnn.schedules.cuda import instructions as ptx
from tvm_mrcnn.schedules.cuda.pipeline import PIECE, Swizzled, WarpProduct
from tvm_mrcnn.schedules.cuda.products import SIDE

_POOLED, _CONVOLVED = (7, 8), (15, 17)  # a block's pixels: 255 before the pooling, for 4 warps of 64 each
_THREADS, _HIGH = 128, 4
_TAPS, _VALUES = 8, 4  # of a window's line, and of a pixel; the spare ones have weights of 0
_LINE = _TAPS * _VALUES
# The patch's even lines come first, and then the odd ones. At this pitch, a pixel's window starts one bank group
# after the one before, also from the end of a line to the start of the next.
_PITCH = 200


def build(op: PooledStem) -> Kernel:
    conv, code = op.conv, Code()
    panel, lines = math.gcd(conv.stored_outputs, 64), conv.window.kernel[0]
    panels, sizes = conv.stored_outputs // panel, [size(name) for name in ("images", "height", "width")]
    x = parameter("x", [size("pixels"), conv.channels], "float32")
    weight = parameter("weight", [panels, lines * _LINE, panel], "float16")
    bias = parameter("bias", [conv.stored_outputs], "float32")
    output = parameter("output", [size("pooled"), conv.stored_outputs], "float16")
    images, *extent = (code.on_host(side.name, side) for side in sizes)
    convolved = [code.on_host("convolved", side) for side in conv.window.output_size(*extent)]
    pooled = [code.on_host("pooled", side) for side in op.pool.output_size(*convolved)]
    grid = [code.on_host("tiles", ceil_div(side, own)) for side, own in zip(pooled, _POOLED, strict=True)]

    with code.launch(images * math.prod(grid) * panels, _THREADS, roomy=True) as (block, thread):
        image, *tile, own_panel = code.split(block, [None, *grid, panels])
        corner = [code.let("corner", op.pool.tap(axis, tile[axis] * _POOLED[axis], 0)) for axis in (0, 1)]
        shared = _Block(code, op, panel, thread)
        shared.copy_weights(weight, own_panel)
        shared.read_patch(x, image, corner, extent)
        ptx.wait(code, 0)
        code.barrier()
        product = shared.multiply()
        code.barrier()
        shared.keep(product, bias, own_panel)
        code.barrier()
        with code.strided(thread, math.prod(_POOLED) * panel // PIECE, _THREADS) as item:
            *within, piece = code.split(item, [*_POOLED, panel // PIECE])
            at = [tile[axis] * _POOLED[axis] + within[axis] for axis in (0, 1)]
            with code.when(tirx.all(at[0] < pooled[0], at[1] < pooled[1])):
                # A tap in the padding reads the nearest pixel, which is under the window too.
                taps = [
                    [_within(op.pool.tap(axis, at[axis], tap), convolved[axis]) - corner[axis] for tap in range(3)]
                    for axis in (0, 1)
                ]
                place = [(image * pooled[0] + at[0]) * pooled[1] + at[1], own_panel * panel + piece * PIECE]
                code.copy(output, place, shared.largest(taps[0], taps[1], piece), [0], PIECE)

    def pack(plain: np.ndarray, added: np.ndarray) -> list[np.ndarray]:
        packed = ops.pack_weight(conv, panel, plain)
        spare = [(0, 0), (0, 0), (0, _TAPS - packed.shape[2]), (0, _VALUES - conv.channels), (0, 0)]
        return [np.pad(packed, spare).reshape(panels, -1, panel), ops.pack_bias(conv, added)]

    flops = 2 * lines * _LINE * conv.stored_outputs * _THREADS // WARP * _HIGH * SIDE / math.prod(_POOLED)
    name = f"conv{lines}x{conv.window.kernel[1]}_{conv.channels}_{conv.outputs}_pooled"
    return Kernel(code.function([x, weight, bias, *sizes, output]), name, pack, flops)


class _Block:
    """Shared memory holds the weights and the patch, and later the convolution's results."""

    def __init__(self, code: Code, op: PooledStem, panel: int, thread: Expr) -> None:
        self._code, self._conv, self._panel, self._thread = code, op.conv, panel, thread
        self._lines = op.conv.window.kernel[0]
        self._patch = 2 * (_CONVOLVED[0] - 1) + self._lines, 2 * (_CONVOLVED[1] - 1) + _TAPS
        self._weights, self._start = Swizzled(code, 0, panel), self._lines * _LINE * panel
        self._half = ceil_div(self._patch[0], 2) * _PITCH
        most = max(self._start + 2 * self._half, _THREADS // WARP * _HIGH * SIDE * (panel + PIECE))
        self._memory = code.array("memory", [most], "float16", "shared.dyn")
        self._warp, self._lane = code.split(thread, [None, WARP])

    def copy_weights(self, weight: tirx.Buffer, panel: Expr) -> None:
        code = self._code
        with code.strided(self._thread, self._start // PIECE, _THREADS) as piece:
            row, column = code.split(piece * PIECE, [None, self._panel])
            ptx.copy(code, self._memory[self._weights.at(row, column)], weight, (panel * self._start, piece * PIECE, 0))
        ptx.commit(code)

    def read_patch(self, x: tirx.Buffer, image: Expr, corner: list[Expr], extent: list[Expr]) -> None:
        """Past the image's edges it repeats them. No result that is pooled has weight there."""
        code, count = self._code, math.prod(self._patch)
        with code.loop(ceil_div(count, _THREADS), "turn", unroll=True) as turn:
            at = code.split(tirx.min(turn * _THREADS + self._thread, count - 1), self._patch)
            top, left = (_within(2 * corner[axis] + at[axis], extent[axis]) for axis in (0, 1))
            row, pixel = code.let("row", (image * extent[0] + top) * extent[1] + left), self._vector("pixel", _VALUES)
            for c in range(_VALUES):
                code.store(pixel, c, load(x, row, c) if c < self._conv.channels else f32(0))
            code.copy(self._memory, [self._line(at[0]) + at[1] * _VALUES], pixel, [0], _VALUES)

    def multiply(self) -> WarpProduct:
        code, lane, wide = self._code, self._lane, self._panel // SIDE
        product, row, column, windows = WarpProduct(code, _HIGH, wide), lane & 15, (lane >> 4) * PIECE, []
        for i in range(_HIGH):
            y, x = code.split(tirx.min((self._warp * _HIGH + i) * SIDE + row, math.prod(_CONVOLVED) - 1), _CONVOLVED)
            windows.append(code.let("window", y * _PITCH + 2 * x * _VALUES + column))
        columns = [self._weights.at(row, j * SIDE + column) for j in range(wide)]
        with code.loop(self._lines, "line", unroll=False) as line, code.loop(_LINE // SIDE, "k", unroll=True) as k:
            for i, window in enumerate(windows):
                ptx.load_matrices(code, product.left[0, i, 0], self._memory[self._line(line) + window + k * SIDE])
            for j, first in enumerate(columns):
                at = first + (line * _LINE + k * SIDE) * self._panel
                ptx.load_matrices(code, product.right[0, j, 0], self._memory[at], transposed=True)
            product.accumulate()
        return product

    def keep(self, product: WarpProduct, bias: tirx.Buffer, panel: Expr) -> None:
        code = self._code

        def put(first: Expr, row: Expr, column: Expr, sums: tirx.Buffer) -> None:
            values = self._vector("values", 2)
            for e in range(2):
                value = sums[e] + load(bias, panel * self._panel + column + e)
                code.store(values, e, ops.activate(value, self._conv.activation))
            code.copy(self._memory, [(first + row) * (self._panel + PIECE) + column], values, [0], 2)

        with code.loop(_HIGH, unroll=True) as i:
            product.pairs(i, self._lane, functools.partial(put, (self._warp * _HIGH + i) * SIDE))

    def largest(self, rows: list[Expr], columns: list[Expr], piece: Expr) -> tirx.Buffer:
        code, best = self._code, self._vector("best", PIECE)
        for index, pixel in enumerate(y * _CONVOLVED[1] + x for y in rows for x in columns):
            other = self._vector("other", PIECE) if index else best
            code.copy(other, [0], self._memory, [pixel * (self._panel + PIECE) + piece * PIECE], PIECE)
            with code.loop(PIECE if index else 0, "lane", unroll=True) as lane:
                code.store(best, lane, tirx.max(best[lane], other[lane]))
        return best

    def _line(self, line: Expr) -> Expr:
        return self._start + (line & 1) * self._half + (line >> 1) * _PITCH

    def _vector(self, name: str, lanes: int) -> tirx.Buffer:
        return self._code.array(name, [lanes], "float16")


def _within(at: Expr, side: Expr) -> Expr:
    return tirx.max(tirx.min(at, side - 1), i32(0))
