"""Convolution, plain or deformable, and dense layers, as an implicit matrix product.

A block owns a tile of `rows` pixels by `panel` outputs, and walks along the taps and channels in steps of `depth`.
"""

import functools
import math
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops import conv as ops
from tvm_mrcnn.ops.compute import Expr, ceil_div
from tvm_mrcnn.ops.conv import Conv, Tiling
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.cuda.code import MOST_SHARED_BYTES, i32, vector_lanes
from tvm_mrcnn.schedules.cuda.matmul import Share, multiply
from tvm_mrcnn.schedules.cuda.products import FmaProduct, TensorCoreProduct, Tile
from tvm_mrcnn.schedules.cuda.stages import LANE, Stages, at_lane
from tvm_mrcnn.targets import Target

_ENOUGH_BLOCKS = 192  # to give each multiprocessor of a large GPU one, and many of them a second


@dataclass(frozen=True)
class ConvKnobs(Tile):
    @classmethod
    def default(cls, op: Conv, pixels: int) -> "ConvKnobs":
        """The largest tile that still fills the GPU, summed by 128 or 256 threads."""
        widest = 128 if op.groups == 1 else 1 << (op.outputs // op.groups - 1).bit_length()
        panel = math.gcd(op.stored_outputs, min(max(widest, 16), 128))
        # Narrow loads and a sample's four corners take registers, which a lower tile leaves free.
        narrow = _left_lanes(op, panel) < vector_lanes(op.dtype)
        rows = 64 if op.deformation or narrow else 128
        while rows > 32 and ceil_div(pixels, rows) * (op.stored_outputs // panel) < _ENOUGH_BLOCKS:
            # Each panel samples anew, so a deformable layer keeps them wide.
            rows, panel = (rows, panel // 2) if panel == 128 and not op.deformation else (rows // 2, panel)
        threads = 256 if rows * panel >= (64 if op.deformation else 128) * 128 else 128
        if op.dtype == "float16":
            columns = min(panel, 32)
            return cls(rows, panel, 16 if narrow else 32, max(rows * panel * 32 // (threads * columns), 16), columns)
        columns = 8 if rows * panel >= 64 * threads else 4
        return cls(rows, panel, 16, rows * panel // (threads * columns), columns)

    @staticmethod
    def candidates(op: Conv, target: Target) -> dict[str, list[int]]:
        half = op.dtype == "float16"
        return {
            "rows": [16, 32, 64, 128, 256],
            "panel": [panel for panel in (16, 32, 64, 128, 256) if op.stored_outputs % panel == 0],
            "depth": [16, 32, 64] if half else [8, 16, 32],
            "part_rows": [16, 32, 64] if half else [1, 2, 4, 8],
            "part_columns": [16, 32, 64] if half else [4, 8],
        }


def build(op: Conv, knobs: ConvKnobs) -> Kernel:
    kind = TensorCoreProduct if op.dtype == "float16" else FmaProduct
    threads = kind.threads(knobs)
    if op.stored_outputs % knobs.panel:
        raise ValueError(f"{op.stored_outputs} outputs do not divide into panels of {knobs.panel}")
    if kind.shared_bytes(knobs) > MOST_SHARED_BYTES:
        raise ValueError(f"{knobs} needs {kind.shared_bytes(knobs)} bytes of shared memory")
    stages = Stages(ops.conv(op, Tiling(knobs.rows, knobs.panel)), narrow=True)
    code, panels = stages.code, op.stored_outputs // knobs.panel
    length = op.window.taps * ops.panel_depth(op, knobs.panel)
    steps = ceil_div(length, knobs.depth)

    with code.launch(stages.shape("result")[0] * panels, threads, roomy=kind is FmaProduct) as (block, thread):
        tile, panel = code.split(block, [None, panels])  # blocks that read the same pixels run together
        product = kind(code, knobs, thread)
        operands = _Operands(stages, op, knobs, thread, threads, tile, panel)
        multiply(code, product, (operands.left, operands.right), steps, operands.fetch)

        def finish(row: Expr, column: Expr, sums: Expr, lanes: int) -> None:
            stages.held["product"] = lambda *_: sums
            stages.write([tile, 0, row, panel, column + LANE], lanes)

        product.finish(finish)

    name = "dcn" if op.deformation else "conv"
    return Kernel(
        stages.function(),
        f"{name}{op.window.kernel[0]}x{op.window.kernel[1]}_{op.channels}_{op.outputs}",
        lambda weight, bias: [ops.pack_weight(op, knobs.panel, weight), ops.pack_bias(op, bias)],
        flops_per_row=2 * length * op.stored_outputs,
    )


def _left_lanes(op: Conv, panel: int) -> int:
    """The longest vector of channels that is aligned, and straddles no tap and no group."""
    runs = [vector_lanes(op.dtype), ops.panel_depth(op, panel)]
    counts = [op.groups, op.deformation.groups if op.deformation else 1]
    return math.gcd(*runs, *(op.channels // count for count in counts if count > 1))


class _Operands:
    """Fetches the two factors of the stage `product`. Past the end of the sum, the weights are 0."""

    def __init__(self, stages: Stages, op: Conv, knobs: Tile, thread: Expr, threads: int, tile: Expr, panel: Expr):
        self._stages, self._op, self._knobs, self._tile, self._panel = stages, op, knobs, tile, panel
        self._sum_shape = (*op.window.kernel, ops.panel_depth(op, knobs.panel))
        self._length = math.prod(self._sum_shape)
        self._factors = stages.factors("product")
        shapes, lanes = [(knobs.rows, knobs.depth), (knobs.depth, knobs.panel)], _left_lanes(op, knobs.panel)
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
        return self._fetch_left(step * self._knobs.depth), self._fetch_right(step * self._knobs.depth)

    def _fetch_left(self, start: Expr) -> list[Expr]:
        stages, op, code = self._stages, self._op, self._stages.code
        at = start + self.left.column
        if self._length % self._knobs.depth:
            at = tirx.min(at, self._length - self.left.lanes)
        ky, kx, c = code.split(at, self._sum_shape)
        bindings = [
            stages.bind("product", [self._tile, 0, row, self._panel, 0], [ky, kx, c + LANE]) for row in self.left.rows
        ]
        if op.deformation and op.deformation.groups > 1:
            channel = at_lane(stages.evaluate(self._factors[0].args[-1], bindings[0]), 0)
            group = tirx.min(tirx.truncdiv(channel, op.channels // op.deformation.groups), op.deformation.groups - 1)
            self._refresh_tables(ky, kx, group)
        elif self._tables:
            with code.when(c < self._knobs.depth):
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
            index = [self._tile, 0, 0, self._panel, self.right.column + LANE]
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
