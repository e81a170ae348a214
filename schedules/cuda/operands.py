"""Bringing the two factors of a convolution's stage `product` into shared memory. Past the sum's end, weights are 0."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops.compute import Expr, ceil_div, i64
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.code import i32, vector_lanes
from tvm_mrcnn.schedules.cuda import instructions as ptx
from tvm_mrcnn.schedules.cuda.matmul import Share
from tvm_mrcnn.schedules.cuda.pipeline import PIECE, PipelinedProduct
from tvm_mrcnn.schedules.cuda.products import Tile
from tvm_mrcnn.schedules.cuda.stages import LANE, Stages, at_lane

_TAP_BITS = 15  # per axis, in a word that says which of a pixel's taps are in the padding


@dataclass(frozen=True, eq=False)
class Terms:
    """A block's share of a convolution: the terms from `begin` to `end`, for one tile of pixels and one panel."""

    stages: Stages
    op: Conv
    tile: Expr
    panel: Expr
    begin: Expr
    end: Expr

    def steps(self, depth: int) -> Expr:
        count = ceil_div(self.end - self.begin, depth)
        return count if isinstance(count, int) else self.stages.code.let("steps", count)


def sum_length(op: Conv, panel: int) -> int:
    return op.window.taps * ops.panel_depth(op, panel)


def left_lanes(op: Conv, panel: int) -> int:
    """The longest vector of channels that is aligned, and straddles no tap and no group of offsets."""
    runs = [vector_lanes(op.dtype), ops.panel_depth(op, panel)]
    if op.groups > 1:
        runs += [ops._first_channel(op, panel, index, min) for index in range(op.stored_outputs // panel)]
    if op.deformation and op.deformation.groups > 1:
        runs.append(op.channels // op.deformation.groups)
    return math.gcd(*runs)


def can_copy(op: Conv, panel: int) -> bool:
    """Whether the left factor is whole pieces of the map as it is stored."""
    fits = not op.gathers or max(op.window.kernel) <= _TAP_BITS
    return fits and not op.deformation and not op.dense_channels and left_lanes(op, panel) == PIECE


class Operands:
    """Through registers, with the arithmetic of the compute's stages."""

    def __init__(self, terms: Terms, knobs: Tile, thread: Expr, threads: int) -> None:
        stages, op = terms.stages, terms.op
        self._stages, self._op, self._knobs, self._terms, self._tile = stages, op, knobs, terms, terms.tile
        self._sum_shape = (*op.window.kernel, ops.panel_depth(op, knobs.panel))
        self._length = math.prod(self._sum_shape)
        self._factors = stages.factors("product")
        shapes, lanes = [(knobs.rows, knobs.depth), (knobs.depth, knobs.panel)], left_lanes(op, knobs.panel)
        self.left, self.right = (
            Share(stages, thread, threads, *layout)
            for layout in zip(shapes, (lanes, vector_lanes(op.dtype)), knobs.pitches(op.dtype), strict=True)
        )
        # Where a row's tap lies in the map. It stays in registers while the sum runs through that tap's channels.
        names, corners = (["corner_row", "corner_weight"], 4) if op.deformation else (["origin"] * op.gathers, 1)
        self._tables = {
            name: stages.code.array(name, [len(self.left.rows), corners], "float32" if "weight" in name else "int32")
            for name in names
        }

    def fetch(self, step: Expr) -> tuple[list[Expr], list[Expr]]:
        start = self._terms.begin + step * self._knobs.depth
        return self._fetch_left(start), self._fetch_right(start)

    def _fetch_left(self, start: Expr) -> list[Expr]:
        stages, op, code, terms = self._stages, self._op, self._stages.code, self._terms
        at = start + self.left.column
        if self._length % self._knobs.depth:
            at = tirx.min(at, self._length - self.left.lanes)
        ky, kx, c = code.split(at, self._sum_shape)
        bindings = [
            stages.bind("product", [self._tile, 0, row, terms.panel, 0], [ky, kx, c + LANE]) for row in self.left.rows
        ]
        if op.deformation and op.deformation.groups > 1:
            channel = at_lane(stages.evaluate(self._factors[0].args[-1], bindings[0]), 0)
            group = tirx.min(tirx.truncdiv(channel, op.channels // op.deformation.groups), op.deformation.groups - 1)
            self._refresh_tables(ky, kx, group)
        elif self._tables:
            with code.when(tirx.any(c < self._knobs.depth, start == terms.begin)):
                self._refresh_tables(ky, kx, i32(0))
        vectors = []
        for turn, binding in enumerate(bindings):
            for name, table in self._tables.items():
                stages.held[name] = functools.partial(self._table_entry, table, turn)
            vectors.append(self.left.fetch(self._factors[0], binding))
        return vectors

    def _fetch_right(self, start: Expr) -> list[Expr]:
        stages, vectors = self._stages, []
        for row in self.right.rows:
            node, at = self._factors[1], start + row
            if self._length % self._knobs.depth:
                node = tirx.if_then_else(at < self._length, node, tirx.const(0, self._op.dtype))
            # The taps and channels of a panel are consecutive, so one coordinate can run through them all.
            index = [self._tile, 0, 0, self._terms.panel, self.right.column + LANE]
            vectors.append(self.right.fetch(node, stages.bind("product", index, [0, 0, at])))
        return vectors

    def _table_entry(self, table: tirx.Buffer, turn: int, *index: Expr) -> Expr:
        return table[turn, index[-1] if self._op.deformation else 0]

    def _refresh_tables(self, ky: Expr, kx: Expr, group: Expr) -> None:
        ky, kx = (self._stages.code.let("tap", at) for at in (ky, kx))  # so that nothing is hoisted out of a condition
        for name, table in self._tables.items():
            for turn, row in enumerate(self.left.rows):
                for corner in range(int(table.shape[1])):
                    index = [self._tile, 0, row, ky, kx, *([group, corner] if self._op.deformation else [])]
                    self._stages.code.store(table, [turn, corner], self._stages.element(name, *index))


class PipelinedOperands(Operands):
    """The weights by asynchronous copies, and the map too where that `can_copy`. Samples are blended in registers."""

    def __init__(self, terms: Terms, knobs: Tile, thread: Expr, threads: int, product: PipelinedProduct) -> None:
        super().__init__(terms, knobs, thread, threads)
        self._product = product
        self._windows = [*map(self._window, self.left.rows)] if can_copy(terms.op, knobs.panel) else []
        first = i64(terms.panel) * self._length + i64(self.right.first)
        self._weights = terms.stages.code.let("weights", first * knobs.panel + i64(self.right.column))

    def feed(self, step: Expr, stage: Expr) -> Callable[[], None] | None:
        code, product, end = self._stages.code, self._product, self._terms.end
        start = code.let("start", self._terms.begin + step * self._knobs.depth)
        if self._windows:
            self._copy_left(start, stage)
        else:
            with code.when(start < end, lasting=True):
                vectors = self._fetch_left(code.let("start", start))
        for below in self.right.owned():
            to = product.memory[stage + product.right.at(self.right.first, self.right.column, below)]
            last = start + self.right.first + below if self._length % self._knobs.depth else start
            place = self._weights, start * self._knobs.panel, below * self._knobs.panel
            ptx.copy(code, to, self._stages.input("weight"), place, last < end)

        def put() -> None:
            with code.when(start < end):
                for below, vector in zip(self.left.owned(), vectors, strict=True):
                    at = stage + product.left.at(self.left.first, self.left.column, below)
                    self._stages.assign(product.memory, [at], vector, self.left.lanes)

        return None if self._windows else put

    @functools.cached_property
    def _extent(self) -> list[Expr]:
        return [*map(self._stages.size, self._op.fixed_size or self._stages.compute.sizes[1:])]

    def _window(self, row: Expr) -> tuple[Expr, Expr]:
        """Where in the map a row's first tap starts, and a bit for each line and column of taps that is outside."""
        stages, op, code, window = self._stages, self._op, self._stages.code, self._op.window
        pixel = tirx.min(self._tile * self._knobs.rows + row, stages.output_rows - 1)
        corner, outside = pixel * window.taps, i32(1 << 2 * _TAP_BITS)  # the last bit is for steps past the end
        if not op.contiguous:
            sides = [code.hoisted("side", side) for side in window.output_size(*self._extent)]
            image, *centre = code.split(pixel, [None, *sides])
            top, left = (window.tap(axis, centre[axis], 0) for axis in (0, 1))
            corner = (image * self._extent[0] + top) * self._extent[1] + left
            for axis in (0, 1) if op.gathers else ():
                for tap in range(window.kernel[axis]):
                    at = window.tap(axis, centre[axis], tap)
                    outside |= i32(tirx.any(at < 0, at >= self._extent[axis])) << axis * _TAP_BITS + tap
        bindings = stages.bind("product", [self._tile, 0, row, self._terms.panel, 0], [0, 0, 0])
        channel = stages.evaluate(self._factors[0].args[-1], bindings)
        return code.let("corner", i64(corner) * op.stored_channels + i64(channel)), code.let("outside", outside)

    def _copy_left(self, start: Expr, stage: Expr) -> None:
        op, code, product = self._op, self._stages.code, self._product
        shift = at = code.let("at", start + self.left.column)
        exists = at < self._terms.end
        if (op.window.taps > 1 and not (op.contiguous and op.groups == 1)) or op.gathers:
            ky, kx, c = map(i32, code.split(at.astype("uint32"), self._sum_shape))
            dy, dx = op.window.dilation
            shift = code.let("shift", (ky * dy * self._extent[1] + kx * dx) * op.stored_channels + c)
            if op.gathers:
                tap = code.let("tap", tirx.if_then_else(exists, 1 << ky | 1 << kx + _TAP_BITS, 1 << 2 * _TAP_BITS))
        for below, (corner, outside) in zip(self.left.owned(), self._windows, strict=True):
            to = product.memory[stage + product.left.at(self.left.first, self.left.column, below)]
            ptx.copy(
                code, to, self._stages.input("x"), (corner, shift, 0), outside & tap == 0 if op.gathers else exists
            )
